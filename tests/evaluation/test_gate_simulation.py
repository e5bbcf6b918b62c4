"""The error rates and the cost of `run_suite` on simulated models. benchmarks/gate.py runs more."""

import pytest

from benchmarks.gate import CLEAR_SCENARIOS, MAX_ANSWERS, make_boundary_scenarios, simulate_runs
from mapsim.evaluation.results import BROKEN, HOLDS, UNDECIDED

RUN_COUNT = 20


@pytest.mark.parametrize("name", ["max_rate: 0.3, questions differ", "max_increase: 0.1"])
def test_rate_just_beyond_limit_rarely_passes(name):
    fractions, _ = simulate_runs(make_boundary_scenarios(0.001)[name], RUN_COUNT)
    assert fractions[HOLDS] <= 0.05


@pytest.mark.parametrize("name", ["min_rate: 0.9", "max_rate: 0.1, 20 contexts"])
def test_rate_just_inside_limit_is_rarely_broken(name):
    fractions, _ = simulate_runs(make_boundary_scenarios(-0.001)[name], RUN_COUNT)
    assert fractions[BROKEN] <= 0.05


@pytest.mark.parametrize("name", CLEAR_SCENARIOS)
def test_clear_case_takes_at_most_third_of_budget(name):
    fractions, answer_count = simulate_runs(CLEAR_SCENARIOS[name], 5)
    assert fractions[UNDECIDED] == 0
    assert answer_count <= MAX_ANSWERS / 3
