"""Fill in a stage's settings from its `trainer_config`."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from mapsim.errors import prefix_errors, require
from mapsim.files.records import Row
from mapsim.finetune.settings import ContainSettings, FinetuneRecipe, TrainingSettings
from mapsim.lm.handle import ModelHandle
from mapsim.measure.rows import load_training_rows
from mapsim.store import Store

from .data_plan import LoadedRows, load_explicit_rows, load_planned_rows
from .lora_arguments import get_default_target_modules
from .reader import read_trainer_config
from .section import ConfigSection
from .training_plan import TrainingPlan

NO_LENGTH_LIMIT = 10**9
EPOCH_DECIMALS = 6
FLOAT_RECIPE_KEYS = ("alpha", "learning_rate", "warmup", "clip", "dropout", "weight_decay")


def apply_trainer_config[Settings: TrainingSettings](
    settings: Settings, store: Store, explicit_keys: Collection[str] = ()
) -> tuple[Settings, list[str]]:
    """Return `settings` with the config's model, rows and recipe, and notes on approximations.

    The rows are tokenized, since their lengths decide the number of steps. No weights load.

    Args:
        settings: Settings whose `trainer_config` is set. In the result it is None.
        store: Caches the tokenized rows.
        explicit_keys: The dotted keys and groups whose values in `settings` take precedence.
    """
    require(
        "recipe" not in explicit_keys,
        "recipe= and trainer_config= both set the whole recipe. Omit recipe=, or set single keys "
        "such as recipe.rank=.",
    )
    explicit_keys = set(explicit_keys) - {"train"}
    if settings.train is not None:
        explicit_keys.add("train")
    plan, config = read_trainer_config(settings.trainer_config, explicit_keys)
    model = settings.model
    if plan.model_name and not explicit_keys & {"model", "model.name"}:
        model = replace(model, name=plan.model_name)
        if plan.model_revision and "model.revision" not in explicit_keys:
            model = replace(model, revision=plan.model_revision)
    explicit_recipe = {
        name: value
        for name, value in vars(settings.recipe).items()
        if f"recipe.{name}" in explicit_keys
    }
    with prefix_errors(config.source_name):
        loaded = (
            load_planned_rows(plan.data)
            if settings.train is None
            else load_explicit_rows(settings.train, plan.data)
        )
        _note_row_changes(config, plan, loaded, settings)
        model_handle = ModelHandle(model.resolve_defaults(), settings.engine, store)
        recipe_values = plan.recipe | explicit_recipe
        if plan.uses_default_targets and "target_modules" not in explicit_recipe:
            recipe_values["target_modules"] = get_default_target_modules(model_handle.checkpoint)
        rows, row_lengths = _apply_length_limit(
            config, plan, loaded.rows, model_handle, recipe_values["loss"], settings.skip_unusable
        )
        recipe_values |= _resolve_steps(config, plan, explicit_recipe, row_lengths)
        # Cache keys distinguish 1 from 1.0, and Hydra converts the values of these keys to float.
        recipe_values |= {name: float(recipe_values.get(name, 0)) for name in FLOAT_RECIPE_KEYS}
        recipe = FinetuneRecipe(**recipe_values)
    panel = settings.panel
    if "panel.max_row_tokens" not in explicit_keys:
        # It is never lowered, because it also limits the evaluation's prompts and answers.
        panel = replace(panel, max_row_tokens=max(panel.max_row_tokens, *row_lengths))
    resolved = replace(
        settings, trainer_config=None, model=model, train=rows, recipe=recipe, panel=panel
    )
    return resolved, config.notes


def _note_row_changes(
    config: ConfigSection, plan: TrainingPlan, loaded: LoadedRows, settings: TrainingSettings
) -> None:
    if loaded.skipped_count:
        config.notes.append(
            f"As in the trainer, {loaded.skipped_count:,} row(s) are left out, since their roles "
            "do not alternate."
        )
    if not isinstance(settings, ContainSettings):
        return
    if settings.train is None and plan.data.validation_size:
        config.notes.append(
            "The new file lacks the validation split, so do not hold out rows from it again."
        )
    if loaded.is_converted:
        config.notes.append(
            "The new file has the rows as your trainer converts them, and not in their original "
            "layout. Adjust the data set's entry in your config before you train on it."
        )


def _apply_length_limit(
    config: ConfigSection,
    plan: TrainingPlan,
    rows: list[Row],
    model_handle: ModelHandle,
    loss: str,
    skip_unusable: bool,
) -> tuple[list[Row], list[int]]:
    """Return the rows within the trainer's maximum length, and the usable ones' token counts."""
    tokenized = load_training_rows(model_handle, rows, loss, NO_LENGTH_LIMIT, skip_unusable=True)
    limit, key = plan.batching.max_length, plan.max_length_key
    lengths = tokenized.lengths.tolist()
    if limit is None or "panel.max_row_tokens" in config.explicit_keys:
        return rows, lengths
    long_indices = [i for i, length in enumerate(lengths) if length > limit]
    if not long_indices:
        return rows, lengths
    summary = f"{len(long_indices):,} of {len(rows):,} rows are longer than {key} ({limit} tokens)"
    require(len(long_indices) < len(lengths), f"{summary}, so none is left. Raise {key}.")
    require(
        plan.drops_long_rows or skip_unusable,
        f"{summary}, first {tokenized.get_location(long_indices[0])}. mapsim does not truncate "
        f"rows. Raise {key} to {max(lengths)}, or set skip_unusable=true to leave them out.",
    )
    config.notes.append(f"{summary}, and are left out.")
    dropped_indices = {tokenized.source_indices[index] for index in long_indices}
    kept_rows = [row for index, row in enumerate(rows) if index not in dropped_indices]
    return kept_rows, [length for length in lengths if length <= limit]


def _resolve_steps(
    config: ConfigSection,
    plan: TrainingPlan,
    explicit_recipe: dict[str, Any],
    row_lengths: list[int],
) -> dict[str, Any]:
    """Return `batch`, `epochs`, `max_steps` and `warmup`, which reproduce the trainer's steps."""
    batching, values = plan.batching, plan.recipe | explicit_recipe
    if "batch" in explicit_recipe:
        batching = replace(
            batching, micro_batch_size=values["batch"], accumulation_steps=1, is_packed=False
        )
    batch_size = batching.count_rows_per_step(row_lengths)
    if batching.is_packed:
        config.add_note(
            "sequence packing", f"mapsim estimates {batch_size:,} rows in a step, and packs none"
        )
    epochs, max_steps = values["epochs"], values["max_steps"]
    if "epochs" in explicit_recipe and "max_steps" not in explicit_recipe:
        max_steps = None
    step_count = batching.count_steps(row_lengths, epochs)
    steps_per_epoch = math.ceil(len(row_lengths) / batch_size)
    if max_steps is None and step_count != math.ceil(epochs * steps_per_epoch):
        # Unlike max_steps, epochs also hold for the longer file that stage=contain writes.
        scale = 10**EPOCH_DECIMALS
        epochs = (step_count * scale - 1) // steps_per_epoch / scale
    resolved = {"batch": batch_size, "epochs": epochs, "max_steps": max_steps}
    if plan.compute_warmup and "warmup" not in explicit_recipe:
        resolved["warmup"] = plan.compute_warmup(min(step_count, max_steps or step_count))
    return resolved
