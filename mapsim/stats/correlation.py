"""Correlations and partial correlations, of one sample or vectorized over weighted resamples.

`statistic` is "spearman", "pearson", "kendall" (τ-b) or "weighted_tau" (SciPy's, with its default
hyperbolic weights). An undefined correlation is NaN.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from mapsim.errors import MapsimError
from mapsim.stats.concordance import compute_tau
from mapsim.stats.ranks import compute_midranks

# These statistics are dot products of per-cell scores, whereas τ compares pairs of cells.
LINEAR_STATISTICS = ("spearman", "pearson")
# Two points are always collinear. Each covariate requires one more cell.
MIN_CELL_COUNT = 3
# A variable counts as zero if its norm falls below this fraction of the original norm, after
# centering (float64 rounding) or after regression (tables often have only seven digits).
CONSTANT_TOLERANCE = 1e-13
RESIDUAL_TOLERANCE = 1e-6


def correlate(
    x: ArrayLike, y: ArrayLike, statistic: str = "spearman", covariates: Sequence[ArrayLike] = ()
) -> float:
    """Return the correlation of two vectors, with any `covariates` partialled out.

    Positions at which any vector is NaN are excluded.
    """
    vectors = [np.asarray(vector, dtype=float) for vector in (x, y, *covariates)]
    if any(vector.ndim != 1 or vector.shape != vectors[0].shape for vector in vectors):
        shapes = ", ".join(str(vector.shape) for vector in vectors)
        raise MapsimError(
            f"x, y and covariates must be vectors of one length, got shapes {shapes}."
        )
    mask = get_non_nan_mask(*vectors)
    if mask.sum() < MIN_CELL_COUNT + len(covariates):
        return np.nan
    x_values, y_values, *masked_covariates = (vector[mask] for vector in vectors)
    weights = np.ones((1, len(x_values)))
    return float(correlate_draws(x_values, y_values, weights, statistic, masked_covariates)[0])


def correlate_draws(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    statistic: str,
    covariates: Sequence[np.ndarray] = (),
) -> np.ndarray:
    """Return the correlation in each resample, with ranks and fits recomputed for each.

    Args:
        x, y: (cell_count,) or (draw_count, cell_count), without NaN.
        weights: (draw_count, cell_count) The multiplicity of each cell in each draw.
        statistic: The correlation's name.
        covariates: Arrays shaped like `x` to partial out.

    Returns:
        An array of shape (draw_count,).
    """
    if statistic in LINEAR_STATISTICS:
        return correlate_centered(
            *compute_partial_residuals(x, y, weights, statistic, covariates), weights
        )
    if statistic in ("kendall", "weighted_tau"):
        if covariates:
            # Round, so that floating-point error does not break ties between residuals.
            x, y = (
                side.round(7)
                for side in compute_partial_residuals(x, y, weights, statistic, covariates)
            )
        return compute_tau(x, y, weights, is_weighted=statistic == "weighted_tau")
    raise MapsimError(
        f"Unknown statistic {statistic!r}. Choose from: spearman, pearson, kendall, weighted_tau."
    )


def correlate_centered(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted Pearson correlation in each draw, of centered values."""
    weighted = weights * x
    squared_norms = np.vecdot(weighted, x) * np.vecdot(weights * y, y)
    return np.clip(
        _divide_or_default(np.vecdot(weighted, y), np.sqrt(squared_norms), np.nan), -1, 1
    )


def compute_partial_residuals(
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    statistic: str,
    covariates: Sequence[np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the residuals of x and y in each draw, regressed on an intercept and `covariates`.

    All variables are ranked first, unless `statistic` is "pearson". A variable that is constant or
    fully explained yields exact zeros. Shapes are as in `correlate_draws`.
    """
    basis: list[tuple[np.ndarray, np.ndarray]] = []

    def orthogonalize(values: np.ndarray) -> np.ndarray:
        centered = compute_centered_scores(values, weights, statistic)
        residual = centered
        for direction, dual in basis:
            residual = residual - np.vecdot(dual, residual)[:, None] * direction
        return (
            _zero_if_negligible(residual, centered, weights, RESIDUAL_TOLERANCE)
            if basis
            else residual
        )

    # Gram–Schmidt drops a redundant covariate, which would make the normal equations singular.
    for covariate in covariates:
        direction = orthogonalize(covariate)
        weighted = weights * direction
        basis.append(
            (
                direction,
                weighted * _divide_or_default(1, np.vecdot(weighted, direction), 0)[:, None],
            )
        )
    return orthogonalize(x), orthogonalize(y)


def compute_centered_scores(values: np.ndarray, weights: np.ndarray, statistic: str) -> np.ndarray:
    """Return the centered ranks in each draw, or the centered values for "pearson".

    Shapes are as in `correlate_draws`.
    """
    total = weights.sum(axis=1)
    if statistic != "pearson":
        return compute_midranks(values, weights) - (total[:, None] + 1) / 2
    centered = values - _divide_or_default(np.vecdot(weights, values), total, 0)[:, None]
    return _zero_if_negligible(centered, values, weights, CONSTANT_TOLERANCE)


def get_non_nan_mask(*arrays: np.ndarray) -> np.ndarray:
    """Return a mask of the positions at which none of the equally shaped arrays is NaN."""
    return ~np.isnan(np.stack(arrays)).any(0)


def _zero_if_negligible(
    after: np.ndarray, before: np.ndarray, weights: np.ndarray, tolerance: float
) -> np.ndarray:
    """Zero, in place, each draw of `after` whose relative norm is at most `tolerance`."""
    after[
        np.vecdot(weights * after, after) <= tolerance**2 * np.vecdot(weights * before, before)
    ] = 0
    return after


def _divide_or_default(
    numerator: np.ndarray | float, denominator: np.ndarray, default: float
) -> np.ndarray:
    return np.divide(
        numerator,
        denominator,
        out=np.full(denominator.shape, float(default)),
        where=denominator > 0,
    )
