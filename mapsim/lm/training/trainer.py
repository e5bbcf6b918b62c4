"""Train an attached adapter, or estimate its update direction without training."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mapsim.errors import require
from mapsim.lm.example import Example
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.scoring import compute_logprob_gradient
from mapsim.lm.settings import TrainingConfig
from mapsim.progress import create_progress_bar

from .adapters import TrainableLora
from .schedule import compute_learning_rates, count_total_steps


def train_lora(
    model: LanguageModel,
    adapter: TrainableLora,
    examples: Sequence[Example],
    training_config: TrainingConfig,
    steps: int | None = None,
    shuffle: bool = True,
) -> Iterator[float]:
    """Train with AdamW and yield each step's loss. `steps` stops early on the same schedule."""
    parameters = list(adapter.parameters.values())
    optimizer = torch.optim.AdamW(parameters, weight_decay=training_config.weight_decay, fused=True)
    rates = compute_learning_rates(len(examples), training_config)[:steps]
    batches = _iter_batches(examples, training_config, shuffle)
    with create_progress_bar("Training", len(rates), "step") as bar:
        for step, (rate, batch) in enumerate(zip(rates, batches, strict=False)):
            with _enable_dropout(model, training_config, step):
                loss, gradients = compute_loss_and_gradients(
                    model, parameters, batch, training_config.clip
                )
            for parameter, parameter_gradient in zip(parameters, gradients, strict=True):
                parameter.grad = parameter_gradient.contiguous()
            optimizer.param_groups[0]["lr"] = float(rate)
            optimizer.step()
            bar.update()
            yield loss


def estimate_update_direction(
    model: LanguageModel,
    parameters: Sequence[Tensor],
    examples: Sequence[Example],
    training_config: TrainingConfig,
    batch_count: int,
) -> list[Tensor]:
    """Estimate Adam's update per unit of learning rate, without changing `parameters`.

    It is the negative mean gradient of the first `batch_count` batches, divided by its elementwise
    root mean square.
    """
    means, mean_squares = ([torch.zeros_like(p) for p in parameters] for _ in range(2))
    batch_count = min(batch_count, count_total_steps(len(examples), training_config))
    selected_batches = list(islice(_iter_batches(examples, training_config), batch_count))
    with create_progress_bar("Training gradient", len(selected_batches), "batch") as bar:
        for batch in selected_batches:
            _, gradients = compute_loss_and_gradients(
                model, parameters, batch, training_config.clip
            )
            for total, square, parameter_gradient in zip(
                means, mean_squares, gradients, strict=True
            ):
                total += parameter_gradient / len(selected_batches)
                square += parameter_gradient.square() / len(selected_batches)
            bar.update()
    return [
        -mean / (square.sqrt() + 1e-8) for mean, square in zip(means, mean_squares, strict=True)
    ]


def compute_loss_and_gradients(
    model: LanguageModel,
    parameters: Sequence[Tensor],
    batch: Sequence[Example],
    max_grad_norm: float,
) -> tuple[float, list[Tensor]]:
    """Return the mean loss over the label tokens, and its gradient clipped to `max_grad_norm`."""
    token_count = sum(len(example.label_positions) for example in batch)
    loss, gradients = compute_logprob_gradient(
        model, parameters, batch, [-1 / token_count] * len(batch)
    )
    norm = clip_gradients(gradients, max_grad_norm)
    require(math.isfinite(loss + norm), "Training diverged. Divide recipe.learning_rate by 100.")
    return loss, gradients


def clip_gradients(gradients: list[Tensor], max_grad_norm: float) -> float:
    """Scale `gradients` in place to a norm of at most `max_grad_norm`, and return the old norm."""
    norm = float(torch.nn.utils.get_total_norm(gradients))
    torch._foreach_mul_(gradients, min(1, max_grad_norm / (norm + 1e-6)))
    return norm


@contextmanager
def _enable_dropout(
    model: LanguageModel, training_config: TrainingConfig, step: int
) -> Iterator[None]:
    """Enable LoRA dropout for one step, seeded by `training_config.seed` and `step`."""
    if not training_config.dropout:
        yield
        return
    dropouts = [m for n, m in model.hf_model.named_modules() if n.endswith(".lora_dropout")]
    with torch.random.fork_rng():
        torch.manual_seed(np.random.default_rng([training_config.seed, step]).integers(2**63))
        try:
            for dropout in dropouts:
                dropout.train()
            yield
        finally:
            for dropout in dropouts:
                dropout.eval()


def _iter_batches(
    examples: Sequence[Example], training_config: TrainingConfig, shuffle: bool = True
) -> Iterator[list[Example]]:
    rng = np.random.default_rng(training_config.seed)
    while True:
        order = rng.permutation(len(examples)) if shuffle else np.arange(len(examples))
        for start in range(0, len(order), training_config.batch):
            yield [examples[row] for row in order[start : start + training_config.batch].tolist()]
