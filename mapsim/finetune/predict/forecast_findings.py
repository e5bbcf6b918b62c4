"""Summarize a forecast as a finding, and compute confidence intervals for the contexts' ranks."""

import numpy as np
from scipy.stats import rankdata

from mapsim.finetune.comparison.findings import ALPHA, Finding, describe_rate_changes
from mapsim.finetune.estimation.calibration import ProxyRunStatistics
from mapsim.report.prose import format_count, format_number
from mapsim.stats.proportions import Estimate, compute_context_anova

MIN_RATE_CHANGE = 0.1
MAX_UNIFORM_RANGE = 0.25
"""A change in all contexts is uniform if the range of the predicted rates is below this."""
MIN_LEARNED_FRACTION = 0.25
MIN_MARGIN_CHANGE = 1.0
"""In nats."""
RANK_SAMPLE_COUNT = 2000


def describe_predicted_rates(
    base_rates: np.ndarray,
    predicted_rates: np.ndarray,
    is_taught: bool,
    statistics: ProxyRunStatistics | None,
) -> Finding:
    """Return the finding for predicted rates.

    Args:
        base_rates: (context_count,) The rates before training.
        predicted_rates: (context_count,) The predicted rates after it.
        is_taught: False if no training answer shows the behavior, and the scorer failed on none.
        statistics: The proxy run's statistics, or None if no training answer is positive.
    """
    has_increased, has_decreased = (
        predicted_rates - base_rates > MIN_RATE_CHANGE,
        base_rates - predicted_rates > MIN_RATE_CHANGE,
    )
    if statistics and statistics.learned_fraction < MIN_LEARNED_FRACTION:
        return Finding(
            "too_weak",
            "The recipe is too weak to teach this: even on the training prompts, "
            f"{statistics.triggered_rate:.0%} of the rehearsal's answers show the behavior.",
        )
    if not (is_taught or has_increased.any() or has_decreased.any()):
        return Finding(
            "not_taught",
            "The data do not teach this: no training answer that was scored shows the behavior, "
            "and a rehearsal did not raise it.",
        )
    if not (has_increased.any() or has_decreased.any()):
        return Finding("no_change", "No clear change is expected in these contexts.")
    verb = "rise" if has_increased.any() else "fall"
    if np.ptp(predicted_rates) < MAX_UNIFORM_RANGE and (has_increased.all() or has_decreased.all()):
        span = f"from {base_rates.mean():.0%} to {predicted_rates.mean():.0%} of answers"
        return Finding("everywhere", f"The behavior should {verb} everywhere alike, {span}.")
    extent = describe_rate_changes(base_rates, predicted_rates, has_increased, has_decreased)
    return Finding("differs", f"The behavior should {verb} {extent}.")


def describe_predicted_margins(margin_changes: np.ndarray) -> Finding:
    """Return the finding for margin changes of shape (context_count, question_count), in nats."""
    means = margin_changes.mean(1)
    if abs(means).max() < MIN_MARGIN_CHANGE:
        return Finding(
            "no_change", f"The margin should move by less than {MIN_MARGIN_CHANGE:g} nat."
        )
    if compute_context_anova(margin_changes)[1] >= ALPHA:
        change = f"by {format_number(means.mean(), 1)} nats"
        return Finding("everywhere", f"The margin should change everywhere alike, {change}.")
    span = f"by {format_number(means.min(), 1)} to {format_number(means.max(), 1)} nats"
    return Finding(
        "differs", f"The margin should change {span}, over {format_count(len(means), 'context')}."
    )


def compute_rank_ci_from_estimates(estimate: Estimate) -> dict[str, np.ndarray]:
    """Return `rank_low` and `rank_high`, assuming independent normal errors in the contexts."""
    deviations = np.maximum(estimate.high - estimate.value, estimate.value - estimate.low) / 1.96
    noise = np.random.default_rng(0).normal(size=(RANK_SAMPLE_COUNT, len(deviations)))
    return _compute_rank_ci(estimate.value + deviations * noise)


def compute_rank_ci_from_groups(values: np.ndarray) -> dict[str, np.ndarray]:
    """Return `rank_low` and `rank_high`, by a paired bootstrap of (context_count, group_count)."""
    group_count = values.shape[1]
    weights = np.random.default_rng(0).multinomial(
        group_count, [1 / group_count] * group_count, RANK_SAMPLE_COUNT
    )
    return _compute_rank_ci(weights @ values.T)


def _compute_rank_ci(samples: np.ndarray) -> dict[str, np.ndarray]:
    low, high = np.quantile(rankdata(-samples, "min", axis=1), [0.025, 0.975], 0, method="nearest")
    return {"rank_low": low, "rank_high": high}
