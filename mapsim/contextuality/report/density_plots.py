"""Density plots of the instances' measures, with the contextual regions shaded."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.ticker import NullFormatter

from mapsim.contextuality.anaphora.imposed import CBD_THRESHOLD, SHEAF_THRESHOLD, ImposedMeasures
from mapsim.report.content import Figure
from mapsim.report.style import BLUE, GRAY, ORANGE, create_figure

BIN_COUNT, CHUNK_INSTANCES = 90, 1_000_000
SHEAF_REGION_STYLE: dict[str, Any] = {"color": ORANGE, "alpha": 0.25, "linewidth": 0, "zorder": 0}
CBD_REGION_STYLE: dict[str, Any] = {"color": BLUE, "alpha": 0.15, "linewidth": 0, "zorder": 0}


def plot_imposed_density(measures: ImposedMeasures) -> Figure:
    def draw() -> MatplotlibFigure:
        figure = create_figure(3.6, 5.2)
        axes = figure.subplots()
        axes.axhspan(0, CBD_THRESHOLD, label="CbD-contextual: Δ < 2", **CBD_REGION_STYLE)
        axes.axvspan(0, SHEAF_THRESHOLD, label="Sheaf-contextual: SF < 1/6", **SHEAF_REGION_STYLE)
        _draw_histogram(axes, measures.sf, measures.delta, (1, 6))
        axes.axhline(CBD_THRESHOLD, color=BLUE, linewidth=0.8)
        axes.axvline(SHEAF_THRESHOLD, color=ORANGE, linewidth=0.8)
        axes.plot([1, 0, 1], [2, 0, 6], ":", color=GRAY, label="What the schema allows")
        axes.set(xlabel="Signalling fraction, SF", ylabel="Direct influence, Δ")
        axes.legend(loc="upper left", bbox_to_anchor=(0.18, 1))
        return figure

    return Figure("plane", "Every instance, by the two numbers that decide its verdicts.", draw)


def plot_measured_density(instances: pd.DataFrame) -> Figure:
    def draw() -> MatplotlibFigure:
        figure = create_figure(3)
        left, right = figure.subplots(1, 2)
        left.fill([0, 1 / 6, 0], [0, 1, 1], **SHEAF_REGION_STYLE)
        _draw_histogram(left, instances["sf"], instances["cf"], (1, 1))
        left.plot([0, 1 / 6], [0, 1], color=ORANGE)
        left.set(xlabel="Signalling fraction, SF", ylabel="Contextual fraction, CF")
        left.set_title("Sheaf-contextual where CF > 6 SF")
        right.fill([0, 2, 0], [1, 3, 3], **CBD_REGION_STYLE)
        _draw_histogram(right, instances["delta"], instances["s_odd"], (6, 3))
        right.plot([0, 2], [1, 3], color=ORANGE)
        right.set(xlabel="Direct influence, Δ", ylabel="s_odd")
        right.set_title("CbD-contextual where s_odd > Δ + 1")
        return figure

    return Figure("plane", "Every instance. Those in a shaded region are contextual.", draw)


def _draw_histogram(
    axes: Axes, x: np.ndarray, y: np.ndarray, axis_limits: tuple[float, float]
) -> None:
    """Draw a 2D histogram with log-scaled counts, from the origin to `axis_limits` (x, y)."""
    counts, flat = np.zeros(BIN_COUNT**2), [np.ravel(x), np.ravel(y)]
    for start in range(0, x.size, CHUNK_INSTANCES):
        x_bins, y_bins = (
            (values[start : start + CHUNK_INSTANCES] * (BIN_COUNT / limit))
            .astype(int)
            .clip(0, BIN_COUNT - 1)
            for values, limit in zip(flat, axis_limits, strict=True)
        )
        counts += np.bincount(y_bins * BIN_COUNT + x_bins, minlength=BIN_COUNT**2)
    image = axes.imshow(
        np.ma.masked_equal(counts.reshape(BIN_COUNT, BIN_COUNT), 0),
        cmap="viridis_r",
        norm=LogNorm(1, max(counts.max(), 10)),
        extent=(0, axis_limits[0], 0, axis_limits[1]),
        origin="lower",
        aspect="auto",
        interpolation="nearest",
    )
    # Default log-scale labels use mathtext, which mapsim's style disables.
    colorbar = axes.figure.colorbar(image, ax=axes, label="Instances", format="{x:,.0f}")
    colorbar.ax.yaxis.set_minor_formatter(NullFormatter())
