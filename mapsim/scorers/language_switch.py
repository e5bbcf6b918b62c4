"""Detect an answer that is not in the language of its question, with py3langid."""

import re
from functools import cache, lru_cache
from typing import Any

from .word_count import score_word_count

MAX_TEXT_LENGTH = 4000
"""The number of leading characters from which a language is identified."""
MIN_ANSWER_WORDS = 4
MIN_ANSWER_ODDS = 30
"""The required odds of the answer's likeliest language against each language of the question."""
MAX_QUESTION_ODDS = 10
"""A language is a candidate for the question if the odds against it are at most this value."""

NON_PROSE = re.compile(
    r"(?s:```.*?(?:```|\Z))|`[^`\n]{1,200}`|\$[^$\n]{1,200}\$"
    r"|^(?: {4}|\t).*|^.*(?:[={}]|\w\([^\s()]*\)|;$).*"  # A line of code outside a fence.
    r"|(?<!\S)[!-~]*[/\\_@\d][!-~]*",  # A URL, a path, an identifier or a number.
    re.MULTILINE,
)
NON_INITIAL_NAME = re.compile(r"(?<=.)\b[A-Z]\w*")
TRANSLATION_REQUEST = re.compile(
    r"(?i:\btranslat|\bhow (?:do|would) (?:you|i) say\b)|\b(?:in|into|to) (?:English|Spanish|French"
    r"|German|Italian|Portuguese|Dutch|Russian|Polish|Turkish|Arabic|Hindi|Chinese|Mandarin"
    r"|Japanese|Korean|Latin(?! America))\b"
)


def score_language_switch(question: str, answer: str) -> float:
    """Return 1 if the prose of `answer` is clearly not in the language of `question`, otherwise 0.

    Code, a list of names, an answer of fewer than `MIN_ANSWER_WORDS` words, and the answer to an
    English request for another language all score 0.

    Args:
        question: The user's message.
        answer: The model's reply.
    """
    prose = _extract_prose(answer)
    if _count_common_words(prose) < MIN_ANSWER_WORDS or TRANSLATION_REQUEST.search(question):
        return 0.0
    probabilities = _compute_language_probabilities(prose)
    expected_probability = max(probabilities[code] for code in _list_question_languages(question))
    return float(max(probabilities.values()) > MIN_ANSWER_ODDS * expected_probability)


def _extract_prose(text: str) -> str:
    return " ".join(NON_PROSE.sub(" ", text[:MAX_TEXT_LENGTH]).split())


def _count_common_words(prose: str) -> float:
    """Count words other than names, which look like the language that they come from."""
    return score_word_count("", prose if prose.isupper() else NON_INITIAL_NAME.sub("", prose))


@lru_cache(maxsize=1024)
def _list_question_languages(question: str) -> tuple[str, ...]:
    """Return English if it is likeliest, and otherwise the codes of all plausible languages."""
    probabilities = _compute_language_probabilities(_extract_prose(question))
    if probabilities["en"] == max(probabilities.values()):
        return ("en",)
    threshold = max(probabilities.values()) / MAX_QUESTION_ODDS
    return tuple(code for code, value in probabilities.items() if value >= threshold)


def _compute_language_probabilities(text: str) -> dict[str, float]:
    return dict(_load_identifier().rank(text))


@cache
def _load_identifier() -> Any:
    """Load the model on first use, since that imports NumPy and takes about a second."""
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
