"""Detect which trainer a config is for, and read it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from .axolotl_reader import read_axolotl_config
from .llama_factory_reader import read_llama_factory_config
from .section import ConfigSection, require_no_url
from .sources import load_config_values
from .training_plan import TrainingPlan
from .trl_reader import read_trl_config

READERS: dict[str, Callable[[ConfigSection], TrainingPlan]] = {
    "TRL": read_trl_config,
    "axolotl": read_axolotl_config,
    "LLaMA-Factory": read_llama_factory_config,
}
DISTINCTIVE_KEYS = {
    "axolotl": {"base_model", "adapter", "micro_batch_size", "sequence_len"},
    "LLaMA-Factory": {"stage", "finetuning_type", "template", "dataset", "cutoff_len", "lora_rank"},
}


def read_trainer_config(
    source: object, explicit_keys: Collection[str] = ()
) -> tuple[TrainingPlan, ConfigSection]:
    """Return the config's plan, and its section, which has the source's name and the notes.

    Args:
        source: The value of `trainer_config=`.
        explicit_keys: The dotted mapsim keys that the user has set.

    Raises:
        MapsimError: If any setting is invalid or unsupported. The message lists them all.
    """
    values, source_name = load_config_values(source)
    trainer_name = detect_trainer(values)
    config = ConfigSection(values, source_name, explicit_keys)
    plan = READERS[trainer_name](config)
    config.reject_unread_keys()
    require_no_url(plan.model_name, f"{source_name}: the model")
    if not plan.model_name and "model" not in explicit_keys:
        config.reject("The model", "is not named", "model.name")
    if not plan.data.entries and not config.problems:
        config.reject("The data set", "is not named", "train")
    config.raise_for_problems(trainer_name)
    return plan, config


def detect_trainer(values: Mapping[str, Any]) -> str:
    """Return the key of `READERS` for a config. One without a distinctive key is TRL's."""
    return next((name for name, keys in DISTINCTIVE_KEYS.items() if keys & values.keys()), "TRL")
