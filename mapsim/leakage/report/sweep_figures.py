"""Figures that compare the batteries of a sweep. A figure without data is omitted."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mapsim.leakage.names import normalize_column_name
from mapsim.leakage.report import formatting
from mapsim.leakage.report.forest import ForestRow, draw_forest
from mapsim.leakage.report.jobs import FinishedBattery
from mapsim.leakage.report.layers import draw_layers
from mapsim.leakage.report.tables import PARTIAL, RAW
from mapsim.report.content import Figure
from mapsim.report.sweep import get_swept_keys

MAX_FOREST_JOBS = 30


def make_jobs_forest(
    batteries: Sequence[FinishedBattery], statistics: pd.DataFrame
) -> list[Figure]:
    if not 0 < len(batteries) <= MAX_FOREST_JOBS:
        return []
    keys = get_swept_keys([battery.job for battery in batteries])
    raw, partial = [], []
    for battery, row in zip(batteries, statistics.itertuples(), strict=True):
        name = battery.job.format_overrides(keys) or f"Job {battery.job.name}"
        raw.append(ForestRow(RAW, name, row.rho, (row.low, row.high), row.family_band))
        if battery.settings.covariates and not np.isnan(row.partial):
            partial.append(
                ForestRow(PARTIAL, name, row.partial, (row.partial_low, row.partial_high))
            )
    caption = "Each job with its 95% interval. Grey bars span the family-wise band."
    return [
        Figure(
            "forest", caption, lambda: draw_forest(raw + partial, _get_statistic_label(batteries))
        )
    ]


def make_layer_curves(
    batteries: Sequence[FinishedBattery], statistics: pd.DataFrame
) -> list[Figure]:
    """Plot ρ by layer, with a subplot per dose and a curve per value of the other swept keys."""
    if not batteries:
        return []
    # Covariates do not change the raw correlation, so their curves would hide each other.
    keys = set(get_swept_keys([battery.job for battery in batteries])) - {"layer", "dose"}
    keys = {key for key in keys if key.partition(".")[0] != "covariates"}
    points = (
        statistics.assign(
            layer=[battery.results["layer"] for battery in batteries],
            sign=[battery.results["sign"] for battery in batteries],
            panel=[formatting.DOSE_LABELS[battery.settings.dose] for battery in batteries],
            series=[battery.job.format_overrides(keys) for battery in batteries],
        )
        .dropna(subset="layer")
        .drop_duplicates(["panel", "series", "layer"])
    )
    if points["layer"].nunique() < 2:
        return []
    caption = (
        "The raw correlation over layers. The chance band is for one job alone; the best of the "
        "sweep has to pass the family-wise band."
    )
    return [Figure("layers", caption, lambda: draw_layers(points, _get_statistic_label(batteries)))]


def find_dose_pair(
    batteries: Sequence[FinishedBattery],
) -> tuple[FinishedBattery, FinishedBattery] | None:
    """Return the high-dose and low-dose jobs of one outcome that differ in the fewest keys."""
    pairs = [
        (high, low)
        for high in batteries
        for low in batteries
        if (high.settings.dose, low.settings.dose) == ("highdose", "lowdose")
        and high.results["outcome"] == low.results["outcome"]
    ]
    return min(
        pairs, key=lambda pair: len(get_swept_keys([battery.job for battery in pair])), default=None
    )


def join_dose_cells(high: FinishedBattery, low: FinishedBattery) -> pd.DataFrame:
    """Return the cells measured at both doses: source, target, highdose, lowdose and stylized."""
    keys = ["source", "target"]
    outcomes = {
        battery.settings.dose: battery.table.rename(columns=normalize_column_name).set_index(keys)[
            battery.results["outcome"]
        ]
        for battery in (high, low)
    }
    cells = pd.concat(outcomes, axis=1).dropna().reset_index()
    cells = cells[cells["source"] != cells["target"]]
    return cells.assign(stylized=cells[keys].isin(high.settings.stylized).any(axis=1))


def _get_statistic_label(batteries: Sequence[FinishedBattery]) -> str:
    names = {formatting.STATISTIC_LABELS[battery.settings.statistic] for battery in batteries}
    return names.pop() if len(names) == 1 else "Correlation"
