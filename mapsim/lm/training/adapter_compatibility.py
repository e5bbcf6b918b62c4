"""Give a base model the module names and vocabulary size that an adapter was trained with."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.projections import FrozenLinear, optimize_projections
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.loading.pretrained import load_config, suppress_transformers_warnings

from .snapshot import ModelSnapshot

KEY_PREFIX = "base_model.model."


def select_host_model(
    model: LanguageModel, keys: Collection[str], checkpoint: Checkpoint | None
) -> Any:
    """Return the model to inject the adapter into, so that PEFT resolves its state_dict keys.

    A multimodal checkpoint such as Qwen3.5 loads under two classes with different module names.
    If the adapter was trained on the other class, the result is an instance of that class around
    the model's own decoder and head. Its remaining modules stay on the meta device.
    """
    hf_model = model.hf_model
    if checkpoint is None or _has_keys_under(hf_model, model.blocks, keys):
        return hf_model
    config = load_config(checkpoint)
    for mapping, auto_class in [
        (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText),
        (MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM),
    ]:
        for candidate in [config, config.get_text_config()]:
            if type(candidate) not in mapping or mapping[type(candidate)] is type(hf_model):
                continue
            with torch.device("meta"), suppress_transformers_warnings():
                host = auto_class.from_config(candidate, trust_remote_code=False)
            host.set_submodule(_get_path(host, host.get_decoder()), hf_model.get_decoder())
            host.set_output_embeddings(hf_model.get_output_embeddings())
            if _has_keys_under(host, model.blocks, keys):
                return host
    return hf_model


def get_saved_vocabulary_size(host: Any, weights: Mapping[str, Tensor]) -> int | None:
    """Return the row count of the embeddings or head that were saved with an adapter, if any."""
    layers = [host.get_input_embeddings(), host.get_output_embeddings()]
    paths = "|".join(re.escape(KEY_PREFIX + _get_path(host, layer)) for layer in layers)
    pattern = re.compile(rf"({paths})(\.token_adapter)?(\.base_layer)?\.weight")
    return next((len(weight) for key, weight in weights.items() if pattern.fullmatch(key)), None)


def resize_vocabulary(model: LanguageModel, row_count: int, snapshot: ModelSnapshot) -> None:
    """Resize the embeddings and the head until `snapshot` exits."""
    hf_model = model.hf_model
    for layer in [hf_model.get_input_embeddings(), hf_model.get_output_embeddings()]:
        snapshot.copy_weights(layer.parameters())
    devices = [model.device] if model.device.type == "cuda" else []
    with torch.random.fork_rng(devices=devices), suppress_transformers_warnings():
        # Rows that the adapter did not save are sampled close to the mean embedding.
        torch.default_generator.manual_seed(0)
        for device in devices:
            torch.cuda.default_generators[device.index].manual_seed(0)
        hf_model.resize_token_embeddings(row_count)
    hf_model.get_output_embeddings().out_features = row_count
    optimize_projections(hf_model, model.uses_mixed_precision)


def restore_linear_layers(model: LanguageModel) -> None:
    """Replace the blocks' optimized projections with `nn.Linear` layers that share weights."""
    for path, layer in list(model.blocks.named_modules()):
        if isinstance(layer, FrozenLinear):
            linear = nn.Linear(layer.in_features, layer.out_features, device="meta")
            linear.weight, linear.bias = layer.weight, layer.bias
            model.blocks.set_submodule(path, linear)


def _has_keys_under(hf_model: Any, module: nn.Module, keys: Collection[str]) -> bool:
    prefix = f"{KEY_PREFIX}{_get_path(hf_model, module)}."
    return any(key.startswith(prefix) for key in keys)


def _get_path(hf_model: Any, module: nn.Module) -> str:
    return next(path for path, candidate in hf_model.named_modules() if candidate is module)
