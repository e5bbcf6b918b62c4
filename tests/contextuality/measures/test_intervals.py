import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from benchmarks.contextual_verdicts import BOUNDARY_MODELS, make_box_model, simulate_experiments
from mapsim.contextuality.measures import (
    EmpiricalModel,
    cycle_measures,
    intervals,
    judge,
    read_models,
)
from mapsim.contextuality.measures.cycles import measure_cycles
from mapsim.contextuality.measures.intervals import (
    BootstrapConfig,
    compute_cbd_bounds,
    resample_vectors,
)
from mapsim.contextuality.measures.judgement import MEASURE_NAMES
from mapsim.errors import MapsimError
from tests.contextuality.measures.dense_reference import make_cycle_contexts
from tests.contextuality.measures.test_judgement import make_noisy_box_table, rng_strategy
from tests.reference import get_reference_path

COUNTS = np.array([[90, 10, 10, 90], [88, 12, 12, 88], [9, 91, 91, 9]])


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr(intervals, "MIN_DRAWS", 400)


def test_counts_give_interval_for_every_measure(few_draws):
    judgement = judge(EmpiricalModel(make_cycle_contexts(3), COUNTS))
    assert (judgement.cf, judgement.sf, judgement.cnt, judgement.cbd) == pytest.approx(
        (0.69, 0, 1.38, True)
    )
    assert (judgement.cnt_low, judgement.cnt_high) == pytest.approx((0.85, 1.52), abs=0.06)
    for name in MEASURE_NAMES:
        low, value, high = (getattr(judgement, name + end) for end in ("_low", "", "_high"))
        assert low <= value < high


@pytest.mark.parametrize(
    ("table", "respondents", "verdicts"),
    [
        (COUNTS * 10, None, (True, True)),
        (COUNTS // 10, None, (None, None)),
        (COUNTS[[0, 1, 1]] * 10, None, (False, False)),
        (COUNTS / 200, 2000, (True, True)),
        (COUNTS / 2, [20, 20, 20], (None, None)),
        ([[2, 0, 0, 0], [0, 0, 0, 2], [2, 0, 0, 0]], None, (None, None)),
    ],
)
def test_verdict_depends_on_sample_size(few_draws, table, respondents, verdicts):
    judgement = judge(EmpiricalModel(make_cycle_contexts(3), table, respondents=respondents))
    assert (judgement.sheaf, judgement.cbd) == verdicts


def test_non_cycle_counts_have_intervals_within_size_limits(few_draws, monkeypatch):
    contexts = [*make_cycle_contexts(3), ["x0", "s"]]
    contextual, noncontextual = (
        EmpiricalModel(contexts, COUNTS[rows]) for rows in ([0, 1, 2, 0], [0, 1, 1, 0])
    )
    judgement = judge(contextual)
    assert 0 < judgement.cnt_low < judgement.cnt < judgement.cnt_high
    assert (judgement.cbd, judge(noncontextual).cbd) == (True, None)
    monkeypatch.setattr(intervals, "MAX_BOOTSTRAP_VARIABLES", 10)
    monkeypatch.setattr(intervals, "MAX_BOOTSTRAP_ENTRIES", 10)
    assert (judge(contextual).cnt_low, judge(contextual).cbd, judge(contextual).sheaf) == (
        None,
        None,
        None,
    )


def test_snow_queen_matches_published_interval():
    path = get_reference_path("contextuality/snow_queen.json")
    published, config = json.loads(path.read_text()), BootstrapConfig(0.9999)
    for name, model in read_models(path).items():
        counts = np.round(np.array(model.table) * model.respondents[:, None])
        model = EmpiricalModel(model.scenario.contexts, counts)
        assert cycle_measures(model).cnt == pytest.approx(published[name]["cnt"], abs=5e-4)
        # The published interval is the percentile interval, which mapsim extends upward.
        vectors = resample_vectors(model, config)
        draws = measure_cycles(model.scenario, vectors[1:])[2]
        percentile_bounds = np.quantile(
            draws, [config.tail_probability, 1 - config.tail_probability]
        )
        assert percentile_bounds == pytest.approx(published[name]["interval_99_99"], abs=0.02)
        low, high = compute_cbd_bounds(model.scenario, vectors, config.tail_probability)["cnt"]
        assert low == pytest.approx(percentile_bounds[0])
        assert percentile_bounds[1] < high < percentile_bounds[1] + 0.04


@pytest.mark.parametrize("respondents", [50, 200, 1000])
def test_boundary_models_have_low_false_positive_rate(few_draws, respondents):
    rates = [simulate_experiments(model, respondents, 60) for model in BOUNDARY_MODELS.values()]
    assert np.mean([rate.contextual for rate in rates]) <= 0.025
    assert np.mean([rate.coverage for rate in rates]) >= 0.93


def test_contextual_model_is_detected(few_draws):
    assert simulate_experiments(make_box_model(4, 0.83), 1000, 20).contextual == 1


def test_rounded_table_is_rescaled():
    model = EmpiricalModel(make_cycle_contexts(2), [[0.3333, 0.1111, 0.2222, 0.3333], [0.25] * 4])
    judgement = judge(model)
    assert (judgement.cf, judgement.sf, judgement.cnt) == pytest.approx((1 / 6, 1 / 6, 1 / 9))
    assert (judgement.sheaf, judgement.cbd) == (False, True)
    assert "rescaled" in model.notes[0]


def test_verdict_within_rounding_error_is_undecided():
    # With 1/3 and 1/6 in place of these decimals, CNT is 0.
    same, other = [0.3334, 0.1666, 0.1667, 0.3333], [0.1666, 0.3334, 0.3333, 0.1667]
    assert judge(EmpiricalModel(make_cycle_contexts(3), [same, same, other])).cbd is None
    assert (
        judge(EmpiricalModel(make_cycle_contexts(3), [same, same, other], exact=True)).cbd
        is not None
    )


@hypothesis.given(rng_strategy, st.integers(2, 4), st.booleans())
def test_rounding_bounds_contain_unrounded_measures(rng, decimals, has_pendant):
    contexts, table = make_cycle_contexts(3), make_noisy_box_table(3, rng)
    if has_pendant:
        contexts, table = [*contexts, ["x0", "s"]], np.vstack([table, rng.dirichlet([1] * 4)])
    unrounded, judgement = (
        judge(EmpiricalModel(contexts, t)) for t in (table, table.round(decimals))
    )
    for name in set(MEASURE_NAMES) - ({"s_odd"} if has_pendant else set()):
        low, high = getattr(judgement, f"{name}_low"), getattr(judgement, f"{name}_high")
        assert low - 1e-9 <= getattr(unrounded, name) <= high + 1e-9
    assert judgement.cbd in (None, unrounded.cbd)
    assert judgement.sheaf in (None, unrounded.sheaf)


@pytest.mark.parametrize(
    "table",
    [
        [[[0.4, 0.1], [0.1, 0.4]], [[0.2, 0.3], [0.3, 0.2]]],
        [0.4, 0.1, 0.1, 0.4, 0.2, 0.3, 0.3, 0.2],
        np.array([[0.4, 0.1, 0.1, 0.4], [0.2, 0.3, 0.3, 0.2]]).reshape(2, 2, 2),
    ],
)
def test_table_accepts_blocks_and_flat_list(table):
    judgement = judge(EmpiricalModel(make_cycle_contexts(2), table))
    assert (judgement.cf, judgement.sf, judgement.cnt, judgement.cbd) == pytest.approx(
        (0.4, 0.4, 0.8, True)
    )


def test_percentages_are_distinguished_from_counts():
    decimal = EmpiricalModel(make_cycle_contexts(2), [[33.3, 33.3, 33.3, 0], [25] * 4])
    assert (decimal.respondents, decimal.error.max() < 0.001) == (None, True)
    integer_table = [[40, 10, 10, 40], [25] * 4]
    assert (
        "If they are percentages" in EmpiricalModel(make_cycle_contexts(2), integer_table).notes[0]
    )
    assert EmpiricalModel(
        make_cycle_contexts(2), integer_table, respondents=20
    ).respondents.tolist() == [20, 20]


@pytest.mark.parametrize(
    ("table", "respondents", "message"),
    [
        (
            [[3, 1, 1, 3], [0] * 4],
            None,
            r"context 2 \(x1, x0\).*'respondents'.*got 0",
        ),
        ([[0.25] * 4] * 2, [5], "'respondents' has 1.*expected 2"),
        ([[0.25] * 4] * 2, "many", "'respondents'.*got many"),
        ([[3, 1, 1, 3]] * 2, 9, "sums to 8"),
    ],
)
def test_invalid_counts_raise_with_value(table, respondents, message):
    with pytest.raises(MapsimError, match=message):
        EmpiricalModel(make_cycle_contexts(2), table, respondents=respondents)
