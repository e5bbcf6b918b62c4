"""Select the linear layers that a new LoRA adapter targets."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from mapsim.errors import require
from mapsim.lm.inference.model import LanguageModel

# The fused kernels of these model types bypass `out_proj`, so PEFT rejects it as a target.
MAMBA_MODEL_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def get_lora_target_arguments(
    model: LanguageModel, target_modules: list[str] | None
) -> dict[str, Any]:
    """Return the `target_modules` and `exclude_modules` arguments of PEFT's `LoraConfig`.

    Layers outside the text decoder, such as Gemma 3's vision tower, are excluded because they get
    no gradient. Experts and routers are excluded because only some versions of PEFT adapt them.

    Args:
        model: The base model.
        target_modules: Module names or suffixes, such as "q_proj". None selects all linear layers.
    """
    head = model.hf_model.get_output_embeddings()
    text_modules = {*model.decoder.modules(), head}
    layers = {
        name: module
        for name, module in model.hf_model.named_modules()
        if isinstance(module, nn.Linear | Conv1D)
    }
    if model.model_type in MAMBA_MODEL_TYPES:
        text_modules -= {layer for name, layer in layers.items() if _is_match(name, ["out_proj"])}
    excluded_names = [name for name, layer in layers.items() if layer not in text_modules]
    eligible_names = [
        name for name, layer in layers.items() if layer in text_modules and not _is_moe_layer(name)
    ]
    # PEFT silently ignores a misspelled target if any other target matches.
    for target in target_modules or []:
        suffixes = dict.fromkeys(name.rpartition(".")[2] for name in eligible_names)
        require(
            any(_is_match(name, [target]) for name in eligible_names),
            f"recipe.target_modules names '{target}', and the model has no such projection. "
            f"It has: {', '.join(suffixes)}.",
        )
    if any(name.endswith(".experts") for name, _ in model.decoder.named_modules()):
        if target_modules:
            return {"target_modules": [n for n in eligible_names if _is_match(n, target_modules)]}
        return {"target_modules": [name for name in eligible_names if layers[name] is not head]}
    exclusion = {"exclude_modules": excluded_names} if excluded_names else {}
    return {"target_modules": list(target_modules) if target_modules else "all-linear", **exclusion}


def _is_match(name: str, suffixes: list[str]) -> bool:
    return any(name == suffix or name.endswith(f".{suffix}") for suffix in suffixes)


def _is_moe_layer(name: str) -> bool:
    return not {"router", "gate", "experts"}.isdisjoint(name.split("."))
