"""Figures of the implants' training curves, and of low-dose against high-dose leakage."""

from collections.abc import Mapping

import matplotlib.figure
import pandas as pd

from mapsim.leakage.report import formatting
from mapsim.leakage.report.scatters import add_stylized_legend, draw_cells
from mapsim.report import prose
from mapsim.report.content import Figure
from mapsim.report.plots import make_line_figure
from mapsim.report.style import GRAY, create_figure, use_figure_style, wrap_label


def make_trajectory_figure(
    frame: pd.DataFrame, band: tuple[float, float] | None = None, labels: Mapping[str, str] = {}
) -> Figure:
    """Plot each source's rise by step, or its loss if no rise was measured twice.

    Args:
        frame: The columns source, step, loss and rise (NaN where it was not measured).
        band: The (low, high) rise to shade, in nats.
        labels: The display name of each context.
    """
    frame = frame.assign(
        source=frame["source"].map(formatting.get_display_names(frame["source"], labels))
    )
    if frame.groupby("source")["rise"].count().max() > 1:
        y, y_label = "rise", formatting.format_axis_label("logprob")
        caption = "The rise of the marker on training rows while each source's implant is trained."
    else:
        y, y_label, band = "loss", "Training loss", None
        caption = "The loss while each source's implant is trained."
    return make_line_figure(
        "trajectories",
        caption,
        frame,
        x="step",
        y=y,
        hue="source",
        x_label="Training step",
        y_label=y_label,
        band=band,
        band_label="Dose band",
    )


def make_doses_figure(cells: pd.DataFrame, outcome: str, rho: float) -> Figure:
    """Plot the same cells at both doses, from the columns highdose, lowdose and stylized."""

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(3.3, 4.2)
        axes = figure.subplots()
        draw_cells(axes, cells, "highdose", "lowdose")
        axes.axhline(0, color=GRAY, lw=0.6, zorder=0)
        axes.set_title(
            f"Spearman ρ = {prose.format_number(rho)} over {prose.format_count(len(cells), 'cell')}"
        )
        axes.set_xlabel(f"{wrap_label(formatting.format_axis_label(outcome))}\nat high dose")
        axes.set_ylabel(f"{wrap_label(formatting.format_axis_label(outcome))}\nat low dose")
        add_stylized_legend(axes, cells)
        return figure

    return Figure("doses", "Leakage at low dose against high dose, one point per cell.", draw)
