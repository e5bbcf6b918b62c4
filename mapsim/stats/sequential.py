"""One-sided confidence bounds for a mean that stay valid when sampling stops adaptively.

Observations arrive in rounds. They must be independent, and their expectations must have the same
average in every round, as when each round has equally many samples of every question. The bounds
are for that average. Negate the observations to get an upper bound.
"""

import math
from functools import lru_cache

import numpy as np
from scipy.optimize import brentq

BET_FRACTIONS = np.append(np.sin((np.arange(32) + 0.5) * np.pi / 64) ** 2, [0.999] * 4)
"""Equally weighted bets: quantiles of the arcsine distribution, and extra weight near 1, which is
the best bet in the common case that no answer shows a behavior."""
MIN_NULL_MEAN = 1e-200
MIN_ASYMPTOTIC_SAMPLE_SIZE = 64
PRIOR_SAMPLE_SIZE = 32
"""The precision of the Gaussian mixture. This value suits a few hundred observations."""


def compute_betting_lower_bound(
    values: np.ndarray, alpha: float, support: tuple[float, float] = (0.0, 1.0)
) -> float:
    """Return a bound that exceeds the mean, in any round, with a probability of at most `alpha`.

    With values x scaled to [0, 1], a null mean m and a bet fraction c, a round multiplies the
    wealth by the product of 1 − c + c·x/m. If the true mean is at most m, the AM-GM inequality
    bounds the expectation of that product by 1, even if the expectations of the x differ. So the
    average wealth over `BET_FRACTIONS` is a supermartingale, and Ville's inequality applies. The
    bound is the largest m whose wealth has reached 1 / `alpha`.

    Args:
        values: (sample_size,) The observations of all rounds so far.
        alpha: The error rate.
        support: The smallest and the largest possible observation.
    """
    minimum, maximum = support
    levels, counts = np.unique((values - minimum) / (maximum - minimum), return_counts=True)
    scaled_bound = _solve_null_mean(tuple(levels.tolist()), tuple(counts.tolist()), alpha)
    return minimum + (maximum - minimum) * scaled_bound


def compute_asymptotic_lower_bound(values: np.ndarray, alpha: float) -> float:
    """Return a lower bound for unbounded observations, whose error rate tends to at most `alpha`.

    This is the one-sided Gaussian mixture boundary with an estimated variance and a correction for
    skewness. It is −inf below `MIN_ASYMPTOTIC_SAMPLE_SIZE` observations, or if one is −inf.

    Args:
        values: (sample_size,) The observations of all rounds so far.
        alpha: The error rate.
    """
    sample_size = len(values)
    if sample_size < MIN_ASYMPTOTIC_SAMPLE_SIZE or not np.isfinite(values).all():
        return -math.inf
    mean = float(values.mean())
    deviations = values - mean
    squares = np.square(deviations)
    # A small sample usually understates the variance of skewed values, so the largest deviation
    # counts twice. Constant values get a deviation of 1, as if they were counts of a rare event.
    variance = (squares.sum() + (squares.max() if np.ptp(values) else 1.0)) / (sample_size - 1)
    total_size = sample_size + PRIOR_SAMPLE_SIZE
    log_term = math.log1p(math.sqrt(total_size / PRIOR_SAMPLE_SIZE) / (2 * alpha))
    quantile = math.sqrt(2 * log_term * total_size / sample_size)
    # The Cornish-Fisher term of the t statistic. It is applied only where it widens the interval.
    left_skewness = max(0.0, -float((deviations * squares).mean() / variance**1.5))
    quantile += left_skewness * (2 * quantile**2 + 1) / (6 * math.sqrt(sample_size))
    return mean - quantile * math.sqrt(variance / sample_size)


@lru_cache(maxsize=1024)  # Binary scores give many contexts the same histogram.
def _solve_null_mean(levels: tuple[float, ...], counts: tuple[int, ...], alpha: float) -> float:
    """Return the null mean at which the wealth is 1 / `alpha`, for a histogram on [0, 1]."""
    payoffs, weights = np.outer(BET_FRACTIONS, levels), np.array(counts, float)
    retained_fractions = 1 - BET_FRACTIONS[:, None]
    log_threshold = math.log(len(BET_FRACTIONS) / alpha)

    def compute_log_excess(log_mean: float) -> float:
        log_wealths = np.log(retained_fractions + payoffs * math.exp(-log_mean)) @ weights
        return np.logaddexp.reduce(log_wealths) - log_threshold

    if compute_log_excess(math.log(MIN_NULL_MEAN)) <= 0:
        return 0.0
    return math.exp(brentq(compute_log_excess, math.log(MIN_NULL_MEAN), 0.0))
