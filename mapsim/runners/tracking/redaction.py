"""Redact what is sent to W&B. Only numbers, booleans and allowlisted strings pass."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

ALLOWED_SETTING_KEYS = {
    *("study", "stage", "experiment", "launcher", "dose", "dose.name", "panel", "model"),
    *("model.name", "model.revision", "model.precision", "engine", "engine.name", "engine.device"),
    *(
        "recipe",
        "recipe.schedule",
        "recipe.loss",
        "recipe.target_modules",
        "inference",
        "inference.name",
    ),
    *("predictor", "compare", "covariates", "covariates.columns", "baselines", "outcome"),
    *("statistic", "layer", "reference", "response", "joint", "variant", "profile", "decompose"),
}
"""The keys and groups whose string values are choices, column names or Hub model names."""
ALLOWED_RESULT_KEYS = {
    *("stage", "finding", "verdict", "status", "stop", "predictor", "outcome", "statistic", "dose"),
    *("response", "precision", "joint", "source", "variant", "profile", "inference"),
    *("protocol_hash", "cells_hash"),
}
"""The last components of the results.json keys whose string values are safe to send."""
ALLOWED_RESULT_PREFIXES = ("versions.", "limits.behavior", "limits.context", "limits.limit")
"""The prefixes of other dotted keys whose string values are safe to send."""
NAME_PATTERN = re.compile(r"\w[\w.:+-]{0,63}")
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
LITERAL_PATTERN = re.compile(r"\[?(true|false|null|[-+\d.e, ]*)\]?", re.IGNORECASE)
FREE_TEXT_KEYS = ("marker", "pattern", "rubric", "panel.suffix")
_REDACTED: Any = object()


def redact_config(config: Mapping[str, Any]) -> dict[str, Any]:
    return _redact_value(config, "", is_allowed_setting)


def redact_results(results: Mapping[str, Any]) -> dict[str, Any]:
    def is_allowed(key: str, text: str) -> bool:
        is_allowlisted = key.rpartition(".")[2] in ALLOWED_RESULT_KEYS or key.startswith(
            ALLOWED_RESULT_PREFIXES
        )
        return is_allowlisted and bool(NAME_PATTERN.fullmatch(text))

    return _redact_value({k: v for k, v in results.items() if k != "renamed"}, "", is_allowed)


def is_allowed_setting(key: str, text: str) -> bool:
    if key == "model.name":  # A relative path can have the form of a Hub name.
        return bool(HUB_NAME_PATTERN.fullmatch(text)) and not Path(text).exists()
    return key in ALLOWED_SETTING_KEYS and bool(NAME_PATTERN.fullmatch(text))


def is_allowed_override(key: str, value: str) -> bool:
    """Return whether an override may be sent, given its unparsed command-line `value`."""
    if key not in FREE_TEXT_KEYS and LITERAL_PATTERN.fullmatch(value):
        return not Path(value or "-").exists()
    return all(is_allowed_setting(key, part.strip("'\"")) for part in value.strip("[]").split(","))


def _redact_value(value: Any, key: str, is_allowed: Any) -> Any:
    """Return `value` without disallowed strings, or `_REDACTED` if it must be omitted entirely.

    Args:
        value: A JSON-like value.
        key: Its dotted key, which is empty at the root.
        is_allowed: Takes a dotted key and a string value.
    """
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str):
        return value if is_allowed(key, value) else _REDACTED
    if isinstance(value, list):
        items = [_redact_value(item, key, is_allowed) for item in value]
        return _REDACTED if any(item is _REDACTED for item in items) else items
    if not isinstance(value, Mapping):
        return _REDACTED
    # A mapping key may be a context's name, but not a path or free text.
    redacted_items = {
        name: _redact_value(item, f"{key}.{name}" if key else name, is_allowed)
        for name, item in value.items()
        if re.fullmatch(r"[\w .:+-]{1,64}", name)
    }
    return {name: item for name, item in redacted_items.items() if item is not _REDACTED}
