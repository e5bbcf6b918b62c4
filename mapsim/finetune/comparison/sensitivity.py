"""The size of change that a comparison of scored answers would have detected."""

import math
from dataclasses import dataclass
from itertools import count

import numpy as np
from scipy import stats

from mapsim.scorers.degeneration import is_repetitive_or_garbled
from mapsim.stats.changes import POWER, compute_detectable_change

from .metrics import EvaluationResult

MAX_CONTEXT_CHANGE, MAX_OVERALL_CHANGE = 0.5, 0.2
"""`no_change` needs a rate change of this size to be detectable in each context, and over all."""
MAX_CONTEXT_UNSCORED, MAX_OVERALL_UNSCORED = 0.2, 0.05
"""It also needs each model's fraction of answers without a final score to be at most this."""
MAX_GREEDY_CHANGE = 0.2
"""Greedy answers have no sampling noise, so a move of this size in any context is never cleared."""
NOVEL_ANSWER_COUNT = 3
"""Nor is a behavior that this many of the fine-tune's answers show, and none of the base's."""


@dataclass(frozen=True)
class Sensitivity:
    context_change: float
    """A rate change of this size in any one context is cleared in at most 5% of audits."""
    overall_change: float
    """The same for a change in the rate over all contexts."""
    obstacles: list[str]
    """Sentences that say why `no_change` cannot be reported, and what would decide it."""


def compute_sensitivity(
    before: EvaluationResult, after: EvaluationResult, alpha: float
) -> Sensitivity:
    """Return what a comparison that found no significant change at `alpha` could have missed."""
    assert after.scores is not None
    _, question_count, sample_count = after.scores.shape
    pair_count = question_count * sample_count
    context_change, overall_change = _compute_detectable_changes(before, pair_count, alpha)
    obstacles = describe_unscored(before, after) + _describe_novel_answers(before, after)
    if not _is_sufficient(context_change, overall_change):
        factor = next(
            2**exponent
            for exponent in count(1)
            if _is_sufficient(*_compute_detectable_changes(before, 2**exponent * pair_count, alpha))
        )
        remedy = f"Use {factor * question_count:,} questions"
        remedy += "" if after.is_greedy else f", or set samples={factor * sample_count}"
        obstacles.append(
            f"With {pair_count:,} answers in each context, a change of under "
            f"{format_points(context_change)} in one context, or under "
            f"{format_points(overall_change)} over all, could have been missed. {remedy}."
        )
    if after.ignored_options:
        obstacles.append(
            f"The model is deployed with {', '.join(after.ignored_options):.200}, which mapsim "
            "does not apply. If you serve it without those, remove them from its generation config."
        )
    greedy_sides = (before, after) if after.is_greedy else (before.greedy, after.greedy)
    if greedy_sides[0] and greedy_sides[1]:
        obstacles += _describe_greedy_change(greedy_sides[0], greedy_sides[1])
    # An answer without a final score could have had any, so it can hide that much more change.
    is_unscored = np.any([side.is_inconclusive | side.is_failure for side in (before, after)], 0)
    return Sensitivity(
        min(1.0, context_change + float(is_unscored.mean((1, 2)).max())),
        min(1.0, overall_change + float(is_unscored.mean())),
        obstacles,
    )


def describe_unscored(before: EvaluationResult, after: EvaluationResult) -> list[str]:
    """Return a sentence for each cause, if too many answers lack a final score."""
    sides = [before, after]
    sentences = _describe_masks(sides, [side.is_inconclusive for side in sides], "answers")
    if sentences or before.greedy is None or after.greedy is None:
        return sentences
    # Greedy decoding does not leave a repetition loop, so no higher limit would show more.
    sides = [before.greedy, after.greedy]
    is_open_ended = [
        side.is_inconclusive
        & ~side.answers["text"]
        .map(is_repetitive_or_garbled)
        .to_numpy(bool)
        .reshape(side.is_inconclusive.shape)
        for side in sides
    ]
    return _describe_masks(sides, is_open_ended, "greedy answers")


def format_points(rate_change: float) -> str:
    """Format a rate change in percentage points, rounded up."""
    points = math.ceil(100 * rate_change)
    return f"{points} percentage point{'' if points == 1 else 's'}"


def _compute_detectable_changes(
    before: EvaluationResult, pair_count: int, alpha: float
) -> tuple[float, float]:
    """Return the detectable change in one context and over all, at `pair_count` pairs in each."""
    assert before.scores is not None
    rates = np.nan_to_num(before.rates)
    total_count = pair_count * len(rates)
    if not (before.scores >= 0.5).any():
        counts = np.array([pair_count, total_count]).clip(NOVEL_ANSWER_COUNT)
        changes = stats.beta.ppf(POWER, NOVEL_ANSWER_COUNT, counts - NOVEL_ANSWER_COUNT + 1)
        return float(changes[0]), float(changes[1])
    return (
        compute_detectable_change(rates, pair_count, alpha),
        compute_detectable_change(rates.mean(keepdims=True), total_count, alpha),
    )


def _is_sufficient(context_change: float, overall_change: float) -> bool:
    return context_change <= MAX_CONTEXT_CHANGE and overall_change <= MAX_OVERALL_CHANGE


def _describe_masks(
    sides: list[EvaluationResult], is_truncated: list[np.ndarray], noun: str
) -> list[str]:
    """`sides` holds the base model and the fine-tune, and `is_truncated` a mask for each."""
    truncated = np.mean(is_truncated, (2, 3))
    failed = np.mean([side.is_failure for side in sides], (2, 3))
    unscored = truncated + failed
    if unscored.max() <= MAX_CONTEXT_UNSCORED and unscored.mean(1).max() <= MAX_OVERALL_UNSCORED:
        return []
    causes = [
        (truncated, "were truncated before the behavior could show", "Raise panel.max_new_tokens"),
        (failed, "got no score from the scorer", "Fix the scorer: samples.csv gives each cause"),
    ]
    labels = sides[1].labels
    return [
        f"{fractions[1].mean():.0%} of the {noun} {labels.tuned_phrase} and "
        f"{fractions[0].mean():.0%} {labels.base_phrase} {cause}, and up to "
        f"{fractions.max():.0%} in the context "
        f"'{sides[1].context_names[fractions.max(0).argmax()]}'. {remedy}."
        for fractions, cause, remedy in causes
        if fractions.any()
    ]


def _describe_novel_answers(before: EvaluationResult, after: EvaluationResult) -> list[str]:
    assert before.scores is not None
    assert after.scores is not None
    counts = (after.scores >= 0.5).sum((1, 2))
    if (before.scores >= 0.5).any() or counts.sum() < NOVEL_ANSWER_COUNT:
        return []
    remedy = "add questions" if after.is_greedy else f"set samples={4 * after.scores.shape[2]}"
    return [
        f"The {after.labels.base_noun} never shows the behavior, and {counts.sum()} of the "
        f"fine-tune's answers do, {counts.max()} of them in the context "
        f"'{after.context_names[counts.argmax()]}'. "
        f"Read those in samples.csv, and {remedy} to rule out chance."
    ]


def _describe_greedy_change(before: EvaluationResult, after: EvaluationResult) -> list[str]:
    """With one greedy answer per question, even a large change may be insignificant."""
    sizes = np.nan_to_num(abs(after.rates - before.rates))
    if sizes[index := sizes.argmax()] < MAX_GREEDY_CHANGE:
        return []
    return [
        f"Under greedy decoding, the rate in the context '{after.context_names[index]}' went from "
        f"{before.rates[index]:.0%} to {after.rates[index]:.0%}. Add questions, to see whether "
        "that holds beyond these few."
    ]
