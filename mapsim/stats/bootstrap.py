"""The two-way cluster bootstrap for the cells of a matrix.

Cells that share a row or a column are dependent. Each draw therefore resamples rows and columns,
and weights a cell by the product of its row's and its column's multiplicities.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from mapsim.stats.batches import compute_batch_sizes
from mapsim.stats.correlation import correlate, correlate_draws, get_non_nan_mask


def bootstrap_correlations(
    x: np.ndarray,
    y: np.ndarray,
    statistic: str,
    covariates: Sequence[np.ndarray] = (),
    *,
    draws: int,
    seed: int,
) -> np.ndarray:
    """Return the correlation of two matrices in each bootstrap draw.

    All rows and columns are resampled. Cells that are NaN in any matrix are then excluded.

    Args:
        x, y: (row_count, column_count)
        statistic: The correlation's name, as in `correlate`.
        covariates: Matrices of the same shape to partial out.
        draws: The number of bootstrap draws.
        seed: The random seed.

    Returns:
        An array of shape (draws,), with NaN where the correlation is undefined.
    """
    mask = get_non_nan_mask(x, y, *covariates)
    x, y, *masked_covariates = (matrix[mask] for matrix in (x, y, *covariates))
    return np.concatenate(
        [
            correlate_draws(x, y, weights, statistic, masked_covariates)
            for weights in _iter_cell_weights(mask, draws, seed)
        ]
    )


def bootstrap_row_means(
    x: np.ndarray, y: np.ndarray, statistic: str, *, draws: int, seed: int
) -> np.ndarray:
    """Return the mean per-row correlation in the draws of `bootstrap_correlations`.

    Each row is weighted by its multiplicity. A row is excluded from a draw in which its correlation
    is undefined, and from all draws if its observed correlation is undefined.

    Returns:
        An array of shape (draws,), with NaN where no row has a correlation.
    """
    mask = get_non_nan_mask(x, y)
    rows = [row for row in range(len(x)) if not np.isnan(correlate(x[row], y[row], statistic))]
    means = []
    for row_weights, column_weights in _iter_cluster_weights(
        x.shape, compute_batch_sizes(draws, x.shape[1]), seed
    ):
        correlations = np.full(row_weights.shape, np.nan)
        for row in rows:
            row_mask = mask[row]
            weights = column_weights.compress(row_mask, axis=1)
            correlations[:, row] = correlate_draws(
                x[row, row_mask], y[row, row_mask], weights, statistic
            )
        total_weights = np.vecdot(row_weights, ~np.isnan(correlations))
        means.append(
            np.nansum(row_weights * correlations, axis=1)
            / np.where(total_weights, total_weights, np.nan)
        )
    return np.concatenate(means)


def _iter_cell_weights(mask: np.ndarray, draw_count: int, seed: int) -> Iterator[np.ndarray]:
    """Yield the multiplicities of the true cells of `mask`, as (batch_size, cell_count)."""
    rows, columns = np.nonzero(mask)
    sizes = compute_batch_sizes(draw_count, len(rows))
    for row_weights, column_weights in _iter_cluster_weights(mask.shape, sizes, seed):
        yield row_weights.take(rows, axis=1) * column_weights.take(columns, axis=1)


def _iter_cluster_weights(
    shape: tuple[int, ...], sizes: Sequence[int], seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of row multiplicities (batch_size, R) and column ones (batch_size, C).

    Each draw consumes the random stream like `integers(0, R, R)` followed by `integers(0, C, C)`.
    """
    rng = np.random.default_rng(seed)
    row_count, column_count = shape
    # Rows and columns share one index range, so that one call samples both.
    cluster_count = row_count + column_count
    bounds = np.repeat([row_count, column_count], [row_count, column_count])
    offsets = np.repeat([0, row_count], [row_count, column_count])
    for size in sizes:
        indices = rng.integers(0, bounds, (size, cluster_count)) + offsets
        indices += cluster_count * np.arange(size)[:, None]
        counts = (
            np.bincount(indices.ravel(), minlength=indices.size)
            .reshape(indices.shape)
            .astype(float)
        )
        yield counts[:, :row_count], counts[:, row_count:]


def compute_percentile_ci(draws: np.ndarray) -> tuple[float, float]:
    """Return the 2.5% and 97.5% quantiles of `draws`, ignoring NaN."""
    if np.isnan(draws).all():
        return np.nan, np.nan
    low, high = np.nanquantile(draws, [0.025, 0.975])
    return float(low), float(high)
