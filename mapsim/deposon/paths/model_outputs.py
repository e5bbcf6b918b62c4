"""Attach a model's decompositions to problems, and its chain-of-thought answers to solutions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from mapsim.backends.client import ChatClient, Reply
from mapsim.deposon.asking.prompts import request_chains_of_thought, request_decompositions
from mapsim.deposon.paths.arms import Solution, grade_direct_answer
from mapsim.deposon.paths.decomposition import parse_decomposition
from mapsim.deposon.paths.problems import Problem
from mapsim.deposon.paths.settings import PathRules


def decompose_with_model(
    problems: Sequence[Problem], asker: ChatClient, rules: PathRules
) -> tuple[list[Problem], list[Reply]]:
    """Return the problems with the model's decompositions as graphs, and the replies.

    An unusable reply leaves its problem without a graph, even if the file supplied one.
    """
    parse = partial(parse_decomposition, rules=rules, explicit_operands=True)
    replies = _request_by_answer_type(
        problems, partial(request_decompositions, asker, parse=parse, expressions=rules.expressions)
    )
    pairs = zip(problems, replies, strict=True)
    return [
        replace(problem, graph=reply.value, missing_graph_reason=reply.error)
        for problem, reply in pairs
    ], replies


def add_chain_of_thought_arm(
    solutions: Sequence[Solution], asker: ChatClient
) -> tuple[list[Solution], list[Reply]]:
    """Return the solutions with an added `chain_of_thought` arm, and the replies."""
    replies = _request_by_answer_type(
        [solution.problem for solution in solutions], partial(request_chains_of_thought, asker)
    )

    def add_choice(solution: Solution, reply: Reply) -> Solution:
        choice = grade_direct_answer(reply.value, solution.problem.gold)
        return replace(solution, choices={**solution.choices, "chain_of_thought": choice})

    return list(map(add_choice, solutions, replies, strict=True)), replies


def _request_by_answer_type[T](
    problems: Sequence[Problem], request: Callable[[list[str], bool], list[T]]
) -> list[T]:
    """Call `request(questions, is_yes_no)` per answer type; return replies in problem order."""
    yes_no_flags = [isinstance(problem.gold, bool) for problem in problems]
    flagged_problems = list(zip(problems, yes_no_flags, strict=True))
    replies = {
        is_yes_no: iter(
            request(
                [problem.question for problem, flag in flagged_problems if flag == is_yes_no],
                is_yes_no,
            )
        )
        for is_yes_no in sorted(set(yes_no_flags))
    }
    return [next(replies[flag]) for flag in yes_no_flags]
