"""stage=summary for the leakage study, which also tests a sweep's batteries jointly."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from mapsim.leakage.battery.settings import BatterySettings, Inference
from mapsim.leakage.report.jobs import select_finished_batteries
from mapsim.leakage.report.sweep import SweepJob, summarize_sweep
from mapsim.leakage.table import read_table
from mapsim.report.result import Result
from mapsim.report.sweep import Job, get_swept_keys
from mapsim.runners.config.settings import SummaryStage
from mapsim.store import Store

from .summary import build_summary_result, read_jobs


def run(settings: SummaryStage, store: Store) -> Result:
    sweep_directory = Path(str(settings.sweep))
    jobs = [
        _load_battery_job(job, sweep_directory / job.name) for job in read_jobs(sweep_directory)
    ]
    result = build_summary_result(jobs, *summarize_sweep(jobs))
    # Curve names contain swept values, so they are uploaded only if the summary's tables are.
    return replace(result, curves=_build_layer_curves(jobs) if result.shared else {})


def _build_layer_curves(jobs: Sequence[SweepJob]) -> dict[str, pd.DataFrame]:
    """Return ρ and its chance band by layer, for each dose and each other swept value."""
    other_keys, points = set(get_swept_keys(jobs)) - {"dose", "layer"}, defaultdict(list)
    for battery in select_finished_batteries(jobs):
        results = battery.results
        name = f"{battery.settings.dose} {battery.job.format_overrides(other_keys)}"
        if results["layer"] is not None:
            points[name.strip()].append((results["layer"], results["rho"], results["null"]["band"]))
    columns = ["layer", "rho", "band"]
    return {name: pd.DataFrame(rows, columns=columns) for name, rows in points.items()}


def _load_battery_job(job: Job, job_directory: Path) -> SweepJob:
    if job.results is None or job.results["stage"] != "battery":
        return SweepJob(**vars(job))
    cells_filename = job.results.get("renamed", {}).get("cells.csv", "cells.csv")
    stored_settings = job.results["settings"]
    settings = BatterySettings(
        **stored_settings | {"inference": Inference(**stored_settings["inference"])}
    )
    return SweepJob(
        **vars(job), table=read_table(job_directory / cells_filename), settings=settings
    )
