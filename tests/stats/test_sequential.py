"""The sequential bounds, against a reference implementation and by exact enumeration."""

import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from scipy import stats

from mapsim.stats.sequential import (
    BET_FRACTIONS,
    MIN_ASYMPTOTIC_SAMPLE_SIZE,
    compute_asymptotic_lower_bound,
    compute_betting_lower_bound,
)

ROUND_TOTALS = (16, 80, 160, 320, 512)


def compute_reference_wealth(values, null_mean):
    return np.mean([math.prod(1 - c + c * x / null_mean for x in values) for c in BET_FRACTIONS])


@hypothesis.settings(max_examples=40, deadline=None, derandomize=True)
@hypothesis.given(
    strategies.lists(strategies.sampled_from([0, 0.25, 0.7, 1]), min_size=1, max_size=40),
    strategies.sampled_from([0.05, 0.001]),
)
def test_betting_bound_is_where_reference_wealth_reaches_threshold(values, alpha):
    bound = compute_betting_lower_bound(np.array(values, float), alpha)
    if any(values):
        assert 0 < bound < np.mean(values)
        assert compute_reference_wealth(values, bound) == pytest.approx(1 / alpha)
    else:
        assert bound == 0


def test_betting_bound_scales_with_support():
    values = np.array([0, 1, 1, 0.5] * 10)
    expected = 2 * compute_betting_lower_bound(values, 0.05) - 1
    assert compute_betting_lower_bound(2 * values - 1, 0.05, (-1, 1)) == pytest.approx(expected)


def test_one_event_in_large_sample_excludes_zero():
    assert compute_betting_lower_bound(np.arange(100_000) == 0, 1e-6) > 0


@pytest.mark.parametrize("rates", [(0.05, 0.05), (0.5, 0.5), (0.95, 0.95), (0, 0.6), (0.8, 1)])
def test_exact_probability_of_ever_exceeding_mean_is_below_alpha(rates):
    """Half of the observations have each rate. The count's distribution is propagated exactly."""
    probabilities, error_probability = np.ones(1), 0.0
    for total in ROUND_TOTALS:
        half_size = (total - len(probabilities) + 1) // 2
        for rate in rates:
            pmf = stats.binom.pmf(np.arange(half_size + 1), half_size, rate)
            probabilities = np.convolve(probabilities, pmf)
        bounds = [compute_betting_lower_bound(np.arange(total) < k, 0.05) for k in range(total + 1)]
        is_error = np.array(bounds) > np.mean(rates)
        error_probability += probabilities[is_error].sum()
        probabilities[is_error] = 0
    assert 0 < error_probability <= 0.05


@pytest.mark.parametrize(
    ("sign", "sigma", "max_error_rate"), [(1, 1, 0.05), (-1, 1, 0.05), (-1, 1.5, 0.09)]
)
def test_asymptotic_bound_has_documented_error_rate_on_skewed_values(sign, sigma, max_error_rate):
    samples = sign * np.random.default_rng(0).lognormal(-(sigma**2) / 2, sigma, (2000, 512))
    bounds = [[compute_asymptotic_lower_bound(s[:n], 0.05) for n in ROUND_TOTALS] for s in samples]
    assert (np.max(bounds, axis=1) > sign).mean() <= max_error_rate
    assert np.median(np.array(bounds)[:, -1]) > sign - 0.3 * sigma**2


def test_asymptotic_bound_needs_enough_finite_values():
    values = np.arange(MIN_ASYMPTOTIC_SAMPLE_SIZE, dtype=float)
    assert compute_asymptotic_lower_bound(values, 0.05) > 0
    assert compute_asymptotic_lower_bound(values[1:], 0.05) == -math.inf
    assert compute_asymptotic_lower_bound(np.append(values, -np.inf), 0.05) == -math.inf


def test_constant_values_leave_room_for_rare_event():
    assert -0.05 < compute_asymptotic_lower_bound(np.zeros(80), 0.05) < -0.03
