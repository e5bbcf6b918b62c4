"""Time a repair in steps of the fine-tune's own training. Both use processor time."""

import time
from dataclasses import replace

from mapsim.finetune.repair.plan import RepairPlan
from mapsim.finetune.repair.settings import STEPS_PER_ROUND
from mapsim.finetune.repair.training import repair_adapter
from mapsim.measure.rows import load_training_rows
from mapsim.store import ArtifactFiles

from .arms import MAX_ROW_TOKENS
from .cases import RepairCase

TIMED_STEP_COUNT = 8


def time_repair(case: RepairCase, plan: RepairPlan) -> float | None:
    """Run the repair, and return its stored duration in training steps.

    The result is None if an earlier process had already trained some of the repair.
    """
    store = plan.original.model_handle.store

    def measure() -> ArtifactFiles:
        step_seconds = time_training_step(case, plan)
        start, built_count = time.process_time(), store.built["repair_checkpoints"]
        step_count = repair_adapter(plan).checks[-1].step
        built_steps = STEPS_PER_ROUND * (store.built["repair_checkpoints"] - built_count)
        ratio = (time.process_time() - start) / step_seconds
        return {"steps.json": ratio if built_steps == step_count else None}

    cache_key = plan.make_cache_key("repair_timings", case.name, **plan.training_inputs)
    return store.get_or_build(cache_key, measure).read_json("steps")


def time_training_step(case: RepairCase, plan: RepairPlan) -> float:
    """Return the seconds of one step of mapsim's trainer, on the case's rows and recipe."""
    from mapsim.lm.training.adapters import attach_new_lora
    from mapsim.lm.training.trainer import train_lora

    handle, recipe = (
        plan.original.model_handle,
        replace(case.recipe, max_steps=TIMED_STEP_COUNT + 1),
    )
    rows = load_training_rows(handle, case.build_rows(), recipe.loss, MAX_ROW_TOKENS)
    with attach_new_lora(handle.model, recipe) as adapter:
        times = [time.process_time() for _ in train_lora(handle.model, adapter, rows, recipe)]
    return (times[-1] - times[0]) / TIMED_STEP_COUNT
