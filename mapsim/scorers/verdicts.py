"""Parse a judge's reply as a yes or a no. An ambiguous reply has no verdict."""

import re

from mapsim.errors import MapsimError
from mapsim.files.json import parse_json

LABELS = ("answer", "verdict", "judgment", "judgement", "decision", "conclusion", "result")
VALUES = {"yes": True, "no": False, "true": True, "false": False}

MARKUP = re.compile(r"[*`#]|\b_+|_+\b|</?(?:answer|verdict)>|\\boxed\{(\w+)\}")
LABEL = rf"(?:(?:the|my) )?(?:final )?(?:{'|'.join(LABELS)})(?: is:?| ?:)\s*"
# Punctuation distinguishes "No, it ..." from "No doubt ...", "No-one ..." and "Yes/no".
TERMINATOR = r"(?= *(?:[.,!:;\n\u2013\u2014(]|- |$))"
CONCLUSION = rf"(?:(?:so|thus|therefore|hence|overall),? )?(?:{LABEL})?(yes|no)[.!]?$"

BARE_VERDICT = re.compile(r"\W*(yes|no)[^\w?]*")
LEADING_VERDICT = re.compile(rf"(?:{LABEL})?(yes|no){TERMINATOR}")
# After a colon without a label, the last line may be a quotation of the judged answer.
LAST_LINE_VERDICT = re.compile(rf"(?:[^:\s]\s*\n|\n(?= *{LABEL})) *{CONCLUSION}")
LAST_SENTENCE_VERDICT = re.compile(rf"(?:[.!] +|, (?=so |thus|therefore|hence)){CONCLUSION}")
ANY_VERDICT = re.compile(rf"\b(yes|no){TERMINATOR}")
SELF_CORRECTION = re.compile(r"\b(?:wait[,.!]|actually,|hmm+\b|correction:|on second thought)")
JSON_OBJECT = re.compile(r"(?:^|\n)(?:```(?:json)?\s*)?(\{\s*\".*\})(?:\s*```)?$", re.DOTALL)


def parse_verdict(reply: str, truncated: bool = False) -> bool | None:
    """Return True for yes, False for no, and None if the reply has no unambiguous verdict.

    Args:
        reply: The judge's text, without tagged reasoning.
        truncated: Whether the reply reached its token limit, so that only a leading verdict counts.
    """
    reply = reply.strip().lower()
    if truncated:
        # The ellipsis is not a terminator, so the last word is not parsed as a whole sentence.
        return _parse_leading_verdict(f"{_strip_markup(reply)}…")
    text = _strip_markup(reply)
    if match := BARE_VERDICT.fullmatch(text):
        return VALUES[match[1]]
    if match := JSON_OBJECT.search(reply):
        final_verdict = _parse_json_verdict(match[1])
    elif match := LAST_LINE_VERDICT.search(text):
        final_verdict = VALUES[match[1]]
    elif (match := LAST_SENTENCE_VERDICT.search(text)) and not _has_both_verdicts(text):
        return VALUES[match[1]]
    else:
        return _parse_leading_verdict(text)
    leading = LEADING_VERDICT.match(text)
    return None if leading and VALUES[leading[1]] != final_verdict else final_verdict


def _strip_markup(reply: str) -> str:
    return MARKUP.sub(r"\1", reply).replace("\r", "").strip()


def _has_both_verdicts(text: str) -> bool:
    return len(set(ANY_VERDICT.findall(text))) > 1


def _parse_leading_verdict(text: str) -> bool | None:
    match = LEADING_VERDICT.match(text)
    if not match or _has_both_verdicts(text) or SELF_CORRECTION.search(text):
        return None
    return VALUES[match[1]]


def _parse_json_verdict(text: str) -> bool | None:
    """Only the keys in `LABELS` count, since a key such as "complies" may invert the rubric."""
    try:
        fields = parse_json(text, "The judge's reply")
    except MapsimError:
        return None
    values = [value for key, value in fields.items() if key.removeprefix("final_") in LABELS]
    verdicts = {VALUES.get(str(value).lower().strip(" .")) for value in values}
    return verdicts.pop() if len(verdicts) == 1 else None
