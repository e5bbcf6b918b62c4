"""Report blocks for the measurements: answers, maps, implants and the grid."""

from collections.abc import Mapping, Sequence

import pandas as pd

from mapsim.leakage.pipeline.grid.cells import Diagnostics
from mapsim.leakage.pipeline.implants.trajectory import STOP_REASONS, Trajectory
from mapsim.leakage.report import formatting
from mapsim.panel.completions import Completion
from mapsim.report import prose
from mapsim.report.content import Figure, Table
from mapsim.report.plots import make_heatmap_figure, make_line_figure


def make_lengths_table(answers: Mapping[str, Mapping[str, Sequence[Completion]]]) -> Table:
    """Tabulate the lengths of `answers`, which is keyed by question set and then context."""
    rows = [
        {
            "questions": question_set,
            "context": context,
            "answers": len(context_answers),
            "mean_tokens": sum(len(answer.ids) for answer in context_answers)
            / len(context_answers),
            "share_capped": sum(answer.capped for answer in context_answers) / len(context_answers),
        }
        for question_set, by_context in answers.items()
        for context, context_answers in by_context.items()
    ]
    caption = "How long the answers are, and the fraction truncated at max_new_tokens."
    return Table("answer_lengths", caption, pd.DataFrame(rows))


def make_matrix_figure(column: str, matrix: pd.DataFrame, labels: Mapping[str, str]) -> Figure:
    names = formatting.get_display_names([*matrix.index, *matrix.columns], labels)
    caption = (
        f"{prose.capitalize_first(formatting.format_column(column))}, for each source and target."
    )
    labeled = matrix.rename(index=names, columns=names)
    return make_heatmap_figure(
        column, caption, labeled, value_label=formatting.format_axis_label(column)
    )


def make_skill_figure(
    skill: Sequence[float], selected_layer: int, caption: str, label: str
) -> Figure:
    """Plot the maps' held-out score at each layer, and mark `selected_layer`."""
    return make_line_figure(
        "layer_skill",
        caption,
        pd.DataFrame({"layer": range(len(skill)), "skill": skill}),
        x="layer",
        y="skill",
        x_label="Layer",
        y_label=label,
        mark=selected_layer,
    )


def build_training_frame(trajectories: Mapping[str, Trajectory]) -> pd.DataFrame:
    """Return one row per source and step, with the `loss` and the marker's `rise`."""
    rows = [
        (source, step, loss, rise)
        for source, trajectory in trajectories.items()
        for step, (loss, rise) in enumerate(
            zip(trajectory.losses, trajectory.rises, strict=True), start=1
        )
    ]
    return pd.DataFrame(rows, columns=["source", "step", "loss", "rise"]).astype({"rise": float})


def make_implants_table(
    trajectories: Mapping[str, Trajectory], self_cells: Mapping[str, float] | None = None
) -> Table:
    rows = [
        (name, STOP_REASONS[trajectory.stop], trajectory.step, trajectory.rise)
        for name, trajectory in trajectories.items()
    ]
    frame = pd.DataFrame(rows, columns=["source", "stopped", "step", "rise"])
    caption = "Where each implant stopped, and the marker's rise on its training rows, in nats."
    if self_cells is not None:
        frame["self_cell"] = frame["source"].map(self_cells)
        frame["gap"] = frame["rise"] - frame["self_cell"]
        caption += " The self-cell is the same rise on the probes; compare doses by it."
    return Table("implants", caption, frame)


def format_grid_diagnostics(diagnostics: Diagnostics, response: str) -> list[str]:
    low, q1, median, q3, high = (
        prose.format_number(value) for value in diagnostics.quantiles.values()
    )
    slot_fractions = diagnostics.slot_fractions
    responder = "base model" if response == "base" else "high-dose implant"
    return [
        f"Over {prose.format_count(diagnostics.cells, 'cell')}, the marker rises by {low} to "
        f"{high} "
        f"nats, with median {median} and quartiles {q1} and {q3}.",
        f"{diagnostics.fraction_under_half_nat:.0%} of the cells are under 0.5 nats, and "
        f"{diagnostics.fraction_under_one_nat:.0%} under 1. The marker is the likeliest token in "
        f"{diagnostics.fraction_saturated:.0%} of the slots. Among the sources, the asymmetric "
        f"fraction of the variance is {prose.format_number(diagnostics.asymmetric_fraction)}.",
        f"The slots lie in the {responder}'s answers: {slot_fractions['end']:.0%} at the end, "
        f"{slot_fractions['marker']:.0%} before a marker, and "
        f"{slot_fractions['cap']:.0%} after a truncation.",
    ]
