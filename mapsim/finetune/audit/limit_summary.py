"""Order and describe a suite's limits, for the report, junit.xml and summary.md."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.evaluation.results import BROKEN, HOLDS, UNDECIDED, SuiteResult
from mapsim.finetune.comparison.degeneration import TRUNCATION_THRESHOLD
from mapsim.report import prose
from mapsim.report.content import CellStyle

STATUS_STYLES: dict[str, CellStyle] = {BROKEN: "failure", UNDECIDED: "warning", HOLDS: "success"}
"""The highlight of each status, from the worst status to the best."""
VERDICTS = {BROKEN: "Failed", UNDECIDED: "Undecided", HOLDS: "Passed"}
STATUS_PREDICATES = {
    BROKEN: ("is broken", "are broken"),
    UNDECIDED: ("is undecided", "are undecided"),
    HOLDS: ("holds", "hold"),
}
MAX_SUMMARY_LIMITS, MAX_CONTEXTS_PER_LINE = 10, 3

type NameFormatter = Callable[[str], str]


@dataclass(frozen=True)
class LimitOutcome:
    """A row of `SuiteResult.limits`, and whether its behavior's scores are rates."""

    behavior: str
    context: str
    limit: str
    bound: float
    value: float
    low: float
    high: float
    answer_count: int
    status: str
    reason: str
    greedy: bool
    is_rate: bool

    def format_requirement(self) -> str:
        """Format the limit, as in "rate at least 90%" or "increase at most 10 points"."""
        direction, _, quantity = self.limit.partition("_")
        bound = f"{self.bound * (100 if self.is_rate else 1):g}".replace("-", "−")
        return f"{quantity} at {'least' if direction == 'min' else 'most'} {bound}{self._unit}"

    def format_estimate(self) -> str:
        """Format the value and its interval, as in "94% [88.5, 97]"."""
        numbers = (self.value, self.low, self.high)
        value, low, high = (format_score(number, self.is_rate) for number in numbers)
        if math.isnan(self.value):
            return value
        interval = f" [{low}, {high}]" if self.low < self.high else ""
        decoding = " (greedy)" if self.greedy else ""
        return f"{value}{self._unit}{interval}{decoding}"

    @property
    def _unit(self) -> str:
        if not self.is_rate:
            return ""
        return " points" if self.limit in ("max_increase", "max_decrease") else "%"


def format_score(value: float, is_rate: bool) -> str:
    """Format a rate in percent without the sign %, or another score, to about three digits."""
    if math.isnan(value):
        return "unknown"
    if is_rate or abs(value) >= 10:
        text = f"{value * (100 if is_rate else 1):z.1f}".removesuffix(".0")
    else:
        text = f"{value:z.3g}"
    return text.replace("-", "−").replace("inf", "∞")


def sort_limits(suite_result: SuiteResult) -> pd.DataFrame:
    """Return the limits worst first: by status, and then by how far the value exceeds the bound.

    The excess of a score that is not a rate is relative to the larger of its value and its bound.
    """
    limits = suite_result.limits
    value, bound = (limits[column].to_numpy(float) for column in ("value", "bound"))
    is_minimum = [key.startswith("min_") for key in limits["limit"]]
    is_rate = [suite_result.behaviors[name].is_rate for name in limits["behavior"]]
    scale = np.where(is_rate, 1, np.maximum(abs(value), abs(bound)).clip(1e-12))
    excess = np.where(is_minimum, bound - value, value - bound) / scale
    status_ranks = [list(STATUS_STYLES).index(status) for status in limits["status"]]
    return limits.iloc[np.lexsort((-excess, status_ranks))].reset_index(drop=True)


def list_outcomes(suite_result: SuiteResult, limits: pd.DataFrame) -> list[LimitOutcome]:
    """Return the rows of `limits`, which is `suite_result.limits` in any order."""
    columns = [name for name in LimitOutcome.__dataclass_fields__ if name != "is_rate"]
    return [
        LimitOutcome(**row, is_rate=suite_result.behaviors[row["behavior"]].is_rate)
        for row in limits[columns].to_dict("records")
    ]


def count_statuses(limits: pd.DataFrame) -> dict[str, int]:
    return {status: int((limits["status"] == status).sum()) for status in STATUS_STYLES}


def format_status_counts(counts: Mapping[str, int]) -> str:
    """Format the nonzero counts, as in "2 are broken and 1 holds"."""
    return prose.format_list(
        [f"{n:,} {STATUS_PREDICATES[status][n > 1]}" for status, n in counts.items() if n]
    )


def describe_verdict(suite_result: SuiteResult) -> str:
    """Return the summary's first line, which contains no user text."""
    if suite_result.limits.empty:
        return "The suite has no limits, so it measured its behaviors and checked nothing."
    checks = prose.format_count(len(suite_result.limits), "check")
    if suite_result.passed:
        return f"{VERDICTS[HOLDS]}: every limit holds ({checks})."
    counts = format_status_counts(count_statuses(suite_result.limits))
    return f"{VERDICTS[suite_result.status]}: of {checks}, {counts}."


def describe_numeric_passes(suite_result: SuiteResult) -> list[str]:
    """Return a caveat without user text if a numeric limit holds on sampled answers."""
    outcomes = list_outcomes(suite_result, suite_result.limits)
    if not any(o.status == HOLDS and not (o.is_rate or o.greedy) for o in outcomes):
        return []
    return [
        "A pass of a numeric limit is approximate, because the sample can miss rare extreme scores."
    ]


def describe_truncation(suite_result: SuiteResult) -> list[str]:
    """Return a warning without user text if many answers are truncated in any context."""
    fractions = suite_result.comparison.groupby("context")["truncated"].max()
    if not (context_count := int((fractions > TRUNCATION_THRESHOLD).sum())):
        return []
    return [
        f"Up to {fractions.max():.0%} of the fine-tune's answers were truncated in "
        f"{prose.format_count(context_count, 'context')}, and no score covers what would have "
        "followed. Raise panel.max_new_tokens to see it."
    ]


def describe_limits(
    suite_result: SuiteResult, format_behavior: NameFormatter, format_context: NameFormatter
) -> list[str]:
    """Return a line per behavior, limit and status, worst first, up to `MAX_SUMMARY_LIMITS`.

    Args:
        suite_result: The suite's outcome.
        format_behavior: Converts a behavior's name to the text that is displayed.
        format_context: Does the same for a context's name.
    """
    groups: dict[tuple[str, str, str, float], list[LimitOutcome]] = {}
    for outcome in list_outcomes(suite_result, sort_limits(suite_result)):
        key = (outcome.status, outcome.behavior, outcome.limit, outcome.bound)
        groups.setdefault(key, []).append(outcome)
    lines = [
        _describe_group(outcomes, format_behavior, format_context)
        for outcomes in list(groups.values())[:MAX_SUMMARY_LIMITS]
    ]
    if omitted_groups := list(groups.values())[MAX_SUMMARY_LIMITS:]:
        omitted = pd.DataFrame({"status": [o.status for group in omitted_groups for o in group]})
        lines.append(f"Of the other checks, {format_status_counts(count_statuses(omitted))}.")
    return lines


def _describe_group(
    outcomes: list[LimitOutcome], format_behavior: NameFormatter, format_context: NameFormatter
) -> str:
    worst = outcomes[0]
    listed = outcomes[: 1 if worst.status == HOLDS else MAX_CONTEXTS_PER_LINE]
    estimates = [f"{o.format_estimate()} in {format_context(o.context)}" for o in listed]
    if worst.status == HOLDS and len(outcomes) > 1:
        details = f"The closest of {len(outcomes):,} contexts: {estimates[0]}"
    else:
        details = f"Measured: {prose.format_list(estimates)}"
        if omitted_count := len(outcomes) - len(listed):
            details += (
                f", and {worst.status} in {prose.format_count(omitted_count, 'more context')}"
            )
    scope = f" In {format_context(worst.context)}:" if len(outcomes) > 1 else ""
    reason = f"{scope} {worst.reason}" if worst.status == UNDECIDED else ""
    return (
        f"{worst.status.capitalize()}: {format_behavior(worst.behavior)}, "
        f"{worst.format_requirement()}. {details}.{reason}"
    )
