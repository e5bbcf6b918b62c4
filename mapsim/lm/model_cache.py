"""Reuse models between jobs of one process: the last loaded model, and users' own models."""

import copy
import gc
import hashlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.store import compute_digest

if TYPE_CHECKING:
    from mapsim.lm.inference.model import LanguageModel


@dataclass(frozen=True)
class ModelCache:
    """In-memory models. A `ModelHandle` checks its store's cache before loading weights."""

    loaded_models: dict[Hashable, LanguageModel] = field(default_factory=dict)
    """At most one model, keyed by its load arguments, since two may not fit in memory."""
    user_models: dict[str, Any] = field(default_factory=dict)
    """Users' transformers models, by the `model.name` that their tokenizer is loaded from."""
    user_model_states: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each user model's weight hash and config JSON, computed on first use. Jobs may share this
    dictionary only while the weights are frozen."""
    adapter_display_names: dict[str, str] = field(default_factory=dict)
    """The name in reports of each adapter in memory, by the path of its temporary directory."""

    def get_or_load(self, key: Hashable, load: Callable[[], LanguageModel]) -> LanguageModel:
        """Return the model for `key`. On a miss, evict the cached model before calling `load`."""
        if key not in self.loaded_models:
            self.loaded_models.clear()
            gc.collect()
            self.loaded_models[key] = load()
        return self.loaded_models[key]

    def fingerprint_user_model(self, name: str, checkpoint: Checkpoint) -> Checkpoint:
        """Add a user model's weights and config to the fingerprint of its files."""
        if name not in self.user_model_states:
            hf_model = self.user_models[name]
            config_json = hf_model.config.to_json_string(use_diff=True)
            self.user_model_states[name] = _hash_weights(hf_model), config_json
        fingerprint = compute_digest([checkpoint.fingerprint, *self.user_model_states[name]])
        return replace(checkpoint, fingerprint=fingerprint)


def copy_with_shared_weights(hf_model: Any) -> Any:
    """Deep-copy the modules and configs, so that they can be patched, but share tensor storage."""
    return copy.deepcopy(hf_model, make_shared_weight_memo(hf_model))


def make_shared_weight_memo(hf_model: Any) -> dict[int, Any]:
    """Return a `copy.deepcopy` memo that maps each weight to a frozen one with the same storage."""
    from torch.nn import Parameter

    memo: dict[int, Any] = {id(buffer): buffer for buffer in hf_model.buffers()}
    for weight in hf_model.parameters():
        if (quant_state := getattr(weight, "quant_state", None)) is not None:
            shared_weight = copy.copy(weight)  # A plain Parameter would lose the 4-bit scales.
            shared_weight.module, memo[id(quant_state)] = None, quant_state
        else:
            shared_weight = Parameter(weight.detach(), requires_grad=False)
        shared_weight.is_borrowed = True  # Replacing its data would not free the original.
        memo[id(weight)] = shared_weight
    return memo


def _hash_weights(hf_model: Any) -> str:
    import torch

    weight_hash = hashlib.sha256()
    for name, tensor in hf_model.state_dict().items():
        weight_hash.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        weight_hash.update(tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy())
    return weight_hash.hexdigest()
