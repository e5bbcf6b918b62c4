"""Batches without padding, in which sequences share their common prefixes.

A causal model's hidden state depends only on the preceding tokens. Sequences with a common prefix
(one system prompt, or one prompt with several completions) are therefore stored as a trie, with one
node per distinct prefix. Projections, norms and MLPs process each node once. Only attention, which
is cheap at these lengths, processes full sequences.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from .attention import AttentionConfig

TokenIds = Sequence[int]
# Omitting the shared prefix's queries needs a mask, which costs about this fraction of them.
MIN_SHARED_PREFIX_FRACTION = 0.15


def group_by_token_budget(
    lengths: Sequence[int],
    token_budget: int,
    get_group_key: Callable[[int], object] = lambda length: None,
) -> Iterator[list[int]]:
    """Yield batches of row indices, longest first, with rows × max length within `token_budget`.

    A row that exceeds the budget forms a batch of its own. Rows whose lengths have different
    `get_group_key` values never share a batch.
    """
    sorted_indices = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    for _, group in groupby(sorted_indices, lambda row: get_group_key(lengths[row])):
        order, start = list(group), 0
        while start < len(order):
            batch_size = max(1, token_budget // lengths[order[start]])
            yield order[start : start + batch_size]
            start += batch_size


@dataclass(frozen=True)
class PrefixTreeBatch:
    """A batch of token sequences, stored as the nodes of a trie."""

    tokens: Tensor
    """(nodes,)"""
    positions: Tensor
    """(nodes,) Each node's position in its sequences."""
    node_indices: Tensor
    """(rows, max_length) The node at each position of each row. Arbitrary past a row's end."""
    flat_indices: Tensor
    """(nodes,) One occurrence of each node, as a flat index into `node_indices`."""
    lengths: Tensor
    """(rows,)"""

    @classmethod
    def from_sequences(cls, rows: Sequence[TokenIds], device: torch.device) -> PrefixTreeBatch:
        max_length = max(map(len, rows))
        node_indices = np.zeros((len(rows), max_length), dtype=np.int64)
        children: dict[tuple[int, int], int] = {}
        for row_index, row in enumerate(rows):
            node = -1
            path = [node := children.setdefault((node, token), len(children)) for token in row]
            node_indices[row_index, : len(row)] = path
        flat_indices = np.unique(node_indices, return_index=True)[1]
        fields = [
            [t for _, t in children],
            flat_indices % max_length,
            node_indices,
            flat_indices,
            list(map(len, rows)),
        ]
        return cls(*(torch.as_tensor(field, device=device) for field in fields))

    @classmethod
    def from_padded_sequences(
        cls, rows: Sequence[TokenIds], device: torch.device
    ) -> PrefixTreeBatch:
        """Build a batch without sharing: each token, including right padding, is its own node."""
        max_length = max(map(len, rows))
        tokens = [token for row in rows for token in [*row, *[row[-1]] * (max_length - len(row))]]
        flat_indices = np.arange(len(tokens))
        fields = [
            tokens,
            flat_indices % max_length,
            flat_indices.reshape(-1, max_length),
            flat_indices,
            list(map(len, rows)),
        ]
        return cls(*(torch.as_tensor(field, device=device) for field in fields))

    def make_span_mask(self, starts: Tensor, stops: Tensor) -> Tensor:
        """Return a mask (..., rows, max_length) of [starts, stops), which are (..., rows)."""
        positions = torch.arange(self.node_indices.shape[1], device=self.node_indices.device)
        return (positions >= starts[..., None]) & (positions < stops[..., None])

    def get_last_node_indices(self, counts: Sequence[int]) -> Tensor:
        """Return the nodes of the last `counts[i]` tokens of each row i, concatenated."""
        starts = self.lengths - torch.as_tensor(counts, device=self.lengths.device)
        return self.node_indices[self.make_span_mask(starts, self.lengths)]

    def unpack(self, states: Tensor, start: int = 0) -> Tensor:
        """Gather (nodes, heads, head_dim) into (rows, heads, max_length - start, head_dim)."""
        # Unlike indexing, an embedding sums a shared node's gradients in float32, in a fixed order.
        rows = embedding(self.node_indices[:, start:], states.flatten(1))
        return rows.unflatten(-1, states.shape[1:]).transpose(1, 2)

    @cached_property
    def shared_prefix_length(self) -> int:
        """The number of leading nodes that all rows share, at most max_length - 1."""
        return int((self.node_indices == self.node_indices[0]).all(0)[:-1].cumprod(0).sum())

    def attend(
        self, attention_config: AttentionConfig, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Apply causal sliding-window attention to (nodes, heads, head_dim) tensors."""
        row_count, max_length = self.node_indices.shape
        # A GPU is faster without a mask than with fewer queries.
        if (
            query.is_cpu
            and row_count > 1
            and self.shared_prefix_length >= MIN_SHARED_PREFIX_FRACTION * max_length
        ):
            return self._attend_with_shared_prefix(attention_config, query, key, value)
        mask = (
            self._make_causal_mask(attention_config)
            if max_length > attention_config.window
            else None
        )
        # Right padding needs no mask, because attention is causal.
        output = attention_config.compute_attention(
            self.unpack(query), self.unpack(key), self.unpack(value), mask
        )
        return output.transpose(1, 2).flatten(0, 1).index_select(0, self.flat_indices)

    def _attend_with_shared_prefix(
        self, attention_config: AttentionConfig, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Equivalent to `attend`, but computes the shared prefix's attention only once."""
        prefix_length, mask = self.shared_prefix_length, self._make_causal_mask(attention_config)
        suffix_output = attention_config.compute_attention(
            self.unpack(query, prefix_length),
            self.unpack(key),
            self.unpack(value),
            mask[prefix_length:],
        )
        suffix_indices = self.flat_indices[prefix_length:] - prefix_length * (
            self.flat_indices[prefix_length:] // len(mask) + 1
        )
        suffix_output = suffix_output.transpose(1, 2).flatten(0, 1).index_select(0, suffix_indices)
        query, key, value = (
            states[None, :prefix_length].transpose(1, 2) for states in (query, key, value)
        )
        return torch.cat(
            [
                attention_config.compute_attention(
                    query, key, value, mask[:prefix_length, :prefix_length]
                )[0].transpose(0, 1),
                suffix_output,
            ]
        )

    def _make_causal_mask(self, attention_config: AttentionConfig) -> Tensor:
        max_length = self.node_indices.shape[1]
        is_visible = self.node_indices.new_ones(max_length, max_length, dtype=torch.bool).tril()
        return is_visible.triu(1 - min(attention_config.window, max_length))
