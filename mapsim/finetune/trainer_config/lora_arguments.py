"""Read the LoRA settings that the trainers pass on to PEFT, and PEFT's own `LoraConfig`."""

import re
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, PositiveInt

from mapsim.errors import require
from mapsim.lm.loading.checkpoint import Checkpoint

from .section import ConfigSection

ALL_LINEAR = "all-linear"
Dropout = Annotated[float, Field(ge=0, lt=1)]
FULL_FINETUNE_CAUSE = "and mapsim forecasts only the training of a LoRA adapter"


def read_target_modules(config: ConfigSection, key: str) -> list[str] | None:
    """Return module names, `[ALL_LINEAR]`, or None if the key is unset."""
    value = config.read(key, list[str] | str)
    names = [value] if isinstance(value, str) else value or None
    if names and names != [ALL_LINEAR] and not all(re.fullmatch(r"[\w.]+", n) for n in names):
        cause = "is a regular expression, and mapsim takes only module names or all-linear"
        config.reject(key, cause, "recipe.target_modules")
    return names


def read_lora_config(config: ConfigSection) -> dict[str, Any]:
    """Return the recipe's values for the fields of a `LoraConfig`, with PEFT's defaults."""
    recipe = {
        "rank": config.read("r", PositiveInt, 8),
        "alpha": config.read("lora_alpha", PositiveFloat, 8),
        "dropout": config.read("lora_dropout", Dropout, 0),
        "rank_stabilized": config.read("use_rslora", bool, False),
        "target_modules": read_target_modules(config, "target_modules"),
    }
    config.require_values({"task_type": ["CAUSAL_LM"], "peft_type": ["LORA"], "bias": ["none"]})
    config.ignore("peft_version auto_mapping inference_mode fan_in_fan_out runtime_config")
    config.reject_unread_keys()
    return recipe


def get_default_target_modules(checkpoint: Checkpoint) -> list[str]:
    """Return the modules that PEFT adapts in this model if `target_modules` is unset."""
    from mapsim.lm.loading.pretrained import load_config
    from mapsim.lm.loading.quantization import import_bitsandbytes

    import_bitsandbytes()  # PEFT's own import of it could download a kernel from the hub.
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as default_targets

    model_type = load_config(checkpoint).model_type
    names = default_targets.get(model_type)
    require(
        isinstance(names, list),
        "it has no target modules, and PEFT has no default list of them for the model type "
        f"'{model_type}'. Set recipe.target_modules=.",
    )
    return list(names)
