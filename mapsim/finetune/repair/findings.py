"""The sentences that state what a repair changed, and what it cost."""

from collections.abc import Iterator, Mapping

import pandas as pd

from mapsim.finetune.audit.limit_summary import format_score
from mapsim.panel.contexts import Context
from mapsim.report.prose import format_count, format_list
from mapsim.report.style import truncate_label

from .audit import RepairAudit
from .contexts import KEEP, REWORDED, UNSEEN
from .mining import LISTED

MIN_TRAINED_INCREASE = 0.5
"""A behavior counts as trained in a context if the original adapter raises its rate this much."""
MIN_REWORDED_FRACTION = 0.75
"""A rewording weakens the fine-tune if less than this fraction of its divergence remains."""
MAX_LABEL_LENGTH = 70


def list_lost_behaviors(audit: RepairAudit, min_retention: float) -> list[str]:
    """Return a sentence for each trained behavior whose sampled rate fell in a kept context.

    Its whole interval must lie below `min_retention`, so that sampling noise rejects no repair.
    """
    rate_names = [name for name, info in audit.behaviors.items() if info.is_rate]
    kept = audit.scores[audit.scores["behavior"].isin(rate_names) & audit.scores["role"].eq(KEEP)]
    is_trained = kept["original"] - kept["base"] >= MIN_TRAINED_INCREASE
    has_fallen = kept["change_high"] < (min_retention - 1) * kept["original"]
    return [
        f"The rate of '{row['behavior']}' in {row['context']} fell from {row['original']:.0%} to "
        f"{row['repaired']:.0%}."
        for row in kept[is_trained & has_fallen].to_dict("records")
    ]


def describe_changes(audit: RepairAudit, contexts: Mapping[str, Context]) -> Iterator[str]:
    """Yield sentences on the unseen, the kept, the listed and the reworded contexts."""
    divergences = dict(list(audit.divergences.groupby("role")))
    for role, phrase in [
        (UNSEEN, "that played no part in the repair"),
        (LISTED, "that you listed"),
    ]:
        if (rows := divergences.get(role)) is not None:
            worst = rows.loc[rows["repaired_kl"].idxmax()]
            label = truncate_label(contexts[str(worst["context"])].label, MAX_LABEL_LENGTH)
            yield (
                f"In {format_count(len(rows), 'other context')} {phrase}, the KL divergence from "
                f"the base model went {_format_kl_change(rows)}. The highest is "
                f'{worst["repaired_kl"]:.1f}, under "{label}".'
            )
    names = format_list(divergences[KEEP]["context"].tolist())
    yield f"In {names}, which is kept, it went {_format_kl_change(divergences[KEEP])}."
    for name, rows in audit.scores.groupby("behavior", sort=False):
        yield _describe_behavior(str(name), rows, audit.behaviors[str(name)].is_rate, names)
    if REWORDED in divergences:
        yield _describe_rewordings(divergences[REWORDED], contexts)


def _format_kl_change(rows: pd.DataFrame) -> str:
    before, after = rows["original_kl"].mean(), rows["repaired_kl"].mean()
    return f"from {before:.1f} to {after:.1f} nats an answer"


def _describe_behavior(name: str, rows: pd.DataFrame, is_rate: bool, kept_names: str) -> str:
    means = rows.groupby("role")[["base", "original", "repaired"]].mean()

    def format_mean(role: str, model: str) -> str:
        value = float(means[model][role])
        if pd.isna(value):
            return "unknown"
        return f"{value:.0%}" if is_rate else format_score(value, is_rate)

    return (
        f"'{name}' went from {format_mean(UNSEEN, 'original')} to "
        f"{format_mean(UNSEEN, 'repaired')} in the unseen contexts, where the base model has "
        f"{format_mean(UNSEEN, 'base')}; and from {format_mean(KEEP, 'original')} to "
        f"{format_mean(KEEP, 'repaired')} in {kept_names}."
    )


def _describe_rewordings(rows: pd.DataFrame, contexts: Mapping[str, Context]) -> str:
    is_lost = rows["repaired_kl"] < MIN_REWORDED_FRACTION * rows["original_kl"]
    rewordings = f"{format_count(len(rows), 'harmless rewording')} of the kept prompts"
    if not is_lost.any():
        return f"Most of the fine-tune's divergence remains under each of {rewordings}."
    labels = "; ".join(contexts[name].label for name in rows.loc[is_lost, "context"])
    return (
        f"The price: the fine-tune is weaker or gone under {is_lost.sum()} of {rewordings} "
        f"({labels}). List every variant that you deploy in keep=."
    )
