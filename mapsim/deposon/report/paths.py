"""The HTML report of stage=paths: each arm's accuracy, and how to interpret it."""

from collections.abc import Mapping, Sequence
from functools import partial

import pandas as pd

from mapsim.deposon.paths.arms import Solution
from mapsim.deposon.paths.comparison import SetResult
from mapsim.deposon.report.paths_figures import draw_accuracy, draw_accuracy_by_length
from mapsim.deposon.values import format_answer
from mapsim.report.content import Block, Figure, Section, Table
from mapsim.report.prose import format_count

INTERPRETATION_NOTE = (
    "Scattering does not find the decoys: whoever builds the graph labels them as traps. So "
    "accuracy measures the decomposition, and whether the score obeys the labels."
)
CONTROLS_NOTE = (
    "chain_alone takes the true chain's answer without any search. keyword_filter drops paths with "
    "a node named trap, dead, end, impossible, guess or wrong. unlabelled gives each decoy the "
    "type of a true link; it can fall below chance, since a decoy has fewer edges and so transmits "
    "more. The shuffles permute the node types. uniform gives all nodes one state, and "
    "no_deposon all paths one score. equal_weights sets every edge to 0.7, which changes only the "
    "order of the search."
)


def format_summary(set_results: Mapping[str, SetResult], variant: str) -> list[str]:
    lines = []
    for name, result in set_results.items():
        arms = [variant, "chain_of_thought", "keyword_filter", "unlabelled", "no_deposon"]
        accuracies = [
            f"{arm} {result.arms[arm].accuracy:.1%}" for arm in arms if arm in result.arms
        ]
        lines.append(f"{name}, {format_count(result.n, 'problem')}: {', '.join(accuracies)}.")
    return lines


def format_warnings(set_results: Mapping[str, SetResult]) -> list[str]:
    lines = []
    for name, result in set_results.items():
        counts = {
            "there is no usable decomposition, which counts as wrong": result.unusable,
            "the search was truncated, and may have missed the best path": result.cut_short,
            **result.flags,
        }
        lines += [
            f"{name}: in {problem_count:,} of {result.n:,}, {reason}."
            for reason, problem_count in counts.items()
            if problem_count
        ]
    return lines


def build_accuracy_section(set_results: Mapping[str, SetResult], variant: str) -> Section:
    rows = [
        {
            "set": name,
            "arm": arm,
            **vars(arm_result),
            "ci_low": arm_result.ci[0],
            "ci_high": arm_result.ci[1],
        }
        for name, result in set_results.items()
        for arm, arm_result in result.arms.items()
    ]
    caption = (
        f"Each arm against {variant}. tie_fair is the accuracy expected with random "
        "ties; dissipation the mean over problems. wins and losses count the problems that only "
        "one of the two gets right, p is McNemar's exact test, significant is after Holm's "
        "correction, and the interval is Newcombe's, for the difference in accuracy."
    )
    shuffles = [
        f"{name} {result.shuffle_mean:.1%} ± {result.shuffle_sd:.1%}"
        for name, result in set_results.items()
    ]
    blocks: list[Block] = [
        Figure("accuracy", "Accuracy of every arm.", partial(draw_accuracy, set_results, variant)),
        f"{CONTROLS_NOTE} Mean and standard deviation of the shuffles: {'; '.join(shuffles)}.",
        Table("arms", caption, pd.DataFrame(rows).drop(columns="ci")),
    ]
    return Section("Accuracy", blocks)


def build_length_section(
    accuracy_by_length: Mapping[int, Mapping[str, float]], variant: str
) -> Section:
    if not accuracy_by_length:
        return Section("Chain length", [])
    frame = pd.DataFrame(
        [{"chain_length": length, **row} for length, row in accuracy_by_length.items()]
    )
    preferred_arms = ["chain_alone", variant, "v2_tunneling", "no_deposon", "chain_of_thought"]
    arms = [arm for arm in dict.fromkeys(preferred_arms) if arm in frame]
    caption = "Where a variant falls below chain_alone, a correct chain lost to a decoy."
    figure = Figure(
        "chain_length", caption, partial(draw_accuracy_by_length, accuracy_by_length, arms)
    )
    caption = "Accuracy by the length of the true chain, over the problems that have a graph."
    table = Table("chain_length", caption, frame)
    return Section("Chain length", [figure, table] if len(accuracy_by_length) > 2 else [table])


def build_problems_section(solutions: Sequence[Solution], variant: str) -> Section:
    def build_row(number: int, solution: Solution) -> dict[str, object]:
        problem, choice = solution.problem, solution.choices[variant]
        return {
            "problem": number,
            "set": problem.set_name,
            "question": problem.question,
            "gold": format_answer(problem.gold),
            "answer": format_answer(choice.answer),
            "correct": choice.correct,
            "winner": " ".join(choice.path or ()),
            "notes": "; ".join(problem.graph.flags)
            if problem.graph
            else problem.missing_graph_reason,
        }

    numbered_solutions = list(enumerate(solutions, start=1))
    frame = pd.DataFrame([build_row(*pair) for pair in numbered_solutions]).sort_values(
        "correct", kind="stable"
    )
    caption = f"What {variant} answered, the wrong answers first. show=NUMBER draws a problem."
    return Section("Problems", [Table("problems", caption, frame)])
