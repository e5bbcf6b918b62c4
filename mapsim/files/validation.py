"""Validate JSON or YAML values with pydantic, with errors that name the location.

Deposon ledgers quote these errors, so their wording must not change. Importing pydantic takes 0.1
s, so only modules that read files import this one.
"""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from mapsim.errors import MapsimError

_TYPE_DESCRIPTIONS = {  # By the first word of pydantic's error type.
    "model": "an object, {...}",
    "dict": "an object, {...}",
    "list": "a list, [...]",
    "tuple": "a list, [...]",
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
}


def validate_schema[T](value: object, schema: type[T], location: str) -> T:
    """Validate `value`, and return it as an instance of `schema`.

    Args:
        value: Parsed JSON or YAML.
        schema: Any type that pydantic supports, such as a `StrictModel` or a list of them.
        location: The prefix of error messages, such as "train.jsonl, line 3". It also precedes the
            text of a ValueError from a custom validator.
    """
    try:
        return _get_type_adapter(schema).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        raise MapsimError(_format_validation_error(error.errors(), value, location)) from None


def _lowercase_keys(value: object) -> object:
    if not isinstance(value, Mapping):
        return value
    normalized = {str(key).strip().lower(): item for key, item in value.items()}
    if len(normalized) < len(value):
        raise ValueError("two keys differ only in case or spaces")
    return normalized


LowercaseKeyDict = Annotated[dict[str, Any], BeforeValidator(_lowercase_keys)]
"""Any mapping, with its keys stripped and in lower case."""


class StrictModel(BaseModel):
    """A pydantic model whose keys are case-insensitive, and which treats null as absent.

    Unknown keys are rejected, unless the subclass is declared with `extra="ignore"`, or with
    `extra="allow"`, which keeps them in `model_extra`. `AliasChoices` declares a key's aliases.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, value: object) -> object:
        normalized = _lowercase_keys(value)
        if not isinstance(normalized, dict):
            return normalized
        non_null_fields = {key: item for key, item in normalized.items() if item is not None}
        known_keys = []
        for name, field in cls.model_fields.items():
            alias = field.validation_alias or name
            aliases = [
                str(choice)
                for choice in (alias.choices if isinstance(alias, AliasChoices) else [alias])
            ]
            if len(present_aliases := [key for key in aliases if key in non_null_fields]) > 1:
                raise ValueError(
                    f"'{present_aliases[0]}' and '{present_aliases[1]}' mean the same. Keep one"
                )
            known_keys += aliases
        unknown_keys = [key for key in non_null_fields if key not in known_keys]
        if unknown_keys and cls.model_config["extra"] == "forbid":
            raise ValueError(f"unknown key '{unknown_keys[0]:.60}'. Use: {', '.join(known_keys)}")
        return non_null_fields


@cache
def _get_type_adapter(schema: Any) -> TypeAdapter:
    return TypeAdapter(schema)


def _format_validation_error(errors: list[ErrorDetails], value: object, location: str) -> str:
    """Format the first error. A union fails once per member, and the deepest failure is used."""
    paths = [_get_error_path(error, value) for error in errors]
    nested_indices = [
        index for index, path in enumerate(paths) if path[: len(paths[0])] == paths[0]
    ]
    path = max((paths[index] for index in nested_indices), key=len)
    deepest_errors = [errors[index] for index in nested_indices if paths[index] == path]
    error = next(
        (candidate for candidate in deepest_errors if not _describe_expected_type(candidate)),
        deepest_errors[0],
    )
    location, invalid_value = ", ".join([location, *path]), error["input"]
    if error["type"] == "missing" and isinstance(invalid_value, Mapping):
        keys = ", ".join(map(str, invalid_value)) or "nothing"
        return f"{location} has no '{error['loc'][-1]}'. It has: {keys:.200}."
    if error["type"] == "missing":
        return f"{location}: {invalid_value!r:.60} has too few items."
    if error["type"] == "value_error":
        return f"{location}: {str(error['ctx']['error']).removesuffix('.')}."
    if error["type"].endswith("too_short") and not invalid_value:
        return f"{location} is empty."
    if _describe_expected_type(error):
        expected = " or ".join(dict.fromkeys(map(_describe_expected_type, deepest_errors)))
        return f"{location}: expected {expected}, not {invalid_value!r:.60}."
    cause = error["msg"].replace("Input should be", "expected").replace(" after validation", "")
    value_suffix = "" if error["type"].startswith("too_") else f", not {invalid_value!r:.60}"
    return f"{location}: {cause[0].lower()}{cause[1:]}{value_suffix}."


def _describe_expected_type(error: ErrorDetails) -> str:
    """Return the expected type for a type error, or "" for any other error."""
    type_name, _, error_kind = error["type"].partition("_")
    is_type_error = error_kind in ("type", "parsing", "from_float", "number")
    return _TYPE_DESCRIPTIONS.get(type_name, "") if is_type_error else ""


def _get_error_path(error: ErrorDetails, value: Any) -> list[str]:
    """Return the keys and items that lead to the error, without pydantic's union member names."""
    path = []
    for step in error["loc"][:-1] if error["type"] == "missing" else error["loc"]:
        if isinstance(value, Mapping):
            keys = [key for key in value if step in (key, str(key).strip().lower())]
            if keys:
                path.append(f"{keys[0]!s:.60}")
                value = value[keys[0]]
        elif isinstance(value, list | tuple) and isinstance(step, int) and step < len(value):
            path.append(f"item {step + 1}")
            value = value[step]
    return path
