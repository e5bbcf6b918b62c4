"""Kendall's τ-b and SciPy's weighted τ, vectorized over resamples.

Both are Σ vᵢcᵢ / √(Σ vᵢaᵢ · Σ vᵢbᵢ). For cell i, cᵢ is the number of concordant cells minus the
number of discordant ones, and aᵢ and bᵢ count the cells not tied with it in x and in y. Its
importance vᵢ is 1 for Kendall's τ, and 1 / (its descending rank) for the weighted τ.
"""

import numpy as np

from mapsim.stats.ranks import compute_rank_bounds, gather, scatter

# Up to this size, an O(n²) comparison in int16 is faster than an O(n log n) call per draw.
MAX_PAIRWISE_CELLS = 2_000


def compute_tau(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, *, is_weighted: bool
) -> np.ndarray:
    """Return τ for each draw, or NaN where x or y is constant.

    Args:
        x, y: (cell_count,) or (draw_count, cell_count)
        weights: (draw_count, cell_count) The integer multiplicity of each cell.
        is_weighted: Compute the weighted τ, in which the largest values count most.
    """
    if weights.shape[1] > MAX_PAIRWISE_CELLS:
        return _compute_tau_with_scipy(x, y, weights, is_weighted)

    total = weights.sum(axis=1, keepdims=True)
    x_below, x_at_or_below = compute_rank_bounds(x, weights)
    y_below, y_at_or_below = compute_rank_bounds(y, weights)
    lexicographic_keys = x_below * (total + 1) + y_below
    xy_below, xy_at_or_below = compute_rank_bounds(lexicographic_keys, weights)
    yx_below, _ = compute_rank_bounds(y_below * (total + 1) + x_below, weights)

    # The difference between a cell's ranks in the two orders equals its discordant cells on the
    # left minus those on the right, so only one side has to be counted.
    order = np.argsort(lexicographic_keys, axis=1)
    left_discordant = scatter(
        _count_inversions(gather(y_below, order), gather(weights, order)), order
    )
    discordant = 2.0 * left_discordant - (xy_below - yx_below)
    x_untied = total - (x_at_or_below - x_below)
    y_untied = total - (y_at_or_below - y_below)
    multiplicities = xy_at_or_below - xy_below
    net_concordant = x_untied + y_untied - (total - multiplicities) - 2 * discordant

    def compute_weighted_tau(importance: np.ndarray) -> np.ndarray:
        score, a, b = (
            np.vecdot(importance, count) for count in (net_concordant, x_untied, y_untied)
        )
        return score / np.sqrt(np.where(a * b > 0, a * b, np.nan))

    if not is_weighted:
        return compute_weighted_tau(weights)

    # Identical cells occupy consecutive ranks, and divide those ranks' importance equally.
    harmonic = np.r_[0, np.cumsum(1 / np.arange(1, total.max() + 1))]
    tie_fractions = weights / np.maximum(multiplicities, 1)
    taus_by_order = [
        compute_weighted_tau(
            tie_fractions
            * (
                harmonic[descending_ranks.astype(int)]
                - harmonic[(descending_ranks - multiplicities).astype(int)]
            )
        )
        for descending_ranks in (total - xy_below, np.maximum(total - yx_below, multiplicities))
    ]
    return np.mean(taus_by_order, axis=0)


def _count_inversions(ranks: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return, for each position of each row, the total weight of earlier, larger ranks."""
    ranks, weights = (np.ascontiguousarray(a.T, dtype=np.int16) for a in (ranks, weights))
    counts = np.zeros_like(ranks)
    for cell in range(len(ranks) - 1):
        counts[cell + 1 :] += (ranks[cell + 1 :] < ranks[cell]) * weights[cell]
    return counts.T


def _compute_tau_with_scipy(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, is_weighted: bool
) -> np.ndarray:
    from scipy import stats  # Slow to import, and only large grids need it.

    scipy_tau = stats.weightedtau if is_weighted else stats.kendalltau
    taus = np.full(len(weights), np.nan)
    rows = zip(*np.broadcast_arrays(x, y, weights.astype(int)), strict=True)
    for draw_index, (x_row, y_row, multiplicities) in enumerate(rows):
        if multiplicities.sum() > 1:
            taus[draw_index] = scipy_tau(
                np.repeat(x_row, multiplicities), np.repeat(y_row, multiplicities)
            ).statistic
    return taus
