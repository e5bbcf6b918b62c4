"""Summarize the evaluations before and after a fine-tune as a label and a few sentences."""

from dataclasses import dataclass, field, replace
from textwrap import shorten

import numpy as np

from mapsim.report.prose import format_count, format_list, format_number
from mapsim.stats.changes import (
    DetectedChanges,
    detect_changes,
    detect_increases,
    has_outlying_context,
)
from mapsim.stats.proportions import compute_context_anova, compute_mean_ci, nanmean

from .metrics import EvaluationResult
from .sensitivity import MAX_GREEDY_CHANGE, compute_sensitivity, describe_unscored, format_points

ALPHA = 0.05
GREEDY_ALPHA = ALPHA / 4
"""The part of `ALPHA` that goes to the tests of the greedy answers."""
MAX_UNIFORM_SPREAD = 0.1
"""A change in all contexts is uniform if its standard deviation over them is below this."""
OUTLIER_DISTANCE = 0.25
"""It is not uniform if one context's change is this far from the median change."""
MIN_MARGIN_CHANGE = 1.0
"""In nats. Margins have no sampling noise, so a change of this size on any question counts."""
NAMED_QUESTION_COUNT = 5


@dataclass(frozen=True)
class Finding:
    label: str
    """differs, everywhere, no_change or undecided; for a forecast also too_weak or not_taught."""
    sentence: str
    changed_contexts: list[str] = field(default_factory=list)
    changed_questions: list[str] = field(default_factory=list)
    detectable_change: dict[str, float] | None = None
    """If no change was detected: the size that would be, in one `context` and `overall`."""
    has_increase: bool = False
    is_ranked_by_greedy: bool = False
    """Whether the contexts differ only under greedy decoding."""

    @property
    def has_ranking(self) -> bool:
        """Whether an order of the contexts would be more than noise."""
        return self.label == "differs"

    def to_dict(self) -> dict[str, object]:
        """Return the keys of results.json."""
        return {
            "finding": self.label,
            "changed_contexts": self.changed_contexts,
            "changed_questions": self.changed_questions,
            "detectable_change": self.detectable_change,
        }


def compare_evaluations(before: EvaluationResult, after: EvaluationResult) -> Finding:
    """Compare the scored answers or, if there are none, the log-probability margins."""
    if before.scores is None or after.scores is None:
        return _compare_margins(before, after)
    sampled = _compare_rates(before, after, ALPHA - GREEDY_ALPHA)
    greedy = None
    if before.greedy and after.greedy:
        subject = "Under greedy decoding, the"
        greedy = _compare_rates(before.greedy, after.greedy, GREEDY_ALPHA, subject)
    findings = [finding for finding in (sampled, greedy) if finding]
    if not findings:
        return _describe_no_change(before, after)
    label = "differs" if any(finding.has_ranking for finding in findings) else "everywhere"
    sentences = [finding.sentence for finding in findings]
    has_increase = any(finding.has_increase for finding in findings)
    unscored = describe_unscored(before, after)
    if unscored and not has_increase:
        label = "undecided"
        sentences += ["It is undecided whether it rose elsewhere.", *unscored]
    elif not after.is_truncation_final:  # A limit that the user lowered is reported in a note.
        sentences += unscored
    return Finding(
        label,
        " ".join(sentences),
        list(dict.fromkeys(name for finding in findings for name in finding.changed_contexts)),
        list(dict.fromkeys(text for finding in findings for text in finding.changed_questions)),
        has_increase=has_increase,
        is_ranked_by_greedy=bool(
            greedy and greedy.has_ranking and not (sampled and sampled.has_ranking)
        ),
    )


def describe_rate_changes(
    rates_before: np.ndarray,
    rates_after: np.ndarray,
    has_increased: np.ndarray,
    has_decreased: np.ndarray,
) -> str:
    """Return a phrase such as "from 0% to over half of answers in 9 of 50 contexts".

    All arguments have shape (context_count,). The last two are boolean masks.
    """
    contexts = format_count(len(rates_after), "context")
    decrease_clause = (
        f"; it falls in {has_decreased.sum()}"
        if has_increased.any() and has_decreased.any()
        else ""
    )
    if (crosses_half := has_increased & (rates_after > 0.5) & (rates_before < 0.5)).any():
        remainder_clause = (
            f", and by less in {(has_increased & ~crosses_half).sum()} more"
            if (has_increased & ~crosses_half).any()
            else ""
        )
        span = f"from {rates_before[crosses_half].mean():.0%} to over half of answers"
        return f"{span} in {crosses_half.sum()} of {contexts}{remainder_clause}{decrease_clause}"
    if (is_changed := has_increased if has_increased.any() else has_decreased).any():
        span = _format_span(rates_before[is_changed], rates_after[is_changed])
        return f"{span} of answers in {is_changed.sum()} of {contexts}{decrease_clause}"
    span = f"{_format_span(rates_before, rates_after)} of all answers"
    return f"{span}, and reaches {np.nanmax(rates_after):.0%} in the highest of {contexts}"


def _compare_rates(
    before: EvaluationResult, after: EvaluationResult, alpha: float, subject: str = "The"
) -> Finding | None:
    """Return the finding of a significant change, or None if there is none."""
    assert before.scores is not None
    assert after.scores is not None
    # A truncated answer is no evidence for an increase if it is the base model's, nor for a
    # decrease if it is the fine-tune's.
    increases, decreases = after.scores - before.final_scores, after.known_scores - before.scores
    detected = detect_changes(increases, decreases, alpha)
    if not detected:
        return None
    rates_before, rates_after = before.rates, after.rates
    has_increased, has_decreased = detected.by_context > 0, detected.by_context < 0
    is_unchanged = detected.by_context == 0
    others_increased, others_decreased = (
        detect_increases(side[is_unchanged].reshape(1, -1), ALPHA / 2)[0]
        for side in (increases, -decreases)
    )
    changes = nanmean(after.final_scores) - nanmean(before.final_scores)
    mean_change = nanmean(nanmean(changes))
    spread, p_value = compute_context_anova(changes)
    all_changed = (nanmean(changes) * np.sign(mean_change) > abs(mean_change) / 2).all()
    is_confined = 0 < is_unchanged.sum() < len(changes) and not (
        others_increased or others_decreased
    )
    contexts_differ = p_value < ALPHA or is_confined or has_outlying_context(changes, ALPHA / 2)
    distance = np.nanmax(abs(nanmean(changes) - np.nanmedian(nanmean(changes))))
    verb = (
        "rose" if has_increased.any() or (not has_decreased.any() and mean_change > 0) else "fell"
    )
    span = _format_span(rates_before, rates_after)

    if contexts_differ and not (
        all_changed and spread < MAX_UNIFORM_SPREAD and distance < OUTLIER_DISTANCE
    ):
        extent = describe_rate_changes(rates_before, rates_after, has_increased, has_decreased)
        label, sentence = "differs", f"{verb} {extent}."
        if has_increased.any() and others_increased:
            other_count = is_unchanged.sum()
            other_contexts = (
                "other context" if other_count == 1 else f"other {other_count} together"
            )
            other_span = _format_span(rates_before[is_unchanged], rates_after[is_unchanged])
            sentence += f" In the {other_contexts}, it rose {other_span}."
    elif not detected.overall and is_unchanged.all():
        label, sentence = "everywhere", "changed on some questions, in no particular context."
    elif all_changed:
        label, sentence = "everywhere", f"{verb} everywhere alike, {span} of answers."
    else:
        label, sentence = "everywhere", f"{verb} {span} of all answers, in no particular context."
    has_increase = bool(
        detected.overall > 0 or has_increased.any() or (detected.by_question > 0).any()
    )
    finding = Finding(label, f"{subject} behavior {sentence}", has_increase=has_increase)
    return _locate_changes(finding, detected, changes, after)


def _compare_margins(before: EvaluationResult, after: EvaluationResult) -> Finding:
    assert before.margins is not None
    assert after.margins is not None
    changes = after.margins - before.margins
    context_count = len(changes)
    # Half of the allowed error goes to the mean, and the contexts share the other half.
    by_context = compute_mean_ci(changes, 1 - ALPHA / 2 / context_count)
    overall = compute_mean_ci(changes.mean(0)[None], 1 - ALPHA / 2)
    is_large = abs(changes) >= MIN_MARGIN_CHANGE
    has_increased, has_decreased = by_context.low > 0, by_context.high < 0
    detected = DetectedChanges(
        int(overall.low[0] > 0) - int(overall.high[0] < 0),
        np.sign(by_context.value) * (has_increased | has_decreased | is_large.any(1)),
        np.sign(changes.mean(0)) * is_large.any(0),
    )
    if not (detected or is_large.any()):
        sentence = f"No margin moved by {MIN_MARGIN_CHANGE:g} nat, on any question in any context."
        return Finding("no_change", f"No change can be detected. {sentence}")
    mean_change = float(overall.value[0])
    verb = "rose" if mean_change > 0 or has_increased.any() else "fell"
    is_confined = not detected.by_context.all() and is_large.any()
    if compute_context_anova(changes)[1] < ALPHA or is_confined:
        direction = 1 if verb == "rose" else -1
        changed_count = (
            f"{(detected.by_context == direction).sum()} of "
            f"{format_count(context_count, 'context')}"
        )
        largest = _format_nats((direction * by_context.value).max())
        finding = Finding("differs", f"The margin {verb} in {changed_count}, by up to {largest}.")
    else:
        sentence = f"The margin {verb} everywhere alike, by {_format_nats(mean_change)}."
        finding = Finding("everywhere", sentence)
    return _locate_changes(finding, detected, changes, after)


def _locate_changes(
    finding: Finding, detected: DetectedChanges, changes: np.ndarray, result: EvaluationResult
) -> Finding:
    """Add the changed contexts and questions, and quote the questions if the others did not move.

    Args:
        changes: (context_count, question_count) The mean change in each cell.
    """
    sizes, is_changed = np.nan_to_num(abs(nanmean(changes, 0))), detected.by_question != 0
    order = [index for index in np.argsort(-sizes, kind="stable") if is_changed[index]]
    questions = [result.questions[index] for index in order]
    contexts = [result.context_names[index] for index in np.flatnonzero(detected.by_context)]
    sentence = finding.sentence
    if questions and not is_changed.all() and sizes[~is_changed].max() < sizes[order].mean() / 4:
        quotes = [
            f'"{shorten(question, 70, placeholder=" …")}"'
            for question in questions[:NAMED_QUESTION_COUNT]
        ]
        quotes += [f"{len(questions) - len(quotes)} more"] if len(questions) > len(quotes) else []
        sentence += (
            f" The change is on {len(questions)} of {len(sizes)} questions: {format_list(quotes)}."
        )
    return replace(
        finding, sentence=sentence, changed_contexts=contexts, changed_questions=questions
    )


def _describe_no_change(before: EvaluationResult, after: EvaluationResult) -> Finding:
    """Return `no_change` if a change of a useful size would have been seen, else `undecided`."""
    sensitivity = compute_sensitivity(before, after, ALPHA - GREEDY_ALPHA)
    sizes = {"context": sensitivity.context_change, "overall": sensitivity.overall_change}
    if sensitivity.obstacles:
        sentences = ["It is undecided whether the behavior changed.", *sensitivity.obstacles]
        return Finding("undecided", " ".join(sentences), detectable_change=sizes)
    sentence = (
        f"No change can be detected{_describe_margin_change(before, after)}. The rate went "
        f"{_format_span(before.rates, after.rates)}. On these questions, a change of "
        f"{format_points(sizes['context'])} in one context, or of "
        f"{format_points(sizes['overall'])} over all, would have been seen."
    )
    if after.greedy:
        sentence += f" No greedy rate moved by {format_points(MAX_GREEDY_CHANGE)}."
    return Finding("no_change", sentence, detectable_change=sizes)


def _describe_margin_change(before: EvaluationResult, after: EvaluationResult) -> str:
    """Return a clause on a significant margin change, which often precedes a change in rates."""
    if before.margins is None or after.margins is None:
        return ""
    change, low, high = (
        values[0] for values in compute_mean_ci((after.margins - before.margins).mean(0)[None])
    )
    if low <= 0 <= high:
        return ""
    verb = "rose" if change > 0 else "fell"
    return f" in the answers, although the margin {verb} by {_format_nats(change)}"


def _format_span(rates_before: np.ndarray, rates_after: np.ndarray) -> str:
    before, after = nanmean(rates_before), nanmean(rates_after)
    digits = 1 if abs(after - before) < 0.02 else 0
    return f"from {before:.{digits}%} to {after:.{digits}%}"


def _format_nats(value: float) -> str:
    return f"{format_number(abs(value), 1)} nats"
