import numpy as np
import pytest
from scipy import stats

from mapsim.errors import MapsimError
from mapsim.stats.reliability import (
    apply_spearman_brown,
    compute_noise_ceiling,
    split_half_reliability,
)


def test_spearman_brown_matches_formula():
    assert apply_spearman_brown(0.6) == pytest.approx(0.75)
    assert np.isnan(apply_spearman_brown(-1.0))


def test_split_half_reliability_equals_reference_loop():
    per_probe = np.random.default_rng(1).normal(size=(30, 7)) + np.linspace(0, 2, 30)[:, None]
    rng = np.random.default_rng(0)
    halves = [np.split(per_probe[:, rng.permutation(7)], [3], axis=1) for _ in range(200)]
    mean = np.mean([stats.spearmanr(a.mean(axis=1), b.mean(axis=1)).statistic for a, b in halves])
    assert split_half_reliability(per_probe) == pytest.approx(2 * mean / (1 + mean))


def test_reliability_equals_signal_variance_fraction():
    rng = np.random.default_rng(0)
    per_probe = rng.normal(size=(2000, 1)) + rng.normal(0, 2, (2000, 12))
    per_probe[:5] = per_probe[5:50, 0] = np.nan
    assert split_half_reliability(per_probe, halvings=20) == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("per_probe", [np.arange(9.0)[:, None], np.ones((9, 4)), np.eye(2)])
def test_reliability_is_nan_for_degenerate_input(per_probe):
    assert np.isnan(split_half_reliability(per_probe))


def test_reliability_rejects_vector():
    with pytest.raises(MapsimError, match=r"per_probe.*\(3,\)"):
        split_half_reliability(np.ones(3))


def test_noise_ceiling_clips_negative_reliability():
    assert compute_noise_ceiling(0.25, 0.64) == pytest.approx(0.4)
    assert compute_noise_ceiling(-0.5, -0.5) == 0
