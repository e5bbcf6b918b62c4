"""Read the optimizer and the schedule of transformers' `Trainer`, which all three trainers use."""

import re
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from .section import ConfigSection
from .step_count import Batching

NO_CLIPPING = 1e9
"""The `recipe.clip` for `max_grad_norm: 0`."""
SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
}
EXACT_OPTIMIZER = re.compile(r"adamw_(hf|torch|(torch|apex)_fused|torch_xla)|paged_adamw_32bit")
QUANTIZED_OPTIMIZER = re.compile(r"(paged_)?adamw_(bnb_|torch_)?[48]bit|ao_adamw_(fp8|[48]bit)")
SUPPORTED_VALUES: dict[str, list[object]] = {
    "adam_beta1": [0.9],
    "adam_beta2": [0.999],
    "adam_epsilon": [1e-8],
    "label_smoothing_factor": [0],
    "neftune_noise_alpha": [0],
    "auto_find_batch_size": [False],
    "group_by_length": [False],
    "train_sampling_strategy": ["random"],
    "fp8": [False],
}
IGNORED_KEYS = """
    output_dir overwrite_output_dir run_name project report_to logging_* log_* disable_tqdm debug
    save_* *_checkpoint restore_callback_states_from_checkpoint ignore_data_skip
    push_to_hub* hub_* *hub_token hf_token token *_api_key
    wandb_* mlflow_* comet_* swanlab_* trackio_*
    do_train do_eval do_predict eval_* evaluation_strategy per_device_eval_batch_size *_full_eval
    batch_eval_metrics prediction_loss_only include_* metric_for_best_model greater_is_better
    bf16 fp16 tf32 half_precision_backend use_cpu no_cuda local_rank full_determinism data_seed
    gradient_checkpointing* activation_checkpointing* activation_offloading torch_compile*
    torch_empty_cache_steps use_liger_kernel liger_kernel_config use_cache skip_memory_metrics
    dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
    dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
    ddp_* average_tokens_across_devices remove_unused_columns label_names
    length_column_name trust_remote_code attn_implementation low_cpu_mem_usage cache_dir
    pad_to_multiple_of dataset_num_proc
"""
"""Logging, checkpoints, evaluation, credentials, speed, memory and floating-point precision."""
QUANTIZATION_NOTE = "mapsim trains on the model's weights as they are stored, and quantizes none"
TEMPLATE_NOTE = "mapsim renders the rows with the model's own chat template instead"
DEVICES_NOTE = (
    "mapsim does not read it, and assumes one device. For several, set recipe.batch to the rows of "
    "one optimizer step on all of them"
)


def read_training_arguments(config: ConfigSection, learning_rate: float) -> dict[str, Any]:
    """Return the recipe's values for the keys of `TrainingArguments`.

    Args:
        config: The config of TRL or LLaMA-Factory.
        learning_rate: The trainer's default.
    """
    warmup_steps = config.read("warmup_steps", NonNegativeFloat, 0)
    warmup_ratio = config.read("warmup_ratio", NonNegativeFloat, 0)
    if warmup_steps and warmup_ratio:
        cause = "and warmup_ratio are both set, and versions of transformers differ on which wins"
        config.reject("warmup_steps", cause, "recipe.warmup")
    schedule = read_schedule(config, "lr_scheduler_type", "linear")
    warmup = int(warmup_steps) if warmup_steps >= 1 else warmup_steps or warmup_ratio
    return read_common_arguments(config, "optim") | {
        "learning_rate": config.read("learning_rate", PositiveFloat, learning_rate),
        "schedule": SCHEDULES[schedule],
        "warmup": 0 if schedule == "constant" else warmup,  # This scheduler ignores the warm-up.
        "epochs": config.read("num_train_epochs", PositiveFloat, 3),
    }


def read_common_arguments(config: ConfigSection, optimizer_key: str) -> dict[str, Any]:
    """Return the recipe's values for the keys that all trainers share, and check the optimizer."""
    optimizer = config.read(optimizer_key, str, "adamw_torch")
    if QUANTIZED_OPTIMIZER.fullmatch(optimizer):
        config.add_note(optimizer_key, "mapsim's AdamW does not quantize its state")
    elif not EXACT_OPTIMIZER.fullmatch(optimizer):
        config.reject(optimizer_key, f"is {optimizer!r:.60}, and mapsim implements only AdamW")
    config.require_values(SUPPORTED_VALUES)
    config.note_if_set(
        ["load_best_model_at_end", "early_stopping_patience", "early_stopping_steps"],
        "mapsim assumes that the run is complete, and that you keep its last step",
    )
    note_distributed_keys(config, ["deepspeed", "fsdp", "fsdp_config", "parallelism_config"])
    accelerator_config = config.read("accelerator_config", Any)
    if isinstance(accelerator_config, dict) and "num_steps" in str(accelerator_config):
        config.reject("accelerator_config", "overrides gradient_accumulation_steps", "recipe.batch")
    max_steps = config.read("max_steps", int, 0)
    return {
        "max_steps": max_steps if max_steps > 0 else None,
        "clip": config.read("max_grad_norm", NonNegativeFloat, 1) or NO_CLIPPING,
        "weight_decay": config.read("weight_decay", NonNegativeFloat, 0),
        "seed": config.read("seed", NonNegativeInt, 42),
    }


def note_distributed_keys(config: ConfigSection, keys: list[str]) -> None:
    """Remove keys that imply several devices, whose number decides the size of a step."""
    if "recipe.batch" in config.explicit_keys:
        config.ignore(" ".join(keys))
    config.note_if_set(keys, DEVICES_NOTE)


def read_schedule(config: ConfigSection, key: str, default: str) -> str:
    """Return the scheduler's name, as a key of `SCHEDULES`."""
    name = config.read(key, str, default)
    if name not in SCHEDULES:
        cause = f"is {name!r:.60}, and mapsim follows only {', '.join(SCHEDULES)}"
        config.reject(key, cause, "recipe.schedule")
    if config.read("lr_scheduler_kwargs", Any):
        config.reject("lr_scheduler_kwargs", "changes the schedule's shape", "recipe.schedule")
    return name if name in SCHEDULES else default


def read_batching(config: ConfigSection, max_length: int | None, is_packed: bool) -> Batching:
    return Batching(
        config.read("per_device_train_batch_size", PositiveInt, 8),
        config.read("gradient_accumulation_steps", PositiveInt, 1),
        max_length,
        is_packed,
        config.read("dataloader_drop_last", bool, False),
    )
