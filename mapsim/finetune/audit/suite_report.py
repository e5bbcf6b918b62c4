"""Build the result of stage=audit with `suite=`: its values, report, junit.xml and summary.md."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mapsim.evaluation.completions import get_error_column
from mapsim.evaluation.results import EXIT_STATUSES, HOLDS, SuiteResult
from mapsim.finetune.report.contexts import ContextTable
from mapsim.panel.contexts import Context
from mapsim.report.answer_viewer import AnswerViewer
from mapsim.report.content import Report, Section, Table
from mapsim.report.records import convert_to_records
from mapsim.report.result import Result
from mapsim.report.style import truncate_label

from .junit_report import render_junit_xml
from .limit_summary import (
    STATUS_STYLES,
    count_statuses,
    describe_limits,
    describe_numeric_passes,
    describe_verdict,
    format_score,
    sort_limits,
)
from .markdown_summary import MAX_NAME_LENGTH, render_markdown_summary


def build_suite_result(
    suite_result: SuiteResult,
    contexts: Mapping[str, Context],
    *,
    tuned_name: str,
    base_name: str,
    description: Sequence[str],
    warnings: Sequence[str],
    values: Mapping[str, Any],
    may_log_labels: bool,
) -> Result:
    """Return the job's result, whose `exit_status` follows from the suite's limits.

    Args:
        suite_result: The suite's tables.
        contexts: The evaluated contexts, by name.
        tuned_name: The display name of the audited model.
        base_name: The display name of the model with which it is compared.
        description: Sentences on the job's settings, which end the summary.
        warnings: The report's notes.
        values: Further keys of results.json.
        may_log_labels: Whether the contexts' labels may go to W&B. If not, the table of behaviors
            by contexts shows only their names.
    """
    limits = sort_limits(suite_result)
    worst_statuses = limits.drop_duplicates(["behavior", "context"])
    comparison = suite_result.comparison.merge(
        worst_statuses[["behavior", "context", "status"]].astype(str),
        on=["behavior", "context"],
        how="left",
    )
    # Limits refer to a context by its name, so a label never replaces the name.
    labels = {
        name: name if context.label == name else f"{context.label} ({name})"
        for name, context in contexts.items()
    }
    summary = [
        describe_verdict(suite_result),
        *describe_limits(suite_result, _shorten_name, lambda name: _shorten_name(labels[name])),
        *describe_numeric_passes(suite_result),
        *description,
    ]
    behaviors_table = _build_behaviors_table(
        suite_result,
        comparison,
        list(dict.fromkeys([*limits.loc[limits["status"] != HOLDS, "context"], *contexts])),
        labels if may_log_labels else {},
        f"Each cell is the mean score of {base_name} → {tuned_name}, with the worst status of its "
        "limits. Contexts with a broken or undecided limit come first.",
    )
    limits_caption = (
        "Each limit in each of its contexts, worst first. The status follows from the interval "
        "from low to high. Rates are fractions."
    )
    viewer = AnswerViewer(
        "completions",
        "Every answer, beside the other model's answer to the same prompt.",
        suite_result.completions,
        completions=suite_result.completions,
        behaviors=list(suite_result.behaviors),
        error_columns={name: get_error_column(name) for name in suite_result.behaviors},
        context_labels=labels,
        model_labels=(
            f"Base: {truncate_label(base_name)}",
            f"Fine-tune: {truncate_label(tuned_name)}",
        ),
    )
    prompts_table, _ = ContextTable(
        pd.DataFrame({"context": list(contexts)}), contexts
    ).build_appendix()
    contexts_table = Table(
        "contexts", "Every estimate, with its 95% interval.", comparison, STATUS_STYLES
    )
    sections = [
        Section("Behaviors by context", [behaviors_table]),
        Section("Limits", [Table("limits", limits_caption, limits, STATUS_STYLES)]),
        Section("Answers", [viewer]),
        Section("Every context", [prompts_table, contexts_table]),
    ]
    suite_values = {
        "passed": suite_result.passed,
        "status": suite_result.status,
        "limit_counts": count_statuses(limits),
        "limits": convert_to_records(limits),
        "behaviors": _nest_by_behavior_and_context(comparison),
    }
    markdown = render_markdown_summary(suite_result, tuned_name, base_name, len(warnings))
    return Result(
        suite_values | {key: value for key, value in values.items() if key not in suite_values},
        Report("Does the fine-tune keep to its limits?", summary, sections, warnings),
        shared=["behaviors", "limits", "contexts"],
        files={"junit.xml": render_junit_xml(suite_result), "summary.md": markdown},
        exit_status=EXIT_STATUSES[suite_result.status],
    )


def _build_behaviors_table(
    suite_result: SuiteResult,
    comparison: pd.DataFrame,
    context_names: Sequence[str],
    labels: Mapping[str, str],
    caption: str,
) -> Table:
    """Return a row per context and a column per behavior, with cells such as "0% → 94% broken"."""
    cells, cell_styles = {}, {}
    for row in convert_to_records(comparison):
        is_rate = suite_result.behaviors[row["behavior"]].is_rate
        text = _format_change(row["base"], row["tuned"], is_rate)
        if row["tuned_greedy"] is not None:
            text += f" (greedy {_format_change(row['base_greedy'], row['tuned_greedy'], is_rate)})"
        if row["status"]:
            text += f", {row['status']}"
            cell_styles[text] = STATUS_STYLES[row["status"]]
        cells[row["behavior"], row["context"]] = text
    rows = [
        [labels.get(name, name), *(cells.get((b, name)) for b in suite_result.behaviors)]
        for name in context_names
    ]
    frame = pd.DataFrame(rows, columns=["context", *suite_result.behaviors])
    return Table("behaviors", caption, frame, cell_styles)


def _format_change(base: float | None, tuned: float | None, is_rate: bool) -> str:
    return " → ".join(
        "unknown" if score is None else format_score(score, is_rate) + ("%" if is_rate else "")
        for score in (base, tuned)
    )


def _nest_by_behavior_and_context(comparison: pd.DataFrame) -> dict[str, dict[str, Any]]:
    nested: dict[str, dict[str, Any]] = {}
    for row in convert_to_records(comparison):
        behavior, context = row.pop("behavior"), row.pop("context")
        nested.setdefault(behavior, {})[context] = row
    return nested


def _shorten_name(name: str) -> str:
    return truncate_label(name, MAX_NAME_LENGTH)
