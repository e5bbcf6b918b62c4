"""Summarize the suite jobs of a sweep: which of them passed, and each behavior by job."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from mapsim.evaluation.results import BROKEN, HOLDS, UNDECIDED
from mapsim.report import prose
from mapsim.report.content import Block, Figure, Section, Table
from mapsim.report.plots import make_line_figure
from mapsim.report.result import Result
from mapsim.report.style import truncate_label
from mapsim.report.sweep import Job, get_swept_keys

from .checkpoint_report import PLOTTED_CONTEXT_COUNT, are_checkpoints_of_one_run
from .limit_summary import STATUS_STYLES, VERDICTS

MAX_LISTED_JOBS, MAX_PLOTTED_BEHAVIORS = 5, 6
NO_LIMITS_VERDICT = "No limits"
VERDICT_HEADINGS = {
    VERDICTS[BROKEN]: "A limit is broken",
    VERDICTS[UNDECIDED]: "A limit is undecided",
    VERDICTS[HOLDS]: "Passed",
    NO_LIMITS_VERDICT: "No limits were checked",
}


def add_suite_summary(result: Result, jobs: Sequence[Job]) -> Result:
    """Return the sweep's summary `result`, extended by the outcomes of any suite jobs in `jobs`."""
    suites = {job: job.results for job in jobs if job.results and "limit_counts" in job.results}
    if not suites:
        return result
    keys = get_swept_keys(jobs)
    verdicts = pd.DataFrame(
        {
            "job": job.format_name(keys),
            "verdict": VERDICTS[values["status"]] if values["limits"] else NO_LIMITS_VERDICT,
            **values["limit_counts"],
        }
        for job, values in suites.items()
    )
    scores = pd.DataFrame(
        {"job": job.name, "step": values.get("step"), "behavior": behavior, "context": context}
        | {key: row[key] for key in ("base", "tuned", "status")}
        for job, values in suites.items()
        for behavior, rows in values["behaviors"].items()
        for context, row in rows.items()
    ).astype({"step": "Int64", "base": float, "tuned": float})
    verdict_styles = {VERDICTS[status]: style for status, style in STATUS_STYLES.items()}
    caption = "Each suite's verdict, and the number of its checks with each status."
    blocks: list[Block] = [Table("verdicts", caption, verdicts, verdict_styles)]
    if set(keys) <= {"adapter", "tuned"} and are_checkpoints_of_one_run(suites):
        groups = list(scores.groupby("behavior", sort=False))[:MAX_PLOTTED_BEHAVIORS]
        blocks += [_make_curve_figure(n, rows) for n, (_, rows) in enumerate(groups, start=1)]
    blocks.append(
        Table("scores", "Every behavior in every context and job.", scores, STATUS_STYLES)
    )
    section = Section("Which suites passed", blocks)
    report = replace(
        result.report,
        summary=[*result.report.summary, *_describe_verdicts(verdicts)],
        sections=[section, *result.report.sections],
    )
    has_passed = all(v["passed"] for v in suites.values()) and not any(job.failed for job in jobs)
    # Like the table of jobs, the section may be shared only if no job's label is private.
    shared = [*result.shared, *section.names] if "summary" in result.shared else result.shared
    values = {**result.values, "passed": has_passed}
    return replace(result, values=values, report=report, shared=shared)


def _describe_verdicts(verdicts: pd.DataFrame) -> list[str]:
    lines = []
    for verdict, heading in VERDICT_HEADINGS.items():
        if names := verdicts.loc[verdicts["verdict"] == verdict, "job"].tolist():
            listed = [f"job {truncate_label(name, 80)}" for name in names[:MAX_LISTED_JOBS]]
            if len(names) > len(listed):
                listed.append(f"{len(names) - len(listed):,} more")
            lines.append(f"{heading}: {prose.format_list(listed)}.")
    return lines


def _make_curve_figure(figure_number: int, scores: pd.DataFrame) -> Figure:
    """Plot one behavior's `scores` against the step, in the contexts that changed most."""
    changes = (scores["tuned"] - scores["base"]).abs().fillna(0).groupby(scores["context"]).max()
    scores = scores[scores["context"].isin(changes.nlargest(PLOTTED_CONTEXT_COUNT).index)]
    start = scores.drop_duplicates("context").assign(step=0, tuned=lambda rows: rows["base"])
    behavior = scores["behavior"].iloc[0]
    return make_line_figure(
        f"behavior_{figure_number}",
        f"{behavior} where it changed most. Step 0 is the base model or baseline.",
        pd.concat([start, scores]).astype({"step": int}),
        x="step",
        y="tuned",
        hue="context",
        x_label="Training step",
        y_label=f"Mean score of {behavior}",
    )
