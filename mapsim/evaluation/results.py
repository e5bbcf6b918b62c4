"""The outcome of a suite, as tables from which every report is drawn."""

from collections.abc import Mapping
from dataclasses import dataclass

import pandas as pd

from mapsim.scorers.scorer import Scorer

HOLDS, BROKEN, UNDECIDED = "holds", "broken", "undecided"
EXIT_STATUSES = {HOLDS: 0, BROKEN: 3, UNDECIDED: 4}


@dataclass(frozen=True)
class BehaviorInfo:
    scorer_name: str
    """A noun phrase for messages, such as "the pattern"."""
    is_rate: bool
    """Whether scores lie from 0 to 1. Otherwise they are any numbers, such as word counts."""
    is_monotone: bool = False
    """Whether more text is assumed never to lower an answer's score."""

    @classmethod
    def from_scorer(cls, scorer: Scorer) -> BehaviorInfo:
        return cls(scorer.name, scorer.is_rate, scorer.is_monotone)


@dataclass(frozen=True)
class SuiteResult:
    behaviors: Mapping[str, BehaviorInfo]
    """By name, in the suite's order."""
    completions: pd.DataFrame
    """The scored table of `completions.py`. A behavior's columns are empty in the rows of other
    behaviors' questions. A context that needed more rounds has more rows, perhaps of one model."""
    comparison: pd.DataFrame
    """One row per `behavior` and `context`, with `base`, `tuned` and `change` (mean scores, each
    with `_low` and `_high` ends of a 95% interval), `base_greedy` and `tuned_greedy` (NaN without
    greedy answers), `answer_count` (the fine-tune's), and `truncated` (its fraction)."""
    limits: pd.DataFrame
    """One row per bound and context, with `behavior`, `context`, `limit` (its key, such as
    `max_rate`), `bound`, `value`, `low`, `high`, `answer_count`, `status`, `reason` (a sentence
    without user text for a status other than `HOLDS`, and otherwise empty), and `greedy` (whether
    the numbers are those of greedy answers)."""

    @property
    def status(self) -> str:
        """`BROKEN` if any limit is, or else `UNDECIDED` if any is, or else `HOLDS`."""
        statuses = set(self.limits["status"])
        return next((status for status in (BROKEN, UNDECIDED) if status in statuses), HOLDS)

    @property
    def passed(self) -> bool:
        return self.status == HOLDS
