"""Summarize the jobs of a sweep, for any study."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from . import prose
from .content import Report, Section, Table
from .records import convert_to_records


@dataclass(frozen=True, eq=False)
class Job:
    """The saved outputs of one job.

    Attributes:
        name: A name that is unique in the sweep, such as the job directory's.
        overrides: The job's command-line overrides, by key.
        status: The status to display. A job has failed if this is "failed" or it has no results.
        results: The content of the job's results.json.
    """

    name: str
    overrides: Mapping[str, str]
    status: str
    results: Mapping[str, Any] | None = None

    @property
    def failed(self) -> bool:
        return self.results is None or self.status == "failed"

    def format_overrides(self, keys: Collection[str]) -> str:
        """Format the overrides of `keys`, as in "layer=14, dose=lowdose"."""
        return ", ".join(f"{key}={value}" for key, value in self.overrides.items() if key in keys)

    def format_name(self, keys: Collection[str]) -> str:
        """Format the job's name, followed by its overrides of `keys` in parentheses."""
        return (
            f"{self.name} ({overrides_text})"
            if (overrides_text := self.format_overrides(keys))
            else self.name
        )


def get_swept_keys(jobs: Sequence[Job]) -> list[str]:
    """Return the override keys whose values differ between jobs."""
    keys = dict.fromkeys(key for job in jobs for key in job.overrides)
    return [key for key in keys if len({job.overrides.get(key) for job in jobs}) > 1]


def build_sweep_overview(
    jobs: Sequence[Job], metrics: pd.DataFrame
) -> tuple[dict[str, Any], Report]:
    """Return the values `jobs` (the rows of summary.csv) and `failed` (names), and a report.

    Args:
        jobs: The sweep's jobs.
        metrics: Additional columns for the table, indexed by job name.
    """
    keys, table = get_swept_keys(jobs), _build_jobs_table(jobs, metrics)
    failed_jobs = [job for job in jobs if job.failed]
    report = Report(
        title=f"Sweep over {prose.format_list(keys)}" if keys else "Sweep",
        summary=[
            f"{len(jobs) - len(failed_jobs)} of {prose.format_count(len(jobs), 'job')} finished."
        ],
        warnings=[
            f"No result from job {job.format_name(keys)}: {job.status}." for job in failed_jobs
        ],
        sections=[Section("Every job", [Table("summary", "One row per job.", table)])],
    )
    rows = convert_to_records(table)
    return {"jobs": rows, "failed": [job.name for job in failed_jobs]}, report


def _build_jobs_table(jobs: Sequence[Job], metrics: pd.DataFrame) -> pd.DataFrame:
    keys = get_swept_keys(jobs)
    rows = [
        {"job": job.name, **{key: job.overrides.get(key) for key in keys}, "status": job.status}
        for job in jobs
    ]
    table = pd.DataFrame(rows, columns=["job", *keys, "status"], dtype=object)
    table = table.rename(columns={key: f"{key}_setting" for key in keys if key in metrics})
    return table.join(metrics, on="job")
