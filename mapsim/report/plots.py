"""Heat maps and line plots for the report of any study."""

import math
from collections.abc import Sequence

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, Normalize
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mapsim.report.content import Figure
from mapsim.report.style import (
    GRAY,
    LIGHT_GRAY,
    MARKERS,
    PALETTE,
    create_figure,
    truncate_label,
    use_figure_style,
    wrap_label,
)

MAX_TICK_LABELS = 30  # The maximum number of tick labels on one axis of a heat map.
MAX_LEGEND_ENTRIES = 18  # The number of distinct combinations of color and line style.


def make_heatmap_figure(
    name: str,
    caption: str,
    matrix: pd.DataFrame,
    *,
    value_label: str,
    row_label: str = "Source",
    column_label: str = "Target",
) -> Figure:
    """Return a heat map of `matrix`, labeled by its index and columns. NaN is gray."""

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        rows, columns = np.minimum(matrix.shape, MAX_TICK_LABELS)
        figure = create_figure(1.9 + 0.14 * rows, 3.0 + 0.14 * columns)
        axes = figure.subplots()
        draw_matrix(axes, matrix, value_label)
        axes.set(xlabel=column_label, ylabel=row_label)
        return figure

    return Figure(name, caption, draw)


def make_line_figure(
    name: str,
    caption: str,
    frame: pd.DataFrame,
    *,
    x: str,
    y: str,
    x_label: str,
    y_label: str,
    hue: str | None = None,
    band: tuple[float, float] | None = None,
    band_label: str = "Band",
    mark: float | None = None,
    mark_label: str = "Chosen",
) -> Figure:
    """Return a line plot of column `y` against column `x`, with a line per value of column `hue`.

    `band` shades a range of y values, and `mark` draws a vertical line at one x value.
    """

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(3.1)
        axes = figure.subplots()
        groups = list(frame.groupby(hue, sort=False)) if hue else [("", frame)]
        legend: list[Line2D | Patch] = []
        for index, (label, group) in enumerate(groups):
            points = group.dropna(subset=[x, y]).sort_values(x)
            (line,) = axes.plot(points[x], points[y], **get_line_style(index, len(points)))
            if hue and len(groups) <= MAX_LEGEND_ENTRIES:
                line.set_label(truncate_label(label))
                legend.append(line)
        if band is not None:
            legend.append(axes.axhspan(*band, color=LIGHT_GRAY, lw=0, zorder=0, label=band_label))
        if mark is not None:
            legend.append(axes.axvline(mark, color=GRAY, ls="--", lw=0.8, label=mark_label))
        if pd.api.types.is_integer_dtype(frame[x]):
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set(xlabel=x_label, ylabel=wrap_label(y_label))
        if legend:
            labels = [str(handle.get_label()) for handle in legend]
            figure.legend(legend, labels, loc="outside right upper")
        return figure

    return Figure(name, caption, draw)


def get_line_style(index: int, point_count: int) -> dict:
    """Return the color, line style and marker of a figure's `index`-th curve."""
    cycle_index, color_index = divmod(index, len(PALETTE))
    return {
        "color": PALETTE[color_index],
        "linestyle": ("-", "--", ":")[cycle_index % 3],
        "marker": MARKERS[color_index] if point_count <= 40 else "",
        "markersize": 3,
    }


def draw_matrix(
    axes: Axes, matrix: pd.DataFrame, value_label: str, palette: str = "mako", by_rank: bool = False
) -> None:
    """Draw a heat map and its color bar. With `by_rank`, colors are spaced by quantile."""
    import seaborn as sns

    # seaborn's heatmap renders the whole figure to test its labels, which triples the cost.
    values = matrix.to_numpy(float)
    finite_values = values[np.isfinite(values)] if np.isfinite(values).any() else np.zeros(1)
    norm, ticks = _compute_color_scale(finite_values, by_rank)
    colormap = sns.color_palette(palette, as_cmap=True).with_extremes(bad="#BDBDBD")
    image = axes.imshow(values, colormap, norm, aspect="auto", interpolation="nearest")
    low, high = image.get_clim()
    clipped = int(finite_values.min() < low) + 2 * int(finite_values.max() > high)
    colorbar = axes.figure.colorbar(
        image,
        location="top",
        aspect=28,
        pad=0.02,
        extend=("neither", "min", "max", "both")[clipped],
    )
    if ticks is not None:
        colorbar.set_ticks(ticks.tolist(), labels=_format_distinct(ticks))
    colorbar.minorticks_off()
    colorbar.set_label(wrap_label(value_label))
    colorbar.ax.spines[:].set_visible(False)
    axes.set_xticks(*_select_ticks(matrix.columns), rotation=90)
    axes.set_yticks(*_select_ticks(matrix.index))
    # Draw tick marks only if some rows or columns have no label.
    axes.tick_params(length=2 * (max(matrix.shape) > MAX_TICK_LABELS), labelsize=6)
    axes.spines[:].set_visible(False)


def _compute_color_scale(
    finite_values: np.ndarray, by_rank: bool
) -> tuple[Normalize, np.ndarray | None]:
    """Return a color normalization that is robust to outliers, and any color bar ticks."""
    edges = np.unique(np.quantile(finite_values, np.linspace(0, 1, 21)))
    if by_rank and len(edges) == 21:
        return BoundaryNorm(edges, 256), edges[::5]
    low, high = np.quantile(finite_values, [0.02, 0.98], method="nearest")
    return Normalize(*((low, high) if low < high else edges[[0, -1]])), None


def _format_distinct(values: np.ndarray) -> list[str]:
    """Format `values` with the fewest significant digits that keep them distinct."""
    candidates = ([f"{value:.{digits}g}" for value in values] for digits in range(3, 18))
    texts = next(texts for texts in candidates if len(set(texts)) == len(texts))
    return [text.replace("-", "−") for text in texts]


def _select_ticks(names: Sequence[object]) -> tuple[range, list[str]]:
    """Return the positions and labels of evenly spaced ticks, at most `MAX_TICK_LABELS`."""
    positions = range(0, len(names), max(1, math.ceil(len(names) / MAX_TICK_LABELS)))
    return positions, [truncate_label(names[position]) for position in positions]
