"""The figures of stage=paths."""

from collections.abc import Mapping, Sequence

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from mapsim.deposon.paths.comparison import SetResult
from mapsim.deposon.paths.graph import Graph, NodePath
from mapsim.deposon.paths.scattering import Passage
from mapsim.deposon.values import format_answer
from mapsim.report.style import (
    BLUE,
    GRAY,
    ORANGE,
    PALETTE,
    SMALL_FONT_SIZE,
    create_figure,
    truncate_label,
    use_figure_style,
)

ENERGY_COLORS = {"reflected": ORANGE, "dissipated": GRAY, "transmitted": BLUE}


@use_figure_style()
def draw_accuracy(set_results: Mapping[str, SetResult], variant: str) -> matplotlib.figure.Figure:
    arms = list(next(iter(set_results.values())).arms)
    figure = create_figure(0.8 + 0.17 * len(arms))
    panels = figure.subplots(1, len(set_results), sharey=True, squeeze=False)[0]
    for axes, (name, result) in zip(panels, set_results.items(), strict=True):
        accuracies = [result.arms[arm].accuracy for arm in arms]
        bars = axes.barh(
            arms, accuracies, 0.7, color=[BLUE if arm == variant else "#BDBDBD" for arm in arms]
        )
        axes.bar_label(
            bars,
            [f"{accuracy:.1%}" for accuracy in accuracies],
            padding=2,
            fontsize=SMALL_FONT_SIZE,
        )
        axes.set(title=f"{truncate_label(name, 40)} (n = {result.n:,})", xlabel="Correct")
        axes.set(xlim=(0, 1.16), xticks=np.linspace(0, 1, 5), ylim=(len(arms) - 0.4, -0.6))
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines["bottom"].set_bounds(0, 1)
    return figure


@use_figure_style()
def draw_accuracy_by_length(
    accuracy_by_length: Mapping[int, Mapping[str, float]], arms: Sequence[str]
) -> matplotlib.figure.Figure:
    figure = create_figure(2.6)
    axes = figure.subplots()
    positions, width = np.arange(len(accuracy_by_length)), 0.8 / len(arms)
    for index, (arm, color) in enumerate(zip(arms, ["#BDBDBD", *PALETTE], strict=False)):
        accuracies = [row[arm] for row in accuracy_by_length.values()]
        axes.bar(positions - 0.4 + (index + 0.5) * width, accuracies, width, color=color, label=arm)
    axes.set_xticks(
        positions,
        [f"{length}\n({row['problems']:,})" for length, row in accuracy_by_length.items()],
    )
    axes.set(xlabel="Operations or steps in the true chain (problems)", ylabel="Correct")
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper right", ncols=len(arms))
    return figure


@use_figure_style()
def draw_energy(
    graph: Graph, passages: Sequence[Passage], winner: NodePath
) -> matplotlib.figure.Figure:
    figure = create_figure(1.0 + 0.34 * len(passages))
    axes = figure.subplots()
    tick_labels = []
    for row, passage in enumerate(passages):
        _draw_passage(axes, row, passage)
        fate = "wins" if passage.path == winner else f"{passage.fate}, discarded"
        route = truncate_label(" → ".join(passage.path[1:-1]) or "straight to the goal", 40)
        answer = format_answer(graph.get_answer(passage.path))
        tick_labels.append(f"{route}\n{fate}; score {passage.score:.3g}; answer {answer}")
    axes.set_yticks(range(len(tick_labels)), tick_labels)
    axes.set(
        xlim=(0, 1), ylim=(len(tick_labels) - 0.5, -0.5), xlabel="Fraction of the path's energy"
    )
    legend = [
        Patch(color=color, label=component.capitalize())
        for component, color in ENERGY_COLORS.items()
    ]
    figure.legend(handles=legend, loc="outside upper right", ncols=3)
    return figure


def _draw_passage(axes: Axes, row: int, passage: Passage) -> None:
    """Draw a stacked bar: each node's reflected and dissipated energy, then the remainder."""
    segments = [
        (node, component, getattr(entry, component))
        for node, entry in zip(passage.path, passage.entries, strict=True)
        for component in ("reflected", "dissipated")
    ]
    segments.append(("", "transmitted", passage.total.transmitted))
    nodes, components, widths = zip(
        *(segment for segment in segments if segment[2] > 1e-4), strict=True
    )
    lefts = np.cumsum(widths) - widths
    colors = [ENERGY_COLORS[component] for component in components]
    spans = list(zip(lefts, widths, strict=True))
    axes.broken_barh(spans, (row - 0.35, 0.7), facecolors=colors, edgecolor="white", lw=0.4)
    for node, (left, width) in zip(nodes, spans, strict=True):
        texts = [f"{node} {width:.2f}".strip(), node]
        if text := next((text for text in texts if 0.014 * len(text) < width), ""):
            axes.text(left + width / 2, row, text, ha="center", va="center", size=6, c="white")
