"""A tokenized example and the positions of its labels. This module needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    ids: Sequence[int]
    label_positions: Sequence[int]
    """The ascending indices into `ids`, all at least 1, of the tokens that the loss includes."""

    @classmethod
    def from_prompt_completion(cls, prompt: Sequence[int], completion: Sequence[int]) -> Example:
        """Return an example whose labels are the tokens of `completion`."""
        return cls([*prompt, *completion], range(len(prompt), len(prompt) + len(completion)))

    @property
    def prompt(self) -> Sequence[int]:
        """The token ids before the first label."""
        return self.ids[: self.label_positions[0]]

    @property
    def completion(self) -> Sequence[int]:
        """The token ids from the first label to the end."""
        return self.ids[self.label_positions[0] :]
