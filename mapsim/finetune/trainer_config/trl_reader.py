"""Read the config of `trl sft`, whose keys are the fields of TRL's dataclasses."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from . import training_arguments as arguments
from .data_plan import DataPlan, DatasetEntry
from .dataset_location import DataFiles, DatasetLocation
from .lora_arguments import FULL_FINETUNE_CAUSE, Dropout, read_lora_config, read_target_modules
from .section import ConfigSection
from .sources import LORA_CONFIG_KEY
from .training_plan import TrainingPlan

SUPPORTED_VALUES: dict[str, list[object]] = {
    "loss_type": ["nll", "chunked_nll"],
    "packing_strategy": ["bfd"],
    "router_aux_loss_coef": [0],
    "lora_task_type": ["CAUSAL_LM"],
    "streaming": [False],
    "dataset_streaming": [False],
}
IGNORED_KEYS = """
    env dtype torch_dtype bnb_4bit_* use_bnb_nested_quant pad_token padding_free shuffle_dataset
    truncation_mode dataset_test_split ignore_bias_buffers
"""
IGNORED_MODEL_ARGUMENTS = """
    dtype torch_dtype attn_implementation device_map use_cache low_cpu_mem_usage cache_dir token
    trust_remote_code
"""


def read_trl_config(config: ConfigSection) -> TrainingPlan:
    has_warmup_ratio = bool(config.values.get("warmup_ratio"))
    recipe = arguments.read_training_arguments(config, learning_rate=2e-5)
    if has_warmup_ratio and recipe["warmup"] and "recipe.warmup" not in config.explicit_keys:
        consequence = "mapsim follows it, but current TRL ignores it. Rename it to warmup_steps"
        config.add_note("warmup_ratio", consequence)
    model_name = config.read("model_name_or_path", str)
    model_revision = _read_model_revision(config)
    if (lora_values := config.read(LORA_CONFIG_KEY, dict[str, Any])) is not None:
        lora_config = config.make_child(lora_values, "LoraConfig")
        model_name = lora_config.read("base_model_name_or_path", str, model_name)
        model_revision = lora_config.read("revision", str, model_revision)
        recipe |= read_lora_config(lora_config)
    else:
        recipe |= _read_adapter(config)
    recipe["loss"] = _read_loss(config)

    max_length_key = "max_seq_length" if "max_seq_length" in config.values else "max_length"
    default_length = None if max_length_key in config.values else 1024  # Null disables the limit.
    max_length = config.read(max_length_key, PositiveInt, default_length)
    is_packed = config.read("packing", bool, False)
    if is_packed and not max_length:
        config.reject("packing", f"needs a {max_length_key}")
    plan = TrainingPlan(
        model_name,
        model_revision,
        recipe,
        arguments.read_batching(config, max_length, is_packed),
        _read_data(config, recipe["seed"]),
        max_length_key,
        uses_default_targets=recipe["target_modules"] is None,
    )
    config.note_if_set(["load_in_4bit", "load_in_8bit"], arguments.QUANTIZATION_NOTE)
    config.note_if_set(["eos_token"], "mapsim keeps the tokenizer's own")
    config.require_values(SUPPORTED_VALUES)
    config.ignore(arguments.IGNORED_KEYS + IGNORED_KEYS)
    return plan


def _read_model_revision(config: ConfigSection) -> str | None:
    key = "model_init_kwargs"
    model_arguments = config.make_child(config.read(key, dict[str, Any], {}), key)
    revision = config.read("model_revision", str, model_arguments.read("revision", str))
    model_arguments.note_if_set(["quantization_config"], arguments.QUANTIZATION_NOTE)
    model_arguments.ignore(IGNORED_MODEL_ARGUMENTS)
    model_arguments.reject_unread_keys()
    return revision


def _read_adapter(config: ConfigSection) -> dict[str, Any]:
    if not config.read("use_peft", bool, False):
        config.reject("use_peft", f"is not true, nor is there a LoraConfig, {FULL_FINETUNE_CAUSE}")
    return {
        "rank": config.read("lora_r", PositiveInt, 16),
        "alpha": config.read("lora_alpha", PositiveFloat, 32),
        "dropout": config.read("lora_dropout", Dropout, 0.05),
        "rank_stabilized": config.read("use_rslora", bool, False),
        "target_modules": read_target_modules(config, "lora_target_modules"),
    }


def _read_loss(config: ConfigSection) -> str:
    trains_prompts = config.read("completion_only_loss", bool) is False
    is_assistant_only = config.read("assistant_only_loss", bool, False)
    if trains_prompts and "recipe.loss" not in config.explicit_keys:
        consequence = (
            "mapsim does not train an assistant's turn inside a row's prompt"
            if is_assistant_only
            else "mapsim applies the chat template to a prompt and a completion that are strings"
        )
        config.add_note("completion_only_loss to false", f"unlike TRL, {consequence}")
    return "assistant" if is_assistant_only else "all" if trains_prompts else "trl"


def _read_data(config: ConfigSection, seed: int) -> DataPlan:
    convert = partial(_convert_row, text_field=config.read("dataset_text_field", str, "text"))
    split = config.read("dataset_train_split", str, "train")
    name, subset = config.read("dataset_name", str), config.read("dataset_config", str)
    validation_size = config.read("test_split_size", NonNegativeFloat, 0)
    entries = [
        _read_dataset(config.make_child(values, f"datasets[{index}]"), convert)
        for index, values in enumerate(config.read("datasets", list[dict[str, Any]], []))
    ]
    if entries and split != "train":
        config.reject("dataset_train_split", "must be 'train' beside datasets", "train")
    if not entries:  # TRL holds out rows only from a mixture.
        entries = [DatasetEntry(DatasetLocation(name, subset, split), convert)] if name else []
        validation_size = 0
    return DataPlan(entries, validation_size, seed, convert_explicit_row=convert)


def _read_dataset(dataset: ConfigSection, convert: Callable[..., dict[str, Any]]) -> DatasetEntry:
    location = DatasetLocation(
        dataset.read_required("path", str, "train"),
        dataset.read("name", str),
        dataset.read("split", str, "train"),
        dataset.read("data_files", DataFiles),
        dataset.read("data_dir", str),
    )
    entry = DatasetEntry(location, partial(convert, columns=dataset.read("columns", list[str])))
    dataset.reject_unread_keys("train")
    return entry


def _convert_row(
    fields: Mapping[str, Any], text_field: str, columns: list[str] | None = None
) -> dict[str, Any]:
    """Keep the selected `columns`, and rename `text_field` to `text`."""
    selected = {key: value for key, value in fields.items() if columns is None or key in columns}
    is_conversational = not selected.keys().isdisjoint(["messages", "conversations", "prompt"])
    if text_field in selected and not is_conversational:
        return {"text": selected[text_field]}
    return selected
