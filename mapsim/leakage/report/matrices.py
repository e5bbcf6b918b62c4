"""Predictor and outcome cell by cell, as heat maps and as tables."""

from collections.abc import Mapping

import matplotlib.figure
import numpy as np
import pandas as pd

from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.report import formatting
from mapsim.report.content import Figure, Table
from mapsim.report.plots import MAX_TICK_LABELS, draw_matrix
from mapsim.report.style import create_figure, use_figure_style


def make_heatmaps_figure(result: BatteryResult, display_names: Mapping[str, str]) -> Figure:
    by_rank = bool(formatting.get_rank_suffix(result.settings.statistic))

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(
            max(3.6, 2.2 + 0.115 * min(len(result.grid.sources), MAX_TICK_LABELS))
        )
        left, right = figure.subplots(1, 2)
        # Reverse the colormap for a distance, so that a good predictor resembles its outcome.
        palette = "mako" if result.sign > 0 else "mako_r"
        for axes, column, colormap in [
            (left, result.predictor, palette),
            (right, result.outcome, "mako"),
        ]:
            matrix = _get_labeled_matrix(result, column, display_names)
            draw_matrix(axes, matrix, formatting.format_axis_label(column), colormap, by_rank)
            axes.set_xlabel("Target")
        left.set_ylabel("Source")
        right.set_yticks([])
        return figure

    caption = (
        "Predictor and outcome; lighter means more leakage, predicted or measured. Self-cells and "
        "missing cells are grey."
    )
    if by_rank:
        caption += " Colours follow rank, as the statistic does, so their scale is uneven."
    return Figure("heatmaps", caption, draw)


def make_matrix_tables(result: BatteryResult, display_names: Mapping[str, str]) -> list[Table]:
    return [
        Table(
            f"{role}_matrix",
            f"{formatting.format_axis_label(column)}, with sources in rows and targets in columns.",
            _get_labeled_matrix(result, column, display_names).reset_index(names="Source / target"),
        )
        for role, column in [("predictor", result.predictor), ("outcome", result.outcome)]
    ]


def _get_labeled_matrix(
    result: BatteryResult, column: str, display_names: Mapping[str, str]
) -> pd.DataFrame:
    grid = result.grid
    values = np.where(grid.is_self, np.nan, grid.matrices[column])
    return pd.DataFrame(values, grid.sources, grid.targets).rename(
        index=display_names, columns=display_names
    )
