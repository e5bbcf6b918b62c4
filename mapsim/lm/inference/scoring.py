"""Log-probabilities of labeled tokens, and their gradients in an adapter's parameters."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mapsim.lm.example import Example

from .model import LanguageModel
from .oom_retry import retry_on_oom
from .packing import PrefixTreeBatch

# A backward pass, or logits at every position, multiplies the memory per token by this factor.
SCORING_MEMORY_FACTOR = 4


@retry_on_oom
@torch.no_grad()
def compute_sequence_logprobs(model: LanguageModel, examples: Sequence[Example]) -> np.ndarray:
    """Return the sum of each example's label log-probabilities, in nats."""
    sums = np.empty(len(examples))
    for row_indices, batch in _iter_batches(model, examples):
        batch_examples = [examples[row_index] for row_index in row_indices]
        starts = np.cumsum([0, *(len(example.label_positions) for example in batch_examples[:-1])])
        sums[row_indices] = np.add.reduceat(
            _compute_token_logprobs(model, batch, batch_examples).double().cpu().numpy(), starts
        )
    return sums


def compute_top_logprobs(
    model: LanguageModel, examples: Sequence[Example], top_count: int, vocab_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the label and the `top_count` likeliest other tokens at every label position.

    Args:
        vocab_size: Ids from this on pad the LM head, and are never selected.

    Returns:
        Their ids and log-probabilities, each (label_count, 1 + top_count), with the label first.
    """

    def select_tokens(logprobs: Tensor, labels: Tensor, _: np.ndarray) -> Tensor:
        others = logprobs.scatter(1, labels[:, None], -torch.inf)[:, :vocab_size]
        return torch.cat([labels[:, None], others.topk(top_count, sorted=False).indices], 1)

    return _compute_selected_logprobs(model, examples, select_tokens)


def gather_logprobs(
    model: LanguageModel, examples: Sequence[Example], token_ids: np.ndarray
) -> np.ndarray:
    """Return the log-probabilities of `token_ids`, which have one row for each label position."""

    def select_tokens(_: Tensor, labels: Tensor, label_indices: np.ndarray) -> Tensor:
        return labels.new_tensor(token_ids[label_indices])

    return _compute_selected_logprobs(model, examples, select_tokens)[1]


@retry_on_oom
@torch.no_grad()
def _compute_selected_logprobs(
    model: LanguageModel,
    examples: Sequence[Example],
    select_tokens: Callable[[Tensor, Tensor, np.ndarray], Tensor],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids and log-probabilities of selected tokens, by label in `examples`' order.

    `select_tokens` takes a batch's log-probabilities, label ids and label indices.
    """
    starts = np.cumsum([0, *(len(example.label_positions) for example in examples)])
    label_indices, token_ids, logprobs = [], [], []
    for row_indices, batch in _iter_batches(model, examples):
        logits, labels = _compute_label_logits(model, batch, [examples[i] for i in row_indices])
        label_indices.append(np.concatenate([np.arange(*starts[i : i + 2]) for i in row_indices]))
        distributions = logits.log_softmax(1)
        ids = select_tokens(distributions, labels, label_indices[-1])
        token_ids.append(ids.int().cpu().numpy())
        logprobs.append(distributions.gather(1, ids).cpu().numpy())
    order = np.concatenate(label_indices).argsort()
    return np.concatenate(token_ids)[order], np.concatenate(logprobs)[order]


@retry_on_oom
def compute_logprob_gradient(
    model: LanguageModel,
    parameters: Sequence[Tensor],
    examples: Sequence[Example],
    weights: Sequence[float],
) -> tuple[float, list[Tensor]]:
    """Return Σ weight × log-probability over `examples`, and its gradient in `parameters`."""
    objective, gradients = torch.zeros((), device=model.device), list[Tensor]()
    for row_indices, batch in _iter_batches(model, examples):
        batch_examples = [examples[row_index] for row_index in row_indices]
        token_weights = [
            weights[row_index]
            for row_index in row_indices
            for _ in examples[row_index].label_positions
        ]
        weight_vector = torch.tensor(token_weights, dtype=torch.float32, device=model.device)
        batch_objective = weight_vector @ _compute_token_logprobs(model, batch, batch_examples)
        batch_gradients = torch.autograd.grad(batch_objective, parameters, materialize_grads=True)
        gradients = list(
            torch._foreach_add(gradients, batch_gradients) if gradients else batch_gradients
        )
        objective += batch_objective.detach()
    return float(objective), gradients


def _iter_batches(
    model: LanguageModel, examples: Sequence[Example]
) -> Iterator[tuple[list[int], PrefixTreeBatch]]:
    rows = [example.ids[: example.label_positions[-1]] for example in examples]
    return model.iter_batches(rows, max(1, model.batch_tokens // SCORING_MEMORY_FACTOR))


def _compute_token_logprobs(
    model: LanguageModel, batch: PrefixTreeBatch, examples: Sequence[Example]
) -> Tensor:
    """Return the log-probability of each label token, concatenated over `examples`."""
    return _LogProbability.apply(*_compute_label_logits(model, batch, examples))


def _compute_label_logits(
    model: LanguageModel, batch: PrefixTreeBatch, examples: Sequence[Example]
) -> tuple[Tensor, Tensor]:
    """Return the logits (label_count, vocab_size) that predict the labels, and the labels' ids."""
    label_entries = [
        (row, position - 1, e.ids[position])
        for row, e in enumerate(examples)
        for position in e.label_positions
    ]
    rows, positions, labels = torch.tensor(label_entries, device=model.device).T
    states = model.forward(batch, batch.node_indices[rows, positions])
    return model.compute_logits(states), labels


class _LogProbability(torch.autograd.Function):
    """Each row's label log-probability. `cross_entropy` allocates two more logit-sized tensors."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
        log_probabilities = logits.log_softmax(1)
        ctx.save_for_backward(log_probabilities, labels)
        return log_probabilities.gather(1, labels[:, None])[:, 0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        (log_probabilities, labels), grad_output = ctx.saved_tensors, gradients[0][:, None]
        grad_logits = log_probabilities.exp_().mul_(-grad_output)
        return grad_logits.scatter_add_(1, labels[:, None], grad_output), None
