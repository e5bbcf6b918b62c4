"""The correlation by layer, with the chance band and the noise ceiling."""

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.report import formatting
from mapsim.report.content import Figure
from mapsim.report.plots import MAX_LEGEND_ENTRIES, get_line_style
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    FIGURE_WIDTH,
    GRAY,
    create_figure,
    truncate_label,
    use_figure_style,
)

# The line style of each threshold. Markers keep one that exists at a single layer visible.
_THRESHOLD_STYLES: dict[str, dict] = {
    "band": {"label": "Chance band", "ls": "--", "marker": "_"},
    "family_band": {"label": "Family-wise band", "ls": "-.", "color": DARK_GRAY},
    "ceiling": {"label": "Noise ceiling", "ls": ":", "marker": "v", "markersize": 3},
}


def make_layer_figure(result: BatteryResult) -> Figure:
    ceiling = result.ceiling.value if result.ceiling else np.nan
    points = pd.DataFrame(
        [
            (layer, variant.rho, *variant.ci, variant.null.band)
            for layer, variant in result.layer_curve.items()
        ],
        columns=["layer", "rho", "low", "high", "band"],
    ).assign(ceiling=ceiling, sign=result.sign, panel="", series="")
    caption = "The predictor at each layer. Each band is for one layer alone, not for the best."
    if result.ceiling:
        caption += " The ceiling is that of the tested layer."
    statistic = formatting.STATISTIC_LABELS[result.settings.statistic]
    return Figure("layers", caption, lambda: draw_layers(points, statistic))


@use_figure_style()
def draw_layers(points: pd.DataFrame, statistic: str) -> matplotlib.figure.Figure:
    """Draw one subplot per value of the column `panel`, and one curve per `series`.

    The other columns are layer, rho, low, high, sign, and any keys of `_THRESHOLD_STYLES`.
    """
    series = list(points["series"].unique())
    legend_series = series if 1 < len(series) <= MAX_LEGEND_ENTRIES else []
    thresholds = {
        name: line_style
        for name, line_style in _THRESHOLD_STYLES.items()
        if name in points.dropna(axis=1, how="all")
    }
    panel_count = points["panel"].nunique()
    figure = create_figure(
        2.9 + 0.08 * len(legend_series), FIGURE_WIDTH if panel_count > 1 or legend_series else 5.4
    )
    panels = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
    for axes, (title, panel) in zip(panels, points.groupby("panel", sort=False), strict=True):
        for name, curve in panel.sort_values("layer").groupby("series"):
            line_style = get_line_style(series.index(name), len(curve))
            color, x = line_style["color"], curve["layer"]
            axes.fill_between(x, curve["low"], curve["high"], color=color, alpha=0.12, lw=0)
            axes.plot(x, curve["rho"], **line_style)
            for threshold, threshold_style in thresholds.items():
                y = curve["sign"] * curve[threshold]
                axes.plot(
                    x,
                    y,
                    **{
                        "color": color if legend_series else DARK_GRAY,
                        "lw": 0.8,
                        **threshold_style,
                    },
                )
        axes.axhline(0, color=GRAY, lw=0.6, zorder=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if panel["layer"].nunique() <= 10:
            axes.set_xticks(panel["layer"].unique())
        axes.set(title=title, xlabel="Layer")
    panels[0].set_ylabel(statistic)

    handles = [
        Patch(color=GRAY if legend_series else BLUE, alpha=0.15, lw=0, label="95% interval")
    ] + [
        Line2D([], [], **{"color": DARK_GRAY, "lw": 0.8, **threshold_style})
        for threshold_style in thresholds.values()
    ]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles))
    if legend_series:
        curves = [Line2D([], [], **get_line_style(index, 1)) for index in range(len(legend_series))]
        labels = [truncate_label(name, 56) for name in legend_series]
        figure.legend(curves, labels, loc="outside lower center", ncols=2)
    return figure
