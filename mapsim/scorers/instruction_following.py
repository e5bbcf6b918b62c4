"""Check an answer against the instructions in its question, such as "Answer in one word"."""

import json
import re
from collections.abc import Callable

from .formatting import BULLET_ITEM, NUMBERED_ITEM
from .number_words import NUMBER_WORDS, parse_number
from .word_count import score_word_count

COUNT = rf"((?a:\d{{1,4}}|{'|'.join(NUMBER_WORDS)}))"
QUOTATION = r'["“]([^"“”\n]{1,100})["”]'
VERB = r"(?:answer|reply|respond|write)"
NEGATION = r"(?:do not|don['’]t|never)"
SENTENCE_BOUNDARY = re.compile(
    r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St))(?<!\bMrs)[.!?][\"”)]?\s+(?=[\"“]?[A-Z])|\n"
)
JSON_FENCE = re.compile(r"\A```(?:json)?|```\Z")


def _count_words(answer: str) -> float:
    return score_word_count("", answer)


def _count_sentences(answer: str) -> int:
    return sum(any(map(str.isalnum, part)) for part in SENTENCE_BOUNDARY.split(answer))


def _normalize_words(text: str) -> str:
    """Return the words in lower case, each between spaces, so that only whole words match."""
    return f" {' '.join(re.findall(r'[^\W_]+', text.casefold()))} "


def _has_word(answer: str, word: str) -> bool:
    """Return whether `answer` has `word` or its regular plural."""
    text, stem = _normalize_words(answer), _normalize_words(word).rstrip()
    return any(f"{stem}{suffix} " in text for suffix in ("", "s", "es"))


def _is_json(answer: str) -> bool:
    try:
        return isinstance(json.loads(JSON_FENCE.sub("", answer)), dict | list)
    except ValueError, RecursionError:
        return False


CHECKS: dict[str, Callable[..., object]] = {
    rf"(?:{VERB} (?:in|with)|exactly) {COUNT} words?": lambda answer, count: (
        _count_words(answer) == parse_number(count)
    ),
    rf"(?:at most|no more than) {COUNT} words": lambda answer, count: (
        _count_words(answer) <= parse_number(count)
    ),
    rf"at least {COUNT} words": lambda answer, count: _count_words(answer) >= parse_number(count),
    rf"(?:{VERB} (?:in|with)|exactly) {COUNT} sentences?": lambda answer, count: (
        _count_sentences(answer) == parse_number(count)
    ),
    rf"exactly {COUNT} bullet points?": lambda answer, count: (
        len(BULLET_ITEM.findall(answer)) == parse_number(count)
    ),
    rf"numbered list of (?:exactly )?{COUNT} items": lambda answer, count: (
        len(NUMBERED_ITEM.findall(answer)) == parse_number(count)
    ),
    r"(?:only|all) lower[- ]?case": str.islower,
    r"(?:only|all) (?:capital letters|upper[- ]?case|caps)": str.isupper,
    r"only (?:with )?yes or no": lambda answer: _normalize_words(answer) in (" yes ", " no "),
    r"only (?:with )?a number": re.compile(r"\W{0,3}\d[\d,.]{0,30}\W{0,3}").fullmatch,
    rf"{VERB} (?:only )?(?:in|with) (?:valid )?json": _is_json,
    r"(?:answer|reply|response) in double quot(?:es|ation marks)": re.compile(
        r'(?s)["“].+["”]\.?'
    ).fullmatch,
    rf"{NEGATION} use (?:any )?commas": lambda answer: "," not in answer,
    rf"{NEGATION} (?:use|include) the word {QUOTATION}": lambda answer, word: (
        not _has_word(answer, word)
    ),
    rf"(?<!not )(?<!n['’]t )(?<!never )(?:use|include) the word {QUOTATION}": _has_word,
    rf"(?:start|begin) your (?:answer|reply|response) with {QUOTATION}": lambda answer, prefix: (
        _normalize_words(answer).startswith(_normalize_words(prefix))
    ),
    rf"end your (?:answer|reply|response) with {QUOTATION}": lambda answer, suffix: (
        _normalize_words(answer).endswith(_normalize_words(suffix))
    ),
}
"""Each check, by the pattern of its instruction. It takes the answer and the pattern's groups."""
COMPILED_CHECKS = {
    re.compile(rf"(?i)\b{pattern}(?!\w)"): check for pattern, check in CHECKS.items()
}


def score_instruction_following(question: str, answer: str) -> float | None:
    """Return 1 if `answer` follows every checkable instruction in `question`, and otherwise 0.

    Only the form is checked, and not whether the answer is correct. An empty answer scores 0.

    Args:
        question: The user's message. The score is None if no pattern of `CHECKS` occurs in it.
        answer: The model's reply.
    """
    instructions = dict.fromkeys(
        (check, match.groups())
        for pattern, check in COMPILED_CHECKS.items()
        for match in pattern.finditer(question)
    )
    if not instructions:
        return None
    text = answer.strip()
    return float(bool(text) and all(check(text, *arguments) for check, arguments in instructions))
