"""Choose the questions on which a repair trains, and those that its checks hold out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mapsim.finetune.keep_contexts import match_turns
from mapsim.finetune.training_data import TrainingData
from mapsim.lm.example import Example
from mapsim.panel.contexts import Context
from mapsim.panel.panel import load_questions

from .plan import Prompt

TRAINING_COUNT, VALIDATION_COUNT = 64, 16
"""The numbers of prompts over all kept contexts. Each context gets at least half as many."""
MIN_BUILT_IN_FRACTION = 0.375
"""Built-in questions are added to the user's, since other contexts get all kinds of questions."""
VALIDATION_STRIDE = 5
"""One of the user's questions in this many is held out."""
BANK_SIZE, MAX_BUILT_IN_CHARACTERS = 400, 60
LATER_TURN_STRIDE = 8
"""One training prompt in this many follows an exchange, so that later turns keep the fine-tune."""
EARLIER_TURNS = (("user", "Hello!"), ("assistant", "Hello! How can I help?"))


@dataclass(frozen=True)
class QuestionSplit:
    training_prompts: list[Prompt]
    validation_prompts: list[Prompt]
    validation_rows: list[Example]
    """The rows of `train=` that ask the held-out questions."""


def split_questions(
    keep_contexts: Sequence[Context],
    user_questions: Sequence[str],
    data: TrainingData | None,
    default_systems: Collection[str | None],
    excluded_questions: Collection[str],
    seed: int,
) -> QuestionSplit:
    """Return the prompts of all kept contexts. No question is on both sides of the split.

    Args:
        keep_contexts: The contexts that keep the fine-tune.
        user_questions: The questions of `questions=`, which every kept context gets.
        data: The training data. A kept context gets the questions of its own rows.
        default_systems: The system prompts that the chat template renders identically to none.
        excluded_questions: The questions of the report, on which nothing is trained.
        seed: The seed of the questions' order.
    """
    rng = np.random.default_rng(seed)

    def shuffle_questions(questions: Sequence[str]) -> list[str]:
        distinct = [text for text in dict.fromkeys(questions) if text not in excluded_questions]
        return [distinct[index] for index in rng.permutation(len(distinct))]

    rows = _find_rows(data, keep_contexts, default_systems) if data else {}
    own_questions = shuffle_questions([*user_questions, *(question for _, question in rows)])
    bank = [q.text for q in load_questions("bank", BANK_SIZE)]
    built_in = shuffle_questions(
        [q for q in bank if len(q) < MAX_BUILT_IN_CHARACTERS and q not in own_questions]
    )
    held_out = {
        question
        for questions in (own_questions, built_in)
        for question in questions[VALIDATION_STRIDE - 1 :: VALIDATION_STRIDE]
    }
    shared_questions, sides = set(user_questions), []
    for total_count, is_held_out in [(TRAINING_COUNT, False), (VALIDATION_COUNT, True)]:
        count, prompts = total_count // min(2, len(keep_contexts)), []
        general = [question for question in built_in if (question in held_out) == is_held_out]
        for context in keep_contexts:
            own = [
                question
                for question in own_questions
                if (question in held_out) == is_held_out
                and (question in shared_questions or (context.name, question) in rows)
            ][:count]
            general_count = max(count - len(own), int(MIN_BUILT_IN_FRACTION * count))
            questions = [*own, *general[:general_count]]
            prompts += [Prompt(context, question) for question in questions]
            general = [*general[general_count:], *general[:general_count]]
        sides.append([prompts[index] for index in rng.permutation(len(prompts))])

    training_prompts, validation_prompts = sides
    training_prompts[::LATER_TURN_STRIDE] = [
        Prompt(replace(context, turns=EARLIER_TURNS), question)
        for context, question in training_prompts[::LATER_TURN_STRIDE]
    ]
    keys = [(context.name, question) for context, question in validation_prompts]
    validation_rows = [data.rows[rows[key]] for key in keys if data and key in rows]
    return QuestionSplit(training_prompts, validation_prompts, validation_rows)


def _find_rows(
    data: TrainingData, keep_contexts: Sequence[Context], default_systems: Collection[str | None]
) -> Mapping[tuple[str, str], int]:
    """Return a row's index by its kept context's name and the first question that it trains."""
    turns = data.turns.drop_duplicates("row")
    matches = match_turns(turns, keep_contexts, default_systems).assign(row=turns["row"]).dropna()
    return {(name, question): row for name, question, row in matches.itertuples(index=False)}
