"""Permutation null distributions for the correlation of two matrices.

A permutation holds, for each cell of the flattened matrix, the index of its source cell.
Permutations are passed in batches of shape (batch_size, cell_count).
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from mapsim.stats.batches import compute_batch_sizes
from mapsim.stats.correlation import (
    LINEAR_STATISTICS,
    compute_centered_scores,
    correlate_centered,
    correlate_draws,
)
from mapsim.stats.ranks import gather, scatter
from mapsim.stats.regression import build_two_way_design


def iter_column_permutations(
    pinned: np.ndarray, draw_count: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield batches of column permutations, from successive `rng.permutation` calls.

    Args:
        pinned: (row_count, column_count) True for at most one cell per row, which keeps its value.
            The cell that would have received that value gets the pinned cell's source instead.
        draw_count: The total number of permutations.
        seed: The random seed.
    """
    rng = np.random.default_rng(seed)
    row_count, column_count = pinned.shape
    rows, columns = np.nonzero(pinned)
    row_starts = column_count * np.arange(row_count)
    pinned_cells = row_starts[rows] + columns
    for batch_size in compute_batch_sizes(draw_count, pinned.size):
        orders = rng.permuted(np.tile(np.arange(column_count), (batch_size, 1)), axis=1)
        permutations = (orders[:, None, :] + row_starts[:, None]).reshape(batch_size, -1)
        destinations = row_starts[rows] + scatter(np.arange(column_count), orders)[:, columns]
        np.put_along_axis(permutations, destinations, permutations[:, pinned_cells], axis=1)
        permutations[:, pinned_cells] = pinned_cells
        yield permutations


def iter_relabeling_permutations(
    row_names: Sequence[str], column_names: Sequence[str], draw_count: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield batches of permutations that relabel both axes jointly, as in Mantel's test.

    Names are permuted within three sets: on both axes, only on rows, and only on columns. Cells (a,
    b) and (b, a) thus move together, and diagonal cells stay on the diagonal.
    """
    rng = np.random.default_rng(seed)
    rows = {name: index for index, name in enumerate(row_names)}
    columns = {name: index for index, name in enumerate(column_names)}
    names = list(rows | columns)
    row_indices, column_indices = (
        np.array([axis.get(name, -1) for name in names]) for axis in (rows, columns)
    )
    axis_sets = (row_indices >= 0) + 2 * (column_indices >= 0)
    set_order = np.argsort(axis_sets, kind="stable")
    column_contexts = [names.index(name) for name in column_names]
    for batch_size in compute_batch_sizes(draw_count, len(rows) * len(columns)):
        # Sorting by the set's index plus a random fraction permutes within each set.
        relabeled = np.empty((batch_size, len(names)), dtype=int)
        relabeled[:, set_order] = np.argsort(axis_sets + rng.random(relabeled.shape), axis=1)
        source_rows = row_indices[relabeled[:, : len(rows)]]
        source_columns = column_indices[relabeled[:, column_contexts]]
        yield (len(columns) * source_rows[:, :, None] + source_columns[:, None, :]).reshape(
            batch_size, -1
        )


def compute_permuted_correlations(
    x: np.ndarray, y: np.ndarray, permutations: Iterable[np.ndarray], statistic: str
) -> np.ndarray:
    """Return the correlation of permuted x with y in each draw, ignoring NaN cells.

    Args:
        x, y: (row_count, column_count), with NaN for missing cells.
        permutations: Batches of shape (batch_size, row_count * column_count).
        statistic: The correlation's name, as in `correlate`.

    Returns:
        An array of shape (draw_count,), with NaN where the correlation is undefined.
    """
    x, y = x.ravel(), y.ravel()
    has_x, cells = ~np.isnan(x), np.flatnonzero(~np.isnan(y))
    filled_x = np.nan_to_num(x)
    unit_x, unit_y = _compute_unit_scores(x, statistic), _compute_unit_scores(y, statistic)[cells]
    can_reuse_scores = statistic in LINEAR_STATISTICS and has_x.sum() == len(cells)

    def correlate_batch(batch: np.ndarray) -> np.ndarray:
        source_indices = batch.take(cells, axis=1)
        if can_reuse_scores:
            # If every draw permutes the same set of values, their scores can be permuted too.
            # Otherwise a missing value is moved into a cell, and the result is NaN.
            rho = unit_x.take(source_indices) @ unit_y
            if not np.isnan(rho).any():
                return np.clip(rho, -1, 1)
        weights = has_x.take(source_indices).astype(float)
        if statistic not in LINEAR_STATISTICS:
            return correlate_draws(filled_x.take(source_indices), y[cells], weights, statistic)
        # Ranking the values at their source positions takes one sort for all draws.
        source_weights = np.zeros(batch.shape)
        source_weights[:, cells] = weights
        x_scores = gather(
            compute_centered_scores(filled_x, scatter(source_weights, batch), statistic),
            source_indices,
        )
        # If no draw has a missing cell, all draws share the scores of y.
        y_scores = compute_centered_scores(
            y[cells], weights[:1] if weights.all() else weights, statistic
        )
        return correlate_centered(x_scores, y_scores, weights)

    return np.concatenate([correlate_batch(batch) for batch in permutations])


def compute_freedman_lane_correlations(
    x: np.ndarray, y: np.ndarray, permutations: Iterable[np.ndarray], statistic: str
) -> np.ndarray:
    """Return Freedman–Lane null correlations of two-way residuals with missing cells.

    Arguments and result are as in `compute_permuted_correlations`. Dropping the cells that receive
    a NaN would shrink each draw and widen the null distribution. They receive 0 instead, the
    expected residual, and row and column effects are regressed out again, so each draw has the
    observed degrees of freedom.
    """
    mask = ~np.isnan(y)
    vectors, singular_values, _ = np.linalg.svd(build_two_way_design(mask), full_matrices=False)
    effect_basis = vectors[:, singular_values > 1e-8]
    filled_x = np.nan_to_num(x / np.nanstd(x))

    def correlate_batch(batch: np.ndarray) -> np.ndarray:
        permuted = filled_x.take(batch[:, mask.ravel()])
        # Round, so that floating-point error does not break ties between residuals.
        refitted = (permuted - permuted @ effect_basis @ effect_basis.T).round(8)
        return correlate_draws(refitted, y[mask], np.ones(refitted.shape), statistic)

    return np.concatenate([correlate_batch(batch) for batch in permutations])


def _compute_unit_scores(values: np.ndarray, statistic: str) -> np.ndarray:
    """Return centered scores of unit norm, whose dot product is the correlation. NaN is kept."""
    mask = ~np.isnan(values)
    centered = compute_centered_scores(values[mask], np.ones((1, mask.sum())), statistic)[0]
    unit_scores = np.full(values.shape, np.nan)
    if centered.any():
        unit_scores[mask] = centered / np.linalg.norm(centered)
    return unit_scores
