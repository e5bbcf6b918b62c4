import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

from mapsim.stats.changes import compute_detectable_change, detect_increases


@hypothesis.given(st.integers(0, 30), st.integers(0, 30), st.floats(0.001, 0.2))
def test_one_group_equals_exact_mcnemar_test(gain_count, loss_count, alpha):
    differences = np.array([[1] * gain_count + [-1] * loss_count + [0, np.nan]])
    p_value = stats.binom.sf(gain_count - 1, gain_count + loss_count, 0.5)
    if p_value != pytest.approx(alpha):
        assert detect_increases(differences, alpha)[0] == (p_value <= alpha)


def test_groups_without_discordant_pairs_cost_no_power():
    differences = np.zeros((1000, 64))
    differences[7, :8] = 1
    assert np.flatnonzero(detect_increases(differences, 0.01)).tolist() == [7]


def test_small_graded_shift_is_detected():
    differences = np.random.default_rng(0).normal(0.02, 0.02, (1, 64))
    assert detect_increases(differences, 0.001)[0]


@pytest.mark.parametrize("distribution", ["binary", "rare", "graded"])
def test_family_wise_error_rate_is_at_most_alpha(distribution):
    generator = np.random.default_rng(0)
    scores = generator.random((2, 2000, 20, 32))
    thresholds = {"binary": 0.5, "rare": 0.1}
    scores = scores**3 if distribution == "graded" else 1.0 * (scores < thresholds[distribution])
    assert np.mean([detect_increases(run, 0.05).any() for run in scores[1] - scores[0]]) <= 0.05


@pytest.mark.parametrize(("base_rate", "pair_count"), [(0, 64), (0.1, 32), (0.4, 64), (0.9, 200)])
def test_detectable_change_is_detected_in_95_percent(base_rate, pair_count):
    change = compute_detectable_change(np.array([base_rate]), pair_count, 0.05)
    uniforms = np.random.default_rng(0).random((2, 6000, 1, pair_count, 1))

    def measure_power(size):
        rate = base_rate + (size if base_rate <= 0.5 else -size)
        differences = 1.0 * (uniforms[1] < rate) - (uniforms[0] < base_rate)
        detected = [
            detect_increases(np.sign(rate - base_rate) * run[..., 0], 0.05 / 6)[0]
            for run in differences
        ]
        return np.mean(detected)

    assert measure_power(change) >= 0.94
    assert measure_power(change / 2) < 0.8
