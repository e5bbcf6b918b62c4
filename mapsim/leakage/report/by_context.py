"""Figures with one row per context: its within-source correlation, and its held-out score."""

from collections.abc import Mapping

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.report import formatting, tables
from mapsim.leakage.report.scatters import add_stylized_legend, draw_cells, format_title
from mapsim.report import prose
from mapsim.report.content import Figure
from mapsim.report.plots import MAX_TICK_LABELS
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    GRAY,
    GREEN,
    LIGHT_GRAY,
    ORANGE,
    create_figure,
    truncate_label,
    use_figure_style,
)

_FEATURE_STYLES: dict[str, dict] = {
    tables.FEATURE_LABELS["additive"]: {"color": GRAY, "marker": "|", "markersize": 7},
    tables.FEATURE_LABELS["predictor"]: {"color": BLUE, "marker": "o"},
    tables.FEATURE_LABELS["baselines"]: {"color": ORANGE, "marker": "^", "fillstyle": "none"},
    tables.FEATURE_LABELS["full"]: {"color": GREEN, "marker": "s", "fillstyle": "none"},
}


def make_pairs_figure(result: BatteryResult, display_names: Mapping[str, str]) -> Figure:
    """Plot the within-source correlations and the interaction residuals."""
    within, statistic = result.within_source, formatting.STATISTIC_LABELS[result.settings.statistic]

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        source_rhos = pd.Series(within.by_source, dtype=float).rename(display_names)
        figure = create_figure(max(3.1, _compute_height(len(source_rhos))))
        left, right = figure.subplots(1, 2, width_ratios=[1, 1.2])
        visible_contexts = _draw_rows(left, result.sign * source_rhos, "sources")
        left.plot(source_rhos[visible_contexts], range(len(visible_contexts)), "o", color=BLUE)
        left.axvline(within.rho, color=DARK_GRAY, lw=0.8, ls="--")
        left.set(
            title=f"Within a source\nMean = {prose.format_number(within.rho)}", xlabel=statistic
        )

        cells, x, y = result.cells, "predictor_interaction", "outcome_interaction"
        if suffix := formatting.get_rank_suffix(result.settings.statistic):
            cells = cells.assign(**cells[[x, y]].rank())
        draw_cells(right, cells, x, y)
        right.set_title(format_title("Interaction", result, result.interaction))
        right.set_xlabel(f"Predictor residual{suffix}")
        right.set_ylabel(f"Outcome residual{suffix}")
        add_stylized_legend(right, result.cells)
        return figure

    caption = (
        "Left: how well the predictor orders the targets of one source, worst first; the dashed "
        "line is the mean. Right: what is left of each cell without source and target effects."
    )
    return Figure("pairs", caption, draw)


def make_heldout_figure(result: BatteryResult, display_names: Mapping[str, str]) -> Figure:
    """Plot each held-out fold's correlation, since a pooled score can hide failing folds."""

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        folds = {
            axis: pd.DataFrame(
                {
                    name: skill.folds
                    for name, skill in tables.get_heldout_scores(result, axis).items()
                },
                dtype=float,
            ).rename(display_names)
            for axis in result.heldout
        }
        figure = create_figure(0.2 + _compute_height(max(map(len, folds.values()))))
        panels = figure.subplots(1, len(folds), squeeze=False)[0]
        for axes, (axis, frame) in zip(panels, folds.items(), strict=True):
            visible_contexts = _draw_rows(
                axes, frame[tables.FEATURE_LABELS["predictor"]], f"{axis}s"
            )
            for name, values in frame.loc[visible_contexts].items():
                line_style = _FEATURE_STYLES[name]
                axes.plot(
                    values, range(len(visible_contexts)), ls="", mew=0.8, label=name, **line_style
                )
            axes.set(title=f"Each {axis} held out", xlabel="Spearman ρ within the fold")
        figure.legend(
            handles=panels[0].get_legend_handles_labels()[0], loc="outside lower center", ncols=4
        )
        return figure

    caption = "Predicted against measured leakage within each held-out context, worst first."
    return Figure("heldout", caption, draw)


def _compute_height(row_count: int) -> float:
    """Return the figure height in inches."""
    return 1.1 + 0.125 * min(row_count, MAX_TICK_LABELS)


def _draw_rows(axes: Axes, scores: pd.Series, axis_name: str) -> pd.Index:
    """Label one row per context, lowest score first, and return the contexts that fit."""
    visible_contexts = scores.sort_values(kind="stable").index[:MAX_TICK_LABELS]
    rows = np.arange(len(visible_contexts))
    axes.hlines(
        rows, 0, 1, transform=axes.get_yaxis_transform(), color=LIGHT_GRAY, lw=0.5, zorder=0
    )
    axes.axvline(0, color=GRAY, lw=0.6, zorder=1)
    axes.set_yticks(rows, [truncate_label(name, 24) for name in visible_contexts])
    axes.set_ylim(len(visible_contexts) - 0.3, -0.7)
    axes.tick_params(axis="y", length=0, labelsize=6.5)
    axes.locator_params(axis="x", nbins=5)
    axes.spines["left"].set_visible(False)
    if len(visible_contexts) < len(scores):
        axes.set_ylabel(f"The worst {len(visible_contexts)} of {len(scores)} {axis_name}")
    return visible_contexts
