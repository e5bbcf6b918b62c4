"""The summary of a sweep: every job, with a correction for multiple comparisons."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from mapsim.files.serialization import to_json_compatible
from mapsim.leakage.battery.family import family_wise
from mapsim.leakage.battery.verdict import ROUNDING
from mapsim.leakage.report import sweep_figures
from mapsim.leakage.report.doses import make_doses_figure
from mapsim.leakage.report.jobs import (
    FinishedBattery,
    SweepJob,
    build_statistics_frame,
    select_finished_batteries,
)
from mapsim.report import prose
from mapsim.report.content import Figure, Report, Section
from mapsim.report.sweep import build_sweep_overview, get_swept_keys

__all__ = ["SweepJob", "summarize_sweep"]

_FAMILY_WISE_TEXT = (
    "A sweep is many looks at one grid, so its best job passes its own band by chance far more "
    "often than one job would. The family-wise band allows for that: each shuffle of the targets "
    "is applied to every job, and the largest correlation in size is kept. The jobs whose own "
    "bands are widest set it, so it is strict for the rest. Verdicts are each job's own."
)


def summarize_sweep(jobs: Sequence[SweepJob]) -> tuple[dict[str, Any], Report]:
    """Return the summary as JSON-compatible values, and as a report.

    The values are `jobs` (the rows of summary.csv), `failed` (names), `families` (each with its
    `jobs` and `band`), `family_band` (None unless there is one family) and `doses` (`n` and `rho`
    of one dose against the other, or None).
    """
    batteries, keys = select_finished_batteries(jobs), get_swept_keys(jobs)
    family = family_wise([(battery.table, battery.settings) for battery in batteries])
    statistics = build_statistics_frame(batteries, family) if batteries else pd.DataFrame()
    summary, overview_report = build_sweep_overview(jobs, statistics)
    agreement, dose_figures = _compare_doses(batteries)

    summary |= {
        "families": [
            {"jobs": list(statistics.index[list(group.jobs)]), "band": group.band}
            for group in family.families
        ],
        "family_band": family.band[0] if len(family.families) == 1 else None,
        "doses": agreement,
    }
    paragraphs = [_FAMILY_WISE_TEXT, *filter(None, [family.note])] if batteries else []
    report = replace(
        overview_report,
        summary=[*overview_report.summary, *_format_findings(batteries, statistics, keys)],
        sections=[
            *overview_report.sections,
            Section(
                "Many looks", [*paragraphs, *sweep_figures.make_jobs_forest(batteries, statistics)]
            ),
            Section("Layers", sweep_figures.make_layer_curves(batteries, statistics)),
            Section("One dose against the other", dose_figures),
        ],
    )
    return to_json_compatible(summary), report


def _format_findings(
    batteries: Sequence[FinishedBattery], statistics: pd.DataFrame, keys: list[str]
) -> list[str]:
    if not batteries:
        return []
    verdicts = statistics["verdict"].str.replace("_", " ").value_counts()
    lines = [f"Verdicts: {', '.join(f'{count} {label}' for label, count in verdicts.items())}."]
    signed_rhos = statistics["rho"].to_numpy() * pd.Series(
        [battery.results["sign"] for battery in batteries]
    )
    if signed_rhos.notna().any():
        best = signed_rhos.idxmax()
        best_row = statistics.iloc[best]
        own_band_count, family_band_count = (
            (signed_rhos > statistics[band].to_numpy() + ROUNDING).sum()
            for band in ("band", "family_band")
        )
        lines += [
            f"Strongest: job {batteries[best].job.format_name(keys)}, "
            f"{prose.format_number(best_row.rho)} against "
            f"a family-wise band of {prose.format_number(best_row.family_band)} "
            f"({prose.format_p_value(best_row.family_p)}).",
            f"Beyond their own band: {own_band_count} of {len(statistics)}. "
            f"Beyond the family-wise band: {family_band_count}.",
        ]
    return lines


def _compare_doses(
    batteries: Sequence[FinishedBattery],
) -> tuple[dict[str, float] | None, list[Figure]]:
    if (pair := sweep_figures.find_dose_pair(batteries)) is None:
        return None, []
    cells = sweep_figures.join_dose_cells(*pair)
    # Equal outcomes are one table under two verdict rules, and not two doses.
    if cells["highdose"].equals(cells["lowdose"]):
        return None, []
    rho = cells[["highdose", "lowdose"]].corr("spearman").iloc[0, 1]
    return {"n": len(cells), "rho": rho}, [
        make_doses_figure(cells, pair[0].results["outcome"], rho)
    ]
