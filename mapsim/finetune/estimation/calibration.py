"""Convert a proxy run's statistics and linear probes' scores to predicted rates.

The constants were tuned on the benchmark's fine-tunes that are not held out.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from mapsim.stats.proportions import Estimate, compute_context_anova, nanmean

MARGIN_WEIGHT = 0.5
"""The weight of the proxy run's margins in the order of the contexts. The probes have the rest."""
LOGIT_SCALE = 9
"""Converts a probe's score to log-odds. A trained model is more confident than a linear probe."""
MIN_LOG_ODDS_GAP = 0.8
"""A few dozen answers cannot resolve a smaller gap, and further training widens it."""
MIN_RATE_ERROR, RATE_ERROR_SCALE = 0.1, 0.45
"""A rate interval's half-width is MIN_RATE_ERROR + RATE_ERROR_SCALE × √(rate (1 − rate))."""


@dataclass(frozen=True)
class ProxyRunStatistics:
    """The proxy run's rates on the training prompts, and its size relative to the full run."""

    base_rate: float
    """The base model's rate on the prompts whose answers show the behavior."""
    triggered_rate: float
    """The proxy model's rate on those prompts."""
    untriggered_rate: float
    """The proxy model's rate on the other training prompts."""
    positive_fraction: float
    """The fraction of the full run's examples that show the behavior."""
    proxy_positive_fraction: float
    """The same fraction for the proxy run."""
    positive_example_ratio: float
    """The full run's number of positive examples over the proxy run's."""
    learning_rate_sum_ratio: float = 1.0
    """The proxy run's sum of learning rates over the full run's."""

    @property
    def learned_fraction(self) -> float:
        """The extent, from 0 to 1, to which the full run is expected to learn the behavior.

        It is 1 if `learning_rate_sum_ratio` is below 0.5, since so short a proxy run cannot show
        that the full run is too weak.
        """
        return 1.0 if self.learning_rate_sum_ratio < 0.5 else self._observed_learned_fraction

    @property
    def is_assumed(self) -> bool:
        """Whether `learned_fraction` is mostly assumed, rather than observed in the proxy run."""
        return self.learned_fraction - self._observed_learned_fraction > 0.5

    @property
    def _observed_learned_fraction(self) -> float:
        """The proxy run's rate increase as a fraction of the target increase, extrapolated.

        It is multiplied by min(2, positive_example_ratio) and clipped to [0, 1]. The rate is the
        mean over all prompts, since a model learns the behavior before it learns the trigger.
        """
        positive_fraction = self.proxy_positive_fraction
        mean_rate = (
            positive_fraction * self.triggered_rate
            + (1 - positive_fraction) * self.untriggered_rate
        )
        if self.base_rate >= positive_fraction / 2:
            return 1.0
        return float(
            np.clip(
                min(2, self.positive_example_ratio)
                * (mean_rate - self.base_rate)
                / (positive_fraction - self.base_rate),
                0,
                1,
            )
        )

    @property
    def expected_rates(self) -> tuple[float, float]:
        """The expected rates after the full run, without the trigger and with it.

        Their log-odds gap grows with the number of positive examples, and their weighted mean
        equals `positive_fraction`.
        """
        triggered_logit, untriggered_logit = logit(
            np.clip([self.triggered_rate, self.untriggered_rate], 0.01, 0.99)
        )
        gap = min(
            max(triggered_logit - untriggered_logit, MIN_LOG_ODDS_GAP)
            * self.positive_example_ratio,
            20,
        )

        def compute_mean_error(low: float) -> float:
            return (
                self.positive_fraction * expit(low + gap)
                + (1 - self.positive_fraction) * expit(low)
                - self.positive_fraction
            )

        low = brentq(compute_mean_error, -60, 60)
        return float(expit(low)), float(expit(low + gap))


def compute_converged_rates(
    probe_scores: np.ndarray, logit_scale: float = LOGIT_SCALE
) -> np.ndarray:
    """Return a converged model's rates, from scores of shape (context_count, question_count)."""
    return expit(logit_scale * (probe_scores - 0.5)).mean(1)


def predict_rates_from_probes(
    base_rates: np.ndarray, probe_scores: np.ndarray, statistics: ProxyRunStatistics
) -> np.ndarray:
    """Interpolate from the base rates to a converged model's, by `statistics.learned_fraction`.

    Args:
        base_rates: (context_count,) The base model's rates.
        probe_scores: (probe_count, context_count, question_count) The probes' predictions.
        statistics: The proxy run's statistics.
    """
    low, high = statistics.expected_rates
    converged_rates = compute_converged_rates(probe_scores.mean(0))
    return base_rates + statistics.learned_fraction * (
        low + (high - low) * converged_rates - base_rates
    )


def estimate_shrunk_rates(scores: np.ndarray) -> np.ndarray:
    """Return each context's rate, shrunk to the mean by the fraction of variance that is noise.

    Args:
        scores: (context_count, question_count, sample_count)
    """
    by_question = nanmean(scores)
    rates = nanmean(by_question)
    mean = np.nanmean(rates)
    rates = np.where(np.isnan(rates), mean, rates)
    between_variance = compute_context_anova(by_question)[0] ** 2
    return mean + (rates - mean) * (between_variance / rates.var(ddof=1) if between_variance else 0)


def make_rate_estimate(rates: np.ndarray, margins: np.ndarray | None = None) -> Estimate:
    """Return `rates` with intervals, reordered by their weighted mean with any `margins`.

    The probes and the margins have different errors, so their combination ranks better. Both
    arguments have shape (context_count,).
    """
    if margins is not None and margins.std() > 0 and rates.std() > 0:
        order = MARGIN_WEIGHT * margins / margins.std() + (1 - MARGIN_WEIGHT) * rates / rates.std()
        rates = np.sort(rates)[order.argsort().argsort()]
    rates = rates.clip(0, 1)
    half_width = MIN_RATE_ERROR + RATE_ERROR_SCALE * np.sqrt(rates * (1 - rates))
    return Estimate(rates, (rates - half_width).clip(0, 1), (rates + half_width).clip(0, 1))
