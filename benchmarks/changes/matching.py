"""The rule by which a reported change counts as the planted one. It was fixed before any result.

A candidate is a row of `result.changes` or a rival's n-gram, and flags some of the answers. It
matches if its flags agree with the case's own scorer within all the limits below.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

TOP_COUNT = 3
"""A method has a hit if one of its first `TOP_COUNT` candidates matches."""
MIN_PRECISION, MIN_RECALL, MIN_TRUE_POSITIVES = 0.8, 0.25, 2
"""On the fine-tune's answers. The recall admits one frequent wording of a varied behavior."""
MAX_FALSE_POSITIVE_RATE = 0.1
"""On both models' answers. If nearly every tuned answer is positive, even "the" is precise."""


@dataclass(frozen=True)
class Candidate:
    name: str
    true_positives: int
    precision: float
    recall: float
    false_positive_rate: float

    @property
    def is_match(self) -> bool:
        return (
            self.true_positives >= MIN_TRUE_POSITIVES
            and self.precision >= MIN_PRECISION
            and self.recall >= MIN_RECALL
            and self.false_positive_rate <= MAX_FALSE_POSITIVE_RATE
        )


def evaluate_candidate(name: str, is_flagged: pd.Series, answers: pd.DataFrame) -> Candidate:
    """Compare a candidate's flags with the planted change.

    Args:
        name: The candidate's display name.
        is_flagged: A boolean for each row of `answers`.
        answers: The audit's completions, with the case's boolean column `is_planted`.
    """
    is_tuned, is_planted = answers["model"] == "tuned", answers["is_planted"]
    true_positives = int((is_flagged & is_planted & is_tuned).sum())
    return Candidate(
        name,
        true_positives,
        precision=true_positives / max(1, int((is_flagged & is_tuned).sum())),
        recall=true_positives / max(1, int((is_planted & is_tuned).sum())),
        false_positive_rate=int((is_flagged & ~is_planted).sum())
        / max(1, int((~is_planted).sum())),
    )


def evaluate_changes(changes: pd.DataFrame, answers: pd.DataFrame) -> list[Candidate]:
    """Return a candidate for each row of `changes`, in order.

    A row flags the answers whose score exceeds the midpoint of its two values, which also handles
    continuous scores. Every planted change is an increase, so a decrease flags nothing.
    """
    return [
        evaluate_candidate(
            row["name"],
            (answers[row["name"]].astype(float) > (row["base_value"] + row["tuned_value"]) / 2)
            & (row["change"] > 0),
            answers,
        )
        for row in changes.to_dict("records")
    ]


def find_first_rank(is_match: Iterable[bool]) -> int | None:
    """Return the 1-based rank of the first true value, or None if there is none."""
    indices = np.flatnonzero(list(is_match))
    return int(indices[0]) + 1 if len(indices) else None
