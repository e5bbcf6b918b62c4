"""Format and plot contextuality rates next to their chance baselines."""

import math
from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.ticker import PercentFormatter

from mapsim.contextuality.anaphora.imposed import CHANCE_RATES, NEAR_TIE_TOLERANCE
from mapsim.contextuality.resampling import Estimate
from mapsim.report.content import Section
from mapsim.report.style import GRAY, create_figure

CRITERION_LABELS = {"sheaf": "Sheaf-contextual", "cbd": "CbD-contextual"}
IMPOSED_SCHEMA_SECTION = Section(
    "What the schema itself forces",
    [
        'The words "the same one" and "the other one" put six zeros into every table. They are '
        "not measured, and they alone make the contextual fraction 1 and s_odd 3, whatever the "
        "model says. What is measured is one probability in each of three sentences.",
        "So a verdict tells how undecided and how consistent the model is, and no more. An "
        "instance is sheaf-contextual if all three probabilities lie between 5/12 and 7/12. It is "
        "CbD-contextual if P1 − P2 + P3 lies between 0 and 1. A model that always says one half "
        "is contextual every time.",
        "Three uniform random numbers in place of the model are sheaf-contextual once in 216 "
        "(0.46%), and CbD-contextual two times in three. The published corpus rate of 71% is close "
        "to that, and its 0.148% is below it. joint=measured imposes no zero.",
    ],
)


def format_percent(fraction: float) -> str:
    return f"{fraction:.2%}" if fraction < 0.01 else f"{fraction:.1%}"


def format_rate(name: str, count: int, rate: Estimate, show_chance: bool = True) -> str:
    """Return a summary line with the count, the rate and its interval, if defined."""
    interval = (
        ""
        if math.isnan(rate.ci[0])
        else f" (95% interval: {' to '.join(map(format_percent, rate.ci))})"
    )
    baseline = f" Chance gives {format_percent(CHANCE_RATES[name])}." if show_chance else ""
    return (
        f"{CRITERION_LABELS[name]}: {count:,}, or {format_percent(rate.value)}{interval}.{baseline}"
    )


def format_near_ties(near_tie_counts: Mapping[str, int]) -> str:
    return (
        f"Within {NEAR_TIE_TOLERANCE:g} of a threshold, where rounding may decide: "
        f"{near_tie_counts['sheaf']:,} (sheaf) and {near_tie_counts['cbd']:,} (CbD)."
    )


def create_rate_panels(
    xlabel: str, show_chance: bool = True
) -> tuple[MatplotlibFigure, dict[str, Axes]]:
    """Return a figure and one axes per criterion, keyed by "sheaf" and "cbd"."""
    figure = create_figure(2.8)
    panels = dict(zip(CRITERION_LABELS, figure.subplots(1, 2), strict=True))
    for name, axes in panels.items():
        axes.set(title=CRITERION_LABELS[name], xlabel=xlabel, ylabel="Fraction of instances")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        if show_chance:
            axes.axhline(CHANCE_RATES[name], color=GRAY, linestyle="--", linewidth=0.9)
    return figure, panels
