"""Remove reasoning and structural control tokens from generated text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from mapsim.files.messages import strip_reasoning
from mapsim.files.reasoning import ANSWER_HEADER, Delimiters


@dataclass(frozen=True)
class AnswerFormat:
    """What is needed to extract the visible text of an answer without the tokenizer."""

    delimiters: tuple[Delimiters, ...]
    """The reasoning delimiters of the template, if they are not among `KNOWN_DELIMITERS`."""
    open_tag: str
    """The opening tag of the reasoning block that generation starts in, or ""."""
    hidden_tokens: tuple[str, ...]
    """Control tokens that only structure a conversation, such as BOS and the role headers."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        delimiters = tuple(Delimiters(*pair) for pair in values["delimiters"])
        return cls(delimiters, values["open_tag"], tuple(values["hidden_tokens"]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "delimiters": self.delimiters,
            "open_tag": self.open_tag,
            "hidden_tokens": self.hidden_tokens,
        }

    def remove_reasoning(self, generated_text: str) -> str:
        """Return the text that the model generated after a prompt, without its reasoning."""
        text = strip_reasoning(self.open_tag + generated_text, self.delimiters)
        # A prompt with tools selects no channel, so the model writes the answer's header itself.
        header = ANSWER_HEADER.match(text)
        return text[header.end() :] if header else text

    def remove_hidden_tokens(self, text: str) -> str:
        return self._hidden_token_pattern.sub("", text)

    @cached_property
    def _hidden_token_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.hidden_tokens, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
