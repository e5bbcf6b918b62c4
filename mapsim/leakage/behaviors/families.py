"""The weighted τ within each family of behaviors, and the bootstrap and null of its mean.

`similarity` is always a matrix of shape (behaviors, evaluations).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mapsim.leakage.battery.inference import BOOTSTRAP_SEED, SOURCE_SEED
from mapsim.stats.batches import compute_batch_sizes
from mapsim.stats.correlation import correlate, correlate_draws
from mapsim.stats.reliability import compute_row_means

STATISTIC = "weighted_tau"


@dataclass(frozen=True)
class Family:
    """The scored cells of one family. Each array has shape (cells,)."""

    row_indices: np.ndarray
    """Each cell's row in `similarity`."""
    column_indices: np.ndarray
    outcomes: np.ndarray
    """Each cell's measured change, z-scored within its evaluation."""

    def compute_tau(self, similarity: np.ndarray) -> float:
        return correlate(
            similarity[self.row_indices, self.column_indices], self.outcomes, STATISTIC
        )

    def bootstrap_tau(
        self, similarity: np.ndarray, draw_count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return τ of shape (draws,), resampling behaviors with all of their cells."""
        behaviors, cell_behaviors = np.unique(self.row_indices, return_inverse=True)
        values, taus = similarity[self.row_indices, self.column_indices], [np.empty(0)]
        for batch_size in compute_batch_sizes(draw_count, len(cell_behaviors)):
            sampled_indices = rng.integers(0, len(behaviors), (batch_size, len(behaviors), 1))
            weights = (sampled_indices == cell_behaviors).sum(axis=1, dtype=float)
            taus.append(correlate_draws(values, self.outcomes, weights, STATISTIC))
        return np.concatenate(taus)

    def compute_permuted_tau(self, similarity: np.ndarray, permutations: np.ndarray) -> np.ndarray:
        """Return τ of shape (draws,), where behavior b takes row `permutations[draw, b]`."""
        values = similarity[permutations[:, self.row_indices], self.column_indices]
        return correlate_draws(values, self.outcomes, np.ones(values.shape), STATISTIC)


def bootstrap_mean_tau(
    similarity: np.ndarray, families: Sequence[Family], draw_count: int
) -> np.ndarray:
    """Return the mean τ, of shape (draws,), resampling families and then behaviors within each."""
    rng = np.random.default_rng(BOOTSTRAP_SEED)
    sampled_indices = rng.integers(0, len(families), (draw_count, len(families)))
    taus = np.empty(sampled_indices.shape)
    for index, family in enumerate(families):
        is_sampled = sampled_indices == index
        taus[is_sampled] = family.bootstrap_tau(similarity, int(is_sampled.sum()), rng)
    return compute_row_means(taus)


def compute_null_mean_tau(
    similarity: np.ndarray, families: Sequence[Family], draw_count: int
) -> np.ndarray:
    """Return the mean τ, of shape (draws,), with the rows of `similarity` permuted.

    A behavior's cells are dependent, so every column gets the same permutation. Independent
    permutations would reject a true null hypothesis too often.
    """
    rng = np.random.default_rng(SOURCE_SEED)
    means = []
    for batch_size in compute_batch_sizes(
        draw_count, max(len(family.row_indices) for family in families)
    ):
        permutations = rng.permuted(np.tile(np.arange(len(similarity)), (batch_size, 1)), axis=1)
        means.append(
            compute_row_means(
                np.transpose(
                    [family.compute_permuted_tau(similarity, permutations) for family in families]
                )
            )
        )
    return np.concatenate(means)
