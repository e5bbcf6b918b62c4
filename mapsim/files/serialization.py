"""Convert results to JSON-compatible values, and flatten them for W&B."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def to_json_compatible(value: Any) -> Any:
    """Convert `value` recursively to strict JSON types.

    NaN and infinity become None. Dataclass fields with `repr=False` are omitted.
    """
    if is_dataclass(value):
        return {
            item.name: to_json_compatible(getattr(value, item.name))
            for item in fields(value)
            if item.repr
        }
    if isinstance(value, dict):
        return {str(key): to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_compatible(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flatten_results(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, leaf). A `ci` pair also yields its bounds, since W&B cannot plot lists."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from flatten_results(item, f"{prefix}.{key}" if prefix else key)
        return
    yield prefix, value
    if prefix.rpartition(".")[2] == "ci" and value:
        yield from zip([f"{prefix}_low", f"{prefix}_high"], value, strict=True)
