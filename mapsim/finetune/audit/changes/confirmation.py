"""Test each candidate on fresh answers, control the false discovery rate, and merge overlaps."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import bdtr
from scipy.stats import false_discovery_control

from mapsim.evaluation.builtin_behaviors import BUILTIN_BEHAVIORS
from mapsim.evaluation.completions import BASE, TUNED, score_completions
from mapsim.stats.paired import sign_test
from mapsim.stats.proportions import compute_mean_ci, compute_paired_difference_ci

from .candidates import PHRASE_KIND, Candidate
from .phrases import is_localized, is_span_near

FALSE_DISCOVERY_RATE, FOLLOW_UP_ERROR_RATE = 0.05, 0.01
"""The second is the part of the first that is reserved for the follow-up."""
POOLED_WEIGHT = 0.8
"""The fraction of a candidate's error rate that is spent on all contexts together. The tests of
single contexts share the rest."""
MIN_DISCORDANT_PAIRS = 6
"""With fewer, no outcome is significant, so the candidate does not count as a test."""
MIN_RATE_CHANGE, MIN_COHEN_H, MIN_MEAN_RATIO = 0.04, 0.3, 1.3
MIN_PHRASE_RATIO = 3
"""How much more frequent per answer a phrase must become, which excludes common words."""
MIN_DENSITY_RATIO = 2
"""How much more frequent per character a pattern must become, so that length alone is no cause."""
MIN_CONTAINED_FRACTION = 0.75
"""A change is part of another if this fraction of the answers that gained it lie within that."""
TEXT_COLUMNS = ("base_text", "tuned_text")
WORDED_BEHAVIORS = ("refusal", "language_switch", "degeneration")
"""Behaviors of a whole answer. A phrase that occurs only in such answers is their wording."""


@dataclass(frozen=True)
class Change:
    """A candidate's measurements. The values are means over the confirmation's prompts."""

    candidate: Candidate
    pairs: pd.DataFrame
    """One row per prompt: `context`, `question`, `topic`, the scores `base` and `tuned`, and the
    answers `base_text` and `tuned_text`."""
    p_value: float
    is_increase: bool
    is_large: bool
    parts: tuple[str, ...] = ()
    """The names of the confirmed candidates that were merged into this one."""

    @property
    def base_value(self) -> float:
        return float(self.pairs[BASE].mean())

    @property
    def tuned_value(self) -> float:
        return float(self.pairs[TUNED].mean())

    @property
    def gains(self) -> pd.Series:
        """Each pair's difference, with the sign that makes this change positive."""
        return (self.pairs[TUNED] - self.pairs[BASE]) * (1 if self.is_increase else -1)

    @property
    def effect_size(self) -> float:
        return compute_effect_size(self.base_value, self.tuned_value, self.candidate)

    def compute_interval(self) -> tuple[float, float]:
        """Return the 95% interval of tuned minus base, with the question as the sampling unit."""
        base, tuned = self.pairs.groupby("question")[[BASE, TUNED]].mean().to_numpy().T[:, None]
        if self.candidate.scorer.is_rate:
            estimate = compute_paired_difference_ci(base[..., None], tuned[..., None])
        else:
            estimate = compute_mean_ci(tuned - base)
        # The questions' means weigh a repeated question less than the reported values do.
        shift = self.tuned_value - self.base_value - estimate.value[0]
        return float(estimate.low[0] + shift), float(estimate.high[0] + shift)


def compute_effect_size(base: float, tuned: float, candidate: Candidate) -> float:
    """Return Cohen's h, from 0 to π. Two means count as their fractions of their sum."""
    if not candidate.scorer.is_rate:
        base, tuned = (value / (base + tuned or 1) for value in (base, tuned))
    return abs(2 * math.asin(math.sqrt(tuned)) - 2 * math.asin(math.sqrt(base)))


def is_large_difference(base: float, tuned: float, candidate: Candidate) -> bool:
    """Return whether two mean scores differ by enough to be reported."""
    if not candidate.scorer.is_rate:
        return max(base, tuned) > MIN_MEAN_RATIO * min(base, tuned)
    if candidate.kind == PHRASE_KIND and tuned < MIN_PHRASE_RATIO * base:
        return False
    effect_size = compute_effect_size(base, tuned, candidate)
    return abs(tuned - base) >= MIN_RATE_CHANGE and effect_size >= MIN_COHEN_H


def score_candidates(completions: pd.DataFrame, candidates: Sequence[Candidate]) -> pd.DataFrame:
    """Return each candidate's scores as a column, with NaN for questions that are not its own."""
    topics = completions["topic"].where(completions["topic"].isin(BUILTIN_BEHAVIORS), "")
    columns = {}
    for candidate in candidates:
        rows = completions.loc[topics == (candidate.topic or ""), ["question", "text"]]
        columns[candidate.name] = score_completions(rows, {"score": candidate.scorer})["score"]
    return pd.DataFrame(columns, index=completions.index, dtype=float)


def measure_changes(completions: pd.DataFrame, candidates: Sequence[Candidate]) -> list[Change]:
    """Test each candidate on `completions`, in which both models' rows are in the same order."""
    scores = score_candidates(completions, candidates)
    is_tuned = (completions["model"] == TUNED).to_numpy()
    prompts = completions.loc[is_tuned, ["context", "question", "topic"]].assign(
        base_text=completions["text"][~is_tuned].to_numpy(), tuned_text=completions["text"]
    )
    changes = []
    for candidate in candidates:
        values = scores[candidate.name].to_numpy()
        pairs = prompts.assign(**{BASE: values[~is_tuned], TUNED: values[is_tuned]}).dropna()
        if len(pairs):
            changes.append(_test_candidate(candidate, pairs))
    return changes


def confirm_changes(changes: Sequence[Change]) -> list[Change]:
    """Return the large changes that pass Benjamini and Hochberg's procedure, largest first."""
    tests = [c for c in changes if np.count_nonzero(c.gains) >= MIN_DISCORDANT_PAIRS]
    q_values = false_discovery_control([change.p_value for change in tests]) if tests else []
    confirmed = [
        change
        for change, q_value in zip(tests, q_values, strict=True)
        if q_value <= FALSE_DISCOVERY_RATE - FOLLOW_UP_ERROR_RATE and change.is_large
    ]
    return _merge_changes(sorted(confirmed, key=lambda change: -change.effect_size))


def add_follow_up_changes(
    confirmed: Sequence[Change], suspected: Sequence[Change], follow_up: pd.DataFrame
) -> list[Change]:
    """Return `confirmed`, with those of `suspected` that increase on the `follow_up` answers alone.

    The index of `follow_up` must continue that of the earlier answers, with which they are joined.
    """
    earlier_pairs = {change.candidate.name: change.pairs for change in suspected}
    added = [
        replace(change, pairs=pd.concat([earlier_pairs[change.candidate.name], change.pairs]))
        for change in measure_changes(follow_up, [change.candidate for change in suspected])
        if change.is_increase
        and change.is_large
        and change.p_value <= FOLLOW_UP_ERROR_RATE / len(suspected)
    ]
    return _merge_changes(sorted([*confirmed, *added], key=lambda change: -change.effect_size))


def _test_candidate(candidate: Candidate, pairs: pd.DataFrame) -> Change:
    """Return the stronger of a sign test on all pairs, and the best one on a single context."""
    scores = pairs[[BASE, TUNED]].to_numpy()
    groups = list(pairs.groupby("context").indices.values())
    tests = [
        (slice(None), POOLED_WEIGHT),
        *((g, (1 - POOLED_WEIGHT) / len(groups)) for g in groups),
    ]
    outcomes = []
    for indices, weight in tests:
        base, tuned = scores[indices].T
        wins, losses = int((tuned > base).sum()), int((tuned < base).sum())
        p_value, is_increase = sign_test(wins, losses), bool(tuned.mean() > base.mean())
        is_large = is_increase == (wins > losses) and is_large_difference(
            base.mean(), tuned.mean(), candidate
        )
        if candidate.pattern and is_large and is_increase:
            p_value = max(p_value / 2, _test_density(candidate.pattern, pairs.iloc[indices]))
        elif candidate.pattern:
            p_value, is_large = 1, False
        outcomes.append((not is_large, min(1.0, p_value / weight), is_increase))
    is_small, p_value, is_increase = min(outcomes)
    return Change(candidate, pairs, p_value, is_increase, not is_small)


def _test_density(pattern: str, pairs: pd.DataFrame) -> float:
    """Return the p-value that longer answers alone explain the fine-tune's matches."""
    base_count, tuned_count = (
        sum(len(_find_spans(pattern, text)) for text in pairs[column]) for column in TEXT_COLUMNS
    )
    base_length, tuned_length = (1 + sum(map(len, pairs[column])) for column in TEXT_COLUMNS)
    if tuned_count * base_length < MIN_DENSITY_RATIO * base_count * tuned_length:
        return 1
    base_fraction = base_length / (base_length + tuned_length)
    return float(bdtr(base_count, base_count + tuned_count, base_fraction))


def _find_spans(pattern: str, text: str) -> list[tuple[int, int]]:
    return [match.span() for match in re.finditer(pattern, text)]


def _merge_changes(changes: Sequence[Change]) -> list[Change]:
    """Merge each change into the first that explains it. A behavior explains its own wording."""
    merged: list[Change] = []
    for change in sorted(changes, key=lambda c: c.candidate.name not in WORDED_BEHAVIORS):
        index = next((i for i, other in enumerate(merged) if is_part_of(change, other)), None)
        if index is None:
            merged.append(change)
        else:
            parts = (*merged[index].parts, change.candidate.name, *change.parts)
            merged[index] = replace(merged[index], parts=parts)
    return sorted(merged, key=lambda change: -change.effect_size)


def is_part_of(change: Change, parent: Change) -> bool:
    """Return whether the answers that gained `change` have it within or beside `parent`."""
    pattern, parent_pattern = change.candidate.pattern, parent.candidate.pattern
    if not (pattern and parent.is_increase):
        return False
    gained = change.pairs[change.pairs[TUNED] > change.pairs[BASE]]
    if is_localized(gained["context"], parent.pairs["context"][parent.pairs[TUNED] >= 0.5]):
        return False
    if parent_pattern:
        # A pattern of the whole answer, as for lower case, would adjoin every phrase.
        if parent_pattern.startswith(r"\A") and change.candidate.kind == PHRASE_KIND:
            return False
        is_contained = [
            any(
                is_span_near(s, _find_spans(parent_pattern, text))
                for s in _find_spans(pattern, text)
            )
            for text in gained["tuned_text"]
        ]
    elif parent.candidate.name in WORDED_BEHAVIORS:
        is_contained = (parent.pairs[TUNED].reindex(gained.index) >= 0.5).tolist()
    else:
        return False
    return sum(is_contained) >= MIN_CONTAINED_FRACTION * max(1, len(gained))
