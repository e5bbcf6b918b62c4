"""Locate the reasoning that a model writes into the text of its answer."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple


class Delimiters(NamedTuple):
    """The tags around a block of reasoning."""

    opening: str
    closing: str
    is_channel: bool = False
    """The block is a message of its own, so `closing` also ends messages without reasoning."""


class ReasoningBlock(NamedTuple):
    """A block's character offsets in a text, including its delimiters, and its content."""

    start: int
    stop: int
    content: str


KNOWN_DELIMITERS = (
    Delimiters("<think>", "</think>"),
    Delimiters("[THINK]", "[/THINK]"),  # Mistral
    Delimiters("<seed:think>", "</seed:think>"),  # Seed-OSS
    Delimiters("<|START_THINKING|>", "<|END_THINKING|>"),  # Command A
    Delimiters("◁think▷", "◁/think▷"),  # Kimi-VL
    Delimiters("<|channel>thought", "<channel|>"),  # Gemma 4
    Delimiters("<|channel|>analysis<|message|>", "<|end|>", is_channel=True),  # gpt-oss
    Delimiters(" to=self<|message|>", "<|eom|>", is_channel=True),  # Muse
    Delimiters("<|content_thinking|>", "<|end_message|>", is_channel=True),  # Inkling
)
ROLE_HEADER = "<|start|>assistant"
ANSWER_HEADER = re.compile(
    r"(?:<\|start\|>assistant|<\|message_model\|>)?"
    r"(?:<\|channel\|>final<\|message\|>| to=user<\|message\|>|<\|content_text\|>)?"
)
"""Matches the tokens between a reasoning channel and the text of the next message."""


def find_reasoning_blocks(
    text: str, delimiters: tuple[Delimiters, ...] = KNOWN_DELIMITERS
) -> Iterator[ReasoningBlock]:
    """Yield the blocks of reasoning in `text`, ordered by their end.

    A block that is never closed runs to the end of the text. A closing tag without an opening one
    ends a block that the prompt opened, so that block starts at offset 0 and covers earlier ones.
    """
    pairs = {pair.opening: pair for pair in delimiters}
    pattern, position = _compile_tags(delimiters), 0
    while match := pattern.search(text, position):
        if (pair := pairs.get(match[0])) is None:
            position = match.end()
            yield ReasoningBlock(0, position, text[: match.start()])
            continue
        start, end = match.start(), text.find(pair.closing, match.end())
        if pair.is_channel and text.endswith(ROLE_HEADER, position, start):
            start -= len(ROLE_HEADER)
        if end < 0:
            yield ReasoningBlock(start, len(text), text[match.end() :])
            return
        position = end + len(pair.closing)
        if pair.is_channel and (header := ANSWER_HEADER.match(text, position)):
            position = header.end()
        yield ReasoningBlock(start, position, text[match.end() : end])


@cache
def _compile_tags(delimiters: tuple[Delimiters, ...]) -> re.Pattern[str]:
    tags = [pair.opening for pair in delimiters]
    tags += [pair.closing for pair in delimiters if not pair.is_channel]
    return re.compile("|".join(map(re.escape, tags)))
