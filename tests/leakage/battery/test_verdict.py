from dataclasses import replace
from math import nan

import pytest

from mapsim.leakage.battery.verdict import (
    Evidence,
    high_dose_verdict,
    low_dose_reference,
    low_dose_verdict,
)

STRONG = Evidence(n=400, targets=26, rho=0.6, ci=(0.3, 0.8), band=0.5, partial_ci=(0.1, 0.5))


def as_distance(evidence):
    def negate(interval):
        return interval and (-interval[1], -interval[0])

    ci, partial_ci = negate(evidence.ci), negate(evidence.partial_ci)
    return replace(evidence, rho=-evidence.rho, ci=ci, partial_ci=partial_ci, sign=-1)


@pytest.mark.parametrize(
    ("changes", "high", "low"),
    [
        ({}, "confirmed", "replicated"),
        ({"rho": -0.6, "ci": (-0.8, -0.3)}, "reversed", "no_signal"),
        ({"ci": (0.0, 0.8)}, "inconclusive", "replicated"),
        ({"partial_ci": (-0.5, -0.1)}, "suppressed", "killed"),
        ({"partial_ci": (0.0, 0.5)}, "redundant", "inconclusive"),
        ({"band": 0.6}, "inconclusive", "no_signal"),
        ({"band": 0.7, "partial_ci": (-0.1, 0.5)}, "redundant", "no_signal"),
        ({"partial_ci": None}, "inconclusive", "inconclusive"),
        ({"partial_ci": (nan, nan)}, "inconclusive", "inconclusive"),
        ({"rho": nan}, "inconclusive", "inconclusive"),
        ({"ci": (nan, nan), "band": nan}, "inconclusive", "inconclusive"),
        ({"targets": 4, "band": 0.6}, "inconclusive", "inconclusive"),
        ({"n": 9}, "inconclusive", "inconclusive"),
    ],
)
def test_verdict_rules_give_expected_labels(changes, high, low):
    similarity = replace(STRONG, **changes)
    for evidence in (similarity, as_distance(similarity)):
        assert high_dose_verdict(evidence).label == high
        assert low_dose_verdict(evidence).label == low


def test_published_rule_ignores_band():
    assert high_dose_verdict(replace(STRONG, band=0.7), needs_band=False).label == "confirmed"


@pytest.mark.parametrize(("reference", "label"), [(0.35, "killed"), (0.25, "inconclusive")])
def test_interval_below_reference_is_killed(reference, label):
    evidence = replace(STRONG, partial_ci=(-0.1, 0.3))
    assert low_dose_verdict(evidence, reference=reference).label == label


def test_published_low_dose_result_is_no_signal():
    reference = low_dose_reference(0.371296, low_ceiling=0.9739, high_ceiling=0.9879)
    evidence = Evidence(400, 26, 0.2565, (-0.01, 0.49), band=0.3184, partial_ci=(-0.1481, 0.3112))
    assert reference == pytest.approx(0.3660, abs=1e-4)
    assert low_dose_verdict(evidence, reference=reference).label == "no_signal"
