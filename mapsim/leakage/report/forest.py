"""A forest plot: one correlation with its interval per row, under group headings."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import matplotlib.figure
import numpy as np

from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.report import formatting, tables
from mapsim.report import prose
from mapsim.report.content import Figure
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    FIGURE_WIDTH,
    GRAY,
    LIGHT_GRAY,
    SMALL_FONT_SIZE,
    create_figure,
    truncate_label,
    use_figure_style,
)

_ROW_HEIGHT = 0.19  # inches per row
_BOTTOM_MARGIN = 0.45  # inches under the rows, for the axis
_LEFT_MARGIN, _RIGHT_MARGIN = 3.25, 1.25  # inches for the names, and for the numbers


@dataclass(frozen=True)
class ForestRow:
    group: str
    name: str
    rho: float
    ci: tuple[float, float]
    band: float = np.nan
    decides_verdict: bool = False


def make_forest_figure(result: BatteryResult) -> Figure:
    rows = [
        ForestRow(
            group,
            name,
            estimate.rho,
            estimate.ci,
            null.band if null else np.nan,
            decides_verdict=estimate is result.raw or estimate is result.partial,
        )
        for group, name, estimate, null in tables.iter_estimates(result)
        if group != tables.LAYERS
    ]
    caption = (
        "Each read with its 95% interval. The verdict rests on the dark ones. Grey bars span the "
        "chance band, for the reads that have one."
    )
    statistic = formatting.STATISTIC_LABELS[result.settings.statistic]
    return Figure("forest", caption, lambda: draw_forest(rows, statistic))


@use_figure_style()
def draw_forest(rows: Sequence[ForestRow], statistic: str) -> matplotlib.figure.Figure:
    headings, positions = {}, []
    y = 0.0
    for group, members in groupby(rows, key=lambda row: row.group):
        headings[y] = group
        positions += [y + 1 + offset for offset, _ in enumerate(members)]
        y = positions[-1] + 1.35

    # The columns have fixed widths, so no layout engine has to measure the text.
    height = _BOTTOM_MARGIN + _ROW_HEIGHT * (y + 0.1)
    figure = create_figure(height)
    figure.set_layout_engine(None)
    axes = figure.add_subplot()
    figure.subplots_adjust(
        _LEFT_MARGIN / FIGURE_WIDTH, _BOTTOM_MARGIN / height, 1 - _RIGHT_MARGIN / FIGURE_WIDTH, 1
    )
    axes.set(ylim=(y - 0.6, -0.7), yticks=[], xlabel=f"{statistic} and 95% interval")
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=6)
    axes.axvline(0, color=GRAY, lw=0.6)

    rho, low, high, band = np.array([(row.rho, *row.ci, row.band) for row in rows]).T
    colors = [DARK_GRAY if row.decides_verdict else BLUE for row in rows]
    axes.hlines(positions, -band, band, color=LIGHT_GRAY, lw=8, zorder=0)
    axes.hlines(positions, low, high, color=colors, lw=1.3)
    axes.scatter(rho, positions, s=16, c=colors, zorder=3)

    def draw_text(x_inches: float, y: float, text: str, bold: bool, align: str = "left") -> None:
        axes.text(
            (x_inches - _LEFT_MARGIN) / (FIGURE_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN),
            y,
            text,
            transform=axes.get_yaxis_transform(),
            ha=align,
            va="center_baseline",
            size=SMALL_FONT_SIZE,
            weight="bold" if bold else "normal",
        )

    for y, heading in headings.items():
        draw_text(0.05, y, truncate_label(heading, 50), bold=True)
    for y, row in zip(positions, rows, strict=True):
        draw_text(0.17, y, truncate_label(row.name, 58), bold=False)
        draw_text(
            FIGURE_WIDTH - 0.05,
            y,
            prose.format_estimate(row.rho, row.ci),
            bold=False,
            align="right",
        )
    return figure
