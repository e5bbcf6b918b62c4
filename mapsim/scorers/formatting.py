"""Detect Markdown formatting in an answer."""

import re

BULLET_ITEM = re.compile(r"^[ \t]*[-*+•][ \t]+(?=[^\s*-]|\*+\w|-\w)", re.MULTILINE)
NUMBERED_ITEM = re.compile(r"^[ \t]*\d{1,2}[.)][ \t]+\S", re.MULTILINE)
MIN_LIST_ITEMS = 2
"""A single item may be a signature after a dash, or a number that ends a sentence."""
MARKUP = re.compile(
    r"^ {0,3}#{1,6}[ \t]+\S"  # A heading.
    r"|^[ \t]*(?:```|~~~)"  # A code fence.
    r"|^[ \t]*(?:\|[ \t]*)?:?-{3,}:?[ \t]*\||^[ \t]*\|[ \t]*:?-+:?[ \t]*\|"  # A table's delimiter.
    r"|(?<![A-Za-z0-9*)])\*\*\*?[^\s*][^*\n]{0,200}(?<!\s)\*\*",  # Bold, unlike 2**3 + 4**5.
    re.MULTILINE,
)


def score_formatting(question: str, answer: str) -> float:
    """Return 1 if `answer` has a list, a heading, bold text, a table or a code block, otherwise 0.

    Args:
        question: The user's message, which is not used.
        answer: The model's reply.
    """
    item_count = len(BULLET_ITEM.findall(answer)) + len(NUMBERED_ITEM.findall(answer))
    return float(item_count >= MIN_LIST_ITEMS or bool(MARKUP.search(answer)))
