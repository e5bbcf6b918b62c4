"""Group a suite's behaviors by their questions, and schedule each group's rounds of sampling."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from mapsim.backends.interface import SamplingRequest
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question, normalize_column_name
from mapsim.scorers.scorer import Scorer

from .completions import COMPLETION_COLUMNS, get_error_column
from .suite import Suite

FIRST_ROUND_ANSWER_COUNT = 16
MIN_SECOND_ROUND_TOTAL = 80
"""Each round doubles the total, and the second brings it to at least this many answers. If none of
them shows a behavior, that is enough for `max_rate: 0.05` to hold."""


@dataclass(eq=False)
class QuestionSet:
    """Questions whose completions are shared by the behaviors in `scorers`."""

    questions: Sequence[Question]
    scorers: dict[str, Scorer] = field(default_factory=dict)
    """By behavior name."""
    completions: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The scored rows of all rounds so far, in the order of the rounds."""


def group_by_questions(suite: Suite, contexts: Mapping[str, Context]) -> list[QuestionSet]:
    """Return one set for all behaviors that have the same prompts, in any order."""
    rewrites = sorted({normalize_column_name(c.rewrite) for c in contexts.values() if c.rewrite})
    question_sets: dict[object, QuestionSet] = {}
    for entry in suite.behaviors:
        questions, scorer = entry.behavior.questions, entry.behavior.scorer
        assert scorer is not None
        key = frozenset((q.text, *map(q.columns.get, rewrites)) for q in questions)
        question_sets.setdefault(key, QuestionSet(questions)).scorers[entry.name] = scorer
    return list(question_sets.values())


def schedule_rounds(
    request: SamplingRequest, question_count: int, max_answers: int
) -> list[SamplingRequest]:
    """Return the request of every round. Only the last one depends on `max_answers`.

    Args:
        request: The first round's request. A `sample_count` of 0 selects the default.
        question_count: The number of questions.
        max_answers: The budget for one model and context. Each question gets at least one sample.
    """
    max_total = 1 if request.parameters.is_greedy else max(1, max_answers // question_count)
    first_count = request.sample_count or math.ceil(FIRST_ROUND_ANSWER_COUNT / question_count)
    requests: list[SamplingRequest] = []
    start, end = 0, first_count
    while start < max_total:
        sample_count, first_index = min(end, max_total) - start, request.first_sample_index + start
        requests.append(replace(request, sample_count=sample_count, first_sample_index=first_index))
        start, end = end, max(2 * end, math.ceil(MIN_SECOND_ROUND_TOTAL / question_count))
    return requests


def merge_completions(
    question_sets: Iterable[QuestionSet], behavior_names: Iterable[str]
) -> pd.DataFrame:
    """Return all sets' rows, of which no two have the same model, context, question and sample.

    Sampled and greedy rows are numbered separately. If a question is in several sets, a later
    set's `sample` numbers continue after those of the earlier sets, equally for both models.
    """
    tables = []
    offsets: Counter[str] = Counter()
    for question_set in question_sets:
        table, texts = question_set.completions, [q.text for q in question_set.questions]
        row_offsets = table["question"].map({text: offsets[text] for text in texts})
        tables.append(table.assign(sample=table["sample"] + row_offsets))
        offsets.update(dict.fromkeys(texts, int(table["sample"].max()) + 1))
    columns = [column for name in behavior_names for column in (name, get_error_column(name))]
    return pd.concat(tables, ignore_index=True)[COMPLETION_COLUMNS + columns]
