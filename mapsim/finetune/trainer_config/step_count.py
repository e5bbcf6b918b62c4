"""Count a trainer's optimizer steps, with gradient accumulation and sequence packing."""

import math
from bisect import bisect_left, insort
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Batching:
    """How a trainer groups rows into optimizer steps.

    transformers divides the loss by the token count of all accumulated micro-batches, so their
    step equals that of one large batch.
    """

    micro_batch_size: int
    accumulation_steps: int
    max_length: int | None
    """The maximum token count of a row, and of a packed sequence."""
    is_packed: bool = False
    drops_last_batch: bool = False
    uses_axolotl_rules: bool = False
    """axolotl packs a whole micro-batch as one sequence, and rounds once for all epochs."""

    def count_steps(self, row_lengths: Sequence[int], epochs: float) -> int:
        """Return the number of optimizer steps in `epochs` passes over rows of `row_lengths`."""
        if not self.uses_axolotl_rules:
            return math.ceil(epochs * self._count_steps_per_epoch(row_lengths))
        if self.is_packed:
            return max(1, math.floor(epochs * self._count_steps_per_epoch(row_lengths)))
        return math.ceil(len(row_lengths) * epochs / self.count_rows_per_step(row_lengths))

    def count_rows_per_step(self, row_lengths: Sequence[int]) -> int:
        """Return `recipe.batch`. With packing, it is the mean over an epoch, rounded up."""
        if self.is_packed:
            return math.ceil(len(row_lengths) / self._count_steps_per_epoch(row_lengths))
        return self.micro_batch_size * self.accumulation_steps

    def _count_steps_per_epoch(self, row_lengths: Sequence[int]) -> int:
        sequence_count = len(row_lengths)
        if self.is_packed:
            assert self.max_length
            if self.uses_axolotl_rules:
                capacity = self.max_length * self.micro_batch_size
                micro_batch_count = count_packed_sequences(row_lengths, capacity)
                return max(1, micro_batch_count // self.accumulation_steps)
            sequence_count = count_packed_sequences(row_lengths, self.max_length)
        round_count = math.floor if self.drops_last_batch else math.ceil
        micro_batch_count = round_count(sequence_count / self.micro_batch_size)
        return max(1, math.ceil(micro_batch_count / self.accumulation_steps))


def count_packed_sequences(row_lengths: Sequence[int], capacity: int) -> int:
    """Return the number of sequences of `capacity` tokens under best-fit decreasing packing."""
    free_token_counts: list[int] = []
    for length in sorted(row_lengths, reverse=True):
        index = bisect_left(free_token_counts, length)
        free_count = free_token_counts.pop(index) if index < len(free_token_counts) else capacity
        insort(free_token_counts, free_count - length)
    return len(free_token_counts)
