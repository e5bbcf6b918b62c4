"""The figures of stage=field."""

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mapsim.deposon.field.arms import ARM_LABELS
from mapsim.report.content import Figure
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    GRAY,
    GREEN,
    LIGHT_GRAY,
    ORANGE,
    PALETTE,
    create_figure,
    truncate_label,
    use_figure_style,
)

MAX_GRAPHS = 40  # rows of one figure
ARM_STYLES = {
    "field": (BLUE, "o"),
    "degree": (ORANGE, "^"),
    "shared_parents": (PALETTE[4], "v"),
    "prior": (GREEN, "s"),
    "hybrid": (PALETTE[3], "D"),
}


def configure_graph_axis(axes: Axes, names: pd.Series) -> np.ndarray:
    """Label one y position per graph, from the top down, and return the positions."""
    rows = np.arange(len(names))
    axes.set_yticks(rows, [truncate_label(name) for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color=LIGHT_GRAY, lw=0.5)
    axes.set_axisbelow(True)
    return rows


def create_row_canvas(row_count: int) -> matplotlib.figure.Figure:
    return create_figure(max(1.6, 1.0 + 0.15 * row_count))


def truncate_rows(table: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """Return the first `MAX_GRAPHS` rows, and a caption suffix if any were dropped."""
    truncation_note = f" Only the first {MAX_GRAPHS} graphs." if len(table) > MAX_GRAPHS else ""
    return table.head(MAX_GRAPHS), truncation_note


def make_hits_figure(
    name: str, caption: str, table: pd.DataFrame, arms: list[str], top_k: int
) -> Figure:
    plotted_rows, truncation_note = truncate_rows(table)

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_row_canvas(len(plotted_rows))
        axes = figure.subplots()
        rows = configure_graph_axis(axes, plotted_rows["graph"])
        axes.plot(
            plotted_rows["chance"], rows, "|", color=DARK_GRAY, ms=8, label="Chance", zorder=3
        )
        for arm in arms:
            color, marker = ARM_STYLES[arm]
            fill = color if arm == "field" else "none"
            axes.plot(plotted_rows[arm], rows, marker, color=color, mfc=fill, label=ARM_LABELS[arm])
        axes.set(xlabel=f"Hits@{top_k} on named edges", xlim=(-0.02, 1.02))
        figure.legend(loc="outside upper center", ncols=len(arms) + 1)
        return figure

    return Figure(name, caption + truncation_note, draw)


def make_fusion_figure(table: pd.DataFrame, top_k: int) -> Figure:
    curves = [
        ("hybrid", "The prior", GREEN, "s-"),
        ("shuffled", "Its confidences shuffled", PALETTE[3], "D--"),
        ("random_edges", "Random edges", ORANGE, "^--"),
        ("empty_prior", "An empty prior", GRAY, "v:"),
    ]

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(2.8)
        axes = figure.subplots()
        points = table.sort_values("weight")
        for column, label, color, line_style in curves:
            axes.plot(points["weight"], points[column], line_style, color=color, label=label)
        axes.axhline((table["hybrid"] - table["gain"]).iloc[0], color=BLUE, label="Field alone")
        if (max_weight := table["weight"].max()) > 1:
            axes.axvspan(
                1, max_weight, color=LIGHT_GRAY, lw=0, zorder=0, label="Field counts negatively"
            )
        axes.set(xlabel="Weight of the prior, λ", ylabel=f"Hits@{top_k}", ylim=(-0.02, 1.02))
        figure.legend(loc="outside right upper")
        return figure

    return Figure("fusion", "The field mixed with the prior, and with null priors.", draw)
