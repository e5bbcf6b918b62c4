"""Draw a problem's graph, with paths running from left to right."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise

import matplotlib.figure
import networkx as nx
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, Patch

from mapsim.deposon.paths.graph import Graph, NodePath
from mapsim.deposon.paths.scattering import NodeState
from mapsim.report.style import GRAY, GREEN, create_figure, truncate_label, use_figure_style

Position = tuple[float, float]
FILL_COLORS = {"trap": "#F9DFCC", "operation": "#D3E7F3", "step": "#D3E7F3"}


@use_figure_style()
def draw_graph(
    graph: Graph, states: Mapping[str, NodeState], winner: NodePath
) -> matplotlib.figure.Figure:
    decoys = [
        node
        for node in graph.successors[graph.start]
        if graph.types[node] == "trap"
        and node != graph.goal
        and graph.successors[node] in ([], [graph.goal])
    ]
    positions = _compute_layout(graph, decoys)
    xs, ys = zip(*positions.values(), strict=True)
    column_count, row_count = int(max(xs)) + 1, int(max(ys) - min(ys)) + 1
    figure = create_figure(min(0.4 + 0.56 * row_count, 7.0))
    axes = figure.subplots()
    font_size = min(6.5, 80 / column_count, 110 / row_count)
    max_label_length = max(5, 96 // column_count)
    boxes = {}
    for node, (x, y) in positions.items():
        label = graph.labels.get(node, "")
        lines = [truncate_label(node, 32 if node in decoys else max_label_length)]
        lines += [label] if 0 < len(label) <= max_label_length else []
        text = "\n".join([*lines, f"T {states[node].transmit:.2f}"])
        fill = FILL_COLORS.get(graph.types[node], "white")
        box_style = {"boxstyle": "round,pad=0.35", "fc": fill, "ec": GRAY, "lw": 0.6}
        boxes[node] = axes.text(
            x, y, text, ha="center", va="center", size=font_size, bbox=box_style
        )
    winning_edges = set(pairwise(winner))
    for source, target, _ in graph.edges:
        is_winning = (source, target) in winning_edges
        arrow = FancyArrowPatch(
            positions[source],
            positions[target],
            patchA=boxes[source].get_bbox_patch(),
            patchB=boxes[target].get_bbox_patch(),
            connectionstyle=_get_connection_style(
                positions[source], positions[target], source in decoys, target in decoys
            ),
            arrowstyle="-|>",
            mutation_scale=7,
            color=GREEN if is_winning else GRAY,
            lw=1.5 if is_winning else 0.6,
            zorder=4 + is_winning,  # After the boxes, whose size is known only once they are drawn.
        )
        axes.add_artist(arrow)
    axes.set(xlim=(-0.5, column_count - 0.5), ylim=(max(ys) + 0.5, min(ys) - 0.5))
    axes.set_axis_off()
    legend = [
        Line2D([], [], color=GREEN, lw=1.5, label="Winning path"),
        Patch(fc=FILL_COLORS["step"], ec=GRAY, lw=0.6, label="Operation or step"),
        Patch(fc=FILL_COLORS["trap"], ec=GRAY, lw=0.6, label="Labelled as a trap"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=3)
    return figure


def _get_connection_style(
    source: Position, target: Position, from_decoy: bool, to_decoy: bool
) -> str:
    """Return a Matplotlib connection style that routes an arrow around intermediate nodes."""
    if from_decoy or (to_decoy and source[0] == 0):
        return "angle,angleA=0,angleB=90" if from_decoy else "angle,angleA=90,angleB=0"
    dx, dy = target[0] - source[0], target[1] - source[1]
    return "arc3" if dx == 1 or (dx, dy) == (0, 1) else "arc3,rad=0.1"


def _compute_layout(graph: Graph, decoys: list[str]) -> dict[str, Position]:
    """Return each node's (column, row). Decoys go at the bottom, inputs above their successors."""
    depths = nx.single_source_shortest_path_length(nx.DiGraph(graph.successors), graph.start)
    last_column = depths[graph.goal] = max(
        2, 1 + max(depth for node, depth in depths.items() if node != graph.goal)
    )
    positions: dict[str, Position] = {}
    rows_below: Counter[int] = Counter()
    for node, column in depths.items():
        if node not in decoys:
            positions[node] = column, rows_below[column]
            rows_below[column] += 1
    positions |= {
        node: (last_column / 2, row) for row, node in enumerate(decoys, max(rows_below.values()))
    }
    rows_above: Counter[int] = Counter()
    for node in graph.types:
        if node not in positions and graph.degrees[node]:
            column = next(
                (depths[successor] for successor in graph.successors[node] if successor in depths),
                0,
            )
            rows_above[column] += 1
            positions[node] = column, -rows_above[column]
    return positions
