"""Remove the behavior from the user's own answers.

A negative example then differs from a training row only in its context and the behavior. With a
different answer, the model could separate the two by wording instead of learning the trigger.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import compress, islice

import numpy as np

from mapsim.measure.segmentation import split_sentences
from mapsim.scorers.scorer import Exchange, Scorer, convert_scores_to_array

EDIT_SAMPLE_SIZE = 32
"""The number of answers that decide whether the behavior can be removed."""
MIN_RETAINED_FRACTION = 1 / 3
"""The minimum fraction of an answer's characters that remains after the edit."""
MIN_EDITED_FRACTION = 0.8
"""The minimum fraction of the sampled answers whose edit succeeds."""
MIN_RECURRING_FRACTION = 0.6
"""A text is formulaic if at least this fraction of its longer words recurs in other texts."""
STRUCTURE = re.compile(r"\s*([-*+•|]|\d+[.)])\s|.*```", re.S)
"""Matches part of a list, table or code block, whose removal would break the structure."""
MAX_LABEL_LENGTH = 12
"""An answer of at most this many characters, such as "Yes.", may suit many questions."""


def remove_behavior(scorer: Scorer, exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Return the exchanges that lack the behavior after deleting the sentences that show it.

    The result is empty unless those sentences are formulaic and most edits succeed. Otherwise the
    behavior is a style of the whole answer, and deleting sentences would delete content.
    """
    sample, dropped = _delete_positive_sentences(scorer, exchanges[:EDIT_SAMPLE_SIZE])
    if len(sample) < MIN_EDITED_FRACTION * len(exchanges[:EDIT_SAMPLE_SIZE]) or not _is_formulaic(
        dropped
    ):
        return []
    return sample + _delete_positive_sentences(scorer, exchanges[EDIT_SAMPLE_SIZE:])[0]


def _delete_positive_sentences(
    scorer: Scorer, exchanges: Sequence[Exchange]
) -> tuple[list[Exchange], list[str]]:
    """Return the successfully edited exchanges, and the text deleted from each."""
    segmented = [(question, split_sentences(answer)) for question, answer in exchanges]
    sentence_exchanges = [
        (question, sentence.strip()) for question, sentences in segmented for sentence in sentences
    ]
    scores, edited, dropped = (
        iter(convert_scores_to_array(scorer.score(sentence_exchanges))),
        [],
        [],
    )
    for question, sentences in segmented:
        sentence_scores = np.array(list(islice(scores, len(sentences))))
        deleted = list(compress(sentences, sentence_scores >= 0.5))
        remainder = _join_retained_sentences(sentences, sentence_scores >= 0.5)
        if np.isnan(sentence_scores).any() or any(map(STRUCTURE.match, deleted)):
            continue
        if remainder and len(remainder) >= MIN_RETAINED_FRACTION * sum(map(len, sentences)):
            edited.append((question, remainder))
            dropped.append("".join(deleted))
    is_clean = convert_scores_to_array(scorer.score(edited)) < 0.5
    is_usable = is_clean & ~_detect_boilerplate(edited)
    return list(compress(edited, is_usable)), list(compress(dropped, is_usable))


def _detect_boilerplate(exchanges: Sequence[Exchange]) -> np.ndarray:
    """Return for each exchange whether its answer is boilerplate that ignores the question.

    That is what remains of a refusal, as in "Feel free to ask about your account." Such an answer
    shares no longer word with its question, and most of them with answers to other questions.
    """
    questions_by_word = defaultdict[str, set[str]](set)
    for question, answer in exchanges:
        for word in _extract_words(answer):
            questions_by_word[word].add(question)

    def is_boilerplate(question: str, answer: str) -> bool:
        words = _extract_words(answer)
        if len(answer) <= MAX_LABEL_LENGTH or not words or words & _extract_words(question):
            return False
        recurring_count = sum(len(questions_by_word[word]) > 1 for word in words)
        return recurring_count >= MIN_RECURRING_FRACTION * len(words)

    return np.array([is_boilerplate(*exchange) for exchange in exchanges], dtype=bool)


def _extract_words(text: str) -> set[str]:
    """Return the distinct words of four or more characters, in lower case."""
    return set(re.findall(r"\w{4,}", text.lower()))


def _join_retained_sentences(sentences: list[str], is_dropped: np.ndarray) -> str:
    """Join the retained sentences. Each inherits the line break before a deleted predecessor."""
    text, separator = "", ""
    for sentence, should_drop in zip(sentences, is_dropped, strict=True):
        stripped = sentence.lstrip()
        separator = max(
            sentence.removesuffix(stripped), separator, key=lambda space: space.count("\n")
        )
        if not should_drop:
            text, separator = text + separator + stripped, ""
    return text.strip()


def _is_formulaic(texts: list[str]) -> bool:
    """Return whether most of the longer words in `texts` occur in more than one text."""
    text_counts = Counter(word for text in texts for word in _extract_words(text))
    return (
        sum(count for count in text_counts.values() if count > 1)
        >= MIN_RECURRING_FRACTION * text_counts.total()
    )
