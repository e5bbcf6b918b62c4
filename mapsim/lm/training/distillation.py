"""Distill an attached adapter against two teachers: its original weights, and the base model.

A teacher is represented by its final hidden states at the label positions, which are hundreds of
times smaller than its logits. All logits are computed from hidden states a few positions at a time.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor

from mapsim.lm.example import Example
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.oom_retry import retry_on_oom
from mapsim.lm.inference.scoring import compute_label_states, iter_example_batches

MAX_CPU_LOGIT_COUNT, MAX_GPU_LOGIT_COUNT = 2**23, 2**26
"""The size of the largest tensor of logits, which is 32 MB or 256 MB for any vocabulary."""
FAVORED_LOG_RATIO = math.log(4)
"""The original adapter favors a token if it raises its log-probability by more than this."""


@dataclass(frozen=True)
class DistillationRow:
    example: Example
    teacher_states: np.ndarray
    """(label_count, hidden_size) The teacher's result of `compute_teacher_states`."""
    has_base_teacher: bool
    """Whether the teacher is the base model, rather than the original adapter."""
    token_weight: float
    """The coefficient of each label position's KL divergence in the loss."""


@retry_on_oom
@torch.no_grad()
def compute_teacher_states(model: LanguageModel, examples: Sequence[Example]) -> list[np.ndarray]:
    """Return each example's inputs to the LM head, of shape (label_count, hidden_size)."""
    states_by_row: dict[int, np.ndarray] = {}
    for row_indices, batch in iter_example_batches(model, examples):
        batch_examples = [examples[index] for index in row_indices]
        states = compute_label_states(model, batch, batch_examples).float().cpu()
        for index, part in zip(
            row_indices, states.split(_count_labels(batch_examples)), strict=True
        ):
            states_by_row[index] = part.numpy()
    return [states_by_row[index] for index in range(len(examples))]


@retry_on_oom
def compute_kl_gradient(
    model: LanguageModel, parameters: Sequence[Tensor], rows: Sequence[DistillationRow]
) -> tuple[np.ndarray, list[Tensor]]:
    """Differentiate the weighted sum of KL(teacher ‖ student) over all label positions.

    Args:
        model: The student. None of `parameters` may belong to its LM head.
        parameters: The student's trainable parameters.
        rows: The examples, each with its teacher.

    Returns:
        Each row's unweighted KL divergence in nats, shape (row_count,), and the gradients.
    """
    divergences, gradients = np.empty(len(rows)), list[Tensor]()
    for row_indices, batch in iter_example_batches(model, [row.example for row in rows]):
        batch_rows = [rows[index] for index in row_indices]
        examples = [row.example for row in batch_rows]
        states = compute_label_states(model, batch, examples)
        token_divergences, state_gradients = _differentiate_head(model, states.detach(), batch_rows)
        divergences[row_indices] = [
            float(part.sum()) for part in token_divergences.cpu().split(_count_labels(examples))
        ]
        batch_gradients = torch.autograd.grad(
            states, parameters, state_gradients, materialize_grads=True
        )
        gradients = list(
            torch._foreach_add(gradients, batch_gradients) if gradients else batch_gradients
        )
    return divergences, gradients


@torch.no_grad()
def compare_with_teachers(
    model: LanguageModel,
    examples: Sequence[Example],
    base_states: np.ndarray,
    original_states: np.ndarray,
) -> dict[str, np.ndarray]:
    """Compare the student's next-token distributions with those of both teachers.

    Args:
        model: The student.
        examples: The rows to evaluate.
        base_states: (position_count, hidden_size) The base model's states, over all `examples`.
        original_states: The same for the original adapter.

    Returns:
        Arrays of shape (position_count,), for each NAME of base, original and student. `NAME_mass`
        is the probability of all tokens that the original adapter favors over the base model.
        `NAME_kl` is KL(NAME ‖ base), and `NAME_loss` the label's negative log-probability.
    """
    student_states = np.concatenate(compute_teacher_states(model, examples))
    labels = np.array([e.ids[position] for e in examples for position in e.label_positions])
    arrays = [base_states, original_states, student_states, labels]
    chunks = []
    for chunk in _iter_chunks(model, len(labels)):
        base, original, student, label_ids = (
            torch.as_tensor(array[chunk], device=model.device) for array in arrays
        )
        logprobs = {
            "base": _compute_base_logits(model, base).log_softmax(1),
            "original": model.compute_logits(original).log_softmax(1),
            "student": model.compute_logits(student).log_softmax(1),
        }
        is_favored = logprobs["original"] - logprobs["base"] > FAVORED_LOG_RATIO
        statistics = {}
        for name, values in logprobs.items():
            probabilities = values.exp()
            statistics[f"{name}_kl"] = (values - logprobs["base"]).mul_(probabilities).sum(1)
            statistics[f"{name}_mass"] = probabilities.mul_(is_favored).sum(1)
            statistics[f"{name}_loss"] = -values.gather(1, label_ids[:, None])[:, 0]
        chunks.append(statistics)
    return {key: torch.cat([chunk[key] for chunk in chunks]).cpu().numpy() for key in chunks[0]}


def _differentiate_head(
    model: LanguageModel, states: Tensor, rows: Sequence[DistillationRow]
) -> tuple[Tensor, Tensor]:
    """Return the KL divergence at each position, and the loss's gradient in `states`."""
    counts = _count_labels([row.example for row in rows])
    teacher_states, is_base, weights = (
        torch.as_tensor(array, device=model.device)
        for array in [
            np.concatenate([row.teacher_states for row in rows]),
            np.repeat([row.has_base_teacher for row in rows], counts),
            np.repeat([row.token_weight for row in rows], counts).astype(np.float32),
        ]
    )
    divergences, gradients = list[Tensor](), list[Tensor]()
    for chunk in _iter_chunks(model, len(states)):
        chunk_states = states[chunk].clone().requires_grad_()
        logits = model.compute_logits(chunk_states)
        with torch.no_grad():
            teacher_logits = model.compute_logits(teacher_states[chunk])
            if _get_base_head(model) is not None:
                base_logits = _compute_base_logits(model, teacher_states[chunk])
                teacher_logits = base_logits.where(is_base[chunk, None], teacher_logits)
            teacher_logprobs, logprobs = teacher_logits.log_softmax(1), logits.log_softmax(1)
            teacher_probabilities = teacher_logprobs.exp()
            divergences.append(teacher_logprobs.sub_(logprobs).mul_(teacher_probabilities).sum(1))
            logit_gradients = logprobs.exp_().sub_(teacher_probabilities).mul_(weights[chunk, None])
        gradients += torch.autograd.grad(logits, chunk_states, logit_gradients)
    return torch.cat(divergences), torch.cat(gradients)


def _compute_base_logits(model: LanguageModel, states: Tensor) -> Tensor:
    """Return the logits of the base model's own LM head, even if the adapter wraps that."""
    if (base_head := _get_base_head(model)) is None:
        return model.compute_logits(states)
    head = model.hf_model.get_output_embeddings()
    model.hf_model.set_output_embeddings(base_head)
    try:
        return model.compute_logits(states)
    finally:
        model.hf_model.set_output_embeddings(head)


def _get_base_head(model: LanguageModel) -> torch.nn.Module | None:
    """Return the layer inside the adapter's LM head, or None if the adapter has no such head."""
    head = model.hf_model.get_output_embeddings()
    if isinstance(head, AuxiliaryTrainingWrapper):
        return head.original_module
    return head.get_base_layer() if isinstance(head, BaseTunerLayer) else None


def _iter_chunks(model: LanguageModel, position_count: int) -> Iterator[slice]:
    max_logit_count = MAX_CPU_LOGIT_COUNT if model.device.type == "cpu" else MAX_GPU_LOGIT_COUNT
    chunk_size = max(1, max_logit_count // model.config.vocab_size)
    return (slice(start, start + chunk_size) for start in range(0, position_count, chunk_size))


def _count_labels(examples: Sequence[Example]) -> list[int]:
    return [len(example.label_positions) for example in examples]
