"""A KV cache for CPU decoding, in which rows share prefixes and are added without copying.

PyTorch's fused attention runs one small matmul per row and head, which takes a fifth of the
decoding time on a CPU. Here the scores are one `sampled_addmm` and the weighted sum is one
`embedding_bag`, both restricted to the keys that each row attends to.
"""

import math
import mmap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from .attention import AttentionConfig
from .kv_cache import PrefillLayout
from .model_protocol import ModelProtocol
from .packing import TokenIds


class TreeCache:
    """Stores keys and values in slots, one per token, and is the `Layout` of each decoding step.

    Args:
        slot_count: The maximum number of cached tokens over all rows.
        max_length: The maximum number of tokens in one row.
        observe: Called with each block's output in every step.
    """

    def __init__(
        self,
        model: ModelProtocol,
        slot_count: int,
        max_length: int,
        observe: Callable[[Tensor], None] | None,
    ) -> None:
        self.model, self.slot_count, self._observe = model, slot_count, observe
        self.tokens = self.positions = torch.zeros(0, dtype=torch.long)
        self._slot_indices = torch.zeros(0, max_length, dtype=torch.long)
        """The slot index of each token, of shape (rows, max_length). Valid up to `positions`."""
        self._tables: dict[int, list[Tensor]] = {}

    def _write_states(
        self, slots: Tensor, layer_index: int, key: Tensor, value: Tensor
    ) -> list[Tensor]:
        """Store (tokens, heads, head_dim) tensors; return the (heads, slots, head_dim) tables."""
        if layer_index not in self._tables:
            self._tables[layer_index] = [
                _allocate_lazily(s.shape[1], self.slot_count, s.shape[2]) for s in (key, value)
            ]
        for table, states in zip(self._tables[layer_index], (key, value), strict=True):
            table.index_copy_(1, slots, states.transpose(0, 1))
        return self._tables[layer_index]

    def prefill(self, prompts: Sequence[TokenIds]) -> Tensor:
        """Add one row per prompt, and return each one's last hidden state (rows, hidden_size)."""
        first_row, last_states = len(self._slot_indices), dict[int, Tensor]()
        self._slot_indices = pad(self._slot_indices, (0, 0, 0, len(prompts)))
        self.positions = pad(self.positions, (0, len(prompts)), value=-1)
        for row_indices, batch in self.model.iter_batches(prompts):
            slots = self._find_free_slots(len(batch.tokens))
            rows = first_row + torch.tensor(row_indices)
            self._slot_indices[rows, : batch.node_indices.shape[1]] = slots[batch.node_indices]
            self.positions[rows] = batch.lengths - 1
            layout = PrefillLayout(batch, partial(self._write_states, slots))
            states = self.model.forward(layout, batch.get_last_node_indices([1] * len(row_indices)))
            last_states.update(zip(row_indices, states, strict=True))
        return torch.stack([last_states[row] for row in range(len(prompts))])

    def retain_rows(self, is_retained: list[bool]) -> list[int]:
        """Drop the rows where `is_retained` is false, and return the indices of the others."""
        retained_indices = [row for row, retain in enumerate(is_retained) if retain]
        self._slot_indices = self._slot_indices[retained_indices]
        self.positions = self.positions[retained_indices]
        return retained_indices

    def step(self, tokens: Tensor) -> Tensor:
        """Append one token to each row, and return its hidden state (rows, hidden_size)."""
        self._new_slots = self._find_free_slots(len(tokens))
        self.tokens, self.positions = tokens, self.positions + 1
        self._slot_indices.scatter_(1, self.positions[:, None], self._new_slots[:, None])
        self._attention_by_shape: dict[tuple[int, int, int], _SparseAttention] = {}
        return self.model.forward(self, observe=self._observe)

    def attend(
        self, attention_config: AttentionConfig, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        keys, values = self._write_states(self._new_slots, attention_config.layer_index, key, value)
        if (
            shape_key := (attention_config.window, query.shape[1], key.shape[1])
        ) not in self._attention_by_shape:
            self._attention_by_shape[shape_key] = self._build_sparse_attention(*shape_key)
        output = self._attention_by_shape[shape_key].compute_attention(
            attention_config, *(s.flatten(0, 1) for s in (query, keys, values))
        )
        return output.unflatten(0, query.shape[:2])

    def _compute_distances(self) -> Tensor:
        """Return each position's distance from its row's newest, up to the longest row's end."""
        length = int(self.positions.max()) + 1 if len(self.positions) else 0
        return self.positions[:, None] - torch.arange(length)

    def _find_free_slots(self, count: int) -> Tensor:
        """Return the `count` lowest slot indices that no row references."""
        is_free = torch.ones(self.slot_count, dtype=torch.bool)
        is_used = self._compute_distances() >= 0
        is_free[self._slot_indices[:, : is_used.shape[1]][is_used]] = False
        return is_free.nonzero()[:count, 0]

    def _build_sparse_attention(
        self, window: int, head_count: int, key_head_count: int
    ) -> _SparseAttention:
        distances = self._compute_distances()
        is_visible = (distances >= 0) & (distances < window)
        key_counts = is_visible.sum(1).repeat_interleave(head_count)
        max_key_count = int(key_counts.max())
        # CSR requires sorted column indices, and attention is invariant to the key order.
        slots = (
            self._slot_indices[:, : is_visible.shape[1]]
            .where(is_visible, self.slot_count)
            .sort()
            .values[:, :max_key_count]
        )
        starts = (
            torch.arange(key_head_count).repeat_interleave(head_count // key_head_count)
            * self.slot_count
        )
        flat_indices = (torch.arange(max_key_count) < key_counts[:, None]).flatten().nonzero()[:, 0]
        columns = (slots[:, None] + starts[:, None]).take(flat_indices)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse")  # PyTorch warns that CSR is in beta.
            pattern = torch.sparse_csr_tensor(
                pad(key_counts.cumsum(0), (1, 0)),
                columns,
                torch.zeros(len(flat_indices)),
                (len(key_counts), key_head_count * self.slot_count),
            )
        return _SparseAttention(
            pattern, flat_indices, torch.full((len(key_counts), max_key_count), -torch.inf)
        )


def _allocate_lazily(*shape: int) -> Tensor:
    """Allocate float32 with mmap: pages are committed on write and, unlike the heap's, released."""
    pages = mmap.mmap(-1, math.prod(shape) * torch.float32.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.float32).view(shape)


@dataclass(frozen=True)
class _SparseAttention:
    """Attention over the keys that are visible to each query of one decoding step."""

    pattern: Tensor
    """A CSR matrix of shape (rows × heads, key heads × slots)."""
    flat_indices: Tensor
    """The flat index into `scores` of each entry of `pattern`."""
    scores: Tensor
    """A buffer of shape (rows × heads, max visible keys), with -inf as padding."""

    def compute_attention(
        self, attention_config: AttentionConfig, query: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        scores = torch.sparse.sampled_addmm(
            self.pattern, query, keys.T, alpha=attention_config.scale
        ).values()
        if attention_config.softcap is not None:
            scores = torch.tanh(scores / attention_config.softcap) * attention_config.softcap
        weights = self.scores.put_(self.flat_indices, scores).softmax(1).take(self.flat_indices)
        columns, starts = self.pattern.col_indices(), self.pattern.crow_indices()[:-1]
        return embedding_bag(columns, values, starts, mode="sum", per_sample_weights=weights)
