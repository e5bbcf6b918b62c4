"""The state of one prompt during decoding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

# Most completions end long before max_new_tokens, so batches and the progress bar are planned
# for at most this many more tokens in each row. Rows that outgrow the cache are evicted.
PLANNED_TOKEN_COUNT = 128


@dataclass(slots=True)
class GenerationState:
    """A prompt, and its completion so far."""

    index: int
    input_ids: list[int]
    """The prompt, and the part of the completion that is fed back to the model."""
    uniforms: np.ndarray | None = None
    """One for each token of a sampled completion."""
    completion: list[int] = field(default_factory=list)
    is_complete: bool = False
    cached_token_count: int = 0
    """How many of `input_ids` the model has processed."""

    @property
    def is_finished(self) -> bool:
        return self.is_complete and self.cached_token_count == len(self.input_ids)


AppendToken = Callable[[GenerationState, int], None]


def get_next_uniforms(rows: Sequence[GenerationState]) -> np.ndarray | None:
    """Return the uniform number for each row's next token, or None for greedy decoding."""
    uniforms = [row.uniforms[len(row.completion)] for row in rows if row.uniforms is not None]
    return np.array(uniforms) if uniforms else None
