"""Bootstrap intervals and permutation tests of correlations on a grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mapsim.leakage.battery.results import Estimate, Grid, Null, PartialEstimate
from mapsim.leakage.battery.settings import Inference
from mapsim.stats.bootstrap import (
    bootstrap_correlations,
    bootstrap_row_means,
    compute_percentile_ci,
)
from mapsim.stats.correlation import correlate, get_non_nan_mask
from mapsim.stats.permutation import (
    compute_freedman_lane_correlations,
    compute_permuted_correlations,
    iter_column_permutations,
    iter_relabeling_permutations,
)

# The seeds are fixed, so every statistic of a grid and every job of a sweep uses the same draws.
BOOTSTRAP_SEED, TARGET_SEED, SOURCE_SEED, RELABEL_SEED = 0, 1, 2, 3
BAND_QUANTILE = 0.975
# Tolerance for ties: a draw equal to the observed pairing sums its terms in another order.
ROUNDING = 1e-12


@dataclass(frozen=True)
class CorrelationEstimator:
    """Estimates correlations between a predictor `x` and an outcome `y` on one grid.

    `x`, `y` and each covariate have shape (sources, targets). Self-cells, and cells that are NaN in
    any input, are excluded. `sign` is -1 if `x` is a distance, and otherwise 1.
    """

    grid: Grid
    statistic: str
    inference: Inference

    def mask_self_cells(self, matrix: np.ndarray) -> np.ndarray:
        """Return the matrix with NaN in its self-cells."""
        return np.where(self.grid.is_self, np.nan, matrix)

    def mask_unshared_cells(self, *matrices: np.ndarray) -> list[np.ndarray]:
        """Return the matrices with NaN in self-cells and wherever any of them is NaN."""
        mask = get_non_nan_mask(*matrices) & ~self.grid.is_self
        return [np.where(mask, matrix, np.nan) for matrix in matrices]

    def correlate(
        self, x: np.ndarray, y: np.ndarray, covariates: Sequence[np.ndarray] = ()
    ) -> float:
        """Return the correlation, which is partial if there are `covariates`."""
        flattened = [matrix.ravel() for matrix in covariates]
        return correlate(x.ravel(), self.mask_self_cells(y).ravel(), self.statistic, flattened)

    def estimate(
        self, x: np.ndarray, y: np.ndarray, covariates: Sequence[np.ndarray] = ()
    ) -> Estimate:
        """Return the correlation with its 95% bootstrap interval."""
        rho, draws = self.bootstrap(x, y, covariates)
        cell_count = int(get_non_nan_mask(x, self.mask_self_cells(y), *covariates).sum())
        return Estimate(rho, compute_percentile_ci(draws), cell_count, int(np.isnan(draws).sum()))

    def bootstrap(
        self, x: np.ndarray, y: np.ndarray, covariates: Sequence[np.ndarray] = ()
    ) -> tuple[float, np.ndarray]:
        """Return the correlation, and its bootstrap draws of shape (bootstrap_draws,)."""
        rho, draw_count = self.correlate(x, y, covariates), self.inference.bootstrap_draws
        if np.isnan(rho):
            return rho, np.full(draw_count, np.nan)
        return rho, bootstrap_correlations(
            x,
            self.mask_self_cells(y),
            self.statistic,
            covariates,
            draws=draw_count,
            seed=BOOTSTRAP_SEED,
        )

    def correlate_by_source(self, x: np.ndarray, y: np.ndarray) -> list[float]:
        """Return the correlation within each source's row."""
        return [
            correlate(*rows, self.statistic)
            for rows in zip(x, self.mask_self_cells(y), strict=True)
        ]

    def bootstrap_within_source(self, x: np.ndarray, y: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean within-source correlation, and its bootstrap draws."""
        draw_count = self.inference.bootstrap_draws
        return compute_nanmean(self.correlate_by_source(x, y)), bootstrap_row_means(
            x, self.mask_self_cells(y), self.statistic, draws=draw_count, seed=BOOTSTRAP_SEED
        )

    def estimate_partial(
        self, x: np.ndarray, y: np.ndarray, covariates: tuple[str, ...]
    ) -> PartialEstimate:
        """Return the partial correlation given the named grid columns, with its interval."""
        matrices = [self.grid.matrices[name] for name in covariates]
        return PartialEstimate(**vars(self.estimate(x, y, matrices)), covariates=covariates)

    def permute_targets(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the correlation for each permutation of x's targets. Source effects remain."""
        return self._permute_columns(x, self.mask_self_cells(y), self.grid.is_self, TARGET_SEED)

    def compute_target_null(self, x: np.ndarray, y: np.ndarray, sign: int) -> Null:
        """Test the null hypothesis that the target labels of x are exchangeable."""
        return self._summarize_null(self.correlate(x, y), self.permute_targets(x, y), sign)

    def compute_source_null(self, x: np.ndarray, y: np.ndarray, sign: int) -> Null:
        """Test the null hypothesis that the source labels of x are exchangeable."""
        draws = self._permute_columns(
            x.T, self.mask_self_cells(y).T, self.grid.is_self.T, SOURCE_SEED
        )
        return self._summarize_null(self.correlate(x, y), draws, sign)

    def compute_relabeling_null(self, x: np.ndarray, y: np.ndarray, sign: int) -> Null:
        """Test interaction residuals by permuting x's context labels on both axes at once."""
        rho, draw_count = self.correlate(x, y), self.inference.permutation_draws
        if np.isnan(rho):
            return self._summarize_null(rho, np.full(draw_count, np.nan), sign)
        shuffles = iter_relabeling_permutations(
            self.grid.sources, self.grid.targets, draw_count, RELABEL_SEED
        )
        # Without missing cells, permuted residuals are still residuals, and need no refit.
        is_complete = (get_non_nan_mask(x, y) | self.grid.is_self).all()
        correlations = (
            compute_permuted_correlations if is_complete else compute_freedman_lane_correlations
        )
        x, y = self.mask_unshared_cells(x, y)
        return self._summarize_null(rho, correlations(x, y, shuffles, self.statistic), sign)

    def _permute_columns(
        self, x: np.ndarray, y: np.ndarray, is_self: np.ndarray, seed: int
    ) -> np.ndarray:
        is_pinned = is_self & self.inference.exclude_self_values
        draw_count = self.inference.permutation_draws
        # The test is undefined if the observed correlation is.
        if np.isnan(correlate(x.ravel(), y.ravel(), self.statistic)):
            return np.full(draw_count, np.nan)
        shuffles = iter_column_permutations(is_pinned, draw_count, seed)
        return compute_permuted_correlations(
            np.where(is_pinned, np.nan, x), y, shuffles, self.statistic
        )

    def _summarize_null(self, rho: float, draws: np.ndarray, sign: int) -> Null:
        defined = draws[~np.isnan(draws)]
        return Null(
            band=compute_band(defined),
            p=compute_p_value(np.abs(defined), abs(rho), self.inference),
            mean=float(defined.mean()) if defined.size else np.nan,
            p_lower=compute_p_value(-sign * defined, -sign * rho, self.inference),
            dropped_draws=len(draws) - len(defined),
            draws=defined,
        )


def compute_nanmean(values: Sequence[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    return np.nan if np.isnan(values).all() else float(np.nanmean(values))


def compute_band(draws: np.ndarray) -> float:
    """Return the chance band: the 97.5th percentile of the absolute permutation draws."""
    return float(np.quantile(np.abs(draws), BAND_QUANTILE)) if draws.size else np.nan


def compute_p_value(draws: np.ndarray, observed: float, inference: Inference) -> float:
    """Return the p-value: the fraction of `draws` that are at least `observed`."""
    if np.isnan(observed) or not draws.size:
        return np.nan
    extreme_count = int((draws >= observed - ROUNDING).sum())
    return (extreme_count + inference.count_observed) / (len(draws) + inference.count_observed)
