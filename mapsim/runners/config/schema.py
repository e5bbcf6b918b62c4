"""Hydra schemas. A study has one config, from which each stage takes its own settings."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import Field, field, fields, is_dataclass, make_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import MISSING, DictConfig, OmegaConf

from .settings import JobSettings, PruneStage, SummaryStage
from .studies import STUDIES

# conf/ is inside the package in a wheel, and next to it in a checkout.
CONFIG_DIRECTORY = next(
    path / "conf" for path in Path(__file__).absolute().parents if (path / "conf").is_dir()
)
SCALAR_TYPES = (bool, int, float, str)


def register_schemas() -> None:
    store = ConfigStore.instance()
    for study in STUDIES:
        if f"{study}_schema.yaml" not in store.list(""):
            store.store(f"{study}_schema", build_schema(study))


@cache
def build_schema(study: str) -> type:
    """Return a dataclass with the fields of `JobSettings` and of all the study's stages."""
    settings_classes: list[Any] = [
        JobSettings,
        *STUDIES[study].stages.values(),
        SummaryStage,
        PruneStage,
    ]
    fields_by_key = defaultdict(list)
    for settings_class in settings_classes:
        for settings_field in fields(settings_class):
            fields_by_key[settings_field.name].append(settings_field)
    keys = {key: _merge_fields(settings_fields) for key, settings_fields in fields_by_key.items()}
    keys |= {"study": (str, study), "stage": (str, STUDIES[study].default_stage)}
    schema_class = make_dataclass(
        f"{study}_schema", [(key, *type_and_default) for key, type_and_default in keys.items()]
    )
    # Launchers pickle the config, and with it this class by name, which `__getattr__` resolves.
    schema_class.__module__ = __name__
    return schema_class


def __getattr__(name: str) -> type:
    if (study := name.removesuffix("_schema")) not in STUDIES:
        raise AttributeError(name)
    return build_schema(study)


def get_input_keys(study: str) -> list[str]:
    """Return the keys that Hydra does not type-check, whose values may be in-memory data."""
    return [
        settings_field.name
        for settings_field in fields(build_schema(study))
        if settings_field.type is Any
    ]


def instantiate_settings[T](
    settings_class: type[T], config: DictConfig, in_memory_inputs: Mapping[str, Any] | None = None
) -> T:
    """Instantiate `settings_class` from `config`. Values in `in_memory_inputs` take precedence."""
    values, in_memory_inputs = {}, in_memory_inputs or {}
    for key in (settings_field.name for settings_field in fields(settings_class)):  # type: ignore[arg-type]
        if key in in_memory_inputs:
            values[key] = in_memory_inputs[key]
        elif key in config:  # False for a MISSING value, so the stage's default applies.
            value = config[key]
            values[key] = OmegaConf.to_object(value) if OmegaConf.is_config(value) else value
    return settings_class(**values)


def _merge_fields(settings_fields: list[Field]) -> tuple[Any, Any]:
    """Return the type and default of a key, given its field in each stage that declares it.

    The type is `Any` if the stages' types differ, and the default is MISSING if their defaults do.
    """
    first = settings_fields[0]
    has_common_type = all(
        settings_field.type == first.type for settings_field in settings_fields
    ) and _is_omegaconf_type(first.type)
    annotation = first.type if has_common_type else Any
    if any(
        _get_default(settings_field) != _get_default(first) for settings_field in settings_fields
    ):
        return annotation, MISSING
    return annotation, field(default_factory=lambda: _get_default(first))


def _get_default(settings_field: Field) -> Any:
    return (
        settings_field.default_factory()
        if callable(settings_field.default_factory)
        else settings_field.default
    )


def _is_omegaconf_type(annotation: Any) -> bool:
    """Return whether OmegaConf supports a type: not unions of lists, DataFrames or callables."""
    member_types = [
        member_type for member_type in get_args(annotation) if member_type is not NoneType
    ]
    if get_origin(annotation) is UnionType:
        return (
            _is_omegaconf_type(member_types[0])
            if len(member_types) == 1
            else all(member in SCALAR_TYPES for member in member_types)
        )
    if get_origin(annotation) is list:
        return member_types[0] in SCALAR_TYPES
    return annotation in SCALAR_TYPES or is_dataclass(annotation)


def get_config_groups(study: str) -> dict[str, list[str]]:
    """Return the choices of each of the study's config groups, with the default first."""
    study_path = CONFIG_DIRECTORY / "study" / f"{study}.yaml"
    defaults = yaml.safe_load(study_path.read_bytes())["defaults"]
    choices_by_group = {}
    for group, default in (
        pair for entry in defaults if isinstance(entry, dict) for pair in entry.items()
    ):
        names = sorted(path.stem for path in (CONFIG_DIRECTORY / group.strip("/")).glob("*.yaml"))
        choices_by_group[group.strip("/")] = list(dict.fromkeys([default or "null", *names]))
    return choices_by_group
