"""The base class of stage settings, which declares a stage's properties to the runner."""

from collections.abc import Collection
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

Input = Any
"""A file path or, from Python, in-memory data: rows, a DataFrame, a mapping or a function."""


def expand_user_path(source: Input) -> Input:
    """Expand `~` in a path. In-memory data are returned unchanged."""
    return Path(source).expanduser() if isinstance(source, str | PathLike) else source


class StageSettings:
    """The base of every stage's settings dataclass, which must not import torch or pandas.

    The docstrings of the dataclass and of its fields are the stage's `--help` text.
    """

    needs_gpu: ClassVar[bool] = True
    """Whether a cluster job requests a GPU."""
    has_dry_run: ClassVar[bool] = True
    """Whether all expensive work is in cache entries that provide a cost estimate."""
    unused_keys: ClassVar[Collection[str]] = ()
    """Inherited keys that the stage never reads. Nested keys are in dotted form."""
    ignored_keys: ClassVar[Collection[str]] = ()
    """Unused keys whose override causes a warning instead of an error. `*` matches all keys."""

    def get_unused_keys(self) -> dict[str, str]:
        """Return the keys that have no effect with the current values, each with the reason."""
        return {}

    def get_deferred_keys(self) -> Collection[str]:
        """Return the `ignored_keys` that have no effect here, but that a later stage may read."""
        return ()


def get_field_names(settings: Any, *excluded_names: str, prefix: str = "") -> list[str]:
    """Return a dataclass's field names, except `excluded_names`, each with `prefix` prepended."""
    return [prefix + field.name for field in fields(settings) if field.name not in excluded_names]
