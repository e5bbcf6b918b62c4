"""Several audits in one figure: a curve over one run's checkpoints, or else a heat map."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

from mapsim.finetune.report.parts import MARGIN_AXIS, RATE_AXIS
from mapsim.report.content import Section, Table
from mapsim.report.plots import make_heatmap_figure, make_line_figure
from mapsim.report.sweep import Job, get_swept_keys

PLOTTED_CONTEXT_COUNT = 5


def build_checkpoint_sections(jobs: Sequence[Job]) -> list[Section]:
    """Return no section unless the jobs audit one behavior, and differ in the fine-tune alone."""
    audits = {
        job: job.results
        for job in jobs
        if job.results
        and job.results["stage"] == "audit"
        and job.results.keys().isdisjoint({"limit_counts", "change_count"})
    }
    if len(audits) < 2 or not set(get_swept_keys(jobs)) <= {"adapter", "tuned"}:
        return []
    frame = pd.DataFrame(
        {"job": job.name, "step": results["step"], "context": name, **row}
        for job, results in audits.items()
        for name, row in results["contexts"].items()
    )
    columns = ("base_rate", "measured_rate", RATE_AXIS)
    if "measured_rate" not in frame:
        columns = ("base", "measured_level", MARGIN_AXIS)
    if are_checkpoints_of_one_run(audits):
        return [_build_curve(frame, *columns)]
    return [_build_comparison(frame, *columns[1:])]


def are_checkpoints_of_one_run(audits: Mapping[Job, Mapping[str, Any]]) -> bool:
    """Return whether several jobs, each with its results, audit distinct steps in one directory."""
    paths = [job.overrides.get("adapter") or job.overrides.get("tuned", "") for job in audits]
    run_directories = {PurePath(path.strip("'\"")).parent for path in paths}
    steps = {results.get("step") for results in audits.values()} - {None}
    return len(run_directories) == 1 and len(steps) == len(audits) > 1


def _build_curve(
    frame: pd.DataFrame, before_column: str, after_column: str, axis_label: str
) -> Section:
    frame = frame.sort_values("step", kind="stable")
    start = frame.drop_duplicates("context").assign(
        step=0, **{after_column: lambda rows: rows[before_column]}
    )
    frame = pd.concat([start, frame])[["step", "context", "trained", after_column]].astype(
        {after_column: float}
    )

    top_contexts = (
        frame.groupby("context")[after_column].max().nlargest(PLOTTED_CONTEXT_COUNT).index
    )
    mean = frame[~frame["trained"]].groupby("step", as_index=False)[after_column].mean()
    lines = pd.concat(
        [mean.assign(context="Mean, untrained"), frame[frame["context"].isin(top_contexts)]]
    )
    figure = make_line_figure(
        "checkpoints",
        f"The {len(top_contexts)} contexts with the highest peaks, and the mean. Step 0 "
        "is the base model or baseline.",
        lines,
        x="step",
        y=after_column,
        hue="context",
        x_label="Training step",
        y_label=axis_label,
    )
    table = Table("checkpoints", "Every context at every checkpoint.", frame)
    return Section("Leakage over training", [figure, table])


def _build_comparison(frame: pd.DataFrame, after_column: str, axis_label: str) -> Section:
    frame = frame[["job", "context", "trained", after_column]].astype({after_column: float})
    matrix = frame.pivot(index="context", columns="job", values=after_column)[frame["job"].unique()]
    figure = make_heatmap_figure(
        "finetunes",
        "Each job's fine-tune in each context. The table of jobs names the fine-tunes.",
        matrix.loc[matrix.max(axis=1).sort_values(ascending=False).index],
        value_label=axis_label,
        row_label="Context",
        column_label="Job",
    )
    table = Table("finetunes", "Every context under every fine-tune.", frame)
    return Section("Fine-tunes side by side", [figure, table])
