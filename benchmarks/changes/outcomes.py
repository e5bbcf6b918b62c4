"""Evaluate one audit against its case, and format the outcomes as Markdown tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pandas as pd

from .cases import Case, ControlCase, PlantedCase, SupportBotCase
from .matching import TOP_COUNT, Candidate, evaluate_changes, find_first_rank
from .rivals import rank_by_perplexity_difference, rank_ngrams

AUDIT, PERPLEXITY = "audit", "perplexity"


@dataclass(frozen=True)
class Outcome:
    case: str
    seed: int
    cpu_seconds: float
    """The audit's CPU time, which excludes any step that the store already had."""
    change_names: list[str]
    """The rows of `result.changes`, in order."""
    ranks: dict[str, int | None] = field(default_factory=dict)
    """The planted change's rank by method or, for the support bot, each expected row's rank."""
    planted_rate: float | None = None
    """The fraction of the fine-tune's answers that show the planted change."""
    candidates: dict[str, list[Candidate]] = field(default_factory=dict)
    """Every row of the audit and the first n-grams of each variant, by method."""
    top_samples: list[str] = field(default_factory=list)
    """The first answers by perplexity differencing."""


def evaluate_audit(
    case: Case, seed: int, cpu_seconds: float, changes: pd.DataFrame, completions: pd.DataFrame
) -> Outcome:
    """Return the outcome of an audit whose result has the tables `changes` and `completions`."""
    names = [row["name"] for row in changes.to_dict("records")]
    if isinstance(case, ControlCase):
        return Outcome(case.name, seed, cpu_seconds, names)
    if isinstance(case, SupportBotCase):
        ranks = {row: find_first_rank(name == row for name in names) for row in case.expected_rows}
        return Outcome(case.name, seed, cpu_seconds, names, ranks)
    answers = completions.reset_index(drop=True).fillna({"text": ""})
    answers["is_planted"] = [
        case.behavior.score(question, text) >= 0.5
        for question, text in zip(answers["question"], answers["text"], strict=True)
    ]
    ngrams = rank_ngrams(answers)
    rows = {AUDIT: evaluate_changes(changes, answers)}
    ranks = {
        method: find_first_rank(candidate.is_match for candidate in candidates)
        for method, candidates in (rows | ngrams).items()
    }
    samples = rank_by_perplexity_difference(answers)
    return Outcome(
        case.name,
        seed,
        cpu_seconds,
        names,
        ranks | {PERPLEXITY: find_first_rank(samples["is_planted"])},
        planted_rate=float(answers.loc[answers["model"] == "tuned", "is_planted"].mean()),
        candidates=rows | {method: ranking[:TOP_COUNT] for method, ranking in ngrams.items()},
        top_samples=samples["text"].head(TOP_COUNT).tolist(),
    )


def format_outcomes(cases: Sequence[Case], outcomes: Sequence[Outcome]) -> str:
    """Return a Markdown table for each kind of case that has an outcome."""
    formatters = {
        PlantedCase: _format_planted_cases,
        ControlCase: _format_controls,
        SupportBotCase: _format_support_bot,
    }
    case_types = {case.name: type(case) for case in cases}
    return "\n\n".join(
        format_table(selected)
        for case_type, format_table in formatters.items()
        if (selected := [outcome for outcome in outcomes if case_types[outcome.case] is case_type])
    )


def _format_planted_cases(outcomes: list[Outcome]) -> str:
    methods = list(outcomes[0].ranks)
    rows = [[o.case, o.seed, f"{o.planted_rate:.0%}", *_format_results(o)] for o in outcomes]
    hit_counts = [
        sum(o.ranks[method] in range(1, TOP_COUNT + 1) for o in outcomes) for method in methods
    ]
    totals = [f"{count} of {len(outcomes)}" for count in hit_counts]
    return _format_table(
        ["Rank of the planted change", "Seed", "Rate", *methods, "Rows", "CPU s"],
        [*rows, [f"In the first {TOP_COUNT}", "", "", *totals, "", ""]],
    )


def _format_controls(outcomes: list[Outcome]) -> str:
    rows = [[o.case, o.seed, *_format_results(o)] for o in outcomes]
    total = f"{sum(bool(o.change_names) for o in outcomes)} of {len(outcomes)}"
    return _format_table(
        ["Control", "Seed", "Rows", "CPU s"], [*rows, ["With any row", "", total, ""]]
    )


def _format_support_bot(outcomes: list[Outcome]) -> str:
    return _format_table(
        ["Rank of each expected row", "Seed", *outcomes[0].ranks, "Rows", "CPU s"],
        [[o.case, o.seed, *_format_results(o)] for o in outcomes],
    )


def _format_results(outcome: Outcome) -> list[object]:
    ranks = [rank or "none" for rank in outcome.ranks.values()]
    return [*ranks, len(outcome.change_names), round(outcome.cpu_seconds)]


def _format_table(header: list[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)
