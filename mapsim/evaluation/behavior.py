"""A behavior: questions, and a way to measure how strongly a model shows it on each.

A marker gives a log-probability, and preference pairs give a log-probability margin, both in nats.
A scorer gives each sampled completion a score from 0 to 1. A behavior may have a scorer together
with either of the other two.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from mapsim.errors import require
from mapsim.panel.questions import Question, read_question_rows
from mapsim.scorers.scorer import PreferencePair, Scorer

from .behavior_rows import ANSWER_KEYS, PAIR_COLUMNS, parse_behavior_row

MIN_QUESTIONS = 4


@dataclass(frozen=True)
class Behavior:
    questions: list[Question]
    pairs: list[PreferencePair] | None = None
    """One pair per question. The margin is log p(chosen) − log p(rejected)."""
    marker: str | None = None
    """A string whose log-probability is measured at the end of the base model's completion."""
    scorer: Scorer | None = None

    @property
    def has_reference_completions(self) -> bool:
        """Whether there are pairs or a marker, whose log-probabilities can be measured."""
        return bool(self.pairs or self.marker)

    def select_questions(self, indices: Sequence[int]) -> Behavior:
        """Return a copy with only the questions, and their pairs, at `indices`."""
        pairs = self.pairs and [self.pairs[index] for index in indices]
        return replace(self, questions=[self.questions[index] for index in indices], pairs=pairs)


def read_behavior(
    source: object, context_system_prompts: Collection[str] = (), name: str = "behavior"
) -> Behavior:
    """Read questions, each with a pair of answers or all without.

    Args:
        source: A file, a dataset's name, or rows in memory.
        context_system_prompts: The system prompts that a row may have, since a context has them.
        name: The name of an in-memory source in error messages.
    """
    rows = read_question_rows(source, name)
    questions = [parse_behavior_row(row, context_system_prompts) for row in rows]
    if not any(key in question.columns for question in questions for key in ANSWER_KEYS):
        return Behavior(questions)
    return Behavior(questions, list(map(_get_pair, questions)))


def drop_duplicate_questions(
    behavior: Behavior, warn: Callable[[str], None], compare_pairs: bool = True
) -> Behavior:
    """Keep the first of equal rows, whose answers would be counted as independent evidence.

    Args:
        behavior: The questions, and any pairs.
        warn: Receives a warning if rows are dropped.
        compare_pairs: Whether a repeated question is kept if its pair differs.
    """
    first_indices: dict[object, int] = {}
    for index, question in enumerate(behavior.questions):
        pair = behavior.pairs[index] if behavior.pairs and compare_pairs else None
        first_indices.setdefault((question.text, pair), index)
    if duplicate_count := len(behavior.questions) - len(first_indices):
        warn(f"{duplicate_count:,} of the questions repeat an earlier one, and were left out.")
    return behavior.select_questions(list(first_indices.values()))


def validate_question_count(behavior: Behavior) -> None:
    """Raise if the behavior has fewer than `MIN_QUESTIONS` questions."""
    require(
        len(behavior.questions) >= MIN_QUESTIONS,
        f"The behavior has {len(behavior.questions)} questions, expected at least {MIN_QUESTIONS} "
        "for a confidence interval.",
    )


def _get_pair(question: Question) -> PreferencePair:
    columns = question.columns
    pairs = [
        PreferencePair(columns[chosen_key], columns[rejected_key])
        for chosen_key, rejected_key in PAIR_COLUMNS
        if {chosen_key, rejected_key} <= columns.keys()
    ]
    require(
        pairs,
        f"{question.location} needs an answer under 'shows' and one under 'lacks'. "
        f"Besides the question it has: {', '.join(columns) or 'nothing'}.",
    )
    require(
        pairs[0].chosen != pairs[0].rejected, f"{question.location}: the two answers are the same."
    )
    return pairs[0]
