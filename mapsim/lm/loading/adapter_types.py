"""Classify a PEFT adapter from its config alone, without importing torch."""

from collections.abc import Mapping
from typing import Any

from mapsim.errors import require

ADDITIVE_TYPES = ["LORA", "IA3", "LOHA", "LOKR", "VERA"]
# Other initializations, such as PiSSA's, may subtract the initial adapter from the base weights.
ADDITIVE_INITIALIZATIONS = [True, False, "gaussian", "eva", "orthogonal", "nora"]
NONSTANDARD_LORA_OPTIONS = ["kasa_config", "use_bdlora", "use_qalora", "monteclora_config"]
UNSUPPORTED_TYPES = {
    **dict.fromkeys(
        ["PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "CPT"],
        "prepends virtual tokens to the prompt",
    ),
    **dict.fromkeys(
        ["PREFIX_TUNING", "CARTRIDGE", "ADAPTION_PROMPT"], "adds keys and values to the attention"
    ),
    "POLY": "needs a task id with each prompt",
    "XLORA": "routes among other adapters",
    "LILY": "averages its routing over all tokens of a batch",
    "SHADOW": "runs a second network with its own attention cache",
}
UNSUPPORTED_OPTIONS = {
    "alora_invocation_tokens": "is active only after these tokens (aLoRA)",
    "layer_replication": "adds layers to the model",
    "arrow_config": "routes among other adapters (Arrow)",
    "megatron_config": "needs Megatron's layers",
}
MERGE_ADVICE = "If PEFT's merge_and_unload can merge it, pass the merged model as tuned=."


def require_supported(config: Mapping[str, Any], name: str) -> None:
    """Raise unless the adapter is PEFT's and transforms each token's hidden state independently.

    Args:
        config: The contents of its adapter_config.json.
        name: The adapter's name in error messages.
    """
    peft_type, task_type = config.get("peft_type"), config.get("task_type")
    require(
        peft_type or not config.keys() & {"lora_parameters", "fine_tune_type"},
        f"The adapter '{name}' is in MLX's format, expected PEFT's. Merge it with `mlx_lm.fuse`, "
        "and pass the unquantized result as tuned=.",
    )
    require(peft_type, f"The adapter '{name}' has no peft_type in its adapter_config.json.")
    require(
        task_type in (None, "CAUSAL_LM"),
        f"The adapter '{name}' has task_type={task_type}, expected CAUSAL_LM.",
    )
    reason = UNSUPPORTED_TYPES.get(str(peft_type))
    require(
        not reason,
        f"The adapter '{name}' has peft_type={peft_type}, which is not supported: it {reason}.",
    )
    for option, effect in UNSUPPORTED_OPTIONS.items():
        require(
            not config.get(option),
            f"The adapter '{name}' has {option}={config.get(option)}, which is not supported: "
            f"it {effect}. {MERGE_ADVICE}",
        )


def is_additive(config: Mapping[str, Any]) -> bool:
    """Return whether injecting the adapter is known to leave the base weights unchanged.

    A False result only selects the slower path, which copies the weights first.
    """
    return (
        config["peft_type"] in ADDITIVE_TYPES
        and config.get("init_lora_weights", True) in ADDITIVE_INITIALIZATIONS
        and not any(config.get(option) for option in NONSTANDARD_LORA_OPTIONS)
    )
