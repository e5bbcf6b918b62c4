"""KV caches for decoding in the padded and the packed layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from transformers import Cache

from .attention import AttentionConfig
from .model_protocol import ModelProtocol
from .packing import PrefixTreeBatch, TokenIds


class NativeCache:
    """Wraps transformers' `Cache`. All rows have one length, so no attention mask is needed."""

    def __init__(self, model: ModelProtocol) -> None:
        self.model = model
        self._cache_kwargs: dict[str, Cache] = {}

    def prefill(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Process the prompts, and return each one's last hidden state (rows, hidden_size)."""
        self._ids = torch.tensor(prompts, device=self.model.device)
        return self._run_forward(self._ids)

    def retain_rows(self, is_retained: list[bool]) -> list[int]:
        """Drop the rows where `is_retained` is false, and return the indices of the others."""
        retained_indices = [row for row, retain in enumerate(is_retained) if retain]
        if not all(is_retained):
            self._ids = self._ids[retained_indices]
            for cache in self._cache_kwargs.values():
                cache.reorder_cache(torch.tensor(retained_indices, device=self.model.device))
        return retained_indices

    def step(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return its hidden state (rows, hidden_size)."""
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        # If the model returns no cache, the full sequences are processed again.
        return self._run_forward(tokens[:, None] if self._cache_kwargs else self._ids)

    def _run_forward(self, ids: Tensor) -> Tensor:
        output = self.model.run_decoder(ids, use_cache=True, **self._cache_kwargs)
        self._cache_kwargs = {
            name: value for name, value in output.items() if isinstance(value, Cache)
        }
        return output.last_hidden_state[:, -1].to(self.model.device)


class PackedCache:
    """A preallocated KV cache, which is also the `Layout` of each decoding step."""

    def __init__(self, model: ModelProtocol, row_count: int, max_length: int) -> None:
        self.model, self.row_count, self.max_length = model, row_count, max_length
        self.tokens = self.positions = torch.zeros(row_count, dtype=torch.long, device=model.device)
        self._buffers: dict[int, list[Tensor]] = {}
        """Keys and values of shape (rows, heads, max_length, head_dim), by layer index."""

    def _write_states(
        self, rows: list[int], batch: PrefixTreeBatch, layer_index: int, key: Tensor, value: Tensor
    ) -> None:
        if layer_index not in self._buffers:
            self._buffers[layer_index] = [
                states.new_zeros(self.row_count, states.shape[1], self.max_length, states.shape[2])
                for states in (key, value)
            ]
        for buffer, states in zip(self._buffers[layer_index], (key, value), strict=True):
            buffer[rows, :, : batch.node_indices.shape[1]] = batch.unpack(states)

    def prefill(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Process the prompts, and return each one's last hidden state (rows, hidden_size)."""
        last_states: dict[int, Tensor] = {}
        for row_indices, batch in self.model.iter_batches(prompts):
            last_node_indices = batch.get_last_node_indices([1] * len(row_indices))
            states = self.model.forward(
                PrefillLayout(batch, partial(self._write_states, row_indices, batch)),
                last_node_indices,
            )
            last_states.update(zip(row_indices, states, strict=True))
            self.positions[row_indices] = batch.lengths - 1
        return torch.stack([last_states[row] for row in range(self.row_count)])

    def retain_rows(self, is_retained: list[bool]) -> list[int]:
        """Overwrite dropped rows with the last retained ones, and return each row's old index."""
        self.row_count = sum(is_retained)
        vacant_indices = [row for row in range(self.row_count) if not is_retained[row]]
        moved_indices = [row for row in range(self.row_count, len(is_retained)) if is_retained[row]]
        retained_indices = list(range(self.row_count))
        for vacant_index, moved_index in zip(vacant_indices, moved_indices, strict=True):
            retained_indices[vacant_index] = moved_index
        if vacant_indices:
            destinations, sources = torch.tensor(
                [vacant_indices, moved_indices], device=self.positions.device
            )
            for buffers in self._buffers.values():
                for buffer in buffers:
                    buffer[destinations] = buffer[sources]
        self.positions = self.positions[retained_indices]
        return retained_indices

    def step(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return its hidden state (rows, hidden_size)."""
        self.tokens, self.positions = tokens, self.positions + 1
        self._row_indices = torch.arange(self.row_count, device=tokens.device)
        key_positions = torch.arange(int(self.positions.max()) + 1, device=tokens.device)
        self._distances = (self.positions[:, None] - key_positions)[:, None, None]
        self._masks: dict[int, Tensor] = {}
        return self.model.forward(self)

    def attend(
        self, attention_config: AttentionConfig, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        if (window := attention_config.window) not in self._masks:
            self._masks[window] = (self._distances >= 0) & (self._distances < window)
        cached_states = []
        for buffer, states in zip(
            self._buffers[attention_config.layer_index], (key, value), strict=True
        ):
            buffer[self._row_indices, :, self.positions] = states
            cached_states.append(buffer[: self.row_count, :, : self._distances.shape[-1]])
        # Query heads that share a key head are treated as one sequence, so no key is copied.
        grouped_query = query.unflatten(1, (key.shape[1], -1))
        return attention_config.compute_attention(
            grouped_query, cached_states[0], cached_states[1], self._masks[window]
        ).flatten(1, 2)


@dataclass(frozen=True)
class PrefillLayout:
    """The `Layout` of a prefill: it passes each layer's keys and values to `write`."""

    batch: PrefixTreeBatch
    write: Callable[[int, Tensor, Tensor], object]

    @property
    def tokens(self) -> Tensor:
        return self.batch.tokens

    @property
    def positions(self) -> Tensor:
        return self.batch.positions

    def attend(
        self, attention_config: AttentionConfig, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        self.write(attention_config.layer_index, key, value)
        return self.batch.attend(attention_config, query, key, value)
