"""A cluster bootstrap over noun pairs, since the instances of one pair are dependent."""

from dataclasses import dataclass

import numpy as np

from mapsim.stats.bootstrap import compute_percentile_ci

MAX_GROUPS, MIN_PAIRS = 1000, 10


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its 95% confidence interval, which is NaN if undefined.

    The field names are public: they are attributes of a result and keys of results.json.
    """

    value: float
    ci: tuple[float, float]


class PairBootstrap:
    """Resamples noun pairs with replacement. The pairs must be in random order.

    Above `MAX_GROUPS` pairs, it resamples that many groups of consecutive pairs. Random groups give
    the same intervals as single pairs, at constant cost.

    Attributes:
        group_offsets: Shape (groups + 1,). Group g has the pairs from offset g up to offset g + 1.
    """

    def __init__(self, pair_count: int, draw_count: int, seed: int) -> None:
        group_count = min(pair_count, MAX_GROUPS)
        self.group_offsets = np.arange(group_count + 1) * pair_count // group_count
        rng = np.random.default_rng(seed)
        resampled_counts = rng.multinomial(
            group_count, np.full(group_count, 1 / group_count), draw_count
        )
        self._weights = np.vstack([np.ones(group_count), resampled_counts])

    def sum_resamples(self, group_sums: np.ndarray) -> np.ndarray:
        """Reduce (groups, ...) to (1 + draws, ...): the observed total, then each resample's."""
        return np.tensordot(self._weights, group_sums, axes=1)

    def make_estimate(self, value: float, resampled_values: np.ndarray) -> Estimate:
        """Attach a percentile interval, which is NaN below `MIN_PAIRS` pairs or at zero width."""
        low, high = compute_percentile_ci(resampled_values)
        has_interval = len(self.group_offsets) > MIN_PAIRS and low < high
        return Estimate(float(value), (low, high) if has_interval else (np.nan, np.nan))

    def estimate_rate(self, hit_counts: np.ndarray, instance_counts: np.ndarray | int) -> Estimate:
        """Estimate Σ hit_counts / Σ instance_counts from per-pair counts of shape (pairs,)."""
        counts = np.column_stack(np.broadcast_arrays(hit_counts, instance_counts)).astype(float)
        hit_totals, instance_totals = self.sum_resamples(
            np.add.reduceat(counts, self.group_offsets[:-1])
        ).T
        return self.make_estimate(
            hit_totals[0] / instance_totals[0], hit_totals[1:] / instance_totals[1:]
        )
