"""Compute the sizes of hidden states and LoRA adapters from a model's config alone."""

from dataclasses import dataclass

import torch
from transformers.pytorch_utils import Conv1D

from mapsim.lm.settings import TrainingConfig

from .checkpoint import Checkpoint
from .pretrained import get_auto_model_class, load_config, wrap_load_errors

FLOAT32_BYTES = 4


@dataclass(frozen=True)
class ModelSizes:
    """The dimensions from which a dry run estimates disk usage, in bytes of float32."""

    hidden_size: int
    parameters_per_rank: int
    """The parameter count of a rank-1 LoRA adapter on all linear layers of the decoder."""
    lora_b_parameters_per_rank: int
    """The part of `parameters_per_rank` that is in the B matrices."""
    matmul_parameter_count: int
    """The weights of those layers and of the LM head, each of which costs a token two FLOPs."""

    def estimate_state_bytes(self, state_count: int) -> int:
        return state_count * self.hidden_size * FLOAT32_BYTES

    def estimate_adapter_bytes(self, recipe: TrainingConfig) -> int:
        return self.parameters_per_rank * recipe.rank * FLOAT32_BYTES

    def estimate_gradient_bytes(self, recipe: TrainingConfig) -> int:
        return self.lora_b_parameters_per_rank * recipe.rank * FLOAT32_BYTES


def compute_model_sizes(checkpoint: Checkpoint) -> ModelSizes:
    """Return the sizes of the model, which is instantiated on the meta device without weights."""
    config, is_trusted = load_config(checkpoint), bool(checkpoint.trust_remote_code)
    with wrap_load_errors(checkpoint, "architecture"), torch.device("meta"):
        hf_model = get_auto_model_class(config).from_config(config, trust_remote_code=is_trusted)
    shapes = [
        (module.weight.T if isinstance(module, Conv1D) else module.weight).shape
        for module in hf_model.get_decoder().modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
    ]
    embeddings = hf_model.get_input_embeddings()
    lora_b_count = sum(out_features for out_features, _ in shapes)
    matmul_count = sum(shape.numel() for shape in shapes) + embeddings.weight.numel()
    return ModelSizes(embeddings.embedding_dim, sum(map(sum, shapes)), lora_b_count, matmul_count)
