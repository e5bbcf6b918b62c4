"""Apply `trainer_config=` to a validated job, before the stage and its W&B run start."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mapsim.finetune.settings import TrainingSettings
from mapsim.finetune.trainer_config.resolution import apply_trainer_config
from mapsim.store import Store
from mapsim.store.dry_store import DryRunStore

log = logging.getLogger("mapsim.job")


def resolve_job_settings(
    settings: TrainingSettings, overrides: Mapping[str, str], store: Store, is_dry_run: bool
) -> tuple[TrainingSettings, dict[str, Any], list[str]]:
    """Return the resolved settings, the config keys that have changed, and notes for the report.

    Args:
        settings: Settings whose `trainer_config` is set.
        overrides: The job's overrides by key, which take precedence over the trainer's config.
        store: The job's store.
        is_dry_run: Whether the store must not be written.
    """
    # `model=null` selects no group, whereas `recipe.max_steps=null` is a value.
    explicit_keys = [key for key, value in overrides.items() if value != "null" or "." in key]
    with TemporaryDirectory() as scratch_directory:
        if is_dry_run:
            model_cache = store.model_cache
            store = DryRunStore(store.folder, Path(scratch_directory), store.verify)
            store.model_cache = model_cache
        resolved, notes = apply_trainer_config(settings, store, explicit_keys)
    config = {key: asdict(getattr(resolved, key)) for key in ("model", "recipe", "panel")}
    recipe_overrides = [
        f"recipe.{name}={_format_value(value)}" for name, value in config["recipe"].items()
    ]
    log.info(
        "trainer_config= gives model.name=%s %s", resolved.model.name, " ".join(recipe_overrides)
    )
    return resolved, config, notes


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{','.join(value)}]"
    return "null" if value is None else str(value).lower()
