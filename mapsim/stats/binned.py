"""Rank correlations from contingency tables, for arrays that are too large to sort."""

import numpy as np

MAX_SAMPLE_SIZE = 1_000_000


def assign_quantile_bins(values: np.ndarray, bin_count: int) -> np.ndarray:
    """Return each value's bin index in [0, bin_count), in the shape of `values`.

    Bins have about equal counts, and tied values share a bin. With at most `bin_count` values, each
    distinct value has its own bin.
    """
    sample = values.reshape(-1)
    if sample.size > MAX_SAMPLE_SIZE:
        sample = sample[np.random.default_rng(0).integers(sample.size, size=MAX_SAMPLE_SIZE)]
    edges = np.sort(sample)[np.arange(1, bin_count) * sample.size // bin_count]
    bin_indices = np.empty(values.shape, np.uint16)
    for start in range(0, values.size, MAX_SAMPLE_SIZE):
        chunk = slice(start, start + MAX_SAMPLE_SIZE)
        bin_indices.reshape(-1)[chunk] = edges.searchsorted(values.reshape(-1)[chunk], side="right")
    return bin_indices


def compute_binned_spearman(tables: np.ndarray) -> np.ndarray:
    """Return Spearman's ρ of each contingency table, or NaN where x or y is constant.

    Args:
        tables: (..., x_bin_count, y_bin_count) Joint counts.
    """
    centered_ranks, sums_of_squares = [], []
    for margin in (tables.sum(axis=-1), tables.sum(axis=-2)):
        ranks = margin.cumsum(axis=-1) - (margin + margin.sum(axis=-1, keepdims=True)) / 2
        centered_ranks.append(ranks)
        sums_of_squares.append(np.vecdot(margin, ranks**2))
    return _normalize(
        np.einsum("...i,...ij,...j", centered_ranks[0], tables, centered_ranks[1]), *sums_of_squares
    )


def compute_binned_kendall(tables: np.ndarray) -> np.ndarray:
    """Return Kendall's τ-b of each table of shape (..., x_bin_count, y_bin_count)."""
    smaller_x_counts = tables.cumsum(axis=-2) - tables
    concordant_counts = smaller_x_counts.cumsum(axis=-1) - smaller_x_counts
    discordant_counts = (
        smaller_x_counts.sum(axis=-1, keepdims=True) - concordant_counts - smaller_x_counts
    )
    untied_pair_counts = [
        (margin.sum(axis=-1) ** 2 - np.vecdot(margin, margin)) / 2
        for margin in (tables.sum(axis=-1), tables.sum(axis=-2))
    ]
    return _normalize(
        (tables * (concordant_counts - discordant_counts)).sum(axis=(-2, -1)), *untied_pair_counts
    )


def _normalize(
    covariance: np.ndarray, x_variance: np.ndarray, y_variance: np.ndarray
) -> np.ndarray:
    scale = np.sqrt(x_variance * y_variance)
    return covariance / np.where(scale > 0, scale, np.nan)
