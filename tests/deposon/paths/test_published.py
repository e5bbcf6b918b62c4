"""Reproduce the paper's path results, and check how the defaults change them."""

import json
from collections import Counter

import pytest

from mapsim.deposon.paths.arms import solve
from mapsim.deposon.paths.comparison import (
    compare_arms,
    compare_sets,
    compute_accuracy_by_chain_length,
)
from mapsim.deposon.paths.problems import read_problems
from mapsim.deposon.paths.settings import VARIANTS, PathSettings
from mapsim.deposon.paths.synthetic import synthetic_problems
from tests.deposon.paths import naive
from tests.deposon.paths.cases import DEFAULT, PUBLISHED, build_chain_graph, solve_graph
from tests.reference import get_reference_path


def compare_synthetic_sets(rules):
    problems = synthetic_problems(rules)
    return compare_sets(solve(problems, PathSettings(), rules), "unified")


def solve_gsm8k(rules):
    problems = read_problems(get_reference_path("deposon/gsm8k_test_200.jsonl"), rules)
    return solve(problems, PathSettings(profile="B"), rules)


@pytest.fixture(scope="module")
def published():
    return compare_synthetic_sets(PUBLISHED)


def test_trap_set_has_published_trap_counts():
    first_decoys = [
        problem.graph.successors["N1"][0] for problem in synthetic_problems(PUBLISHED)[100:]
    ]
    assert Counter("none" if "WrongOp" in name else name[5:] for name in first_decoys) == {
        "none": 33,
        "surface_subtraction": 17,
        "surface_addition": 14,
        "wrong_order": 16,
        "surface_division": 10,
        "surface_multiplication": 10,
    }


@pytest.mark.parametrize(
    ("arm", "correct", "dissipation"),
    [
        ("unified", [100, 100], [0.347, 0.358]),
        ("v1_blocking", [100, 100], [0, 0]),
        ("v2_tunneling", [100, 84], [3.625, 3.628]),
    ],
)
def test_accuracy_and_dissipation_match_paper(published, arm, correct, dissipation):
    arm_results = [published[name].arms[arm] for name in ["simple", "trap"]]
    assert [result.correct for result in arm_results] == correct
    assert [result.dissipation for result in arm_results] == pytest.approx(dissipation, abs=5e-4)


def test_baselines_fail_only_due_to_search_order(published):
    for result in published.values():
        assert result.arms["no_deposon"].correct == result.arms["uniform"].correct == 0
    assert published["simple"].arms["equal_weights_no_deposon"].correct == 100
    for result in compare_synthetic_sets(DEFAULT).values():
        baseline = result.arms["no_deposon"]
        assert baseline.tie_fair == 0.25
        assert 15 < baseline.correct == result.arms["equal_weights_no_deposon"].correct < 35
        assert (result.arms["v2_tunneling"].correct, result.arms["unlabelled"].correct) == (100, 0)


def test_arms_are_paired_with_selected_variant(published):
    arms = published["trap"].arms
    v2, keyword_filter = arms["v2_tunneling"], arms["keyword_filter"]
    assert (v2.wins, v2.losses, v2.significant) == (0, 16, True)
    assert v2.p == pytest.approx(2 / 2**16)
    assert v2.ci[0] < -0.16 < v2.ci[1] < 0
    assert (keyword_filter.p, keyword_filter.significant) == (1, False)


@pytest.mark.parametrize(
    ("variant", "profile", "first_loss"),
    [
        ("unified", "A", 5),
        ("unified", "B", 10),
        ("v1_blocking", "B", 13),
        ("high_couple", "B", 6),
        ("v2_tunneling", "B", 2),
    ],
)
def test_long_chain_loses_only_under_published_rules(variant, profile, first_loss):
    def is_correct(length, rules):
        return (
            solve_graph(build_chain_graph(length), rules, length + 1, profile=profile)
            .choices[variant]
            .correct
        )

    assert [is_correct(first_loss - 1, PUBLISHED), is_correct(first_loss, PUBLISHED)] == [
        True,
        False,
    ]
    assert all(is_correct(length, DEFAULT) for length in [1, first_loss, 14, 140])


def test_paths_and_answers_match_published_examples():
    file = get_reference_path("deposon/decompositions.json")
    cases = json.loads(file.read_text(encoding="utf-8"))["cases"]
    solutions = solve(read_problems(file, PUBLISHED), PathSettings(profile="A"), PUBLISHED)
    for case, solution in zip(cases, solutions, strict=True):
        assert list(map(list, solution.search.paths)) == case["published_paths"]
        for arm, answer in case["published_answers"].items():
            assert solution.choices[arm].answer == answer


def test_gsm8k_variants_match_chain_accuracy_by_default():
    solutions = solve_gsm8k(DEFAULT)
    result = compare_arms(solutions, "unified")
    assert (result.n, result.unusable, result.arms["unified"].correct) == (200, 4, 182)
    assert not result.flags  # Every DAG gives what its last step states.
    graphs = [solution.problem.graph for solution in solutions if solution.problem.graph]
    assert None not in [graph.answers.get("Trap_Order", 0) for graph in graphs]
    for row in compute_accuracy_by_chain_length(solutions).values():
        assert {row[variant] for variant in VARIANTS} == {row["chain_alone"]}


def test_gsm8k_arms_match_naive_implementation():
    solutions = solve_gsm8k(PUBLISHED)
    assert compare_arms(solutions, "unified").arms["unified"].correct == 69
    for solution in (solution for solution in solutions if solution.problem.graph):
        for arm, (path, dissipated) in naive.evaluate_arms(solution.problem, "B").items():
            assert solution.choices[arm].path == path
            assert solution.choices[arm].dissipated == pytest.approx(dissipated)
