"""The results and report of stage=measures."""

from collections.abc import Mapping
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mapsim.contextuality.measures.cycles import find_unshared_observables, is_cycle
from mapsim.contextuality.measures.intervals import MIN_RESPONDENTS
from mapsim.contextuality.measures.judgement import MEASURE_NAMES, Judgement
from mapsim.contextuality.measures.model import EmpiricalModel
from mapsim.report.content import Figure, Report, Section, Table
from mapsim.report.prose import format_number
from mapsim.report.style import (
    BLUE,
    DARK_GRAY,
    LIGHT_GRAY,
    ORANGE,
    create_figure,
    truncate_label,
    use_figure_style,
)

MAX_BARS, MAX_LISTED_NAMES = 30, 5
MEASURE_LABELS = dict(zip(MEASURE_NAMES, ["CF", "SF", "s_odd", "Δ", "CNT"], strict=True))
CRITERION_LABELS = {"sheaf": "the sheaf criterion", "cbd": "Contextuality-by-Default"}
VERDICT_LABELS = {True: "yes", False: "no", None: "undecided"}

DEFINITIONS = (
    "The contextual fraction (CF) is the fraction of a model that no mixture of global "
    "assignments explains. The signalling fraction (SF) is the fraction that no table with "
    "consistent marginals explains. The sheaf criterion, CF > 2 × contexts × SF, is sufficient "
    "for contextuality: a model that fails it has not been shown to be noncontextual.",
    "By Contextuality-by-Default (CbD), a model is contextual when CNT is above zero. For a cycle "
    "of binary observables, CNT = s_odd − Δ − (rank − 2), where s_odd measures its correlations "
    "and Δ its signalling. For any other system, CNT comes from a linear program over couplings, "
    "and is never negative.",
)

ModelsByName = Mapping[str, EmpiricalModel]
JudgementsByName = Mapping[str, Judgement]


def build_measures_results(
    models: ModelsByName, judgements: JudgementsByName, confidence: float
) -> dict[str, Any]:
    """Return the values of results.json."""
    verdicts = {
        key: [getattr(judgement, key) for judgement in judgements.values()]
        for key in CRITERION_LABELS
    }
    return {
        "instances": len(judgements),
        **{key: values.count(True) for key, values in verdicts.items()},
        "undecided": {key: values.count(None) for key, values in verdicts.items()},
        "cycles": sum(is_cycle(model.scenario) for model in models.values()),
        "confidence": confidence,
        # Use a list, because each dictionary key would become a W&B metric with a user's name.
        "models": [
            {"name": name, "basis": _get_basis(models[name]), **judgement.to_dict()}
            for name, judgement in judgements.items()
        ],
    }


def build_measures_report(
    models: ModelsByName, judgements: JudgementsByName, confidence: float
) -> Report:
    frame = pd.DataFrame(
        {
            "model": name,
            "contexts": len(model.table),
            "basis": _get_basis(model),
            **judgements[name].to_dict(),
        }
        for name, model in models.items()
    )
    frame = frame.astype({name: float for name in frame if name.startswith(MEASURE_NAMES)})
    frame = frame.drop(
        columns=[
            column for column in frame.filter(regex="_low|_high") if frame[column].isna().all()
        ]
    )
    interval_note = (
        f"For counts, an interval is a {100 * confidence:g}% bootstrap interval. For a rounded "
        "table, it bounds what the rounding can have changed. A verdict is undecided if its "
        "interval holds zero."
    )
    table = Table("models", "Each model's measures. An empty verdict is undecided.", frame)
    sections = [
        Section("Models", [_plot_measures(frame), table]),
        Section("Respondents", _build_respondent_tables(models)),
        Section("The measures", [*DEFINITIONS, interval_note]),
    ]
    summary = _build_summary(list(judgements.values()))
    return Report(
        "Contextuality of empirical models",
        summary,
        sections,
        _collect_warnings(models, judgements),
    )


def _get_basis(model: EmpiricalModel) -> str:
    if model.respondents is not None:
        return "counts"
    return "rounded" if model.error.any() else "exact"


def _build_summary(judgements: list[Judgement]) -> list[str]:
    lines = []
    for key, criterion in CRITERION_LABELS.items():
        verdicts = [getattr(judgement, key) for judgement in judgements]
        undecided = f", and {verdicts.count(None):,} undecided" if None in verdicts else ""
        count_text = f"{verdicts.count(True):,} of {len(verdicts):,}{undecided}"
        lines.append(
            f"Contextual by {criterion}: "
            f"{count_text if judgements[1:] else VERDICT_LABELS[verdicts[0]]}."
        )
    if len(judgements) == 1:
        computed_names = [
            name for name in MEASURE_NAMES if getattr(judgements[0], name) is not None
        ]
        lines.append(", ".join(_format_measure(judgements[0], name) for name in computed_names))
    return lines


def _format_measure(judgement: Judgement, name: str) -> str:
    low, high = getattr(judgement, f"{name}_low"), getattr(judgement, f"{name}_high")
    interval = "" if low is None else f" [{format_number(low, 4)}, {format_number(high, 4)}]"
    value = format_number(getattr(judgement, name), 4 if interval else 6)
    return f"{MEASURE_LABELS[name]} {value}{interval}"


def _build_respondent_tables(models: ModelsByName) -> list[Table]:
    rows = [
        (name, ", ".join(map(str, context)), size)
        for name, model in models.items()
        if model.respondents is not None
        for context, size in zip(model.scenario.contexts, model.respondents, strict=True)
    ]
    frame = pd.DataFrame(rows, columns=["model", "context", "respondents"])
    return [Table("respondents", "Each context, as it was read.", frame)] if rows else []


def _collect_warnings(models: ModelsByName, judgements: JudgementsByName) -> list[str]:
    """Return each distinct warning once, prefixed with the names of the affected models."""
    models_by_note: dict[str, list[str]] = {}
    for name, model in models.items():
        for note in [*model.notes, *_diagnose_judgement(model, judgements[name])]:
            models_by_note.setdefault(note, []).append(truncate_label(name))
    if len(models) == 1:
        return list(models_by_note)
    return [f"{_format_names(names)}: {note}" for note, names in models_by_note.items()]


def _diagnose_judgement(model: EmpiricalModel, judgement: Judgement) -> list[str]:
    notes = []
    # A misspelled observable turns a cycle into a chain, which hides its contextuality.
    if (unshared := find_unshared_observables(model.scenario)) and not judgement.cbd:
        names_text = _format_names(list(map(repr, unshared)))
        notes.append(
            f"In only one context, so check the spelling if a cycle was meant: {names_text}."
        )
    if judgement.cnt is None:
        notes.append("The program over couplings is too large, so CNT is not computed.")
    elif model.respondents is None:
        if None in (judgement.sheaf, judgement.cbd):
            notes.append("Rounding could change a verdict. Give counts, or mark it 'exact': true.")
    elif model.respondents.min() < MIN_RESPONDENTS:
        notes.append(f"A context has under {MIN_RESPONDENTS} respondents, so nothing is decided.")
    elif None in (judgement.cf_low, judgement.cnt_low):
        notes.append("A program is too large to resample, so its verdict is undecided.")
    return notes


def _format_names(names: list[str]) -> str:
    suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def _plot_measures(frame: pd.DataFrame) -> Figure:
    visible_rows = frame.head(MAX_BARS)

    def draw_intervals(axes: Axes, rows: np.ndarray, name: str) -> None:
        if f"{name}_low" in visible_rows:
            axes.hlines(
                rows,
                visible_rows[f"{name}_low"],
                visible_rows[f"{name}_high"],
                color=DARK_GRAY,
                lw=0.9,
            )

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(0.95 + 0.24 * len(visible_rows))
        left, right = figure.subplots(1, 2, sharey=True)
        rows = np.arange(len(visible_rows))
        left.barh(rows - 0.18, visible_rows["cf"], 0.36, color=BLUE, label="Contextual fraction")
        left.barh(rows + 0.18, visible_rows["sf"], 0.36, color=ORANGE, label="Signalling fraction")
        draw_intervals(left, rows - 0.18, "cf")
        draw_intervals(left, rows + 0.18, "sf")
        left.set_yticks(rows, [truncate_label(name) for name in visible_rows["model"]])
        left.set(xlim=(0, 1), ylim=(len(visible_rows) - 0.5, -0.5), xlabel="Fraction")
        right.axvline(0, color=DARK_GRAY, lw=0.6)
        right.plot(visible_rows["cnt"], rows, "o", color=DARK_GRAY)
        draw_intervals(right, rows, "cnt")
        right.grid(axis="y", color=LIGHT_GRAY, lw=0.6)
        right.set(xlabel="CNT (contextual above zero)")
        right.set_visible(visible_rows["cnt"].notna().any())
        figure.legend(loc="outside upper left", ncols=2)
        return figure

    subject = "each model" if len(visible_rows) == len(frame) else f"the first {MAX_BARS} models"
    return Figure("measures", f"The measures of {subject}, with any intervals.", draw)
