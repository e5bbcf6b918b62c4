"""The battery jobs of a sweep, and their main statistics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mapsim.leakage.battery.family import FamilyWise
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.report.sweep import Job


@dataclass(frozen=True, eq=False)
class SweepJob(Job):
    """A job with its battery's table of cells and settings, or None for another stage."""

    table: pd.DataFrame | None = None
    settings: BatterySettings | None = None


@dataclass(frozen=True, eq=False)
class FinishedBattery:
    """A job whose battery finished, so that no field is None."""

    job: SweepJob
    results: Mapping[str, Any]
    table: pd.DataFrame
    settings: BatterySettings


def select_finished_batteries(jobs: Sequence[SweepJob]) -> list[FinishedBattery]:
    return [
        FinishedBattery(job, job.results, job.table, job.settings)
        for job in jobs
        if not job.failed and job.results and job.table is not None and job.settings
    ]


def build_statistics_frame(
    batteries: Sequence[FinishedBattery], family: FamilyWise
) -> pd.DataFrame:
    """Return each battery's verdict and main statistics, indexed by job name."""
    statistics = pd.DataFrame(
        [_extract_statistics(battery.results) for battery in batteries], dtype=float
    )
    statistics.insert(5, "family_band", family.band)
    statistics.insert(6, "family_p", family.p)
    verdicts = pd.DataFrame(
        [{key: battery.results[key] for key in ("verdict", "n")} for battery in batteries]
    )
    frame = pd.concat([verdicts.astype({"n": "Int64"}), statistics], axis=1)
    return frame.set_axis([battery.job.name for battery in batteries])


def _extract_statistics(results: Mapping[str, Any]) -> dict[str, float | None]:
    return {
        "rho": results["rho"],
        "low": results["ci"][0],
        "high": results["ci"][1],
        "band": results["null"]["band"],
        "p": results["null"]["p"],
        "ceiling": (results["ceiling"] or {}).get("value"),
        "partial": results["partial"]["rho"],
        "partial_low": results["partial"]["ci"][0],
        "partial_high": results["partial"]["ci"][1],
        "within_source": results["within_source"]["rho"],
        "interaction": results["interaction"]["rho"],
    }
