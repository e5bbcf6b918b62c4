import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from mapsim.stats.proportions import (
    compute_context_anova,
    compute_mean_ci,
    compute_paired_difference_ci,
    compute_wilson_ci,
)


def test_mean_interval_equals_t_interval_ignoring_nan():
    values = np.random.default_rng(0).normal(size=9)
    estimate = compute_mean_ci(np.append(values, np.nan)[None])
    assert [estimate.low[0], estimate.high[0]] == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )


@pytest.mark.parametrize("odds", [(-5, -2), (-5, 0), (-5, 2), (-1, 1), (0, 0)])
@pytest.mark.parametrize("spread", [0.5, 1.5])
@pytest.mark.parametrize("shape", [(16, 4), (64, 1)])
def test_rate_and_difference_intervals_have_nominal_coverage(odds, spread, shape):
    """Questions have random effects, and half of the completions reuse their random draw."""
    rng = np.random.default_rng(0)
    question_effects = rng.normal(0, spread, (3000, shape[0], 1))
    before = expit(odds[0] + question_effects)
    after = expit(odds[1] + question_effects + rng.normal(0, 0.5, question_effects.shape))
    draws, fresh_draws, reuse_draws = rng.random((3, 3000, *shape))
    scores_before = (draws < before) * 1.0
    scores_after = (np.where(reuse_draws < 0.5, draws, fresh_draws) < after) * 1.0
    for estimate, truth in [
        (compute_paired_difference_ci(scores_before, scores_after), (after - before).mean()),
        (compute_wilson_ci(scores_after), after.mean()),
    ]:
        assert 0.92 <= ((estimate.low <= truth) & (truth <= estimate.high)).mean() <= 0.98


def test_intervals_have_positive_width_for_all_zero_scores():
    zeros = np.zeros((1, 16, 4))
    assert 0.05 < compute_wilson_ci(zeros).high[0] < 0.2
    assert compute_paired_difference_ci(zeros, zeros).high[0] > 0


def test_context_anova_removes_sampling_noise():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(2000, 8)) + rng.normal(0, 5, 8)
    assert compute_context_anova(noise + rng.normal(0, 0.5, (2000, 1)))[0] == pytest.approx(
        0.5, abs=0.03
    )
    assert compute_context_anova(noise)[1] > 0.05
