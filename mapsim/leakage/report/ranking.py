"""The ranking of predictors: a line for the summary, a figure and a table."""

from collections.abc import Sequence

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mapsim.leakage.battery.results import BatteryResult, RankedCorrelation, RankedPredictor
from mapsim.leakage.report import formatting
from mapsim.report import prose
from mapsim.report.content import Block, Figure, Table
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    SMALL_FONT_SIZE,
    create_figure,
    truncate_label,
    use_figure_style,
)

RANKED_STATISTICS = {"raw": "Raw", "within_source": "Within a source", "interaction": "Interaction"}


def format_ranking(result: BatteryResult) -> list[str]:
    """Return one line naming the best predictor on each statistic, or none without a ranking."""
    if result.ranking is None:
        return []
    predictors = result.ranking.predictors
    tested = predictors[result.settings.predictor]
    leaders, tested_ranks = [], []
    for key, title in RANKED_STATISTICS.items():
        entries: dict[str, RankedCorrelation] = {
            name: getattr(predictor, key) for name, predictor in predictors.items()
        }
        if best := [name for name, entry in entries.items() if entry.rank == 1]:
            rho = prose.format_number(entries[best[0]].rho)
            leaders.append(f"{title.lower()}, {' = '.join(best)} ({rho})")
            tested_ranks.append(str(getattr(tested, key).rank or "nowhere"))
    if not leaders:
        return [f"The ranking of {len(predictors)} predictors is undefined."]
    return [
        f"Best of {len(predictors)} predictors: {'; '.join(leaders)}. "
        f"The one under test ranks {prose.format_list(tested_ranks)}."
    ]


def build_ranking_blocks(result: BatteryResult) -> list[Block]:
    if result.ranking is None:
        return []
    ranked = list(result.ranking.predictors.values())
    text = (
        f"All predictors are read on the same {prose.format_count(result.ranking.n, 'cell')} and "
        "in the "
        "same bootstrap draws. Distances are negated, so more is better. Compare two predictors by "
        "the interval of their difference: their own intervals can overlap although one wins in "
        "every draw. No interval is widened for the number of predictors."
    )
    if dropped_count := result.raw.n - result.ranking.n:
        dropped_cells = prose.format_count(dropped_count, "cell")
        text += f" This leaves out {dropped_cells} that a compared predictor lacks."
    caption = (
        "Top: each predictor with its 95% interval, and its rank at the right; the one under test "
        "is dark. Bottom: its difference to the one under test, orange where the interval "
        "excludes 0. Rows are ordered within a source, and an empty one is undefined."
    )
    statistic = formatting.STATISTIC_LABELS[result.settings.statistic]
    figure = Figure("ranking", caption, lambda: _draw_ranking(ranked, result.predictor, statistic))
    return [text, figure, _make_table(ranked, statistic)]


def _make_table(ranked: Sequence[RankedPredictor], statistic: str) -> Table:
    rows = [
        (
            title,
            entry.rank,
            predictor.column,
            predictor.sign,
            entry.rho,
            *entry.ci,
            entry.difference,
            *entry.difference_ci,
        )
        for key, title in RANKED_STATISTICS.items()
        for predictor in sorted(
            ranked, key=lambda predictor: getattr(predictor, key).rank or np.inf
        )
        for entry in [getattr(predictor, key)]
    ]
    header = ["Read", "Rank", "Predictor", "Sign", statistic, "Low", "High"]
    header += ["Difference", "Difference low", "Difference high"]
    caption = "Each predictor on each read, and its difference to the one under test."
    return Table("ranking", caption, pd.DataFrame(rows, columns=header).astype({"Rank": "Int64"}))


@use_figure_style()
def _draw_ranking(
    ranked: Sequence[RankedPredictor], tested: str, statistic: str
) -> matplotlib.figure.Figure:
    compared = [predictor for predictor in ranked if predictor.column != tested]
    figure = create_figure(1.3 + 0.17 * (len(ranked) + len(compared)))
    heights = [len(ranked), len(compared)]
    top, bottom = figure.subplots(2, 3, sharex="row", sharey="row", height_ratios=heights)
    for upper_axes, lower_axes, (key, title) in zip(
        top, bottom, RANKED_STATISTICS.items(), strict=True
    ):
        entries: list[RankedCorrelation] = [getattr(predictor, key) for predictor in ranked]
        colors = [DARK_GRAY if predictor.column == tested else BLUE for predictor in ranked]
        _draw_intervals(upper_axes, ranked, [(entry.rho, *entry.ci) for entry in entries], colors)
        upper_axes.set(title=title, xlabel=statistic)
        edge_transform = upper_axes.get_yaxis_transform()
        for row, entry in enumerate(entries):
            rank = str(entry.rank or "–")
            upper_axes.text(
                1.02,
                row,
                rank,
                transform=edge_transform,
                va="center",
                size=SMALL_FONT_SIZE,
                color=GRAY,
            )

        differences = [
            (entry.difference, *entry.difference_ci)
            for entry in (getattr(predictor, key) for predictor in compared)
        ]
        _draw_intervals(
            lower_axes,
            compared,
            differences,
            [ORANGE if low * high > 0 else GRAY for _, low, high in differences],
        )
        lower_axes.set_xlabel("Paired difference")
    return figure


def _draw_intervals(
    axes: Axes,
    ranked: Sequence[RankedPredictor],
    values: Sequence[Sequence[float]],
    colors: list[str],
) -> None:
    rows = np.arange(len(ranked))
    estimates, low, high = np.array(values).T
    axes.axvline(0, color=GRAY, lw=0.6)
    axes.hlines(rows, low, high, color=colors, lw=1.3)
    axes.scatter(estimates, rows, s=14, c=colors, zorder=3)
    names = [
        prose.capitalize_first(formatting.format_column(predictor.column))
        + (", negated" if predictor.sign < 0 else "")
        for predictor in ranked
    ]
    axes.set_yticks(rows, [truncate_label(name, 42) for name in names])
    axes.set(ylim=(len(rows) - 0.5, -0.5), axisbelow=True)
    axes.grid(axis="y", color=LIGHT_GRAY, lw=0.4)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=4)
