"""Read a LLaMA-Factory config, with the defaults of LLaMA-Factory 0.9."""

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from . import training_arguments as arguments
from .llama_factory_datasets import read_llama_factory_data, read_names
from .lora_arguments import ALL_LINEAR, FULL_FINETUNE_CAUSE, Dropout
from .section import ConfigSection
from .training_plan import TrainingPlan

SUPPORTED_VALUES: dict[str, list[object]] = {
    "stage": ["sft"],
    "mix_strategy": ["concat"],
    "ignore_pad_token_for_loss": [True],
    "loraplus_lr_ratio": [1],
}
DISABLED_KEYS = """
    streaming pissa_init resize_vocab split_special_tokens shift_attn train_from_scratch
    disable_shuffling freeze_language_model preserve_thinking
"""
"""Flags that change the training if they are true."""
IGNORED_KEYS = """
    overwrite_cache preprocessing_* data_shared_file_system buffer_size media_dir plot_loss
    compute_accuracy print_param_status predict_with_generate use_swanlab *profiler* profile_modules
    pure_bf16 upcast_* flash_attn use_unsloth use_unsloth_gc enable_liger_kernel use_v1_kernels
    disable_gradient_checkpointing use_reentrant_gc use_fast_tokenizer use_kv_cache offload_folder
    quantization_* double_quantization image_* video_* audio_* freeze_vision_tower
    freeze_multi_modal_projector create_new_adapter pissa_iter pissa_convert loraplus_lr_embedding
    infer_* vllm_* sglang_* export_* do_sample temperature top_p top_k num_beams max_length
    max_new_tokens repetition_penalty length_penalty skip_special_tokens
    ray_run_name ray_storage_path ray_init_kwargs resources_per_worker placement_strategy master_*
"""


def read_llama_factory_config(config: ConfigSection) -> TrainingPlan:
    config.require_values(SUPPORTED_VALUES | {key: [False] for key in DISABLED_KEYS.split()})
    recipe = arguments.read_training_arguments(config, learning_rate=5e-5) | _read_adapter(config)
    recipe["loss"] = "all" if config.read("train_on_prompt", bool, False) else "assistant"
    is_packed = any([config.read("packing", bool), config.read("neat_packing", bool)])
    plan = TrainingPlan(
        config.read("model_name_or_path", str),
        config.read("model_revision", str),
        recipe,
        arguments.read_batching(config, config.read("cutoff_len", PositiveInt, 2048), is_packed),
        read_llama_factory_data(config, recipe["seed"]),
        "cutoff_len",
    )
    config.note_if_set(["template", "tool_format"], arguments.TEMPLATE_NOTE)
    config.note_if_set(["quantization_bit"], arguments.QUANTIZATION_NOTE)
    config.note_if_set(["tokenized_path"], "mapsim tokenizes the data sets again")
    arguments.note_distributed_keys(config, ["ray_num_workers"])
    config.ignore(arguments.IGNORED_KEYS + IGNORED_KEYS)
    return plan


def _read_adapter(config: ConfigSection) -> dict[str, Any]:
    if config.read("finetuning_type", str, "lora") != "lora":
        config.reject("finetuning_type", f"is not lora, {FULL_FINETUNE_CAUSE}")
    rank, targets = config.read("lora_rank", PositiveInt, 8), read_names(config, "lora_target")
    return {
        "rank": rank,
        "alpha": config.read("lora_alpha", PositiveFloat, 2 * rank),
        "dropout": config.read("lora_dropout", Dropout, 0),
        "rank_stabilized": config.read("use_rslora", bool, False),
        "target_modules": [ALL_LINEAR] if targets in ([], ["all"]) else targets,
    }
