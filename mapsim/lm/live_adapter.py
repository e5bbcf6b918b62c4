"""Split a PEFT model in memory into a base model and an adapter directory, leaving it unchanged."""

import copy
import json
import math
from collections import OrderedDict
from pathlib import Path
from typing import Any

from peft import PeftModel, PeftType, get_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import AuxiliaryTrainingWrapper, get_pattern_key
from safetensors.torch import save_file
from torch import nn
from transformers.utils import GENERATION_CONFIG_NAME

from mapsim.errors import require
from mapsim.lm.loading.adapter_types import (
    ADDITIVE_TYPES,
    NONSTANDARD_LORA_OPTIONS,
    is_additive,
    require_supported,
)

from .model_cache import make_shared_weight_memo

SAVE_ADVICE = "Save the adapter with save_pretrained, and audit its directory."
HOOK_REGISTRIES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def validate_peft_model(peft_model: Any) -> None:
    """Raise unless `peft_model` is an unmodified base model with exactly one active adapter."""
    require(
        isinstance(peft_model, PeftModel),
        f"Expected a peft.PeftModel, got {type(peft_model).__name__}. Audit a full fine-tune from "
        "its saved directory with tuned=, and any other adapter from its directory with adapter=.",
    )
    # An inactive adapter may also have rewritten the base weights.
    for name, config in peft_model.peft_config.items():
        _validate_config(name, config.to_dict())
    _validate_weight_storage(peft_model)

    layers = peft_model.get_layer_status()
    merged_names = sorted({name for layer in layers for name in layer.merged_adapters})
    require(
        not merged_names,
        f"The adapters {merged_names} are merged into the base weights. Call unmerge_adapter().",
    )
    require(
        all(layer.enabled for layer in layers),
        "The adapter is disabled, so the audit would compare the base model with itself. Leave "
        "disable_adapter(), or call enable_adapter_layers().",
    )
    active_names = sorted(
        {
            name
            for layer in layers
            for name in {*layer.active_adapters} & {*layer.available_adapters}
        }
    )
    require(
        len(active_names) == 1 and active_names == peft_model.active_adapters,
        f"Expected one active adapter, got {active_names}. Call set_adapter(NAME), or combine them "
        "with add_weighted_adapter.",
    )
    _validate_scaling(peft_model, active_names[0])


def copy_base_model(peft_model: Any, vocabulary_size: int) -> Any:
    """Return the base model without adapter layers, hooks or patches. It shares all weights.

    Args:
        peft_model: A model that `validate_peft_model` accepts.
        vocabulary_size: The embedding row count of the base checkpoint. Rows that were added
            beyond it belong to the fine-tune, and are excluded.
    """
    hf_model = peft_model.get_base_model()
    memo = make_shared_weight_memo(hf_model)
    for module in hf_model.modules():
        memo |= {id(getattr(module, name)): OrderedDict() for name in HOOK_REGISTRIES}
    # Children come first, so that a wrapped module is copied without its own adapter layers.
    for module in reversed(list(hf_model.modules())):
        if (base_layer := _get_base_layer(module)) is not module:
            memo[id(module)] = copy.deepcopy(base_layer, memo)
    base_model = copy.deepcopy(hf_model, memo)

    base_weight_ids = {id(weight) for weight in base_model.parameters()}
    trainable_names = [
        name
        for name, weight in hf_model.named_parameters()
        if weight.requires_grad and id(memo[id(weight)]) in base_weight_ids
    ]
    require(
        not trainable_names,
        f"The base weights {trainable_names[:3]} have requires_grad=True, so training changes the "
        "base model. Freeze them, and list the modules to train in modules_to_save.",
    )
    for module in base_model.modules():
        # TRL's patched `forward` is a closure over the original model. Accelerate's device hooks
        # are bound to the copy, and a model on several GPUs needs them.
        if module is base_model or not hasattr(module, "_hf_hook"):
            vars(module).pop("forward", None)
        for name in ["peft_config", "_output_capturing_hooks_installed"]:
            vars(module).pop(name, None)
    if count_embedding_rows(peft_model) > vocabulary_size:
        _truncate_vocabulary(base_model, vocabulary_size)
    return base_model


def count_embedding_rows(peft_model: Any) -> int:
    return len(_get_base_layer(peft_model.get_input_embeddings()).weight)


def save_active_adapter(peft_model: Any, directory: Path, vocabulary_size: int) -> None:
    """Write the active adapter and the model's generation config to `directory`.

    PEFT's `save_pretrained` would query the Hub, and could modify the adapter's config.
    """
    (name,) = peft_model.active_adapters
    has_added_rows = count_embedding_rows(peft_model) > vocabulary_size
    weights = get_peft_model_state_dict(
        peft_model, adapter_name=name, save_embedding_layers=has_added_rows
    )
    if has_added_rows:  # If the adapter targets one of the two layers, PEFT omits the other.
        layers = [peft_model.get_input_embeddings(), peft_model.get_output_embeddings()]
        for path, module in peft_model.named_modules():
            if module in layers and _get_base_layer(module) is module:
                weights |= module.state_dict(prefix=f"{path}.")
    copy.deepcopy(peft_model.peft_config[name]).save_pretrained(str(directory))
    # safetensors rejects tied tensors, so each one gets its own copy.
    save_file(
        {key: weight.to("cpu", copy=True).contiguous() for key, weight in weights.items()},
        directory / SAFETENSORS_WEIGHTS_NAME,
    )
    peft_model.generation_config.to_json_file(directory / GENERATION_CONFIG_NAME)


def _validate_config(name: str, config: dict[str, Any]) -> None:
    config = config | {"peft_type": PeftType(config["peft_type"]).value}
    require_supported(config, name)
    if config["peft_type"] not in ADDITIVE_TYPES:
        key = "peft_type"
    else:
        key = next(filter(config.get, NONSTANDARD_LORA_OPTIONS), "init_lora_weights")
    require(
        is_additive(config),
        f"The adapter '{name}' has {key}={config.get(key)}, which may rewrite the base weights, so "
        f"the base model cannot be recovered from the model in memory. {SAVE_ADVICE}",
    )
    require(
        config.get("bias", "none") == "none",
        f"The adapter '{name}' has bias={config.get('bias')}, which trains the base model's own "
        f"biases, so the base model cannot be recovered from the model in memory. {SAVE_ADVICE}",
    )


def _validate_scaling(peft_model: Any, name: str) -> None:
    """Raise if a layer's `scaling` differs from the config's, which is all that is exported."""
    config = peft_model.peft_config[name]
    alpha_key = "lora_alpha" if config.peft_type == PeftType.LORA else "alpha"
    for path, layer in peft_model.get_base_model().named_modules():
        if not isinstance(layer, BaseTunerLayer) or name not in getattr(layer, "scaling", {}):
            continue
        # A layer that wraps a parameter is matched against patterns by the parameter's path.
        if parameter_name := getattr(layer, "parameter_name", None):
            path = f"{path.replace('.base_layer', '')}.{parameter_name}"
        pattern_key = get_pattern_key(config.alpha_pattern, path)
        alpha, rank = (
            config.alpha_pattern.get(pattern_key, getattr(config, alpha_key)),
            layer.r[name],
        )
        expected = alpha / (math.sqrt(rank) if getattr(config, "use_rslora", False) else rank)
        require(
            math.isclose(layer.scaling[name], expected, rel_tol=1e-6),
            f"The layer '{path}' has scaling={layer.scaling[name]:g}, but the config of the "
            f"adapter '{name}' gives {expected:g}. Undo set_scale or scale_layer, or load the "
            f"adapter with a scaled {alpha_key}.",
        )


def _validate_weight_storage(peft_model: Any) -> None:
    """Raise unless this process holds every weight, in a format that mapsim can evaluate."""
    weights = list(peft_model.parameters())
    quantization = json.loads(peft_model.config.to_json_string()).get("quantization_config") or {}
    method = (
        "load_in_8bit" if quantization.get("load_in_8bit") else quantization.get("quant_method")
    )
    is_unsupported_quantization = quantization and not quantization.get("load_in_4bit")
    problems = {
        "sharded by DeepSpeed ZeRO-3": any(hasattr(weight, "ds_id") for weight in weights),
        "sharded by FSDP or tensor parallelism": any(hasattr(w, "device_mesh") for w in weights)
        or any(getattr(m, "_is_fsdp_managed_module", False) for m in peft_model.modules()),
        "offloaded, or on the meta device": any(weight.is_meta for weight in weights),
        f"quantized with {method}": is_unsupported_quantization,
        "repacked by bitsandbytes for CPU inference": any(
            getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False)
            for weight in weights
        ),
    }
    for problem, is_present in problems.items():
        require(not is_present, f"The model's weights are {problem}. {SAVE_ADVICE}")


def _get_base_layer(module: nn.Module) -> Any:
    """Return the module that PEFT wrapped, or `module` itself if it is not a PEFT wrapper."""
    if isinstance(module, AuxiliaryTrainingWrapper):
        return _get_base_layer(module.original_module)
    if isinstance(module, BaseTunerLayer):
        return _get_base_layer(module.base_layer)
    return module


def _truncate_vocabulary(hf_model: Any, row_count: int) -> None:
    """Replace the embeddings and the head by views of their first `row_count` rows."""
    embeddings, head = hf_model.get_input_embeddings(), hf_model.get_output_embeddings()
    for weight in [*embeddings.parameters(), *head.parameters()]:
        weight.data = weight.data[:row_count]
    embeddings.num_embeddings = head.out_features = row_count
    if (embeddings.padding_idx or 0) >= row_count:
        embeddings.padding_idx = None
    hf_model.vocab_size = hf_model.config.get_text_config().vocab_size = row_count
