"""stage=summary: compare the jobs of a sweep, using the files in their output directories."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mapsim.files.serialization import flatten_results
from mapsim.report.content import Report
from mapsim.report.result import REPORT_FILE_NAME, Result
from mapsim.report.sweep import Job, build_sweep_overview, get_swept_keys
from mapsim.runners.config.settings import SummaryStage
from mapsim.runners.output.directory import LAST_ATTEMPT_DIRECTORY
from mapsim.runners.output.manifest import ERROR_FILE, RESULTS_FILE
from mapsim.runners.output.sweeps import (
    deduplicate_jobs,
    find_job_directories,
    has_finished,
    load_job_overrides,
)
from mapsim.runners.tracking.redaction import is_allowed_override
from mapsim.store import Store

METADATA_KEYS = ("format", "store", "versions", "inputs", "settings")
DEFAULT_JOB_NAME_PATTERN = re.compile(rf"\d+(/{LAST_ATTEMPT_DIRECTORY}(-\d+)?)?")


def run(settings: SummaryStage, store: Store) -> Result:
    jobs = list(read_jobs(Path(str(settings.sweep))))
    metrics = pd.DataFrame(
        [_extract_metrics(job) for job in jobs], index=[job.name for job in jobs]
    )
    return build_summary_result(jobs, *build_sweep_overview(jobs, metrics))


def build_summary_result(jobs: Sequence[Job], values: dict[str, Any], report: Report) -> Result:
    """Build the summary's result, and share its report with W&B only if no job label is private.

    Tables and figures label each job by its directory name and overrides. Either may contain a
    path: `hydra.sweep.subdir` is often set to the full command line.
    """
    keys = get_swept_keys(jobs)
    swept_overrides = [
        (key, job.overrides[key]) for job in jobs for key in keys if key in job.overrides
    ]
    have_default_names = all(DEFAULT_JOB_NAME_PATTERN.fullmatch(job.name) for job in jobs)
    is_shareable = have_default_names and all(
        is_allowed_override(key, value) for key, value in swept_overrides
    )
    return Result(values, report, shared=[REPORT_FILE_NAME, *report.names] if is_shareable else [])


def read_jobs(sweep_directory: Path) -> Iterator[Job]:
    for directory in deduplicate_jobs(find_job_directories(sweep_directory)):
        name = directory.relative_to(sweep_directory).as_posix()
        overrides = load_job_overrides(directory)
        if (directory / ERROR_FILE).exists():
            # Omit the message: it may quote user text, and the summary is sent to W&B.
            yield Job(name, overrides, f"failed; see {name}/{ERROR_FILE}")
        elif not has_finished(directory):
            yield Job(name, overrides, "not finished")
        else:
            results = json.loads((directory / RESULTS_FILE).read_bytes())
            yield Job(name, overrides, "finished", results)


def _extract_metrics(job: Job) -> dict[str, float]:
    """Return a job's numeric results by dotted key, without its metadata."""
    stage_results = {
        key: value for key, value in (job.results or {}).items() if key not in METADATA_KEYS
    }
    return {
        key: value
        for key, value in flatten_results(stage_results)
        if isinstance(value, int | float)
    }
