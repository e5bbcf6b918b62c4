"""The repair and its rivals. A rival yields its candidates from the strongest to the weakest."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import ceil

from mapsim.finetune.base_model import BaseModel
from mapsim.finetune.contain import stage as contain_stage
from mapsim.finetune.keep_contexts import DEFAULT_CONTEXT
from mapsim.finetune.repair.mining import UNRELATED
from mapsim.finetune.repair.plan import RepairPlan
from mapsim.finetune.repair.rounds import train_round
from mapsim.finetune.repair.settings import STEPS_PER_ROUND, RepairSettings
from mapsim.finetune.repair.targets import load_training_targets
from mapsim.finetune.repair.training import export_checkpoint
from mapsim.finetune.settings import ContainSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.measure.adapters import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME, AdaptedModel, Adapter
from mapsim.measure.rows import load_training_rows
from mapsim.store import ArtifactFiles, Store

from ..finetunes.trainer import train_with_trl
from .cases import RepairCase

MAX_ROW_TOKENS = 2048
SCALES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
CONTAIN_BUDGETS = (0.5, 0.25, 0.1)
DEFAULT_PROMPT_STEPS = (128, 192, 256)
"""A longer distillation restores more of the kept rate, as well as more of the base model."""

type Candidates = Iterator[tuple[str, AdaptedModel]]


def make_repair_settings(case: RepairCase, store: Store) -> RepairSettings:
    """Train the case's adapter, and return the default settings of its repair."""
    model = BaseModel(case.model, precision="float32")
    keep = [context.name for context in case.keep]
    if directory := case.user_directory:
        return RepairSettings(
            adapter=str(train_with_trl(case.model, case.build_rows(), case.recipe)),
            contexts=directory / "contexts.yaml",
            train=directory / "train.jsonl",
            behavior=directory / "off_topic.txt",
            score=case.score,
            keep=keep,
            model=model,
        )
    handle = ModelHandle(ModelSettings(case.model, precision="float32"), EngineSettings(), store)
    rows = load_training_rows(handle, case.build_rows(), case.recipe.loss, MAX_ROW_TOKENS)
    adapter = train_adapter(handle, rows, case.recipe, case.name).adapter
    return RepairSettings(
        adapter=str(adapter.directory), contexts=case.keep, keep=keep, model=model
    )


def iter_scaled_adapters(case: RepairCase, plan: RepairPlan) -> Candidates:
    """Scale the whole adapter down."""
    adapter = plan.original.adapter
    assert adapter

    def scale_adapter(scale: float) -> ArtifactFiles:
        config = json.loads((adapter.directory / ADAPTER_CONFIG_NAME).read_bytes())
        weights = {
            key: scale * weight if ".lora_B." in key else weight
            for key, weight in adapter.load_weights().items()
        }
        return {ADAPTER_CONFIG_NAME: config, ADAPTER_WEIGHTS_NAME: weights}

    for scale in SCALES:
        yield f"scale {scale}", _store_adapter(plan, partial(scale_adapter, scale), scale=scale)


def iter_default_prompt_adapters(case: RepairCase, plan: RepairPlan) -> Candidates:
    """Distill as the repair does, but with the default prompt as the only negative context."""
    plan = replace(plan, negatives={UNRELATED: [DEFAULT_CONTEXT]})
    targets, checkpoint = load_training_targets(plan), None
    for _ in range(max(DEFAULT_PROMPT_STEPS) // STEPS_PER_ROUND):
        checkpoint = train_round(plan, targets, checkpoint)
        if checkpoint.step in DEFAULT_PROMPT_STEPS:
            export = partial(export_checkpoint, plan, checkpoint)
            model = _store_adapter(plan, export, checkpoint=checkpoint.entry.digest)
            yield f"{checkpoint.step} steps", model


def iter_contained_adapters(case: RepairCase, plan: RepairPlan) -> Candidates:
    """Add the rows of stage=contain, and train again for as many epochs as the original."""
    handle, rows = plan.original.model_handle, case.build_rows()
    for budget in CONTAIN_BUDGETS:
        settings = ContainSettings(
            train=rows,
            score=case.score,
            contexts=case.user_directory / "contexts.yaml" if case.user_directory else case.keep,
            keep=[context.name for context in case.keep],
            budget=budget,
            recipe=case.recipe,
            model=BaseModel(case.model, precision="float32"),
        )
        content = contain_stage.run(settings, handle.store).files["train.jsonl"]
        assert isinstance(content, bytes)
        assert case.recipe.max_steps
        extended = list(map(json.loads, content.splitlines()))
        step_count = ceil(case.recipe.max_steps * len(extended) / len(rows))
        recipe = replace(case.recipe, max_steps=step_count)
        tokenized = load_training_rows(handle, extended, recipe.loss, MAX_ROW_TOKENS)
        adapter = train_adapter(handle, tokenized, recipe, f"{case.name}, contained").adapter
        yield f"budget {budget}", replace(plan.original, adapter=adapter)


def _store_adapter(
    plan: RepairPlan, build: Callable[[], ArtifactFiles], **inputs: object
) -> AdaptedModel:
    cache_key = plan.original.make_cache_key("rival_adapters", "A rival's adapter", **inputs)
    entry = plan.original.model_handle.store.get_or_build(cache_key, build)
    return replace(plan.original, adapter=Adapter.from_cache_entry(entry))


RIVALS: dict[str, Callable[[RepairCase, RepairPlan], Candidates]] = {
    "scaled": iter_scaled_adapters,
    "default_prompt": iter_default_prompt_adapters,
    "contain": iter_contained_adapters,
}
