"""A first-order leakage predictor: a source's update direction · a target's marker gradient.

Both are taken at the newly initialized adapter. No optimizer step runs, and no probe is used.
"""

from contextlib import ExitStack

import numpy as np
import pandas as pd
from safetensors import safe_open

from mapsim.leakage.settings import Dose
from mapsim.lm.example import Example
from mapsim.measure.experts import get_expert_key_inputs
from mapsim.measure.gradients import compute_margin_gradients, compute_update_directions
from mapsim.store import ArtifactFiles, CacheEntry, CacheKey, Need, Noise, compute_digest

from ..answers import generate_slots
from ..implants.training_data import TrainingData
from ..study import Study


def compute_gradient_alignment(study: Study, dose: Dose | None = None) -> pd.DataFrame:
    """Return the (sources, targets) dot products for `dose`, by default the study's."""
    sources, targets = _compute_source_directions(study), _compute_target_gradients(study)

    def build() -> ArtifactFiles:
        return {
            "dots.json": _compute_dot_products(
                list(sources.values()), list(targets.values())
            ).tolist()
        }

    sides = [[record.digest for record in side.values()] for side in (sources, targets)]
    need = Need(placeholder={"dots.json": Noise((len(sources), len(targets)))})
    unit = CacheKey("alignment", "Gradient alignment", {"sides": sides})
    record = study.store.get_or_build(unit, build, lambda: need)
    dot_products = pd.DataFrame(record.read_json("dots"), list(sources), list(targets))
    if (dose or study.settings.dose).stop_band is None:
        return dot_products
    # Low dose trains every source to about the same rise, so normalize each row by its self-cell.
    self_alignment = pd.Series({source: dot_products.at[source, source] for source in sources})
    return dot_products.div(self_alignment.where(self_alignment > 0), axis=0)


def _compute_source_directions(study: Study) -> dict[str, CacheEntry]:
    lm, settings, training_data = study.lm, study.settings, TrainingData.from_study(study)
    batch_count = settings.gradient_batches
    units = {
        source: lm.make_training_cache_key(
            "source_gradients",
            source,
            batches=batch_count,
            **training_data.get_cache_inputs(source),
        )
        for source in study.panel.sources
    }
    title = "Gradients of the sources"
    return compute_update_directions(
        lm, title, units, training_data.build_examples, settings.recipe, batch_count
    )


def _compute_target_gradients(study: Study) -> dict[str, CacheEntry]:
    lm, recipe, marker = study.lm, study.settings.recipe, study.marker.ids
    rows = {
        target: [slot.ids for slot in target_slots[: study.settings.gradient_questions]]
        for target, target_slots in generate_slots(study, "bank", study.panel.targets).items()
    }

    def build(target: str) -> ArtifactFiles:
        examples = [Example.from_prompt_completion(ids, marker) for ids in rows[target]]
        (gradients,) = compute_margin_gradients(
            lm, [(examples, [1 / len(examples)] * len(examples))], recipe
        )
        return {"gradient.safetensors": gradients}

    def estimate_cost(target: str) -> Need:
        return Need(
            [ids + marker for ids in rows[target]], bytes=lm.sizes.estimate_gradient_bytes(recipe)
        )

    adapter_config = [
        recipe.rank,
        recipe.alpha,
        recipe.rank_stabilized,
        recipe.seed,
        *(recipe.target_modules or []),
    ]
    inputs = {"marker": marker, "adapter": adapter_config, **get_expert_key_inputs(lm)}
    units = {
        target: lm.make_cache_key("target_gradients", target, slots=compute_digest(ids), **inputs)
        for target, ids in rows.items()
    }
    return study.store.fetch_each("Gradients of the targets", units, build, estimate_cost)


def _compute_dot_products(sources: list[CacheEntry], targets: list[CacheEntry]) -> np.ndarray:
    """Accumulate one weight matrix at a time: at 7B, a gradient has 45 million entries."""
    dot_products = np.zeros((len(sources), len(targets)))
    with ExitStack() as stack:
        files = [
            stack.enter_context(safe_open(record.directory / "gradient.safetensors", "numpy"))
            for record in [*sources, *targets]
        ]
        for key in sorted(files[0].keys()):
            parts = np.stack([file.get_tensor(key).ravel() for file in files])
            dot_products += parts[: len(sources)] @ parts[len(sources) :].T
    return dot_products
