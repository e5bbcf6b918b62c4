"""Extract the JSON or the final answer from a reply. Model output is never executed."""

import json
import math
import re
from typing import Any, NoReturn

from mapsim.deposon.values import YES_NO_VALUES
from mapsim.errors import MapsimError, require
from mapsim.files.json import parse_json

JSON_START = re.compile(r"""(?:\[\s*)?\{\s*["']""")
# In priority order: explicit markers, then phrases. #### can also start a Markdown heading.
ANSWER_MARKERS = [
    re.compile(marker, re.IGNORECASE | re.MULTILINE)
    for marker in (
        r"(?:\bfinal |(?<![a-z] )\b)answer[*_ ]{0,4}:|\\boxed\{|####(?= *[-−$]*\.?\d[\d,.]*\s*?$)",
        r"(?<!this )\banswer[*_ ]{0,4}(?:is\b|:)",
    )
]
SCALES = {"thousand": 1e3, "million": 1e6, "billion": 1e9}
NUMBER = re.compile(
    r"(?P<sign>-?)\\?[$€£]?(?P<numerator>\d+(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+)"
    r"(?: ?/ ?(?P<denominator>\d+))?"
    rf"(?: ({'|'.join(SCALES)})\b)?"
)
THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:,|\{,\}|\\,)(?=\d{3}(?!\d))")
LATEX_FRACTION = re.compile(r"\\d?frac\{(\d+)\}\{(\d+)\}")


def extract_json(text: str) -> Any:
    """Return the single JSON object, or list of objects, embedded in prose or code fences.

    Raises:
        MapsimError: If there is none, if it is malformed (no repair or partial parse is attempted),
            or if there are several different ones, as when the model continues with a problem that
            it invented.
    """
    decoder, values, end = json.JSONDecoder(parse_constant=_reject_constant), [], 0
    while start := JSON_START.search(text, end):
        try:
            _, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            location = f"line {error.lineno}, column {error.colno}"
            raise MapsimError(f"Not valid JSON at {location} ({error.msg}).") from error
        except (RecursionError, ValueError) as error:
            raise MapsimError("The JSON is nested too deeply, or a number is too long.") from error
        values.append(parse_json(text[start.start() : end], "The reply"))
    require(values, "The reply contains no JSON object.")
    require(
        values.count(values[0]) == len(values), "The reply contains several different JSON objects."
    )
    return values[0]


def parse_final_number(text: str) -> float:
    """Return the number after the last answer marker, which need not be the last in `text`."""
    line = _find_answer_line(text).rpartition("=")[2].replace("−", "-")
    line = LATEX_FRACTION.sub(r"\1/\2", THOUSANDS_SEPARATOR.sub("", line))
    matches = list(NUMBER.finditer(line))
    require(
        len(matches) == 1, f"The final answer must be exactly one number, got: {line.strip():.80}"
    )
    is_negated = re.search(r"\bnot\b", line[: matches[0].start()], re.IGNORECASE)
    require(not is_negated, f"The final answer negates its number: {line.strip():.80}")
    sign, numerator, denominator, scale = matches[0].groups()
    divisor = float(denominator or 1)
    value = float(sign + numerator) * SCALES.get(scale, 1) / divisor if divisor else math.nan
    require(math.isfinite(value), "The final answer is not a finite number.")
    return value


def parse_final_yes_no(text: str) -> bool:
    line = _find_answer_line(text)
    match = re.match(r"[\W_]*(?:text\{)?(yes|true|no|false)\b(?! ?/| or\b)", line, re.IGNORECASE)
    if not match:
        raise MapsimError(f"The final answer must be yes or no, got: {line.strip():.80}")
    return YES_NO_VALUES[match[1].casefold()]


def _find_answer_line(text: str) -> str:
    """Return the first line with alphanumeric text after the last highest-priority marker."""
    for marker in ANSWER_MARKERS:
        if suffixes := marker.split(text)[1:]:
            return next(
                (line for line in suffixes[-1].split("\n") if re.search(r"[^\W_]", line)), ""
            )
    raise MapsimError('The reply has no final answer marker, such as "Answer: ...".')


def _reject_constant(name: str) -> NoReturn:
    raise MapsimError(f"Not valid JSON ({name} is not a number).")
