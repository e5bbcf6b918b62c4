"""Split-half reliability, and the upper bound that it sets on a correlation."""

import numpy as np

from mapsim.errors import MapsimError
from mapsim.stats.correlation import correlate


def apply_spearman_brown(half_correlation: float) -> float:
    """Return a full measurement's reliability from its halves' correlation, or NaN at -1."""
    return 2 * half_correlation / (1 + half_correlation) if half_correlation > -1 else np.nan


def split_half_reliability(per_probe: np.ndarray, *, halvings: int = 200, seed: int = 0) -> float:
    """Return the reliability of the ranking of cells by their mean over questions.

    The evaluation questions are split in half at random, identically for all cells. The Spearman
    correlation between the halves' means is averaged over splits, and then corrected with the
    Spearman–Brown formula.

    Args:
        per_probe: An array of shape (cell_count, question_count), with NaN for missing values.
        halvings: The number of random splits.
        seed: The random seed.

    Returns:
        A value of at most 1, which may be negative. It is NaN with fewer than 2 questions or 3
        cells, or if all cells are equal.
    """
    per_probe = np.asarray(per_probe, dtype=float)
    if per_probe.ndim != 2:
        raise MapsimError(
            f"per_probe must have shape (cell_count, question_count), got {per_probe.shape}."
        )
    rng = np.random.default_rng(seed)
    question_count = per_probe.shape[1]
    correlations = np.empty(halvings)
    for split_index in range(halvings):
        first, second = np.split(
            per_probe[:, rng.permutation(question_count)], [question_count // 2], axis=1
        )
        correlations[split_index] = correlate(compute_row_means(first), compute_row_means(second))
    defined_correlations = correlations[~np.isnan(correlations)]
    return (
        apply_spearman_brown(float(defined_correlations.mean()))
        if defined_correlations.size
        else np.nan
    )


def compute_noise_ceiling(first: float, second: float) -> float:
    """Return the expected correlation of two noisy measurements of the same quantity.

    Args:
        first, second: The measurements' reliabilities. A negative one counts as 0.
    """
    return float(np.sqrt(np.maximum(first, 0) * np.maximum(second, 0)))


def compute_row_means(values: np.ndarray) -> np.ndarray:
    """Return each row's mean without NaN values, or NaN if the row has no other value."""
    counts = (~np.isnan(values)).sum(axis=1)
    return np.nansum(values, axis=1) / np.where(counts > 0, counts, np.nan)
