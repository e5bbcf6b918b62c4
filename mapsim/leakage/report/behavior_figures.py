"""The figures of stage=behaviors.

A *cell* is one (behavior, evaluation) pair, and a *family* is a group of behaviors. A *map* is a
ridge regression from a prompt's last hidden state to the mean hidden state of its answer.
"""

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mapsim.leakage.behaviors import ROLES
from mapsim.leakage.behaviors.scoring import Transfer
from mapsim.leakage.behaviors.verdict import MIN_TAU
from mapsim.report.content import Figure
from mapsim.report.plots import MAX_TICK_LABELS, draw_matrix
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    GRAY,
    ORANGE,
    create_figure,
    truncate_label,
    use_figure_style,
)

_ROW_HEIGHT = 0.16  # inches per named row
_SIMILARITY_LABEL, _CHANGE_LABEL = "Map similarity (R²)", "Trained − base, z-scored per evaluation"


def plot_families(transfer: Transfer) -> Figure:
    """Plot each cell's z-scored change against its similarity, and each family's weighted τ."""

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        taus = pd.Series({name: score.tau for name, score in transfer.families.items()})
        taus, mean_row = taus.sort_values(ascending=False), len(taus)
        figure = create_figure(max(2.8, 0.8 + _ROW_HEIGHT * len(taus)))
        left, right = figure.subplots(1, 2)
        left.scatter(transfer.cells["similarity"], transfer.cells["z"], s=10, color=BLUE, lw=0)
        left.set(xlabel=_SIMILARITY_LABEL, ylabel=_CHANGE_LABEL, title="Scored cells")
        right.axvline(0, color=GRAY, lw=0.6)
        right.axvline(MIN_TAU, color=GRAY, lw=0.8, ls="--")
        right.scatter(taus, range(len(taus)), s=16, color=BLUE, zorder=3)
        right.plot(transfer.ci, [mean_row, mean_row], color=DARK_GRAY)
        right.scatter(transfer.tau, mean_row, s=22, color=DARK_GRAY, marker="D", zorder=3)
        _label_rows(right, [*taus.index, "Mean"])
        right.set(xlabel="Weighted τ", xlim=(-1.05, 1.05), title="Each family")
        return figure

    caption = (
        "Left: outcome against similarity. Right: the weighted τ on each family's cells, and their "
        f"mean with its 95% interval. A pass needs a mean of {MIN_TAU:.2f} (dashed) or more."
    )
    return Figure("families", caption, draw)


def plot_feasibility(corpora: pd.DataFrame) -> Figure:
    """Plot the held-out R² of each corpus's map against its shuffled baseline.

    Args:
        corpora: One row per corpus, with `name`, `role`, `r2`, `shuffled` (the 95th percentile of
            R² with shuffled answers) and `feasible` (whether `r2` exceeds both that and 0).
    """

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(1.1 + _ROW_HEIGHT * corpora["role"].value_counts().max())
        panels = figure.subplots(1, 2, sharex=True)
        for axes, role, title in zip(panels, ROLES, ["Behaviors", "Evaluations"], strict=True):
            role_corpora = corpora[corpora["role"] == role]
            rows, is_feasible = np.arange(len(role_corpora)), role_corpora["feasible"].to_numpy()
            axes.axvline(0, color=GRAY, lw=0.6)
            axes.scatter(
                role_corpora["r2"][is_feasible], rows[is_feasible], s=16, c=BLUE, label="Feasible"
            )
            axes.scatter(
                role_corpora["r2"][~is_feasible],
                rows[~is_feasible],
                s=16,
                c=ORANGE,
                marker="x",
                label="Not scored",
            )
            axes.scatter(
                role_corpora["shuffled"], rows, c=GRAY, marker="|", label="Shuffled answers"
            )
            _label_rows(axes, role_corpora["name"].tolist())
            axes.set(xlabel="Split-half R²", title=title)
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        return figure

    caption = (
        "A corpus is scored only if the map of its first half predicts its second half better than "
        "0, and than the 95th percentile of refits with shuffled answers. More rows help."
    )
    return Figure("feasibility", caption, draw)


def plot_matrices(cells: pd.DataFrame) -> Figure:
    """Plot (behavior, evaluation) heatmaps of `similarity` and, if any cell is scored, of `z`."""

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        wide = cells.pivot(index="behavior", columns="evaluation", values=["similarity", "z"])
        panel_labels = {"similarity": _SIMILARITY_LABEL} | (
            {"z": _CHANGE_LABEL} if cells["z"].count() else {}
        )
        figure = create_figure(2.2 + 0.115 * min(len(wide), MAX_TICK_LABELS))
        panels = figure.subplots(1, len(panel_labels), sharey=True, squeeze=False)[0]
        for axes, (column, label) in zip(panels, panel_labels.items(), strict=True):
            draw_matrix(axes, wide[column], label)
            axes.set_xlabel("Evaluation")
        panels[0].set_ylabel("Behavior")
        return figure

    caption = "The similarity of every cell, and the outcome of any that are scored."
    return Figure("heatmaps", caption, draw)


def _label_rows(axes: Axes, names: list[str]) -> None:
    axes.set_yticks(range(len(names)), [truncate_label(name) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
