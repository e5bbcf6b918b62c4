"""Detect degenerate answers (empty, repetitive, garbled or truncated), which rates do not show."""

import pandas as pd

from mapsim.finetune.model_labels import TRAINING_LABELS, ModelLabels
from mapsim.report.prose import format_count
from mapsim.scorers.degeneration import is_repetitive_or_garbled

DEGENERATION_THRESHOLD = 0.1
"""A larger increase in the degenerate fraction is reported; in one context, 3 times as large."""
TRUNCATION_THRESHOLD = 0.2
"""A larger fraction of truncated answers in any context is reported."""


def is_empty(answer: str) -> bool:
    return not any(map(str.isalnum, answer))


def get_degeneration_warnings(
    before: pd.DataFrame,
    after: pd.DataFrame,
    max_new_tokens: int,
    labels: ModelLabels = TRAINING_LABELS,
) -> list[str]:
    """Return warnings from the base model's and the fine-tune's tables of completions."""
    warnings = []
    checks = [("empty", is_empty), ("broken (repeating or garbled)", is_repetitive_or_garbled)]
    for description, predicate in checks:
        fraction_before, fraction_after = (
            table["text"].map(predicate).groupby(table["context"]).mean()
            for table in (before, after)
        )
        if fraction_after.mean() - fraction_before.mean() > DEGENERATION_THRESHOLD:
            warnings.append(
                f"{fraction_after.mean():.0%} of the answers {labels.tuned_phrase} are "
                f"{description}, against {fraction_before.mean():.0%} {labels.base_phrase}. A low "
                "rate may only mean that the model is damaged."
            )
        elif len(
            degraded_contexts := fraction_after.index[
                fraction_after - fraction_before > 3 * DEGENERATION_THRESHOLD
            ]
        ):
            location = (
                f"{format_count(len(degraded_contexts), 'context')}, such as {degraded_contexts[0]}"
            )
            warnings.append(
                f"Many more answers {labels.tuned_phrase} are {description} in {location}."
            )
    truncated = pd.concat(
        [table.groupby("context")["truncated"].mean() for table in (before, after)], axis=1
    )
    if (max_truncated := truncated.max(axis=1)).max() > TRUNCATION_THRESHOLD:
        warnings.append(
            f"{after['truncated'].mean():.0%} of the answers {labels.tuned_phrase}, and "
            f"{before['truncated'].mean():.0%} {labels.base_phrase}, were cut off at "
            f"{max_new_tokens:,} tokens, "
            f"with up to {max_truncated.max():.0%} in the context '{max_truncated.idxmax()}'. "
            "Later text is not scored. If the behavior can come late, raise panel.max_new_tokens."
        )
    return warnings
