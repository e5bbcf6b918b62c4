"""Confidence intervals for means and rates over questions with several completions each.

The question is the sampling unit, so no interval treats a question's completions as independent.
Arrays have the shape (context_count, question_count) or (context_count, question_count,
sample_count), with NaN for missing values.
"""

from typing import NamedTuple

import numpy as np
from scipy import stats


class Estimate(NamedTuple):
    """A point estimate and its confidence interval, each of shape (context_count,)."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def to_columns(self, name: str) -> dict[str, np.ndarray]:
        """Return the table columns `name`, `{name}_low` and `{name}_high`."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def nanmean(values: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return the mean like `np.nanmean`, but without a warning for an all-NaN slice."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / np.isfinite(values).sum(axis)


def compute_mean_ci(values: np.ndarray, confidence_level: float = 0.95) -> Estimate:
    """Return each row's mean with Student's t interval."""
    mean = nanmean(values)
    half_width = _compute_t_quantile(values, confidence_level) * np.sqrt(
        _compute_variance_of_mean(values)
    )
    return Estimate(mean, mean - half_width, mean + half_width)


def compute_wilson_ci(scores: np.ndarray, confidence_level: float = 0.95) -> Estimate:
    """Return each context's mean score with Wilson's interval at the effective sample size.

    Args:
        scores: (context_count, question_count, sample_count) Values from 0 to 1.
        confidence_level: The interval's nominal coverage.
    """
    question_means = nanmean(scores)
    rate, variance = nanmean(question_means), _compute_variance_of_mean(question_means)
    question_counts = np.isfinite(question_means).sum(1)
    completion_counts = np.isfinite(scores).sum((1, 2))
    with np.errstate(invalid="ignore", divide="ignore"):
        # Without variance between questions, the intraclass correlation is unknown. Use the
        # geometric mean of the question count and the completion count.
        effective_size = np.where(
            variance > 0, rate * (1 - rate) / variance, np.sqrt(question_counts * completion_counts)
        )
        weight = _compute_t_quantile(question_means, confidence_level) ** 2 / np.clip(
            effective_size, question_counts, completion_counts
        )
    center = (rate + weight / 2) / (1 + weight)
    half_width = np.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    return Estimate(
        rate, np.clip(center - half_width, 0, rate), np.clip(center + half_width, rate, 1)
    )


def compute_paired_difference_ci(
    before: np.ndarray, after: np.ndarray, confidence_level: float = 0.95
) -> Estimate:
    """Return each context's rate after minus its rate before, paired by question.

    The interval is Student's on the differences, with a pseudo-count of 1/4 for each of the four
    paired outcomes, after Agresti and Min (2005). Without those, it has zero width for rare
    changes.

    Args:
        before, after: (context_count, question_count, sample_count) Scores from 0 to 1.
        confidence_level: The interval's nominal coverage.
    """
    changes = nanmean(after) - nanmean(before)
    mean_change, pair_counts = nanmean(changes), np.isfinite(after - before).sum((1, 2))
    with np.errstate(divide="ignore"):
        variance = _compute_variance_of_mean(changes) + 0.5 / pair_counts.astype(float) ** 2
    center = mean_change * pair_counts / (pair_counts + 1)
    half_width = _compute_t_quantile(changes, confidence_level) * np.sqrt(variance)
    return Estimate(
        mean_change,
        np.clip(center - half_width, -1, mean_change),
        np.clip(center + half_width, mean_change, 1),
    )


def compute_context_anova(values: np.ndarray) -> tuple[float, float]:
    """Run a two-way ANOVA on `values` of shape (context_count, question_count).

    Returns:
        The standard deviation of the context effects, corrected for sampling noise, and the
        F-test's p-value for the hypothesis that all contexts have the same mean.
    """
    values = values[np.isfinite(values).any(1)]
    values = np.where(np.isfinite(values), values, nanmean(values)[:, None])
    context_count, question_count = values.shape
    if context_count < 2 or np.ptp(values) == 0:
        return 0.0, 1.0
    residuals = values - values.mean(0) - values.mean(1, keepdims=True) + values.mean()
    degrees_of_freedom = (context_count - 1) * (question_count - 1)
    noise_variance = np.square(residuals).sum() / degrees_of_freedom / question_count
    context_variance = values.mean(1).var(ddof=1)
    p_value = stats.f.sf(
        context_variance / max(noise_variance, 1e-12), context_count - 1, degrees_of_freedom
    )
    return float(np.sqrt(max(context_variance - noise_variance, 0))), float(p_value)


def _compute_variance_of_mean(values: np.ndarray) -> np.ndarray:
    """Return the sampling variance of each row's mean."""
    deviations = values - nanmean(values)[:, None]
    squares = nanmean(deviations**2)
    with np.errstate(invalid="ignore", divide="ignore"):
        return squares / (np.isfinite(values).sum(1) - 1)


def _compute_t_quantile(values: np.ndarray, confidence_level: float) -> np.ndarray:
    return stats.t.ppf((1 + confidence_level) / 2, np.isfinite(values).sum(1) - 1)
