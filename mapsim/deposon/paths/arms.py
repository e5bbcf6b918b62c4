"""Select and grade a path through each problem for every arm (a variant or a control)."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mapsim.deposon.paths import controls
from mapsim.deposon.paths.graph import Graph, NodePath
from mapsim.deposon.paths.problems import Problem
from mapsim.deposon.paths.ranking import BestPaths, Ranking
from mapsim.deposon.paths.scattering import NodeState, Passage
from mapsim.deposon.paths.search import SearchResult
from mapsim.deposon.paths.settings import VARIANTS, PathRules, PathSettings
from mapsim.deposon.values import Answer, is_correct_answer

SHUFFLE_ARMS = tuple(f"shuffle_{seed}" for seed in controls.SHUFFLE_SEEDS)
ARMS = (
    *VARIANTS,
    "chain_alone",
    "keyword_filter",
    "unlabelled",
    *SHUFFLE_ARMS,
    "uniform",
    "no_deposon",
    "equal_weights",
    "equal_weights_no_deposon",
)


class Choice(NamedTuple):
    """The path and the answer that one arm selects for one problem."""

    answer: Answer = None
    correct: bool = False
    tie_fair: float = 0.0
    """The fraction of the top-scoring paths whose answer is correct."""
    path: NodePath | None = None
    tied_count: int = 0
    dissipated: float | None = None
    """Energy dissipated, summed over all paths. None if the arm does not use scattering."""


@dataclass(frozen=True)
class Solution:
    """Every arm's choice for one problem. `states` and `passages` are for `settings.variant`."""

    problem: Problem
    choices: Mapping[str, Choice]
    search: SearchResult
    states: Mapping[str, NodeState]
    passages: Sequence[Passage]


def grade_direct_answer(answer: Answer, gold: float | bool) -> Choice:
    """Return the graded choice of an arm that answers without selecting a path."""
    return Choice(answer, correct := is_correct_answer(answer, gold), float(correct))


def solve(problems: Sequence[Problem], settings: PathSettings, rules: PathRules) -> list[Solution]:
    """Select and grade a path through each problem for every arm.

    Graphs with the same structure are searched and scored only once.

    Args:
        problems: The problems. One without a graph counts as incorrect for every arm.
        settings: The variant, profile, search limits and tie seed.
        rules: The flags that select the default or the published behavior.

    Returns:
        One solution per problem, in the same order.
    """
    rankings: dict[tuple, Ranking] = {}
    solutions = []
    for problem in problems:
        if (graph := problem.graph) is None:
            solutions.append(
                Solution(problem, dict.fromkeys(ARMS, Choice()), SearchResult((), ()), {}, ())
            )
            continue
        if (structure := graph.structure_key) not in rankings:
            rankings[structure] = Ranking(graph, settings, rules)
        seed = settings.tie_seed if rules.fair_ties else None
        solutions.append(_solve_problem(problem, graph, rankings[structure], seed))
    return solutions


def _solve_problem(problem: Problem, graph: Graph, ranking: Ranking, seed: int | None) -> Solution:
    """Grade every arm's best path. If `seed` is None, the first path found wins a tie."""
    shuffled_best_paths = map(
        ranking.rank_with_types, controls.shuffle_node_types(graph, problem.question)
    )
    best_paths_by_arm = ranking.best_paths_by_arm | dict(
        zip(SHUFFLE_ARMS, shuffled_best_paths, strict=True)
    )
    candidates = {path for tied, _ in best_paths_by_arm.values() for path in tied}
    answers = {path: graph.get_answer(path) for path in candidates}
    correct_paths = {path for path in candidates if is_correct_answer(answers[path], problem.gold)}
    tie_break_keys = (
        {}
        if seed is None
        else {path: _compute_tie_break_key(seed, problem.question, path) for path in candidates}
    )

    def choose_path(best_paths: BestPaths) -> Choice:
        tied, dissipated = best_paths
        if not tied:
            return Choice()
        winner = min(tied, key=tie_break_keys.__getitem__) if tie_break_keys else tied[0]
        tie_fair = len(correct_paths.intersection(tied)) / len(tied)
        return Choice(
            answers[winner], winner in correct_paths, tie_fair, winner, len(tied), dissipated
        )

    chain_choice = grade_direct_answer(graph.answers.get(graph.goal), problem.gold)
    choices = {
        arm: chain_choice if arm == "chain_alone" else choose_path(best_paths_by_arm[arm])
        for arm in ARMS
    }
    return Solution(problem, choices, ranking.search, ranking.states, ranking.passages)


def _compute_tie_break_key(seed: int, question: str, path: NodePath) -> bytes:
    """Return a SHA-256 sort key, which unlike an RNG is reproducible in any language."""
    return hashlib.sha256("\n".join([str(seed), question, *path]).encode()).digest()
