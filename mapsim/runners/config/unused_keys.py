"""Detect overrides that the selected stage does not read, which would silently have no effect."""

from collections.abc import Collection, Mapping

import yaml

from mapsim.errors import MapsimError
from mapsim.stage import StageSettings, get_field_names

from .schema import CONFIG_DIRECTORY
from .settings import JobSettings
from .studies import SHARED_STAGES, StudySpec

COMMON_KEYS = (*get_field_names(JobSettings), "launcher", "hydra")
PRUNE_HINT = "Select entries with prune.kinds, prune.models and prune.older_than_days."


def validate_overrides(
    study: StudySpec,
    stage: str,
    settings: StageSettings,
    overrides: Mapping[str, str],
    swept_values: Mapping[str, list[str]],
) -> list[str]:
    """Reject overrides that the stage does not read, or warn where they are tolerated.

    Args:
        study: The job's study.
        stage: The stage's name.
        settings: The stage's settings.
        overrides: The job's overrides, by key.
        swept_values: The values of each key that varies among the jobs of the sweep.

    Returns:
        A warning that lists the ignored overrides, or an empty list if there are none.

    Raises:
        MapsimError: If an override is neither read nor tolerated.
    """
    ignored_overrides, unused_key_reasons, deferred_keys = (
        [],
        settings.get_unused_keys(),
        settings.get_deferred_keys(),
    )
    for key, value in overrides.items():
        keys = _get_preset_keys(value) if key == "experiment" else [key]
        reason = next(
            (
                reason
                for name, reason in unused_key_reasons.items()
                if all(_matches_any(k, [name]) for k in keys)
            ),
            "",
        )
        active_keys = [k for k in keys if not _matches_any(k, deferred_keys)]
        if not reason and any(
            _matches_any(k, COMMON_KEYS) or is_key_read(type(settings), k) for k in active_keys
        ):
            continue
        reading_stages = [
            name
            for name, settings_class in study.all_stages.items()
            if any(is_key_read(settings_class, k) for k in keys)
        ]
        if reason:  # Another job of the sweep may read it.
            is_tolerated = stage not in SHARED_STAGES and bool(
                swept_values.keys() - {key, "worker"}
            )
        else:
            is_tolerated = _matches_any(key, settings.ignored_keys) or any(
                name in reading_stages for name in swept_values.get("stage", [])
            )
        # engine.* does not affect results, and scripts pass it to every job.
        if not (is_tolerated or (_matches_any(key, ["engine"]) and stage != "prune")):
            alternatives = " or ".join(name for name in reading_stages if name != "fetch")
            hint = reason or (
                f"Use stage={alternatives}." if alternatives else "Remove the override."
            )
            if stage == "prune":
                hint = f"Nothing was removed. {reason or PRUNE_HINT}"
            raise MapsimError(f"stage={stage} does not read {key}=. {hint}")
        ignored_overrides.append(f"{key}=")
    return (
        [f"stage={stage} did not read {', '.join(ignored_overrides)}."] if ignored_overrides else []
    )


def is_key_read(settings_class: type[StageSettings], key: str) -> bool:
    """Return whether a stage with this settings class reads the dotted `key`."""
    return _matches_any(key, get_field_names(settings_class)) and not _matches_any(
        key, settings_class.unused_keys
    )


def _matches_any(key: str, names: Collection[str]) -> bool:
    """Return whether `key` equals, or is nested under, one of `names`. `*` matches any key."""
    return any(name in (key, "*") or key.startswith((f"{name}.", f"{name}/")) for name in names)


def _get_preset_keys(experiment: str) -> list[str]:
    """Return the keys and groups that an experiment preset overrides."""
    path = CONFIG_DIRECTORY / "experiment" / f"{experiment}.yaml"
    if not path.is_file():  # null, or a preset from the user's config directory.
        return ["stage"]
    preset = yaml.safe_load(path.read_bytes())
    groups = [name for choice in preset.pop("defaults", []) for name in choice]
    return [*preset, *(name.removeprefix("override /") for name in groups)]
