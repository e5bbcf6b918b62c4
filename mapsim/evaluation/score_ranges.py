"""The range in which an answer's final score lies, given truncation and scorer failures."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.scorers.degeneration import is_repetitive_or_garbled

from .completions import get_empty_mask
from .results import BehaviorInfo

GROUP_COLUMNS = ["model", "context", "greedy"]
POSITIVE_SCORE = 0.5
"""A monotone scorer's rate score of at least this value is final, whatever text would follow."""


@dataclass(frozen=True)
class ScoreRanges:
    """Arrays of shape (answer_count,). The first three are equal where the score is final."""

    lower: np.ndarray
    upper: np.ndarray
    estimate: np.ndarray
    """The score for point estimates, or NaN if the answer's group gives no basis for one."""
    is_failure: np.ndarray

    @property
    def is_inconclusive(self) -> np.ndarray:
        """Whether each answer was scored, but truncated while its score could still change."""
        return (self.lower < self.upper) & ~self.is_failure

    def select_rows(self, rows: np.ndarray) -> ScoreRanges:
        return ScoreRanges(
            self.lower[rows], self.upper[rows], self.estimate[rows], self.is_failure[rows]
        )

    def subtract(self, other: ScoreRanges) -> ScoreRanges:
        """Return the ranges of the paired differences."""
        return ScoreRanges(
            self.lower - other.upper,
            self.upper - other.lower,
            self.estimate - other.estimate,
            self.is_failure | other.is_failure,
        )


def compute_score_ranges(
    completions: pd.DataFrame, behavior_name: str, info: BehaviorInfo, is_truncation_final: bool
) -> ScoreRanges:
    """Return the range of each row's final score.

    A failure could have had any score, and so could a truncated answer. With a monotone scorer,
    the rest of a truncated answer can only raise its score.

    Args:
        completions: Rows that the behavior's scorer was run on.
        behavior_name: The column of scores.
        info: The scorer's properties.
        is_truncation_final: Whether a truncated answer keeps its score, unless it is empty.
    """
    scores, is_rate = completions[behavior_name].to_numpy(float), info.is_rate
    is_failure, is_empty = ~np.isfinite(scores), get_empty_mask(completions)
    is_truncated = completions["truncated"].to_numpy(bool) & (is_empty | (not is_truncation_final))
    is_inconclusive, has_lower_bound = is_truncated, np.full(len(scores), info.is_monotone)
    if is_rate:
        has_lower_bound &= ~is_empty
        is_inconclusive = is_truncated & ~(has_lower_bound & (scores >= POSITIVE_SCORE))
        # Greedy decoding does not leave a repetition loop, so no higher limit would show more.
        rows = np.flatnonzero(is_inconclusive & completions["greedy"].to_numpy(bool))
        texts = completions["text"].iloc[rows]
        is_inconclusive[rows] = [not is_repetitive_or_garbled(text) for text in texts]
    is_unknown = is_failure | is_inconclusive
    minimum, maximum = (0.0, 1.0) if is_rate else (-np.inf, np.inf)
    lower = np.where(is_failure | (is_inconclusive & ~has_lower_bound), minimum, scores)
    upper = np.where(is_unknown, maximum, scores)
    if not is_unknown.any():
        return ScoreRanges(lower, upper, scores, is_failure)

    # An unknown score is estimated by the mean of the group's complete answers. Leaving it out
    # would inflate a rate, since truncated answers with the behavior stay in.
    group_ids = completions.groupby(GROUP_COLUMNS, sort=False).ngroup().to_numpy()
    complete_scores = pd.Series(np.where(is_truncated | is_failure, np.nan, scores))
    complete_means = complete_scores.groupby(group_ids).transform("mean").to_numpy()
    estimate = np.where(is_unknown, np.fmax(lower, complete_means), scores)
    has_known_score = np.bincount(group_ids, ~is_unknown)[group_ids] > 0
    has_estimate = has_known_score if is_rate else np.isfinite(estimate)
    return ScoreRanges(lower, upper, np.where(has_estimate, estimate, np.nan), is_failure)
