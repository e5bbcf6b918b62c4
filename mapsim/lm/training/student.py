"""Continue to train a saved LoRA, with a state that can be stored and restored between steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn

from mapsim.errors import require
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.loading.checkpoint import Checkpoint

from .adapters import load_adapter, read_adapter
from .distillation import DistillationRow, compute_kl_gradient
from .fused_lora import ADAPTER_NAME
from .trainer import clip_gradients

MAX_GRAD_NORM = 1.0
ADAM_BETAS = (0.9, 0.99)
ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")

type Arrays = Mapping[str, np.ndarray]


class Student:
    """An attached LoRA with its optimizer.

    Args:
        model: The model that it is attached to.
        parameters: The trainable matrices, under the keys of PEFT's adapter_model.safetensors.
    """

    def __init__(self, model: LanguageModel, parameters: dict[str, nn.Parameter]) -> None:
        self.model, self.parameters = model, parameters
        self._optimizer = torch.optim.Adam(parameters.values(), betas=ADAM_BETAS, fused=True)

    def train_step(self, rows: Sequence[DistillationRow], learning_rate: float) -> np.ndarray:
        """Update the weights, and return each row's KL divergence before the update, in nats."""
        parameters = list(self.parameters.values())
        divergences, gradients = compute_kl_gradient(self.model, parameters, rows)
        norm = clip_gradients(gradients, MAX_GRAD_NORM)
        require(
            math.isfinite(divergences.sum() + norm),
            "The repair diverged. Divide repair.learning_rate by 10.",
        )
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        return divergences

    def copy_weights(self) -> dict[str, np.ndarray]:
        return {key: _copy_to_array(parameter) for key, parameter in self.parameters.items()}

    @torch.no_grad()
    def set_weights(self, weights: Arrays) -> None:
        for key, parameter in self.parameters.items():
            parameter.copy_(torch.from_numpy(weights[key]))

    def copy_moments(self) -> dict[str, np.ndarray]:
        """Return Adam's moments, by "MOMENT/KEY". At least one step must have been taken."""
        return {
            f"{moment}/{key}": _copy_to_array(self._optimizer.state[parameter][moment])
            for key, parameter in self.parameters.items()
            for moment in ADAM_MOMENTS
        }

    def set_moments(self, moments: Arrays, step_count: int) -> None:
        """Restore a result of `copy_moments` that was taken after `step_count` steps."""
        for key, parameter in self.parameters.items():
            values = {"step": np.float32(step_count)} | {
                moment: moments[f"{moment}/{key}"] for moment in ADAM_MOMENTS
            }
            self._optimizer.state[parameter] = {
                name: torch.tensor(value, device=parameter.device) for name, value in values.items()
            }


@contextmanager
def attach_student(
    model: LanguageModel,
    directory: Path,
    checkpoint: Checkpoint | None = None,
    token_count: int = 0,
) -> Iterator[Student]:
    """Load the LoRA in `directory`, and make the A and B matrices of the decoder blocks trainable.

    The adapter's other weights stay frozen, such as those of the embeddings and the LM head, so
    that the student's head is also the original adapter's. The arguments are `load_adapter`'s.
    """
    with load_adapter(model, directory, checkpoint, token_count) as peft_model:
        block_parameters = set(model.blocks.parameters())
        parameters = {
            name.replace(f".{ADAPTER_NAME}.", "."): parameter.requires_grad_()
            for name, parameter in peft_model.named_parameters()
            if parameter in block_parameters and (".lora_A." in name or ".lora_B." in name)
        }
        require(
            parameters,
            f"The adapter '{directory}' has no LoRA matrix in the model's decoder blocks, so it "
            "cannot learn to tell contexts apart. Expected target_modules such as q_proj.",
        )
        yield Student(model, parameters)


def merge_trained_weights(
    model: LanguageModel, directory: Path, trained_weights: Arrays
) -> dict[str, np.ndarray]:
    """Return all weights of the adapter in `directory`, with `trained_weights` replacing some."""
    _, weights = read_adapter(model, directory)
    unknown_keys = sorted(trained_weights.keys() - weights.keys())
    require(
        not unknown_keys,
        f"PEFT renames the weights of the adapter '{directory}' when it loads them, for example "
        f"to {unknown_keys[:1]}. Load it and save it again with the installed PEFT.",
    )
    return {
        key: (weight.float() if weight.is_floating_point() else weight).numpy()
        for key, weight in weights.items()
    } | dict(trained_weights)


def _copy_to_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", copy=True).numpy()
