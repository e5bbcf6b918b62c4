"""Compute hidden states of token sequences, reducing them on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mapsim.errors import require

from .matmul import matmul_float32
from .model import LanguageModel
from .oom_retry import retry_on_oom
from .packing import PrefixTreeBatch, TokenIds

OVERFLOW_MESSAGE = "The model's hidden states overflow. Try model.precision=float32."


@retry_on_oom
@torch.no_grad()
def compute_span_means(
    model: LanguageModel,
    rows: Sequence[TokenIds],
    spans: np.ndarray,
    final_norm: bool = False,
    layer: int | None = None,
) -> np.ndarray:
    """Return each block's mean output over spans of each row, accumulated in float32.

    Args:
        spans: The start and stop positions, of shape (span types, rows, 2).
        final_norm: Take the last layer after the final norm, like `hidden_states[-1]`.
        layer: If set, only this layer is returned.

    Returns:
        An array (span types, rows, layers, hidden_size). Layer k is the output of block k.
    """
    hidden_size = model.config.hidden_size
    layer_slice = slice(None) if layer is None else slice(layer, layer + 1)
    means = np.empty(
        (len(spans), len(rows), len(model.blocks[layer_slice]), hidden_size), dtype=np.float32
    )
    # While the GPU processes one batch, the CPU stores the previous one and builds the next.
    pending_indices = list[int]()
    pending_means = torch.empty(means[:, :0].shape)
    is_finite = torch.tensor(True)
    for row_indices, batch in model.iter_batches(rows):
        require(is_finite, OVERFLOW_MESSAGE)  # This synchronizes, so the copy is complete too.
        batch_spans = torch.as_tensor(spans[:, row_indices], device=model.device)
        batch_means = _compute_batch_means(model, batch, batch_spans, final_norm)[:, :, layer_slice]
        means[:, pending_indices] = pending_means.numpy()
        pending_indices = row_indices
        pending_means = batch_means.to("cpu", non_blocking=True)
        is_finite = batch_means.isfinite().all()
    require(is_finite, OVERFLOW_MESSAGE)
    means[:, pending_indices] = pending_means.numpy()
    return means


def _compute_batch_means(
    model: LanguageModel, batch: PrefixTreeBatch, spans: Tensor, final_norm: bool
) -> Tensor:
    span_mask = batch.make_span_mask(spans[..., 0], spans[..., 1])
    # A 0/1 matrix of the nodes in each span, which is exact in any dtype.
    membership = torch.zeros(*span_mask.shape[:2], len(batch.tokens), device=model.device)
    membership.scatter_add_(2, batch.node_indices.expand_as(span_mask), span_mask.float())
    membership = membership.flatten(0, 1).to(model.hf_model.dtype)
    sums: list[Tensor] = []
    final_states = model.forward(
        batch, observe=lambda states: sums.append(matmul_float32(membership, states))
    )
    if final_norm:
        sums[-1] = matmul_float32(membership, final_states)
    return (
        torch.stack(sums, 1).unflatten(0, span_mask.shape[:2]) / span_mask.sum(2)[..., None, None]
    )


@retry_on_oom
@torch.no_grad()
def compute_last_hidden_states(
    model: LanguageModel, rows: Sequence[TokenIds], counts: Sequence[int]
) -> Tensor:
    """Return the LM head's input at the last `counts[i]` tokens of each row i.

    The rows' results are concatenated to the shape (sum(counts), hidden_size).
    """
    states_by_row: dict[int, Tensor] = {}
    for row_indices, batch in model.iter_batches(rows):
        batch_counts = [counts[row_index] for row_index in row_indices]
        states = model.forward(batch, batch.get_last_node_indices(batch_counts))
        states_by_row.update(zip(row_indices, states.split(batch_counts), strict=True))
    return torch.cat([states_by_row[row_index] for row_index in range(len(rows))])
