import json
import math

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from mapsim.contextuality.measures import (
    EmpiricalModel,
    cycle_measures,
    fractions,
    judge,
    judge_each,
    judge_many,
    read_models,
)
from mapsim.errors import MapsimError
from tests.contextuality.measures import dense_reference
from tests.contextuality.measures.dense_reference import make_cycle_contexts
from tests.reference import get_reference_path

SAME, OTHER = np.array([0.5, 0, 0, 0.5]), np.array([0, 0.5, 0.5, 0])
rng_strategy = st.integers(0, 10_000).map(np.random.default_rng)


def make_box_table(rank):
    return np.array([SAME] * (rank - 1) + [OTHER])


def make_noisy_box_table(rank, rng):
    """Return a signalling table that is contextual with probability about one half."""
    noise = rng.random() * 2 / rank
    return (1 - noise) * make_box_table(rank) + noise * rng.dirichlet([0.5] * 4, rank)


def test_textbook_models_match_reference_values():
    path = get_reference_path("contextuality/textbook_models.json")
    models, expected = read_models(path), json.loads(path.read_text())
    assert len(models) == 12
    for values, judgement in zip(expected.values(), judge_each(list(models.values())), strict=True):
        for key in values.keys() & {"CF", "SF", "s_odd", "Delta", "CNT"}:
            assert getattr(judgement, key.lower()) == pytest.approx(values.get(key), abs=1e-6)
        assert judgement.sheaf == (values["CF"] > 0 and values["SF"] == 0)
        assert judgement.cbd == (values.get("CNT", values["CF"]) > 0)


def test_tsirelson_bound_matches_analytic_values():
    judgement = judge(
        EmpiricalModel(
            make_cycle_contexts(4), make_box_table(4) / math.sqrt(2) + (1 - 1 / math.sqrt(2)) / 4
        )
    )
    assert (judgement.cf, judgement.sf, judgement.s_odd) == pytest.approx(
        (2**0.5 - 1, 0, 8**0.5), abs=1e-9
    )
    assert judgement.sheaf is judgement.cbd is True


@hypothesis.given(rng_strategy)
def test_fractions_match_reference_in_random_scenarios(rng):
    sizes = {name: int(rng.integers(1, 4)) for name in "abcde"}
    contexts = [
        rng.permutation(list(sizes))[: rng.integers(1, 4)].tolist()
        for _ in range(rng.integers(1, 6))
    ]
    table = [rng.dirichlet([2] * math.prod(sizes[name] for name in c)) for c in contexts]
    judgement = judge(EmpiricalModel(contexts, table, sizes))
    program = dense_reference.build_incidence_matrix(contexts, sizes), np.concatenate(table)
    assert judgement.cf == pytest.approx(
        dense_reference.compute_contextual_fraction(*program), abs=1e-7
    )
    assert judgement.sf == pytest.approx(
        dense_reference.compute_signalling_fraction(*program), abs=1e-7
    )


@hypothesis.given(rng_strategy, st.integers(2, 5))
def test_cycle_measures_match_reference_in_any_order(rng, rank):
    contexts, table = make_cycle_contexts(rank), make_noisy_box_table(rank, rng)
    for index in np.flatnonzero(rng.random(rank) < 0.5):
        contexts[index], table[index] = contexts[index][::-1], table[index, [0, 2, 1, 3]]
    order = rng.permutation(rank)
    contexts, table = [contexts[index] for index in order], table[order]
    judgement = judge(EmpiricalModel(contexts, table))
    mismatch = dense_reference.compute_min_mismatch(contexts, table)
    assert (judgement.delta + max(judgement.cnt, 0)) / 2 == pytest.approx(mismatch, abs=1e-7)
    assert judgement.cbd == (mismatch > judgement.delta / 2 + 1e-7)
    program = (
        dense_reference.build_incidence_matrix(contexts, {f"x{i}": 2 for i in range(rank)}),
        table.ravel(),
    )
    assert judgement.cf == pytest.approx(
        dense_reference.compute_contextual_fraction(*program), abs=1e-7
    )
    assert judgement.sf == pytest.approx(
        dense_reference.compute_signalling_fraction(*program), abs=1e-7
    )


@pytest.mark.parametrize(
    ("contexts", "outcomes"),
    [
        ([[1, 2], [2, 3]], 2),
        ([[1, 2], [2, 1], [3, 4], [4, 3]], 2),
        ([[1, 2], [2, 3], [3, 1], [1, 2]], 2),
        (make_cycle_contexts(3), 3),
    ],
)
def test_non_cycle_has_no_closed_form(contexts, outcomes):
    model = EmpiricalModel(contexts, np.full((len(contexts), outcomes**2), outcomes**-2), outcomes)
    assert (judge(model).s_odd, judge(model).cnt, judge(model).cbd) == (None, 0, False)
    with pytest.raises(MapsimError, match="not a cycle"):
        cycle_measures(model)


@pytest.mark.parametrize("rank", [19, 200, 2000])
def test_long_cycle_exceeds_limit_but_has_closed_form(rank):
    model = EmpiricalModel(make_cycle_contexts(rank), make_box_table(rank))
    with pytest.raises(MapsimError, match=r"too large to solve.*cycle_measures"):
        judge(model)
    assert vars(cycle_measures(model)) == {"s_odd": rank, "delta": 0, "cnt": 2, "cbd": True}


def test_judge_many_matches_judge(monkeypatch):
    monkeypatch.setattr(fractions, "BATCH_ENTRIES", 200)
    rng = np.random.default_rng(0)
    tables = np.array([make_noisy_box_table(3, rng) for _ in range(30)])
    batch = judge_many(make_cycle_contexts(3), tables)
    assert 0 < batch.sheaf.sum() < batch.cbd.sum() < len(batch) == 30
    for index, table in enumerate(tables):
        assert vars(batch[index]) == pytest.approx(
            vars(judge(EmpiricalModel(make_cycle_contexts(3), table)))
        )
    assert len(judge_many(make_cycle_contexts(3), tables[:0])) == 0


@pytest.mark.parametrize("rank", [2, 3, 4, 5])
def test_rounded_boundary_models_are_not_contextual(rank):
    rng = np.random.default_rng(rank)
    matrix = dense_reference.build_incidence_matrix(
        make_cycle_contexts(rank), {f"x{i}": 2 for i in range(rank)}
    )
    # Mixtures of assignments that violate exactly one of the box's constraints have CNT = 0.
    face = matrix[:, (make_box_table(rank).ravel() > 0) @ matrix == rank - 1]
    tables = (rng.dirichlet([0.2] * face.shape[1], 200) @ face.T).reshape(200, rank, 4)
    judgements = judge_many(make_cycle_contexts(rank), tables.round(10))
    assert np.abs(judgements.cnt).max() < 1e-8
    assert not judgements.sheaf.any()
    assert not judgements.cbd.any()


def test_signalling_near_solver_tolerance_is_not_contextual():
    signalling = np.logspace(-13, -5, 400)[:, None, None]
    tables = (1 - signalling) * np.eye(4)[[0, 0, 0]] + signalling * np.eye(4)[[3, 0, 0]]
    judgements = judge_many(make_cycle_contexts(3), tables)
    assert judgements.sf == pytest.approx(signalling.ravel(), abs=1e-9)
    assert not judgements.sheaf.any()


def test_small_contextual_fraction_is_detected():
    judgement = judge(
        EmpiricalModel(
            make_cycle_contexts(4), (0.5 + 1e-6) * make_box_table(4) + (0.5 - 1e-6) / 4, exact=True
        )
    )
    assert judgement.cf == pytest.approx(2e-6, abs=1e-9)
    assert judgement.sheaf is judgement.cbd is True


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.5, 0.4, 0, 0], "sums to 0.9,"),
        ([0.3333, 0.1111, 0.2322, 0.3333], "1.0099, expected 1"),
        ([[0.5, 0.5]], r"shape \(1, 2\), expected \(2, 2\)"),
        ([1.5, -0.5, 0, 0], "contains -0.5"),
        ([1, math.nan, 0, 0], "contains nan"),
        ([1, math.inf, 0, 0], "sums to inf"),
        ([10**400, 0, 0, 0], "overflows"),
        ([0.5, 0.5], "4 joint outcomes, but its row has 2"),
        ([1, None, 0, 0], "None in its row is not a number"),
        (1, "must be a list"),
    ],
)
def test_invalid_row_raises_with_context(row, message):
    with pytest.raises(MapsimError, match=rf"context 2 \(x1, x2\).*{message}"):
        EmpiricalModel(make_cycle_contexts(3), [SAME, row, OTHER])


def test_judge_many_reports_invalid_table_index():
    tables = np.array([make_box_table(3)] * 5)
    tables[3, 2] *= 2
    with pytest.raises(MapsimError, match=r"tables\[3\], context 3 \(x2, x0\)"):
        judge_many(make_cycle_contexts(3), tables)
