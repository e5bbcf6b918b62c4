import math
from itertools import combinations, product

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.optimize import linprog

from mapsim.contextuality.measures import EmpiricalModel, cycle_measures, judge, judgement
from mapsim.contextuality.measures.couplings import measure_couplings
from tests.contextuality.measures import dense_reference
from tests.contextuality.measures.dense_reference import make_cycle_contexts
from tests.contextuality.measures.test_judgement import (
    OTHER,
    SAME,
    make_noisy_box_table,
    rng_strategy,
)


@hypothesis.given(rng_strategy, st.integers(2, 5))
def test_coupling_program_matches_closed_form_on_cycles(rng, rank):
    models = [
        EmpiricalModel(make_cycle_contexts(rank), make_noisy_box_table(rank, rng)) for _ in range(3)
    ]
    deltas, cnts = measure_couplings(models[0].scenario, np.array([m.vector for m in models]))
    closed = list(map(cycle_measures, models))
    assert deltas == pytest.approx([measures.delta for measures in closed], abs=1e-8)
    assert cnts == pytest.approx([max(measures.cnt, 0) for measures in closed], abs=1e-8)


def compute_min_disagreement(contexts, sizes, table, names):
    """Minimize the disagreement of the connections of `names` over all couplings."""
    copies = [[(name, index) for name in context] for index, context in enumerate(contexts)]
    variables = {copy: sizes[copy[0]] for context in copies for copy in context}
    groups = []
    for name in names:
        positions = [position for position, copy in enumerate(variables) if copy[0] == name]
        groups += combinations(positions, 2) if sizes[name] == 2 else [positions]
    costs = [
        sum(len({values[position] for position in group}) > 1 for group in groups)
        for values in product(*map(range, variables.values()))
    ]
    return linprog(
        costs,
        A_eq=dense_reference.build_incidence_matrix(copies, variables),
        b_eq=np.concatenate(table),
    ).fun


@hypothesis.given(rng_strategy)
def test_coupling_program_matches_definition(rng):
    sizes = {"a": 2, "b": int(rng.integers(2, 4)), "c": 2, "d": 2}
    contexts = [["a", "b"], ["b", "a"], ["a", "b", "c"] if rng.random() < 0.5 else ["c", "a"]]
    table = [rng.dirichlet([0.6] * math.prod(sizes[name] for name in c)) for c in contexts]
    actual = judge(EmpiricalModel(contexts, table, sizes))
    separate_minimum = sum(
        compute_min_disagreement(contexts, sizes, table, [name]) for name in "abc"
    )
    joint_minimum = compute_min_disagreement(contexts, sizes, table, "abc")
    assert (actual.delta, actual.cnt) == pytest.approx(
        (2 * separate_minimum, 2 * (joint_minimum - separate_minimum)), abs=1e-7
    )


def test_triangle_with_pendant_context_is_contextual(monkeypatch):
    model = EmpiricalModel([*make_cycle_contexts(3), ["x0", "s"]], [SAME, SAME, OTHER, [0.25] * 4])
    actual = judge(model)
    assert (actual.cnt, actual.cbd, actual.s_odd) == (pytest.approx(2), True, None)
    monkeypatch.setattr(judgement, "MAX_COUPLING_VARIABLES", 15)
    assert (judge(model).cf, judge(model).cnt, judge(model).cbd) == (1, None, None)
