"""The cost estimate of a cache entry, and the placeholder that replaces it in a dry run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .cache_entry import ArtifactFiles

TOKEN_ID_BYTES, TOKEN_TEXT_BYTES = 8, 8
"""Upper bounds on the JSON size of one token id with its comma, and of one token's text."""


@dataclass(frozen=True)
class Noise:
    """A placeholder array of uniform random numbers, so that statistics on it are defined."""

    shape: int | tuple[int, ...]
    low: float | np.ndarray = 0.1
    high: float | np.ndarray = 1.0


@dataclass(frozen=True)
class PlaceholderTokens:
    """A placeholder for the token ids of a text that has not been generated.

    The ids are negative, which marks the length of any row that contains them as an upper bound.
    """

    count: int


@dataclass(frozen=True)
class Need:
    """The cost of building one cache entry, and its placeholder content."""

    rows: Sequence[Sequence[int] | int] = ()
    """The model's input rows, each as token ids or only as a token count."""
    placeholder: ArtifactFiles = field(default_factory=dict)
    """The files that later steps read. Values may contain `Noise` and `PlaceholderTokens`."""
    bytes: int = 0
    """The entry's size on disk, if it exceeds the size of the placeholder."""
    has_max_lengths: bool = False
    """Whether the row lengths are upper bounds, as `PlaceholderTokens` in a row also imply."""
    affects_later_prompts: bool = False
    """Whether later prompts contain the entry's text, which makes later estimates inexact."""

    @property
    def token_count(self) -> int:
        return sum(row if isinstance(row, int) else len(row) for row in self.rows)

    @property
    def is_upper_bound(self) -> bool:
        """Whether `token_count` is an upper bound, declared or implied by placeholder tokens."""
        rows = (row for row in self.rows if not isinstance(row, int))
        return self.has_max_lengths or any(min(row, default=0) < 0 for row in rows)

    def create_placeholder(self, seed: int) -> ArtifactFiles:
        """Return the placeholder files, with random values for `Noise` and `PlaceholderTokens`."""
        rng = np.random.default_rng(seed)
        token_id = -1 - int(rng.integers(999_999))

        def fill_placeholders(value: Any, is_json: bool) -> Any:
            if isinstance(value, Noise):
                samples = rng.uniform(value.low, value.high, value.shape)
                return samples.tolist() if is_json else samples.astype(np.float32)
            if isinstance(value, PlaceholderTokens):
                return [token_id] * value.count
            if isinstance(value, Mapping):
                return {key: fill_placeholders(item, is_json) for key, item in value.items()}
            return (
                [fill_placeholders(item, is_json) for item in value]
                if isinstance(value, list)
                else value
            )

        return {
            name: fill_placeholders(data, name.endswith(".json"))
            for name, data in self.placeholder.items()
        }
