"""Tests for the change in scores between two models, on a fixed set of questions.

The sampled unit is the answer: each of one model's answers is paired with the other model's answer
to the same prompt under the same seed. Score arrays have the shape (context_count, question_count,
sample_count), with values from 0 to 1, and NaN for an answer that has no score.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special, stats

POWER = 0.95
TEST_FAMILY_COUNT = 6
"""All answers, the contexts and the questions, each tested for an increase and a decrease."""


@dataclass(frozen=True)
class DetectedChanges:
    """The direction of each significant change: 1 for an increase, -1 for a decrease, else 0."""

    overall: int
    by_context: np.ndarray
    """(context_count,)"""
    by_question: np.ndarray
    """(question_count,)"""

    def __bool__(self) -> bool:
        return bool(self.overall or self.by_context.any() or self.by_question.any())


def detect_changes(increases: np.ndarray, decreases: np.ndarray, alpha: float) -> DetectedChanges:
    """Test all answers together, each context and each question, at a total error rate of `alpha`.

    Args:
        increases: Paired score differences, after minus before, to test for an increase.
        decreases: Those to test for a decrease. The two differ only where an answer's score
            is uncertain, so that each test can use the score that is least favorable to it.
        alpha: The probability of reporting any change when the models are the same.
    """

    def detect_along_axis(axis: int, group_count: int) -> np.ndarray:
        increased, decreased = (
            detect_increases(
                np.moveaxis(side, axis, 0).reshape(group_count, -1), alpha / TEST_FAMILY_COUNT
            )
            for side in (increases, -decreases)
        )
        return increased.astype(int) - decreased

    context_count, question_count, _ = increases.shape
    return DetectedChanges(
        int(detect_along_axis(0, 1)[0]),
        detect_along_axis(0, context_count),
        detect_along_axis(1, question_count),
    )


def detect_increases(differences: np.ndarray, alpha: float) -> np.ndarray:
    """Return which groups increased, at a family-wise error rate of `alpha`.

    For scores of 0 or 1, each test is McNemar's exact one-sided test. Graded scores are counted in
    units of their typical size, which gives the test the variance of a random flip of their signs.
    The correction is Tarone's (1990): Bonferroni's, among only those groups that have enough
    discordant pairs to become significant.

    Args:
        differences: (group_count, pair_count) Paired score differences.

    Returns:
        A boolean array of shape (group_count,).
    """
    differences = np.nan_to_num(differences)
    magnitudes, squares = abs(differences).sum(1), np.square(differences).sum(1)
    scale = np.divide(magnitudes, squares, out=np.zeros(len(squares)), where=squares > 0)
    discordant_counts, gain_counts = scale * magnitudes, scale * differences.clip(0).sum(1)
    loss_counts = (discordant_counts - gain_counts).clip(0)
    p_values = np.where(gain_counts > 0, special.betainc(gain_counts, loss_counts + 1, 0.5), 1)
    smallest_p_values = np.sort(0.5**discordant_counts)
    divisors = np.arange(1, len(differences) + 1)
    testable_counts = np.searchsorted(smallest_p_values, alpha / divisors, side="right")
    return p_values <= alpha / divisors[testable_counts <= divisors][0]


def compute_detectable_change(base_rates: np.ndarray, pair_count: int, alpha: float) -> float:
    """Return the smallest change of one group's rate that `detect_changes` finds with `POWER`.

    It assumes the worst case: that paired answers are independent, that all of a group's answers
    have one rate, and that Tarone's correction discounts no group. The result holds for every group
    and for both directions, and is 1 if no change of rate would be found that often.

    Args:
        base_rates: (group_count,) The rate of each group before the change.
        pair_count: The number of pairs in a group.
        alpha: As for `detect_changes`.
    """
    # Rates are rounded towards 0.5, where scores vary most, so that few distinct ones remain.
    distances = np.unique(np.floor(abs(base_rates - 0.5) * 20) / 20)
    threshold = alpha / TEST_FAMILY_COUNT / len(base_rates)
    return max(_solve_for_change(0.5 - float(d), pair_count, threshold) for d in distances)


@cache
def _solve_for_change(base_rate: float, pair_count: int, threshold: float) -> float:
    """Return the increase of `base_rate`, at most 0.5, at which McNemar's test reaches `POWER`.

    A decrease of the same size from such a rate has fewer discordant pairs against it, and so
    more power.
    """

    def compute_power(rate: float) -> float:
        gain, loss = rate * (1 - base_rate), base_rate * (1 - rate)
        discordant_counts = stats.binom.ppf((np.arange(200) + 0.5) / 200, pair_count, gain + loss)
        critical_counts = stats.binom.isf(threshold, discordant_counts, 0.5)
        powers = stats.binom.sf(critical_counts, discordant_counts, gain / (gain + loss))
        return float(np.nan_to_num(powers).mean())

    changes = np.arange(1, 1001 - round(1000 * base_rate)) / 1000
    index = bisect_left(
        changes, POWER, key=lambda change: compute_power(min(base_rate + change, 1))
    )
    return float(changes[index]) if index < len(changes) else 1.0


def has_outlying_context(changes: np.ndarray, alpha: float) -> bool:
    """Return whether one context's change differs from the mean change of the other contexts.

    An analysis of variance has little power against one outlier among many contexts. This is a
    t-test on each context's residual in the same two-way model, with Bonferroni's correction.

    Args:
        changes: (context_count, question_count) The mean change in each cell.
    """
    changes = changes[np.isfinite(changes).any(1)]
    context_count, question_count = changes.shape
    if context_count < 2:
        return False
    changes = np.where(np.isfinite(changes), changes, np.nanmean(changes, 1, keepdims=True))
    deviations = changes - changes.mean(0)
    effects = deviations.mean(1)
    degrees_of_freedom = (context_count - 1) * (question_count - 1)
    noise = np.square(deviations - effects[:, None]).sum() / degrees_of_freedom
    standard_error = np.sqrt(max(noise, 1e-12) * (1 - 1 / context_count) / question_count)
    p_value = 2 * stats.t.sf(abs(effects).max() / standard_error, degrees_of_freedom)
    return bool(p_value * context_count < alpha)
