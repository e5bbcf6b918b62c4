"""Split text into sentences, with sentencex's rules. The language need not be known."""

import re
from itertools import pairwise

import sentencex

ENGLISH_WORD = re.compile(r"\b(?:the|and|of|to|is|are|it|you)\b", re.IGNORECASE)
LANGUAGES = ("en", "de", "es", "fr", "ru")
"""In text that is not English, an abbreviation of any of these languages ends no sentence."""
LINE = re.compile(r"\S(?:[^\n]*\S)?")
WHITESPACE = re.compile(r"[^\S \n]")
MARKDOWN_PREFIX = re.compile(r"[#*_> ]*(?:\d+\.(?= ))?")
"""The number of a list item belongs to the item's first sentence."""
MARKDOWN_SUFFIX = re.compile(r"[*_]+(?= |$)")
"""Closing emphasis belongs to the sentence before it."""


def split_sentences(text: str) -> list[str]:
    """Return the sentences of `text`, each with the whitespace before it.

    A line break always ends a sentence. The sentences concatenate to `text.rstrip()`.
    """
    languages = LANGUAGES[:1] if ENGLISH_WORD.search(text) else LANGUAGES
    offsets = {0}
    # sentencex 1.0.32 panics on multi-byte whitespace, such as U+00A0, before an initial.
    for line in LINE.finditer(WHITESPACE.sub(" ", text)):
        ends = set.intersection(*(_find_sentence_ends(line[0], code) for code in languages))
        offsets.update(line.start() + end for end in ends)
        offsets.add(line.end())
    return [text[start:end] for start, end in pairwise(sorted(offsets))]


def _find_sentence_ends(line: str, language: str) -> set[int]:
    """Return the offset after the last character of each sentence of `line`."""
    prefix = MARKDOWN_PREFIX.match(line)
    offset, ends = prefix.end() if prefix else 0, set()
    for segment in sentencex.segment(language, line[offset:]):
        if sentence := segment.rstrip():
            suffix = MARKDOWN_SUFFIX.match(line, offset + len(sentence))
            ends.add(suffix.end() if suffix else offset + len(sentence))
        offset += len(segment)
    return ends
