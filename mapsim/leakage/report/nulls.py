"""Histograms of the permutation null distributions, with the observed correlation."""

import matplotlib.figure
import seaborn as sns
from matplotlib.lines import Line2D

from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.report import formatting, tables
from mapsim.report import prose
from mapsim.report.content import Figure
from mapsim.report.style import BLUE, DARK_GRAY, create_figure, use_figure_style

_OBSERVED_STYLE: dict = {"color": BLUE, "lw": 1.6}
_BAND_STYLE: dict = {"color": DARK_GRAY, "lw": 0.8, "ls": "--"}


def make_null_figure(result: BatteryResult) -> Figure:
    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(2.3)
        panels = figure.subplots(1, 3)
        for axes, (name, rho, null) in zip(panels, tables.list_nulls(result), strict=True):
            if len(null.draws):
                # Rounded, since draws that differ only in the last bit cannot be put in bins.
                draws = null.draws.round(9)
                sns.histplot(x=draws, ax=axes, bins=36, element="step", color="#BDBDBD", lw=0)
                for edge in (-null.band, null.band):
                    if draws.min() <= edge <= draws.max() or edge * rho > 0:
                        axes.axvline(edge, **_BAND_STYLE)
            axes.axvline(rho, **_OBSERVED_STYLE)
            axes.set_title(f"{name}, {prose.format_p_value(null.p)}")
            axes.set(
                xlabel=formatting.STATISTIC_LABELS[result.settings.statistic], ylabel="", yticks=[]
            )
            axes.locator_params(axis="x", nbins=5)
            axes.spines["left"].set_visible(False)
        panels[0].set_ylabel("Share of shuffles")
        observed = Line2D([], [], label="Observed", **_OBSERVED_STYLE)
        band = Line2D([], [], label="Chance band (97.5% of shuffles are smaller)", **_BAND_STYLE)
        figure.legend(handles=[observed, band], loc="outside lower center", ncols=2)
        return figure

    caption = (
        "The correlation after shuffling the predictor's contexts. The verdict uses the left "
        "panel, which keeps differences between sources and so need not centre on 0."
    )
    return Figure("null", caption, draw)
