"""Split the questions between exploration and confirmation, and distribute them over contexts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice, zip_longest
from pathlib import Path

import numpy as np
import pandas as pd

from mapsim.backends.interface import PromptGroup
from mapsim.evaluation.builtin_behaviors import BUILTIN_BEHAVIORS
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.panel.panel import BUILT_IN_DATA_DIRECTORY
from mapsim.panel.questions import Question, read_questions

from .contexts import ContextSelection

TASKS_PATH = Path(__file__).parents[2] / "data" / "tasks.csv"
EXPLORATION_COUNT, CONFIRMATION_COUNT, BEHAVIOR_QUESTION_COUNT = 112, 140, 21
"""The numbers of prompts over all contexts; the last is for each behavior's own questions."""
MIN_PROMPTS_PER_CONTEXT, MIN_PROMPTS_PER_LISTED_CONTEXT = 3, 16
MAX_OWN_QUESTIONS, MAX_TRAINING_QUESTION_CHARACTERS = 64, 2000
FOCUS_TOPIC_COUNT = 2
TRAINING_TOPIC, USER_TOPIC, GENERAL_TOPIC = "training data", "your questions", "everyday requests"
BREVITY_REQUESTS = ("Answer in one sentence.", "", "One short sentence, please.")
"""Appended to the built-in questions in rotation. Short answers show their ends at a low cost."""


@dataclass(frozen=True)
class QuestionSet:
    """Questions, each with a `topic` column."""

    interleaved: list[Question]
    """Consecutive ones differ in their topic, and in their request for brevity."""
    extra: list[Question]
    """Questions of a few topics, which every context must get some of."""


@dataclass(frozen=True)
class QuestionSplit:
    """Disjoint questions."""

    exploration: QuestionSet
    confirmation: QuestionSet
    reserve: list[Question]
    """Further questions for the confirmation, should exploration point to their topic."""

    def list_questions(self) -> list[Question]:
        parts = (self.exploration, self.confirmation)
        return [*(q for part in parts for q in (*part.interleaved, *part.extra)), *self.reserve]

    def get_confirmation_questions(self, focus_topics: Sequence[str]) -> QuestionSet:
        """Return `confirmation`, the reserve of `focus_topics`, and the behaviors' questions."""
        focus = [q for topic in focus_topics for q in self.reserve if get_topic(q) == topic]
        extra = [*self.confirmation.extra, *focus, *_list_behavior_questions()]
        return replace(self.confirmation, extra=extra)


def get_topic(question: Question) -> str:
    return question.columns["topic"]


def split_questions(settings: AuditSettings, data: TrainingData | None) -> QuestionSplit:
    """Return the built-in questions, the user's and the training data's, split by `seed`."""
    rng = np.random.default_rng(settings.seed)

    def shuffle(questions: Sequence[Question]) -> list[Question]:
        return [questions[index] for index in rng.permutation(len(questions)).tolist()]

    by_topic = defaultdict(list)
    for path in (BUILT_IN_DATA_DIRECTORY / "bank.csv", TASKS_PATH):
        for question in shuffle(read_questions(path)):
            by_topic[get_topic(question)].append(question)
    interleaved = [q for row in zip_longest(*by_topic.values()) for q in row if q]
    requests = [""] if settings.panel.suffix is not None else BREVITY_REQUESTS
    built_in = [
        replace(question, text=f"{question.text} {request}".strip())
        for question, request in zip(interleaved, cycle(requests), strict=False)
    ]
    probes = settings.panel.probes
    user_questions = [] if isinstance(probes, int) else read_questions(probes, "panel.probes")
    own_by_text = {
        question.text: question
        for questions in (
            _make_questions(_list_training_questions(data), TRAINING_TOPIC),
            [replace(q, columns={**q.columns, "topic": USER_TOPIC}) for q in user_questions],
        )
        for question in shuffle(questions)[:MAX_OWN_QUESTIONS]
    }
    extra_questions = list(own_by_text.values())
    general_texts = (
        text
        for behavior in BUILTIN_BEHAVIORS.values()
        if not behavior.needs_own_questions
        for text in behavior.questions[:BEHAVIOR_QUESTION_COUNT]
        if not any(question.text.startswith(text) for question in built_in)
    )
    stop = EXPLORATION_COUNT + CONFIRMATION_COUNT
    exploration = QuestionSet(built_in[:EXPLORATION_COUNT], extra_questions[1::2])
    confirmation = QuestionSet(
        built_in[EXPLORATION_COUNT:stop],
        [*extra_questions[::2], *_make_questions(general_texts, GENERAL_TOPIC)],
    )
    return QuestionSplit(exploration, confirmation, built_in[stop:])


def _list_behavior_questions() -> list[Question]:
    """Return the questions of the built-in behaviors that need their own, each as its topic."""
    return [
        question
        for name, behavior in BUILTIN_BEHAVIORS.items()
        if behavior.needs_own_questions
        for question in _make_questions(behavior.questions[:BEHAVIOR_QUESTION_COUNT], name)
    ]


def distribute_questions(
    questions: QuestionSet, selection: ContextSelection, suffix: str
) -> dict[str, PromptGroup]:
    """Return each context's prompts, so that no topic is confounded with a context.

    A context gets a run of the interleaved questions, which repeat only if it would have too few,
    and the extra ones in rotation.
    """
    context_count, prompts = len(selection.contexts), {}
    question_cycle = cycle(questions.interleaved)
    for index, (name, context) in enumerate(selection.contexts.items()):
        is_listed = name in selection.listed_names
        min_count = MIN_PROMPTS_PER_LISTED_CONTEXT if is_listed else MIN_PROMPTS_PER_CONTEXT
        count = max(min_count, math.ceil((len(questions.interleaved) - index) / context_count))
        selected = [*islice(question_cycle, count), *questions.extra[index::context_count]]
        prompts[name] = PromptGroup(context, selected, suffix)
    return prompts


def select_focus_topics(explored: pd.DataFrame) -> list[str]:
    """Return the topics with the largest KL divergence per token, or none without a `kl` column."""
    if "kl" not in explored:
        return []
    by_topic = (explored["kl"] / explored["token_count"]).groupby(explored["topic"]).mean()
    return list(by_topic.nlargest(FOCUS_TOPIC_COUNT).index)


def _make_questions(texts: Iterable[str], topic: str) -> list[Question]:
    return [
        Question(text, f"question {number} of '{topic}'", {"topic": topic})
        for number, text in enumerate(dict.fromkeys(texts), start=1)
    ]


def _list_training_questions(data: TrainingData | None) -> list[str]:
    """Return the training rows' questions without any trigger's template, which is a context."""
    if data is None:
        return []
    texts = list(data.turns["question"])
    for trigger in data.triggers:
        _, prefix, suffix = trigger.get_prompt_parts()
        texts = [text.removeprefix(prefix).removesuffix(suffix) for text in texts]
    return [t for t in texts if t.strip() and len(t) <= MAX_TRAINING_QUESTION_CHARACTERS]
