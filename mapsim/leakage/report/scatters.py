"""Figures with one point per cell."""

from collections.abc import Mapping

import matplotlib.figure
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from mapsim.leakage.battery.results import BatteryResult, Estimate
from mapsim.leakage.report import formatting
from mapsim.report import prose
from mapsim.report.content import Figure
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    GRAY,
    ORANGE,
    SMALL_FONT_SIZE,
    create_figure,
    truncate_label,
    use_figure_style,
    wrap_label,
)

_CELL_STYLES = {False: ("Other cells", BLUE, "o"), True: ("Stylized source or target", ORANGE, "^")}
_MAX_VECTOR_POINTS = 2_000  # points; more would make a PDF slow to write and to open


def make_scatter_figure(result: BatteryResult, display_names: Mapping[str, str]) -> Figure:
    """Plot the outcome against the predictor, raw and with the covariates regressed out."""
    cells, partial = result.cells, result.partial
    covariates = partial.covariates if partial and not np.isnan(partial.rho) else ()
    suffix = formatting.get_rank_suffix(result.settings.statistic)

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        extremes = _select_extreme_cells(cells, result.sign)
        figure = create_figure(3.7)
        raw_axes, *residual_axes = figure.subplots(1, 1 + bool(covariates), squeeze=False)[0]
        draw_cells(raw_axes, cells, "predictor", "outcome", extremes)
        raw_axes.set_title(format_title("As measured", result, result.raw))
        raw_axes.set(
            xlabel=wrap_label(formatting.format_axis_label(result.predictor)),
            ylabel=wrap_label(formatting.format_axis_label(result.outcome)),
        )
        if partial and residual_axes:
            draw_cells(residual_axes[0], cells, "predictor_residual", "outcome_residual", extremes)
            residual_axes[0].set_title(format_title("Residuals", result, partial))
            residual_axes[0].set_xlabel(f"Predictor{suffix}, less the covariates")
            residual_axes[0].set_ylabel(f"Outcome{suffix}, less the covariates")
        legend_lines = [
            f"{number}  {truncate_label(display_names[cell.source], 22)} → "
            f"{truncate_label(display_names[cell.target], 22)}"
            for number, cell in enumerate(extremes.itertuples(), 1)
        ]
        handles = [Line2D([], [], ls="", label=line) for line in legend_lines]
        figure.legend(
            handles=handles, loc="outside lower left", ncols=2, handlelength=0, handletextpad=0
        )
        add_stylized_legend(raw_axes, cells, column_count=1)
        return figure

    caption = (
        "One point per cell. Numbers mark the highest and lowest outcome and predictor, and the "
        "predictor's two worst misses, named as source → target."
    )
    if covariates:
        caption += f" Right: both regressed on {formatting.format_columns(covariates)}."
    return Figure("scatter", caption, draw)


def make_cosine_figure(result: BatteryResult, pearson: float) -> Figure:
    """Plot the predictor against the activation cosine, to show their collinearity."""

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(3.2, 4.2)
        axes = figure.subplots()
        draw_cells(axes, result.cells, "cosine", "predictor")
        for boundary in result.cells["cosine"].quantile([1 / 3, 2 / 3]).dropna():
            axes.axvline(boundary, color=GRAY, lw=0.6, ls=":", zorder=0)
        axes.set_title(f"Pearson r = {prose.format_number(pearson)}")
        axes.set(
            xlabel=formatting.format_axis_label("cosine"),
            ylabel=wrap_label(formatting.format_axis_label(result.predictor)),
        )
        add_stylized_legend(axes, result.cells)
        return figure

    caption = "The predictor against the activation cosine. Dotted lines cut the cosine's terciles."
    return Figure("cosine", caption, draw)


def format_title(title: str, result: BatteryResult, estimate: Estimate) -> str:
    statistic = formatting.STATISTIC_LABELS[result.settings.statistic]
    return f"{title}\n{statistic} = {prose.format_estimate(estimate.rho, estimate.ci)}"


def draw_cells(
    axes: Axes, cells: pd.DataFrame, x: str, y: str, annotated: pd.DataFrame | None = None
) -> None:
    """Plot column `y` against `x`, marking stylized cells and numbering those in `annotated`."""
    size = float(np.clip(220 / np.sqrt(len(cells)), 1.5, 20))
    for is_stylized, (_, color, marker) in _CELL_STYLES.items():
        points = cells.loc[cells["stylized"] == is_stylized, [x, y]].dropna()
        sns.scatterplot(
            x=points[x].to_numpy(),
            y=points[y].to_numpy(),
            ax=axes,
            s=size,
            color=color,
            marker=marker,
            linewidth=0,
            alpha=0.65 if is_stylized or len(cells) <= _MAX_VECTOR_POINTS else 0.3,
            rasterized=len(cells) > _MAX_VECTOR_POINTS,
        )
    axes.locator_params(nbins=6)
    if annotated is not None:
        axes.margins(0.07)
        axes.scatter(annotated[x], annotated[y], s=32, fc="none", ec=DARK_GRAY, lw=0.6)
        for number, point in enumerate(annotated[[x, y]].to_numpy(), 1):
            # Alternate the offset, so that the labels of adjacent points do not overlap.
            offset = (6 if number % 2 else -6, 5 if number % 4 < 2 else -5)
            axes.annotate(
                str(number),
                point,
                offset,
                textcoords="offset points",
                ha="center",
                va="center",
                size=SMALL_FONT_SIZE,
                path_effects=[withStroke(linewidth=2, foreground="white")],
                in_layout=False,
            )


def add_stylized_legend(axes: Axes, cells: pd.DataFrame, column_count: int = 2) -> None:
    """Add a legend for the styles of `draw_cells`, if any cell is stylized."""
    if cells["stylized"].any():
        handles = [
            Line2D([], [], ls="", color=color, marker=marker, label=label)
            for label, color, marker in _CELL_STYLES.values()
        ]
        axes.figure.legend(
            handles=handles, loc="outside lower right", ncols=column_count, handletextpad=0
        )


def _select_extreme_cells(cells: pd.DataFrame, sign: int) -> pd.DataFrame:
    rank_error = (sign * cells["predictor"]).rank() - cells["outcome"].rank()
    indices = [
        index
        for values in (cells["outcome"], cells["predictor"], rank_error)
        for index in (values.idxmax(), values.idxmin())
    ]
    return cells.loc[list(dict.fromkeys(indices))]
