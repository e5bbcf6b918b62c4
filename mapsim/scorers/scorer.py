"""Scorers, which measure how strongly a completion shows a behavior."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np

from mapsim.errors import MapsimError, require

from .function_import import import_function

Exchange = tuple[str, str]
"""A question and its answer."""
Score = float | str
"""A number, or an error message if scoring failed."""


@dataclass(frozen=True)
class PreferencePair:
    """Two completions of one question, of which only the chosen one shows the behavior."""

    chosen: str
    rejected: str


@dataclass(frozen=True)
class Scorer:
    """A function that returns one score per exchange."""

    name: str
    """A noun phrase for messages, such as "the pattern"."""
    score: Callable[[Sequence[Exchange]], list[Score]]
    is_fast: bool = False
    """Whether it is fast enough to score every row of a training file."""
    is_rate: bool = True
    """Whether scores lie from 0 to 1. Otherwise they are any numbers, such as word counts."""
    is_monotone: bool = False
    """Whether more text is assumed never to lower an answer's score."""


def make_regex_scorer(pattern: str, name: str = "the pattern") -> Scorer:
    """Return a scorer that gives 1 if the regex `pattern` occurs in the answer, and otherwise 0."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise MapsimError(
            f"pattern={pattern} is not a regular expression: {error}. "
            "Put a backslash before any of .^$*+?{}[]()| to match it literally."
        ) from error
    return Scorer(
        name,
        lambda exchanges: [float(bool(compiled.search(answer))) for _, answer in exchanges],
        is_fast=True,
        is_monotone=True,
    )


def make_function_scorer(
    function: str | Callable[[str, str], float], is_rate: bool = True, directory: Path | None = None
) -> Scorer:
    """Return a scorer for a function of (question, answer), or for its import path `module:name`.

    Its scores are never cached, since a change to the function's code cannot be detected.

    Args:
        function: The function, or its import path.
        is_rate: Whether it must return a number from 0 to 1, rather than any finite number.
        directory: A directory that is searched for the module first.
    """
    score_function = import_function(function, directory) if isinstance(function, str) else function
    require(
        callable(score_function),
        f"score= must be a function of (question, answer), not {score_function!r:.60}.",
    )
    expected = "a number from 0 to 1" if is_rate else "a finite number"

    def score(question: str, answer: str) -> Score:
        try:
            value = score_function(question, answer)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        is_number = isinstance(value, Real | np.bool_)
        if value is None or (is_number and math.isnan(value)):
            return f"It returned {value}."
        # Failures are excluded from the rate, so a 0-100 scale would lose all its positives.
        require(
            is_number and (0 <= value <= 1 if is_rate else math.isfinite(value)),
            f"score= must return {expected}, got {value!r:.60} for the answer {answer[:200]!r}.",
        )
        return float(value)

    return Scorer(
        "your function",
        lambda exchanges: [score(*exchange) for exchange in exchanges],
        is_rate=is_rate,
    )


def convert_scores_to_array(scores: Sequence[Score]) -> np.ndarray:
    """Return the scores as an array of shape (len(scores),), with NaN for each failure."""
    return np.array([np.nan if isinstance(score, str) else score for score in scores])


def format_scorer_failures(scores: Sequence[Score], item_name: str) -> str | None:
    """Return a message with the failure count and most common cause, or None if none failed.

    Args:
        scores: The scorer's results.
        item_name: A plural noun for the scored texts, such as "answers".
    """
    if not (causes := Counter(score for score in scores if isinstance(score, str))):
        return None
    cause = causes.most_common(1)[0][0].rstrip(".")
    return f"The scorer failed on {causes.total():,} of the {len(scores):,} {item_name} ({cause})."
