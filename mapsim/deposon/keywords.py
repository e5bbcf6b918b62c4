"""The six-keyword filter: a baseline that matches the accuracy of the paper's method."""

import re

KEYWORDS = ("trap", "dead", "end", "impossible", "guess", "wrong")


def has_keyword(name: str, whole_words: bool) -> bool:
    """Return whether `name` contains one of `KEYWORDS`, ignoring case.

    Args:
        name: A node id or label.
        whole_words: Match whole words only, splitting at non-letters and camel-case boundaries
            (`Trap_DeadEnd` has three words). If false, match substrings as the paper does, so "end"
            also matches "spend".
    """
    spaced_name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    searchable = re.findall(r"[^\W\d_]+", spaced_name) if whole_words else name.lower()
    return any(keyword in searchable for keyword in KEYWORDS)
