import math
from itertools import pairwise

import hypothesis
import pytest
from hypothesis import strategies as st

from mapsim.deposon.paths.scattering import (
    ScatteringConfig,
    compute_node_state,
    compute_node_states,
    score_path,
)
from mapsim.deposon.paths.search import find_best_path, search_paths
from mapsim.deposon.paths.settings import VARIANTS, SearchSettings
from tests.deposon.paths import cases, naive
from tests.deposon.paths.cases import DEFAULT, PUBLISHED, build_graph, solve_graph


@hypothesis.given(
    cases.graphs() | st.integers(1, 140).map(cases.build_chain_graph),
    cases.any_rules,
    cases.any_settings,
)
def test_energy_is_conserved_along_paths(graph, rules, settings):
    solution = solve_graph(graph, rules, **settings)
    for passage in solution.passages:
        assert abs(sum(passage.total) - 1) < 1e-12
        incoming_energies = [1, *(entry.transmitted for entry in passage.entries)]
        for energy, entry in zip(incoming_energies, passage.entries, strict=False):
            assert min(entry) >= 0
            assert abs(sum(entry) - energy) < 1e-12
    recorded_dissipation = sum(passage.total.dissipated for passage in solution.passages)
    assert (solution.choices[settings["variant"]].dissipated or 0) == pytest.approx(
        recorded_dissipation
    )


def test_detuning_reduces_reflection():
    # g = 5.2 / (1 + 2²)
    assert compute_node_state(
        "trap", 2, ScatteringConfig("unified", "A", 2)
    ).reflect == pytest.approx(1.04 / 2.04)
    fates = [
        solve_graph(cases.build_chain_graph(1), detuning=detuning).passages[0].fate
        for detuning in (0, 2)
    ]
    assert fates == ["blocked", "transmitted"]
    assert (
        solve_graph(cases.build_chain_graph(1), variant="v2_tunneling").passages[0].fate
        == "tunneling"
    )


@hypothesis.given(cases.graphs(acyclic=True), st.integers(1, 8), st.integers(1, 30))
def test_bounded_search_matches_naive_search_on_dags(graph, width, max_paths):
    assert list(search_paths(graph, SearchSettings(width, max_paths)).paths) == naive.search_paths(
        graph, width, max_paths
    )


@hypothesis.given(cases.graphs(), st.integers(1, 8), st.integers(1, 30))
def test_every_path_is_found_or_has_one_recorded_cut(graph, width, max_paths):
    search_result = search_paths(graph, SearchSettings(width, max_paths))
    pruned_prefixes = {cut.path for cut in search_result.cuts if not cut.refused}
    pruned_prefixes |= {(*cut.path, node) for cut in search_result.cuts for node in cut.refused}
    all_paths = naive.search_paths(graph, 99, math.inf)
    for path in all_paths:
        pruned_count = sum(path[:length] in pruned_prefixes for length in range(1, len(path) + 1))
        assert pruned_count + (path in search_result.paths) == 1
    assert not search_result.is_complete or list(search_result.paths) == all_paths


@hypothesis.given(cases.graphs(), st.booleans())
def test_find_best_path_maximizes_score(graph, normalize):
    states = compute_node_states(graph, ScatteringConfig("unified", "A", 0))
    transmit = {node: state.transmit for node, state in states.items()}
    best = find_best_path(graph, transmit, normalize)
    scores = [
        score_path(path, states, normalize) for path in naive.search_paths(graph, 99, math.inf)
    ]
    assert (score_path(best, states, normalize) if best else 0) == pytest.approx(
        max(scores, default=0)
    )


@pytest.mark.parametrize("profile", "AB")
@pytest.mark.parametrize("steps", [5, 100])
def test_neutral_steps_do_not_dilute_trap(steps, profile):
    true_path = ("start", "sum", "goal")
    trap_path = ["start", "bait", *map(str, range(steps)), "goal"]
    graph = build_graph(
        [*pairwise(trap_path), *pairwise(true_path)], {"bait": "trap", "sum": "operation"}
    )
    choices = solve_graph(graph, profile=profile).choices
    assert {choices[variant].path for variant in VARIANTS} == {true_path}


@pytest.mark.parametrize(
    ("graph", "paths"), [(cases.build_layered_graph(30), 30), (cases.build_complete_graph(100), 0)]
)
def test_search_is_bounded_on_dense_and_cyclic_graphs(graph, paths):
    search_result = solve_graph(graph, PUBLISHED).search
    assert (len(search_result.paths), search_result.is_complete) == (paths, False)
    assert len({cut.path for cut in search_result.cuts}) <= 30 * len(graph.types)


@pytest.mark.parametrize("length", [2, 40])
def test_pruned_true_chain_is_scored_by_default(length):
    decoys = dict.fromkeys("abcdefgh", "trap")
    true_path = ("start", *map(str, range(length)), "goal")
    pairs = [pair for decoy in decoys for pair in pairwise(["start", decoy, "goal"])]
    graph = build_graph([*pairs, *pairwise(true_path)], decoys)
    assert solve_graph(graph).search.cuts == ((("start",), "width", ("0",)),)
    assert solve_graph(graph).choices["unified"].path == true_path
    assert solve_graph(graph, PUBLISHED).choices["unified"].path == ("start", "a", "goal")


@pytest.mark.parametrize(("rules", "expected_node"), [(DEFAULT, "spend"), (PUBLISHED, "DeadEnd")])
def test_keyword_filter_matches_substrings_only_under_published_rules(rules, expected_node):
    pairs = [pair for node in ["DeadEnd", "spend"] for pair in pairwise(["start", node, "goal"])]
    choice = solve_graph(build_graph(pairs), rules).choices["keyword_filter"]
    assert (choice.path[1], choice.tied_count) == (expected_node, 1 if rules is DEFAULT else 2)


def test_tie_breaking_is_uniform_over_seeds():
    graph = cases.build_chain_graph(1)
    winners = [solve_graph(graph, tie_seed=seed).choices["no_deposon"].path for seed in range(200)]
    assert all(30 < winners.count(path) < 70 for path in solve_graph(graph).search.paths)
