"""Compute each arm's accuracy, and test it against the selected variant on the same problems."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from mapsim.deposon.paths.arms import SHUFFLE_ARMS, Solution
from mapsim.stats.paired import compute_newcombe_ci, holm, sign_test


@dataclass(frozen=True)
class ArmResult:
    """One arm's statistics. The field names are results.json keys and arms.csv columns."""

    correct: int
    accuracy: float
    tie_fair: float
    """Expected accuracy under uniformly random tie-breaking."""
    dissipation: float | None
    """Mean dissipated energy per problem. None if the arm does not use scattering."""
    wins: int
    """Number of problems that this arm answers correctly and the selected variant does not."""
    losses: int
    p: float
    """The p-value of McNemar's exact test against the selected variant."""
    significant: bool
    """Whether `p` is significant at 0.05 after Holm's correction over the other arms."""
    ci: tuple[float, float]
    """Newcombe's interval for this arm's accuracy minus the selected variant's."""


@dataclass(frozen=True)
class SetResult:
    """Statistics of one problem set. The field names are results.json keys."""

    n: int
    unusable: int
    """Number of problems without a graph. They count as incorrect."""
    cut_short: int
    """Number of problems whose search was truncated and may have missed a path."""
    flags: dict[str, int]
    """Count of each flag, without the user's text after its colon, since results go to W&B."""
    arms: dict[str, ArmResult]
    shuffle_mean: float
    shuffle_sd: float


def compare_arms(solutions: Sequence[Solution], variant: str) -> SetResult:
    """Return every arm's statistics on `solutions`, paired with the arm named `variant`."""
    problem_count = len(solutions)
    choices = {
        arm: [solution.choices[arm] for solution in solutions] for arm in solutions[0].choices
    }
    correct_indices = {
        arm: {index for index, choice in enumerate(arm_choices) if choice.correct}
        for arm, arm_choices in choices.items()
    }
    variant_correct = correct_indices[variant]
    p_values = {
        arm: sign_test(len(arm_correct - variant_correct), len(variant_correct - arm_correct))
        for arm, arm_correct in correct_indices.items()
    }
    other_arms = [arm for arm in p_values if arm != variant]
    significant = dict(zip(other_arms, holm([p_values[arm] for arm in other_arms]), strict=True))

    def summarize_arm(arm: str) -> ArmResult:
        arm_correct = correct_indices[arm]
        dissipations = [
            choice.dissipated for choice in choices[arm] if choice.dissipated is not None
        ]
        return ArmResult(
            correct=len(arm_correct),
            accuracy=len(arm_correct) / problem_count,
            tie_fair=fmean(choice.tie_fair for choice in choices[arm]),
            dissipation=fmean(dissipations) if dissipations else None,
            wins=len(arm_correct - variant_correct),
            losses=len(variant_correct - arm_correct),
            p=p_values[arm],
            significant=significant.get(arm, False),
            ci=(0.0, 0.0)
            if arm == variant
            else compute_newcombe_ci(
                len(arm_correct), problem_count, len(variant_correct), problem_count
            ),
        )

    graphs = [solution.problem.graph for solution in solutions if solution.problem.graph]
    shuffle_accuracies = [len(correct_indices[arm]) / problem_count for arm in SHUFFLE_ARMS]
    return SetResult(
        n=problem_count,
        unusable=problem_count - len(graphs),
        cut_short=sum(not solution.search.is_complete for solution in solutions),
        flags=dict(Counter(flag.partition(":")[0] for graph in graphs for flag in graph.flags)),
        arms={arm: summarize_arm(arm) for arm in choices},
        shuffle_mean=fmean(shuffle_accuracies),
        shuffle_sd=stdev(shuffle_accuracies),
    )


def compare_sets(solutions: Sequence[Solution], variant: str) -> dict[str, SetResult]:
    """Return the result of `compare_arms` for each problem set, by name."""
    return {
        set_name: compare_arms(
            [solution for solution in solutions if solution.problem.set_name == set_name], variant
        )
        for set_name in dict.fromkeys(solution.problem.set_name for solution in solutions)
    }


def compute_accuracy_by_chain_length(solutions: Sequence[Solution]) -> dict[int, dict[str, float]]:
    """Map each chain length to its problem count (key `problems`) and each arm's accuracy."""
    solutions_by_length: dict[int, list[Solution]] = {}
    for solution in solutions:
        if solution.problem.graph:
            solutions_by_length.setdefault(solution.problem.graph.chain_length, []).append(solution)
    return {
        length: {"problems": len(members)}
        | {
            arm: fmean(solution.choices[arm].correct for solution in members)
            for arm in members[0].choices
        }
        for length, members in sorted(solutions_by_length.items())
    }
