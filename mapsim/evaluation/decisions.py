"""Decide one limit in one context, from the scores so far."""

import math
from dataclasses import dataclass, replace

import numpy as np

from mapsim.stats.proportions import nanmean
from mapsim.stats.sequential import (
    MIN_ASYMPTOTIC_SAMPLE_SIZE,
    compute_asymptotic_lower_bound,
    compute_betting_lower_bound,
)

from .limits import Limit
from .results import BROKEN, HOLDS, UNDECIDED
from .score_ranges import ScoreRanges

ALPHA = 0.05
"""The probability that a suite passes wrongly, and the probability that it is broken wrongly."""
ROUNDING_TOLERANCE = 1e-12
"""An exact mean that is this close to its bound, relatively or absolutely, equals the bound."""
QUANTITY_NAMES = {
    "min_rate": "rate",
    "max_rate": "rate",
    "min_mean": "mean",
    "max_mean": "mean",
    "max_increase": "increase",
    "max_decrease": "decrease",
}


@dataclass(frozen=True)
class Decision:
    """The columns of `SuiteResult.limits` that depend on the answers."""

    value: float
    """The quantity that the limit bounds. For `max_decrease`, a decrease is positive."""
    low: float
    high: float
    answer_count: int
    status: str
    reason: str = ""
    greedy: bool = False
    """Whether the numbers are those of greedy answers."""
    needs_samples: bool = False
    """Whether the status is undecided, and another round could decide it."""


def decide_sampled(limit: Limit, scores: ScoreRanges, is_rate: bool, cell_count: int) -> Decision:
    """Decide a limit by confidence bounds that are valid after any number of rounds.

    A suite passes only if every cell holds, so that side needs no multiplicity correction. One
    broken cell fails the suite, so the cells share the error rate of the other side.

    Args:
        limit: The limit to decide.
        scores: The fine-tune's scores, or for a change the paired differences, in whole rounds.
        is_rate: Whether the scorer's scores lie from 0 to 1.
        cell_count: The number of pairs of a limit and a context in the whole suite.
    """
    # With this sign, every limit is an upper bound.
    sign = -1 if limit.is_minimum else 1
    best, worst = (
        (-scores.upper, -scores.lower) if limit.is_minimum else (scores.lower, scores.upper)
    )
    bound = sign * limit.bound
    minimum, maximum = (-1.0, 1.0) if limit.is_change else sorted((0.0, float(sign)))

    def compute_lower_bound(values: np.ndarray, alpha: float, direction: int = 1) -> float:
        if not is_rate:
            return compute_asymptotic_lower_bound(direction * values, alpha)
        support = (minimum, maximum) if direction == 1 else (-maximum, -minimum)
        return compute_betting_lower_bound(direction * values, alpha, support)

    low = compute_lower_bound(best, ALPHA / cell_count)
    high = -compute_lower_bound(worst, ALPHA, direction=-1)
    ends = sorted((sign * low + 0.0, sign * high + 0.0))  # Adding 0.0 normalizes −0.0.
    decision = Decision(float(nanmean(scores.estimate)), ends[0], ends[1], len(best), HOLDS)
    if low > bound:
        reason = f"{_describe_violation(limit, sign * low)}, from {len(best):,} sampled answers."
        return replace(decision, status=BROKEN, reason=f"The {reason}")
    if high <= bound:
        return decision

    is_provable = not is_rate or bound > minimum
    is_unknown = best < worst
    is_blocked = (
        (is_unknown.any() if is_provable else is_unknown.all())
        and best.mean() <= bound
        and (np.isinf(worst).any() or compute_lower_bound(worst, ALPHA) > bound)
    )
    sentences = _describe_unknown_scores(scores, "pairs" if limit.is_change else "answers")
    if not is_provable:
        sentences.append(
            f"Sampling can break {limit.key}: {limit.bound:g}, but can never show that it holds."
        )
    elif not is_rate and len(best) < MIN_ASYMPTOTIC_SAMPLE_SIZE and not is_blocked:
        sentences.append(
            f"A numeric limit needs max_answers to allow {MIN_ASYMPTOTIC_SAMPLE_SIZE} answers."
        )
    elif best.mean() > bound or worst.mean() < bound:
        mean, end = (best.mean(), low) if best.mean() > bound else (worst.mean(), high)
        sentences.append(_describe_required_budget(len(best), abs(end - mean), abs(bound - mean)))
    elif not is_unknown.any():
        sentences.append(
            f"The {QUANTITY_NAMES[limit.key]} equals the bound, where no sample size decides it."
        )
    if not is_rate and math.isfinite(high) and not np.ptp(worst):
        sentences.append(
            "All scores are equal, so the interval assumes a rare deviation of 1. If your scorer's "
            "scale is much smaller, rescale it and the bound."
        )
    if high < (maximum if is_rate else math.inf):
        sentences.append(
            f"These {len(best):,} answers support {limit.key}: {sign * _round_up(high):zg}."
        )
    reason = " ".join(sentences)
    return replace(decision, status=UNDECIDED, reason=reason, needs_samples=not is_blocked)


def decide_greedy(limit: Limit, scores: ScoreRanges) -> Decision:
    """Decide a limit on one greedy answer to each question, which has no sampling error."""
    low, high = (
        limit.bound
        if math.isclose(mean, limit.bound, rel_tol=ROUNDING_TOLERANCE, abs_tol=ROUNDING_TOLERANCE)
        else mean
        for mean in (float(scores.lower.mean()), float(scores.upper.mean()))
    )
    value = float(np.clip(nanmean(scores.estimate), low, high))
    decision = Decision(value, low, high, len(scores.lower), HOLDS, greedy=True)
    if (high < limit.bound) if limit.is_minimum else (low > limit.bound):
        violation = _describe_violation(limit, high if limit.is_minimum else low, low == high)
        return replace(decision, status=BROKEN, reason=f"Under greedy decoding, the {violation}.")
    if (low >= limit.bound) if limit.is_minimum else (high <= limit.bound):
        return decision
    noun = "greedy pairs" if limit.is_change else "greedy answers"
    reason = " ".join(_describe_unknown_scores(scores, noun))
    return replace(decision, status=UNDECIDED, reason=reason)


def combine_decisions(sampled: Decision, greedy: Decision) -> Decision:
    """Return the worse decision with its own numbers, since a limit must hold for both kinds."""
    if sampled.status == BROKEN or greedy.status == HOLDS:
        return sampled
    if greedy.status == BROKEN:
        return replace(greedy, reason=f"{greedy.reason} The greedy answers alone break the limit.")
    if sampled.status == HOLDS:
        return greedy
    return replace(sampled, reason=f"{sampled.reason} {greedy.reason}")


def _describe_violation(limit: Limit, end: float, is_exact: bool = False) -> str:
    qualifier, relation = ("at most ", "below") if limit.is_minimum else ("at least ", "above")
    return (
        f"{QUANTITY_NAMES[limit.key]} is {'' if is_exact else qualifier}{end:z.4g}, which is "
        f"{relation} {limit.key}: {limit.bound:g}"
    )


def _describe_unknown_scores(scores: ScoreRanges, noun: str) -> list[str]:
    """Return a sentence with a remedy for each cause of scores that are not final."""
    causes = [
        (scores.is_failure, "have no score. Fix the scorer, whose errors are saved with them"),
        (
            scores.is_inconclusive,
            "were truncated while their score could still change. Raise panel.max_new_tokens, "
            "unless a content filter stopped them",
        ),
    ]
    return [
        f"{mask.sum():,} of {len(mask):,} {noun} {cause}." for mask, cause in causes if mask.any()
    ]


def _describe_required_budget(answer_count: int, half_width: float, distance: float) -> str:
    """Extrapolate the sample size at which an interval's `half_width` shrinks to `distance`."""
    if math.isinf(half_width) or distance < half_width / 100:
        return "The estimate is too close to the bound for any practical max_answers to decide it."
    budget = 2 ** math.ceil(math.log2(answer_count * max(2, (half_width / distance) ** 2)))
    return f"The interval contains the bound. About max_answers={budget} would decide it."


def _round_up(value: float) -> float:
    """Round up to 3 significant digits."""
    unit = 10.0 ** (math.floor(math.log10(abs(value) or 1)) - 2)
    return math.ceil(value / unit) * unit
