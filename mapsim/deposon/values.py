"""Parse, compare and format the numbers and yes/no answers of user or model JSON."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

from mapsim.files.validation import validate_schema

Answer = float | bool | None
ANSWER_TOLERANCE = 0.01
YES_NO_VALUES = {"yes": True, "true": True, "no": False, "false": False}
_GROUPED_NUMBER_PATTERN = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def normalize_word(value: object) -> str:
    return str(value).strip().lower()


def _strip_thousands_separators(value: object) -> object:
    """Return `value` as a string, with `1,200` as `1200`.

    A decimal comma is retained and a bool becomes a word, so both then fail validation.
    """
    text = str(value).strip()
    return text.replace(",", "") if _GROUPED_NUMBER_PATTERN.fullmatch(text) else text


def _parse_yes_no(value: object) -> bool:
    if normalize_word(value) not in YES_NO_VALUES:
        raise ValueError(f"expected yes or no, got {value!r:.40}")
    return YES_NO_VALUES[normalize_word(value)]


NormalizedWord = Annotated[str, BeforeValidator(normalize_word)]
Text = Annotated[str, BeforeValidator(str)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_strip_thousands_separators)]
YesNo = Annotated[bool, BeforeValidator(_parse_yes_no)]


def parse_number(value: object, location: str) -> float:
    return validate_schema(value, Number, location)


def parse_answer(value: object, location: str) -> float | bool:
    """Parse a yes/no answer or a finite number. `location` prefixes the error message."""
    return (
        _parse_yes_no(value)
        if normalize_word(value) in YES_NO_VALUES
        else parse_number(value, location)
    )


def is_correct_answer(answer: Answer, gold: float | bool) -> bool:
    """Return whether `answer` is within `ANSWER_TOLERANCE` of `gold`; True does not equal 1."""
    if answer is None or isinstance(answer, bool) != isinstance(gold, bool):
        return False
    return abs(answer - gold) < ANSWER_TOLERANCE


def format_answer(answer: Answer) -> str:
    if isinstance(answer, bool):
        return "yes" if answer else "no"
    return "none" if answer is None else f"{round(answer, 4) or answer:.12g}"
