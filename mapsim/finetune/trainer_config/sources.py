"""Load the values of `trainer_config=` from a file, a mapping, or TRL's and PEFT's dataclasses."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from mapsim.errors import MapsimError, require
from mapsim.files.json import read_json
from mapsim.files.text import MEGABYTE, read_text

PICKLE_SUFFIXES = (".bin", ".pkl", ".pickle", ".pt", ".pth")
TRL_CLASS_NAMES = {"SFTConfig", "ModelConfig", "ScriptArguments", "DatasetMixtureConfig"}
LORA_CONFIG_KEY = "peft_config"
"""The key under which the fields of a `LoraConfig` are nested."""


def load_config_values(source: object) -> tuple[dict[str, Any], str]:
    """Return the config's values by key, and the source's name for error messages."""
    if isinstance(source, str | PathLike):
        return _read_file(Path(source).expanduser()), str(source)
    if isinstance(source, Mapping):
        return dict(source), "trainer_config="
    configs = list(source) if isinstance(source, tuple | list) else [source]
    return _read_dataclasses(configs), " and ".join(type(config).__name__ for config in configs)


def _read_file(path: Path) -> dict[str, Any]:
    require(
        path.suffix.lower() not in PICKLE_SUFFIXES,
        f"{path} is a pickle, which mapsim does not load. Set trainer_config= to a YAML file, or "
        "pass (sft_config, lora_config) in Python.",
    )
    try:
        # Unlike `read_yaml`, the trainers accept any trailing comment and repeated keys.
        is_json = path.suffix.lower() == ".json"
        values = read_json(path, MEGABYTE) if is_json else yaml.safe_load(read_text(path, MEGABYTE))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # PyYAML's message quotes the line, which may hold a token.
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        cause = (
            "has a tag such as !!python/object, which mapsim does not load"
            if isinstance(error, yaml.constructor.ConstructorError) and "tag" in str(error.problem)
            else "is not valid YAML. Check its quotes, and look for tabs and non-breaking spaces"
        )
        raise MapsimError(f"{path}{location} {cause}.") from None
    require(isinstance(values, dict), f"{path} must hold a mapping of a trainer's settings.")
    return values


def _read_dataclasses(configs: list[Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    found_names: list[str] = []
    for config in configs:
        class_names = {base.__name__ for base in type(config).__mro__}
        if type(config).__name__ == "LoraConfig":  # Its subclasses are other methods.
            values[LORA_CONFIG_KEY] = _get_changed_fields(config)
        else:
            require(
                class_names & TRL_CLASS_NAMES,
                "trainer_config= takes one file, or (sft_config, lora_config) with TRL's SFTConfig "
                f"and PEFT's LoraConfig, got {type(config).__name__}.",
            )
            values |= _get_changed_fields(config)
        if "SFTConfig" in class_names:
            # Unlike a file, the object knows the number of devices.
            values["per_device_train_batch_size"] = config.train_batch_size * config.world_size
        found_names += class_names
    require("SFTConfig" in found_names, "trainer_config= must include an SFTConfig.")
    return values


def _get_changed_fields(config: Any) -> dict[str, Any]:
    """Return the fields that differ from their defaults, so that new fields are not rejected."""
    values = {}
    for config_field in fields(config):
        value, factory = getattr(config, config_field.name, None), config_field.default_factory
        default = config_field.default if factory is MISSING else factory()
        if config_field.init and value != default:
            values[config_field.name] = _convert_to_plain_value(value)
    return values


def _convert_to_plain_value(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, set):
        return sorted(value)
    if isinstance(value, list):
        return list(map(_convert_to_plain_value, value))
    return _get_changed_fields(value) if is_dataclass(value) else value
