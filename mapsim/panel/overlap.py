"""Detect overlap between question sets, so that evaluation questions are held out."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import combinations, dropwhile

from mapsim.errors import MapsimError

from .questions import Question

# A number, a word, or a symbol other than punctuation: "2 + 2" differs from "2 * 2".
TOKEN = re.compile(r"""\d+(?:[.,]\d+)*|\w+|[^\w\s.,;:!?"'¿¡“”„«»。、]""")
APOSTROPHES = re.compile("['\u2018\u2019]")
FILLER_WORDS = {"and", "but", "hello", "hey", "hi", "now", "ok", "okay", "please", "so", "well"}


def require_disjoint(question_sets: Mapping[str, Sequence[Question]]) -> None:
    """Raise if any two of `question_sets`, which are keyed by name, share a question."""
    for first, second in combinations(question_sets, 2):
        if pairs := find_duplicates(
            [q.text for q in question_sets[first]], [q.text for q in question_sets[second]]
        ):
            left, right = (
                question_sets[first][pairs[0][0]],
                question_sets[second][pairs[0][1]],
            )
            raise MapsimError(
                f"panel.{first} and panel.{second} overlap in {len(pairs)} question(s), and must "
                f'not. The first: "{left.text}" ({left.location}) and "{right.text}" '
                f"({right.location})."
            )


def find_duplicates(first: Sequence[str], second: Sequence[str]) -> list[tuple[int, int]]:
    """Return (index in `first`, lowest index in `second`) for each text that both contain.

    Case, punctuation and leading filler words are ignored. Every other word counts, since questions
    from one template may differ in a single word.
    """
    second_indices_by_tokens: dict[tuple[str, ...], int] = {}
    for j, tokens in enumerate(map(_normalize_tokens, second)):
        second_indices_by_tokens.setdefault(tokens, j)
    return [
        (i, second_indices_by_tokens[tokens])
        for i, tokens in enumerate(map(_normalize_tokens, first))
        if tokens in second_indices_by_tokens
    ]


def _normalize_tokens(text: str) -> tuple[str, ...]:
    tokens = TOKEN.findall(APOSTROPHES.sub("", unicodedata.normalize("NFKC", text).casefold()))
    return tuple(dropwhile(FILLER_WORDS.__contains__, tokens)) or tuple(tokens)
