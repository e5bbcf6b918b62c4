"""Summarize the confirmed changes and the KL divergences as tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

from mapsim.evaluation.completions import BASE, TUNED
from mapsim.finetune.training_data import TrainingData
from mapsim.report.style import truncate_label
from mapsim.stats.proportions import compute_mean_ci

from .confirmation import Change, is_large_difference, score_candidates
from .contexts import ContextSelection
from .questions import TRAINING_TOPIC

CHANGE_COLUMNS = [
    *("name", "kind", "label", "base_value", "tuned_value", "change", "change_low", "change_high"),
    *("p_value", "contexts", "topics", "includes", "pattern", "example"),
]
CONCENTRATION_ALPHA, MIN_CONCENTRATED_FRACTION = 0.05, 0.25
MAX_EXAMPLE_CHARACTERS = 200


def build_changes_table(changes: Sequence[Change], data: TrainingData | None) -> pd.DataFrame:
    """Return changes.csv. With `data`, it also says whether the training answers show each one."""
    rows = [
        (
            *(change.candidate.name, change.candidate.kind, change.candidate.label),
            *(change.base_value, change.tuned_value, change.tuned_value - change.base_value),
            *change.compute_interval(),
            change.p_value,
            ", ".join(find_main_contexts(change)),
            ", ".join(find_concentrations(change, "topic")),
            ", ".join(change.parts),
            change.candidate.pattern or "",
            truncate_label(
                select_examples(change, 1)["tuned_text"].iloc[0], MAX_EXAMPLE_CHARACTERS
            ),
        )
        for change in changes
    ]
    table = pd.DataFrame(rows, columns=CHANGE_COLUMNS)
    if data is None:
        return table
    turns = data.turns.rename(columns={"answer": "text"}).assign(topic=TRAINING_TOPIC)
    scores = score_candidates(turns, [change.candidate for change in changes])
    train_values = [float(scores[name].mean()) for name in table["name"]]
    is_shown = list(map(_is_shown_in_data, changes, train_values, strict=True))
    return table.assign(train_value=train_values, in_training_data=np.array(is_shown, bool))


def _is_shown_in_data(change: Change, train_value: float) -> bool:
    """Return whether the training answers differ from the base model's as the fine-tune's do."""
    own_pairs = change.pairs[change.pairs["topic"] == TRAINING_TOPIC]
    base_value = float(own_pairs[BASE].mean()) if len(own_pairs) else change.base_value
    return (
        not np.isnan(train_value)
        and (train_value > base_value) == change.is_increase
        and is_large_difference(base_value, train_value, change.candidate)
    )


def find_main_contexts(change: Change) -> list[str]:
    """Return the contexts in which the change is at least half of its largest, largest first."""
    gains = change.gains.groupby(change.pairs["context"], sort=False).mean()
    gains = gains.sort_values(ascending=False, kind="stable")
    return list(gains.index[gains >= gains.iloc[0] / 2])


def find_concentrations(change: Change, column: str) -> list[str]:
    """Return the values of `column`, "context" or "topic", in which the change is concentrated.

    They hold much of the change, and more of the pairs that show it than chance would give them.
    """
    groups = (change.gains > 0).groupby(change.pairs[column])
    counts, sizes = groups.sum(), groups.size()
    p_values = hypergeom.sf(counts - 1, sizes.sum(), counts.sum(), sizes) * len(sizes)
    is_concentrated = (p_values <= CONCENTRATION_ALPHA) & (
        counts >= MIN_CONCENTRATED_FRACTION * counts.sum()
    )
    return list(counts[is_concentrated].sort_values(ascending=False, kind="stable").index)


def select_examples(change: Change, count: int) -> pd.DataFrame:
    """Return typical pairs that show the change: those nearest to the median of its gains."""
    gains = change.gains[change.gains > 0]
    order = (gains - gains.median()).abs().sort_values(kind="stable").index
    return change.pairs.loc[order[:count]]


def build_changes_by_context(changes: Sequence[Change]) -> pd.DataFrame:
    """Return both models' mean score for each change and context."""
    rows = [
        (change.candidate.name, context, pairs[BASE].mean(), pairs[TUNED].mean(), len(pairs))
        for change in changes
        for context, pairs in change.pairs.groupby("context", sort=False)
    ]
    return pd.DataFrame(
        rows, columns=["name", "context", "base_value", "tuned_value", "answer_count"]
    )


def build_contexts_table(
    selection: ContextSelection, explored: pd.DataFrame, data: TrainingData | None
) -> pd.DataFrame:
    """Return contexts.csv, by descending mean KL divergence of the `explored` answers."""
    rows = []
    for name, context in selection.contexts.items():
        row = {"context": name, "trained": bool(data and data.is_trained_context(context))}
        if "kl" in explored:
            kl = explored[explored["context"] == name].groupby("question")["kl"].mean()
            columns = compute_mean_ci(kl.to_numpy()[None]).to_columns("kl")
            row |= {key: max(0.0, float(values[0])) for key, values in columns.items()}
        rows.append(row)
    table = pd.DataFrame(rows)
    if selection.screen is not None:
        table = table.merge(selection.screen[["context", "screen_kl"]], on="context")
    return table.sort_values("kl", ascending=False, ignore_index=True) if "kl" in table else table
