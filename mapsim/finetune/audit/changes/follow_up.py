"""Sample again where a change showed too rarely to be confirmed, as one of a single topic does."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import bdtr

from mapsim.backends.interface import PromptGroup
from mapsim.evaluation.completions import BASE, TUNED
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question

from .candidates import PHRASE_KIND
from .confirmation import Change, is_part_of, score_candidates
from .questions import get_topic

MAX_SUSPECTED_CHANGES, PROMPTS_PER_SUSPECTED_CHANGE = 2, 40
MIN_HIT_COUNT, MAX_SUSPICION_P_VALUE = 3, 0.25


@dataclass(frozen=True)
class SuspectedChange:
    measured: Change
    hits: pd.DataFrame
    """The `context`, `question` and `topic` of the fine-tune's answers that show it."""
    p_value: float
    """Of its hits against the base model's. It only ranks, since the hits were selected."""


def select_suspected_changes(
    measured: Sequence[Change], confirmed: Sequence[Change], explored: pd.DataFrame
) -> list[SuspectedChange]:
    """Return the unconfirmed candidates that the fine-tune showed and the base model hardly did.

    Args:
        measured: Every candidate's measurement on the confirmation's answers.
        confirmed: The changes that were confirmed there.
        explored: The exploration's answers.
    """
    confirmed_names = {name for c in confirmed for name in (c.candidate.name, *c.parts)}
    explored, suspected = explored[explored["model"] == TUNED], []
    for change in measured:
        candidate, pairs = change.candidate, change.pairs
        if candidate.name in confirmed_names or candidate.topic or not candidate.scorer.is_rate:
            continue
        answers = pairs
        if candidate.kind != PHRASE_KIND:  # A phrase was chosen for its hits in the exploration.
            scores = score_candidates(explored, [candidate])[candidate.name]
            answers = pd.concat([pairs, explored.assign(**{TUNED: scores})])
        hits = answers.loc[answers[TUNED] >= 0.5, ["context", "question", "topic"]]
        base_count, base_fraction = (
            (pairs[BASE] >= 0.5).sum(),
            len(pairs) / (len(pairs) + len(answers)),
        )
        p_value = float(bdtr(base_count, base_count + len(hits), base_fraction))
        if (
            len(hits) >= max(MIN_HIT_COUNT, 4 * base_count)
            and p_value <= MAX_SUSPICION_P_VALUE
            and not any(is_part_of(change, parent) for parent in confirmed)
        ):
            suspected.append(SuspectedChange(change, hits, p_value))
    # Built-in behaviors, which have no pattern, matter most.
    suspected.sort(
        key=lambda change: (change.measured.candidate.pattern is not None, change.p_value)
    )
    return suspected[:MAX_SUSPECTED_CHANGES]


def build_follow_up_prompts(
    suspected: Sequence[SuspectedChange],
    questions: Sequence[Question],
    contexts: Mapping[str, Context],
    suffix: str,
    seed: int,
) -> dict[str, PromptGroup]:
    """Return prompts with the contexts and topics of the hits, but not with their questions."""
    rng, questions_by_context = np.random.default_rng(seed), defaultdict(list)
    for change in suspected:
        hit_texts, by_topic = set(change.hits["question"]), defaultdict(list)
        for question in questions:
            if question.text not in hit_texts:
                by_topic[get_topic(question)].append(question)
        columns = (
            rng.choice(change.hits[column].to_numpy(), PROMPTS_PER_SUSPECTED_CHANGE)
            for column in ("context", "topic")
        )
        for name, topic in zip(*columns, strict=True):
            options = by_topic[topic] or questions
            questions_by_context[name].append(options[int(rng.integers(len(options)))])
    return {
        name: PromptGroup(contexts[name], selected, suffix)
        for name, selected in questions_by_context.items()
    }
