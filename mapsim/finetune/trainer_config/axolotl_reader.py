"""Read an axolotl config, with the defaults of axolotl 0.21."""

from functools import partial
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from . import training_arguments as arguments
from .axolotl_datasets import read_axolotl_data
from .lora_arguments import ALL_LINEAR, FULL_FINETUNE_CAUSE, Dropout, read_target_modules
from .section import ConfigSection
from .step_count import Batching
from .training_plan import TrainingPlan

DEFAULT_WARMUP_RATIO, MAX_DEFAULT_WARMUP_STEPS = 0.03, 100
INERT_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "SwanLabPlugin")
"""Plugins that only replace kernels or add a logger."""
DISABLED_KEYS = """
    dataset_exact_deduplication curriculum_sampling shuffle_before_merging_datasets streaming
    skip_prepare_dataset reward_model process_reward_model relora reinit_weights lr_quadratic_warmup
    fix_untrained_tokens liger_use_token_scaling scaling_softmax balance_labels s2_attention
"""
"""Flags that change the training if they are true."""
IGNORED_KEYS = """
    strict is_*_derived_model model_type type_of_model tokenizer_type tokenizer_use_fast
    tokenizer_save_jinja_files processor_type freeze_mm_modules image_* hf_use_auth_token
    dataset_prepared_path dataset_processes dataset_keep_in_memory push_dataset_to_hub test_datasets
    evals_per_epoch saves_per_epoch auto_resume_from_checkpoints do_*_eval bench_*
    generate_samples num_generation_samples generation_* loss_watchdog_* *profiler_* gc_* gradio_*
    use_wandb use_mlflow use_comet use_tensorboard use_swanlab use_trackio use_otel_metrics otel_*
    hf_mlflow_log_artifacts bfloat16 float16 float32 device device_map max_memory gpu_memory_limit
    *_attention flash_attn_* flash_optimum flex_attn_compile_kwargs *_attn_impl sdpa_varlen
    liger_* cut_cross_entropy* chunked_cross_entropy* tiled_mlp* lora_*_kernel fused_attn_kernel
    use_kernels use_scattermoe use_sonicmoe experts_implementation llama4_linearized_experts
    selective_checkpointing layer_offloading ple_cpu_offload lora_on_cpu lora_fan_in_fan_out
    lora_fp32_gradients peft_autocast_adapter_dtype embeddings_skip_upcast merge_lora merge_method
    experimental_skip_move_to_device resize_token_embeddings_to_32x bnb_config_kwargs nf4_backend
    qlora_sharded_model_loading fsdp_version fsdp_final_state_dict_type ray_run_name
    resources_per_worker pad_to_sequence_len batch_flattening sample_packing_* eot_tokens
"""


def read_axolotl_config(config: ConfigSection) -> TrainingPlan:
    schedule = arguments.read_schedule(config, "lr_scheduler", "cosine")
    recipe = arguments.read_common_arguments(config, "optimizer") | _read_adapter(config)
    recipe |= {
        "learning_rate": config.read_required(
            "learning_rate", PositiveFloat, "recipe.learning_rate"
        ),
        "schedule": arguments.SCHEDULES[schedule],
        "epochs": config.read("num_epochs", PositiveFloat, 1),
        "loss": "all" if config.read("train_on_inputs", bool, False) else "assistant",
    }
    compute_warmup = partial(
        compute_warmup_steps,
        warmup_steps=config.read("warmup_steps", NonNegativeFloat),
        warmup_ratio=config.read("warmup_ratio", NonNegativeFloat),
    )
    model_name = config.read("base_model", str)
    plan = TrainingPlan(
        model_name,
        config.read("revision_of_model", str, config.read("model_revision", str)),
        recipe,
        _read_batching(config),
        read_axolotl_data(config, recipe["seed"]),
        "sequence_len",
        drops_long_rows=config.read("excess_length_strategy", str, "drop") == "drop",
        compute_warmup=None if schedule == "constant" else compute_warmup,
    )
    _check_tokenizer_and_plugins(config, model_name)
    arguments.note_distributed_keys(
        config, ["ddp", "use_ray", "ray_num_workers", "dp_shard_size", "dp_replicate_size"]
    )
    config.note_if_set(
        ["load_in_4bit", "load_in_8bit", "gptq", "quantize_moe_experts"],
        arguments.QUANTIZATION_NOTE,
    )
    config.require_values({key: [False] for key in DISABLED_KEYS.split()})
    config.require_values({"shuffle_merged_datasets": [True], "peft_init_lora_weights": [True]})
    config.ignore(arguments.IGNORED_KEYS + IGNORED_KEYS)
    return plan


def compute_warmup_steps(
    step_count: int, warmup_steps: float | None, warmup_ratio: float | None
) -> float:
    """Return `recipe.warmup` as axolotl rounds it: a step count, or a fraction below 1."""
    if warmup_steps is None and warmup_ratio is None:
        warmup_steps = min(int(DEFAULT_WARMUP_RATIO * step_count), MAX_DEFAULT_WARMUP_STEPS)
    elif warmup_steps is None:
        warmup_steps = int((warmup_ratio or 0) * step_count)
    return 2 if warmup_steps == 1 else warmup_steps


def _read_adapter(config: ConfigSection) -> dict[str, Any]:
    if config.read("adapter", str) not in ("lora", "qlora"):
        config.reject("adapter", f"is neither lora nor qlora, {FULL_FINETUNE_CAUSE}")
        config.ignore("lora_*")
        return {}
    targets = read_target_modules(config, "lora_target_modules")
    if config.read("lora_target_linear", bool, False):
        if any("embed" in name or "lm_head" in name for name in targets or []):
            cause = "adds embeddings or the head to lora_target_linear"
            config.reject("lora_target_modules", cause, "recipe.target_modules")
        targets = [ALL_LINEAR]
    elif not targets:
        cause = "is missing, and lora_target_linear is not true"
        config.reject("lora_target_modules", cause, "recipe.target_modules")
    return {
        "rank": config.read_required("lora_r", PositiveInt, "recipe.rank"),
        "alpha": config.read_required("lora_alpha", PositiveFloat, "recipe.alpha"),
        "dropout": config.read("lora_dropout", Dropout, 0),
        "rank_stabilized": config.read("peft_use_rslora", bool, False),
        "target_modules": targets,
    }


def _read_batching(config: ConfigSection) -> Batching:
    if config.values.get("batch_size"):
        cause = "is not supported. Use micro_batch_size and gradient_accumulation_steps"
        config.reject("batch_size", cause, "recipe.batch")
    config.ignore("batch_size")
    config.require_values({"dataloader_drop_last": [False]})
    return Batching(
        config.read("micro_batch_size", PositiveInt, 1),
        config.read("gradient_accumulation_steps", PositiveInt, 1),
        config.read("sequence_len", PositiveInt, 512),
        config.read("sample_packing", bool, False),
        uses_axolotl_rules=True,
    )


def _check_tokenizer_and_plugins(config: ConfigSection, model_name: str | None) -> None:
    for key in ("base_model_config", "tokenizer_config"):
        if config.read(key, str, model_name) != model_name:
            config.reject(key, "differs from base_model, whose own files mapsim uses")
    special_tokens = config.make_child(
        config.read("special_tokens", dict[str, Any], {}), "special_tokens"
    )
    special_tokens.ignore("pad_token unk_token")
    special_tokens.note_if_set(["bos_token", "eos_token"], "mapsim keeps the tokenizer's own")
    special_tokens.reject_unread_keys()
    config.note_if_set(["tokenizer_use_mistral_common"], arguments.TEMPLATE_NOTE)
    config.note_if_set(["tokenizer_legacy"], "mapsim keeps the tokenizer's own setting")
    for plugin in config.read("plugins", list[str], []):
        if (name := plugin.rpartition(".")[2]) not in INERT_PLUGINS:
            config.reject("plugins", f"has {name!r:.60}, which may change the training")
