"""Short, unique display names for W&B runs."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from .redaction import is_allowed_override

MAX_OVERRIDES_LENGTH = 48
"""The maximum number of characters that the overrides may take up in a name."""
EXCLUDED_KEYS = ("study", "stage", "store", "tracker", "launcher", "hydra")


@dataclass(frozen=True)
class RunName:
    text: str
    is_custom: bool = False
    """Whether the user set the full name with tracker.name, so that no run id is appended."""

    def format_with_id(self, run_id: str) -> str:
        """Return the display name. A suffix of `run_id` distinguishes runs with the same text."""
        text = re.sub(r"[/\\#?%:]", "-", self.text)  # W&B rejects these characters.
        return text if self.is_custom else f"{text} {run_id[-4:]}"


def make_run_name(stage: str, overrides: Mapping[str, str], custom_name: str | None) -> RunName:
    """Return a name such as `battery dose=lowdose layer=5`, without paths or free text."""
    return (
        RunName(custom_name, is_custom=True)
        if custom_name
        else RunName(_join_labels(stage, _format_overrides(overrides)))
    )


def make_sweep_run_name(
    stage: str,
    overrides: Mapping[str, str],
    custom_name: str | None,
    swept_keys: Collection[str],
    directory_name: str,
) -> RunName:
    """Return a name that shows the swept overrides, and the job's index if any is omitted.

    Args:
        stage: The stage's name.
        overrides: The job's overrides, by key.
        custom_name: The value of tracker.name, which replaces the stage's name.
        swept_keys: The keys whose values differ among the jobs of the sweep.
        directory_name: The name of the job's directory, which by default is its index.
    """
    swept_overrides = {
        key: value
        for key, value in overrides.items()
        if key in swept_keys and _is_included_key(key)
    }
    labels = _format_overrides(swept_overrides)
    is_complete = (
        len(labels) == len(swept_overrides) and len(" ".join(labels)) <= MAX_OVERRIDES_LENGTH
    )
    index_labels = (
        [f"job={directory_name}"] if directory_name.isdecimal() and not is_complete else []
    )
    return RunName(_join_labels(custom_name or stage, [*index_labels, *labels]))


def _format_overrides(overrides: Mapping[str, str]) -> list[str]:
    """Format the safe overrides as KEY=VALUE, top-level keys first, since the last may not fit."""
    return [
        f"{key}={value.strip(chr(39))}"
        for key, value in sorted(overrides.items(), key=lambda pair: "." in pair[0])
        if _is_included_key(key) and is_allowed_override(key, value)
    ]


def _is_included_key(key: str) -> bool:
    return key.partition(".")[0] not in EXCLUDED_KEYS


def _join_labels(prefix: str, labels: Iterable[str]) -> str:
    """Join `prefix` and the labels that fit. None is truncated: a partial value would mislead."""
    included_labels: list[str] = []
    for label in labels:
        if len(" ".join([*included_labels, label])) <= MAX_OVERRIDES_LENGTH:
            included_labels.append(label)
    return " ".join([prefix, *included_labels])
