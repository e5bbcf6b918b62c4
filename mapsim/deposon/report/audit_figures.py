"""The paper's figures, plotted from an audit's results."""

import math

import matplotlib.figure
import numpy as np
import pandas as pd

from mapsim.deposon.audit.comparisons import compute_hit_differences
from mapsim.deposon.audit.evidence import Evidence
from mapsim.deposon.report.field_figures import (
    configure_graph_axis,
    create_row_canvas,
    truncate_rows,
)
from mapsim.report.content import Figure
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    GRAY,
    GREEN,
    ORANGE,
    create_figure,
    truncate_label,
    use_figure_style,
)

FAMILY_STYLES = {"S": ("Generated graphs", BLUE, "o"), "L": ("Concept graphs", GREEN, "s")}
MAX_PANELS = 8


def make_sign_test_figure(hits: pd.DataFrame, random: Evidence, degree: Evidence) -> Figure:
    plotted_rows, truncation_note = truncate_rows(hits)

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_row_canvas(len(plotted_rows))
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        baselines = [("random", "random", random), ("degree", "in-degree", degree)]
        for axes, (baseline, name, evidence) in zip(panels, baselines, strict=True):
            differences = compute_hit_differences(plotted_rows, baseline)
            rows = configure_graph_axis(axes, plotted_rows["graph"])
            colors = np.select([differences > 0, differences < 0], [BLUE, ORANGE], GRAY)
            axes.hlines(rows, 0, differences, colors=colors)
            axes.scatter(differences, rows, 14, colors, zorder=3)
            axes.axvline(0, color=DARK_GRAY, lw=0.6)
            axes.set(title=evidence.summary, xlabel=f"Hits of the field, less those of {name}")
        return figure

    return Figure(
        "sign_test", f"H-A1 and H-A2: the field's lead on each graph.{truncation_note}", draw
    )


def make_coordination_figure(evidence: Evidence) -> Figure:
    assert evidence.table is not None
    plotted_rows, truncation_note = truncate_rows(evidence.table)

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_row_canvas(len(plotted_rows))
        axes = figure.subplots()
        rows = configure_graph_axis(axes, plotted_rows["graph"])
        finite = np.isfinite(plotted_rows["ratio"])
        for family, (label, color, _) in FAMILY_STYLES.items():
            if (mask := finite & (plotted_rows["family"] == family)).any():
                axes.barh(rows[mask], plotted_rows["ratio"][mask], 0.65, color=color, label=label)
        for row, ratio in zip(rows[~finite], plotted_rows["ratio"][~finite], strict=True):
            axes.text(0, row, " 0/0" if math.isnan(ratio) else " x/0", va="center", color=GRAY)
        median = evidence.figures["median"]
        axes.axvline(1.05, color=ORANGE, ls=":", label="Killed up to 1.05")
        axes.axvline(1.2, color=GRAY, ls="--", label="Passed above 1.2")
        axes.axvline(median, color=DARK_GRAY, label=f"Median, {median:.2f}")
        axes.set(xlabel="Hits of the field, over those of the better baseline", xlim=(0, None))
        figure.legend(loc="outside right upper")
        return figure

    return Figure("coordination_ratio", f"GT-4: the coordination ratio.{truncation_note}", draw)


def make_hub_figure(hits: pd.DataFrame, evidence: Evidence) -> Figure:
    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(2.9)
        axes = figure.subplots()
        for family, group in hits.groupby("family"):
            label, color, marker = FAMILY_STYLES[family]
            axes.plot(group["hub"], group["field"], marker, color=color, alpha=0.8, label=label)
        hub_range = np.array([hits["hub"].min(), hits["hub"].max()])
        fitted_hits = hits["field"].mean() + evidence.arguments["effect"] * (
            hub_range - hits["hub"].mean()
        )
        axes.plot(hub_range, fitted_hits, color=DARK_GRAY, label="Least squares")
        axes.set(title=evidence.summary, ylabel="Hits of the field", ylim=(0, None))
        axes.set_xlabel("Maximum in-degree, as a fraction of all edges")
        figure.legend(loc="outside right upper")
        return figure

    caption = "The field's hits against the hub, with family and density held at their means."
    return Figure("hub_regression", caption, draw)


def make_frontier_figure(evidence: Evidence) -> Figure:
    assert evidence.table is not None
    graphs = list(evidence.table.groupby("graph", sort=False))[:MAX_PANELS]

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        row_count = math.ceil(len(graphs) / 4)
        figure = create_figure(0.7 + 1.8 * row_count)
        panels = figure.subplots(row_count, min(4, len(graphs)), sharey=True, squeeze=False).ravel()
        for axes, (name, points) in zip(panels, graphs, strict=False):
            dirichlet_points, uniform = points.iloc[:-1], points.iloc[-1]
            axes.plot(points["phi"], points["hits"], color=GRAY, lw=0.6, zorder=1)
            scatter = axes.scatter(
                dirichlet_points["phi"],
                dirichlet_points["hits"],
                18,
                dirichlet_points["alpha"],
                norm="log",
                cmap="viridis_r",
            )
            axes.plot(uniform["phi"], uniform["hits"], "*", color=ORANGE, ms=9)
            axes.axhline(0.9 * uniform["hits"], color=ORANGE, ls=":", lw=0.8)
            axes.set(title=truncate_label(name, 22), xlabel="Final Φ")
            axes.locator_params(axis="x", nbins=3)
            axes.margins(0.12)
        for axes in panels[len(graphs) :]:
            axes.remove()
        panels[0].set_ylabel("Hits")
        colorbar = figure.colorbar(
            scatter, ax=panels[: len(graphs)], label="α of the start", pad=0.02
        )
        colorbar.set_ticks(
            dirichlet_points["alpha"], labels=[f"{alpha:g}" for alpha in dirichlet_points["alpha"]]
        )
        colorbar.minorticks_off()
        return figure

    caption = (
        "GT-7: the temperature frontier. A smaller α gives a rougher start, and the star is the "
        "uniform one. The claim needs a dot right of the star, and not below the dotted line."
    )
    return Figure("temperature_frontier", caption, draw)
