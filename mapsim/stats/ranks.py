"""Ranks, vectorized over resamples.

A resample is a row of weights, the multiplicity of each cell. Its ranks follow from the cumulative
weights in sorted order, so one sort serves all resamples.
"""

import numpy as np

# Relative to the standard deviation: above a fit's rounding error, below real differences.
TIE_TOLERANCE = 1e-9


def compute_rank_bounds(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each cell and draw, the total weight below its value, and at or below it.

    Args:
        values: (cell_count,) if shared by all draws, else (draw_count, cell_count). No NaN.
        weights: (draw_count, cell_count)

    Returns:
        Two arrays of shape (draw_count, cell_count).
    """
    order = np.argsort(values, axis=-1)
    sorted_values = gather(values, order)
    cumulative_weights = np.zeros((len(weights), weights.shape[1] + 1))
    np.cumsum(gather(weights, order), axis=1, out=cumulative_weights[:, 1:])

    # Each sorted position belongs to a run of equal values, [run_starts, run_ends).
    cell_count = values.shape[-1]
    is_boundary = sorted_values[..., 1:] != sorted_values[..., :-1]
    boundary_indices = np.arange(1, cell_count)
    run_starts, run_ends = np.zeros_like(order), np.full_like(order, cell_count)
    run_starts[..., 1:] = np.maximum.accumulate(is_boundary * boundary_indices, axis=-1)
    ends = np.where(is_boundary, boundary_indices, cell_count)
    run_ends[..., :-1] = np.minimum.accumulate(ends[..., ::-1], axis=-1)[..., ::-1]
    return gather(cumulative_weights, scatter(run_starts, order)), gather(
        cumulative_weights, scatter(run_ends, order)
    )


def compute_midranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return 1-based ranks per draw, averaged over ties. Shapes as in `compute_rank_bounds`."""
    below, at_or_below = compute_rank_bounds(values, weights)
    return (below + at_or_below + 1) / 2


def merge_ties(values: np.ndarray) -> np.ndarray:
    """Return a vector in which values that differ only by rounding error are equal.

    Mathematically equal residuals differ in their last bits. Their ranks would then depend on the
    machine, or on a constant added to a column.
    """
    if values.size < 2:
        return values
    order = np.argsort(values)
    sorted_values = values[order]
    starts = np.r_[True, np.diff(sorted_values) > TIE_TOLERANCE * values.std()]
    return scatter(sorted_values[starts][np.cumsum(starts) - 1], order)


def gather(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return `values[..., positions]` row by row. Either may be one row shared by all draws."""
    if positions.ndim == 1 or values.ndim == 1:
        return np.take(values, positions, axis=-1)
    return np.take(values, _flatten_indices(positions, values.shape[1]))


def scatter(values: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Invert `gather`, for an `order` in which each row is a permutation."""
    result = np.empty(order.shape, values.dtype)
    result.ravel()[order if order.ndim == 1 else _flatten_indices(order, order.shape[1])] = values
    return result


def _flatten_indices(positions: np.ndarray, column_count: int) -> np.ndarray:
    # Flat indexing is several times faster than `np.take_along_axis`.
    return positions + column_count * np.arange(len(positions))[:, None]
