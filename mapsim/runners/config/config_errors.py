"""Format Hydra's errors, without its search path or its advice to append an unknown key."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any

from hydra.errors import MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from mapsim.errors import MapsimError

from .overrides import parse_choices, parse_overrides
from .schema import build_schema, get_config_groups
from .studies import STUDIES


def format_config_error(error: Exception, study: str, overrides: list[str]) -> str:
    """Return a short message for an error raised while composing `overrides` for `study`."""
    if isinstance(error, MapsimError):
        return str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, choice = str(error.missing_cfg_file).partition("/")
        hint = " For any other model, write model.name=NAME." if group == "model" else ""
        return f"Unknown {group} '{choice}'. Choose one of: {', '.join(error.options)}.{hint}"
    if group_match := re.match(r"Could not override '(\w+)'. No match in the defaults", str(error)):
        if group_match[1] == "model":
            return "This study has no group 'model'. Write model.name=NAME."
        return (
            _format_unknown_key(group_match[1], study, overrides)
            or f"This study has no group '{group_match[1]}'."
        )
    if (key_match := re.match(r"Could not override '([\w.]+)'", str(error))) and (
        message := _format_unknown_key(key_match[1], study, overrides)
    ):
        return message
    cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else None
    lines = [str(part).strip().split("\n")[0].rstrip(".") for part in (error, cause) if part]
    return ". ".join([*lines, "See --help for the settings."])


def _format_unknown_key(key: str, study: str, overrides: list[str]) -> str | None:
    """Return a message with the closest valid key, or None if `key` is valid for `study`."""
    if study not in STUDIES or key in (
        valid_keys := [*_iter_dotted_keys(build_schema(study)), *get_config_groups(study)]
    ):
        return None
    stage = (
        parse_choices(parse_overrides(overrides).get("stage", "")) or [STUDIES[study].default_stage]
    )[0]
    hint = f"See study={study} stage={stage} --help."
    if other_studies := [name for name in STUDIES if key in _iter_dotted_keys(build_schema(name))]:
        return f"stage={stage} does not read {key}=, a key of study={other_studies[0]}. {hint}"
    nested_matches = [name for name in valid_keys if name.endswith(f".{key}")]
    closest_keys = nested_matches or get_close_matches(key, valid_keys, n=1)
    suggestion = f" Did you mean '{closest_keys[0]}'?" if closest_keys else ""
    return f"Unknown key '{key}'.{suggestion} {hint}"


def _iter_dotted_keys(settings_class: Any, prefix: str = "") -> Iterator[str]:
    for settings_field in fields(settings_class):
        yield prefix + settings_field.name
        if is_dataclass(settings_field.type):
            yield from _iter_dotted_keys(settings_field.type, f"{prefix}{settings_field.name}.")
