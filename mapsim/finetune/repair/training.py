"""Train a repair in rounds, until a checkpoint passes its check on held-out prompts."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np
import pandas as pd

from mapsim.measure.adapters import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_WEIGHTS_NAME,
    AdaptedModel,
    Adapter,
)
from mapsim.progress import create_progress_bar
from mapsim.store import ArtifactFiles, Need

from .checks import Check, check_checkpoint
from .mining import FAILED
from .plan import RepairPlan
from .rounds import DECAY_STEPS, RepairCheckpoint, train_round
from .settings import STEPS_PER_ROUND
from .targets import load_training_targets, load_validation_targets

log = logging.getLogger(__name__)
FIRST_CHECK_STEP = 64
"""Before this step the learning rate is too high for a check to pass, so none is run."""
MAX_FAILED_FRACTION = 0.25
"""The most of the validation contexts that may become negatives."""
CHECKPOINT_BYTES_PER_WEIGHT_BYTE = 3
"""A checkpoint holds the weights and Adam's two moments."""
HISTORY_COLUMNS = ["step", "kept_kl", "negative_kl"]


@dataclass(frozen=True)
class RepairOutcome:
    repaired: AdaptedModel | None
    """None if no checkpoint passed its check."""
    checks: list[Check]
    history: pd.DataFrame
    """By `step`, the round's mean training losses `kept_kl` and `negative_kl`, in nats."""


def repair_adapter(plan: RepairPlan) -> RepairOutcome:
    """Return the outcome from the cache, or train from the last stored checkpoint on."""

    def train() -> ArtifactFiles:
        checks, history, checkpoint = _train_until_passed(plan)
        outcome = {"checks": list(map(asdict, checks)), "history": history}
        return {
            "outcome.json": outcome,
            **(export_checkpoint(plan, checkpoint) if checkpoint else {}),
        }

    cache_key = plan.make_cache_key(
        "repairs",
        "Repair",
        training=plan.training_inputs,
        validation=plan.validation_digest,
        options=asdict(plan.options),
    )
    store = plan.original.model_handle.store
    entry = store.get_or_build(cache_key, train, lambda: _estimate_cost(plan))
    stored = entry.read_json("outcome")
    repaired = replace(plan.original, adapter=Adapter.from_cache_entry(entry))
    return RepairOutcome(
        repaired if (entry.directory / ADAPTER_CONFIG_NAME).is_file() else None,
        [Check(**fields) for fields in stored["checks"]],
        pd.DataFrame(stored["history"], columns=HISTORY_COLUMNS),
    )


def _train_until_passed(
    plan: RepairPlan,
) -> tuple[list[Check], list[list[float]], RepairCheckpoint | None]:
    """Return the checks, the rows of the history, and the checkpoint that passed, if one did."""
    validation_targets, targets = load_validation_targets(plan), load_training_targets(plan)
    checks, history, checkpoint = list[Check](), [], None
    with create_progress_bar("Repair, at most", plan.options.max_steps, "step") as bar:
        for _ in range(plan.options.max_steps // STEPS_PER_ROUND):
            checkpoint = train_round(add_failed_contexts(plan, checks), targets, checkpoint)
            bar.update(STEPS_PER_ROUND)
            losses = checkpoint.kept_divergences, [o.kl for o in checkpoint.observations]
            history.append([checkpoint.step, *(float(np.mean(values)) for values in losses)])
            if checkpoint.step < min(FIRST_CHECK_STEP, plan.options.max_steps):
                continue
            checks.append(check_checkpoint(plan, validation_targets, checkpoint))
            failures = checks[-1].list_failures(plan.options)
            log.info("Check after step %d: %s", checkpoint.step, " ".join(failures) or "passed.")
            if not failures:
                return checks, history, checkpoint
    return checks, history, None


def add_failed_contexts(plan: RepairPlan, checks: Sequence[Check]) -> RepairPlan:
    """Return `plan` with the validation contexts that still leak after `DECAY_STEPS` as negatives.

    A context that is unlike every negative, such as the one negation of a kept prompt, would
    otherwise fail every check. If many contexts leak, the training is merely unfinished, and none
    is added. The checks' questions stay held out, as do all contexts of the report.
    """
    max_count, indices = MAX_FAILED_FRACTION * len(plan.validation_contexts), list[int]()
    for check in checks:
        extended = list(dict.fromkeys([*indices, *check.leaking_indices]))
        if check.step >= DECAY_STEPS and len(extended) <= max_count:
            indices = extended
    contexts = [plan.validation_contexts[index] for index in indices]
    return replace(plan, negatives={**plan.negatives, FAILED: contexts}) if contexts else plan


def export_checkpoint(plan: RepairPlan, checkpoint: RepairCheckpoint) -> ArtifactFiles:
    """Return the files of a PEFT adapter with the original's config and the trained weights."""
    from mapsim.lm.training.student import merge_trained_weights

    assert plan.original.adapter
    directory = plan.original.adapter.directory
    weights = merge_trained_weights(
        plan.original.model_handle.model, directory, checkpoint.entry.read_arrays("weights")
    )
    config = json.loads((directory / ADAPTER_CONFIG_NAME).read_bytes())
    return {ADAPTER_WEIGHTS_NAME: weights, ADAPTER_CONFIG_NAME: config}


def _estimate_cost(plan: RepairPlan) -> Need:
    """Return an upper bound: a run of `max_steps`, in which every answer reaches its limit."""
    assert plan.original.adapter
    options, round_count = plan.options, plan.options.max_steps // STEPS_PER_ROUND
    # A step has `batch` kept rows, and `batch + 1` negative ones that the base model runs on too.
    step_row_count = options.batch + 2 * (options.batch + 1)
    check_row_count = (
        len(plan.validation_prompts) + 2 * len(plan.validation_contexts) + len(plan.validation_rows)
    )
    row_count = (
        3 * len(plan.training_prompts)
        + options.max_steps * step_row_count
        + (round_count + 3) * check_row_count
    )
    paths = plan.original.adapter.directory.glob("adapter_model.*")
    weight_bytes = max(path.stat().st_size for path in paths)
    placeholder: ArtifactFiles = {
        "outcome.json": {"checks": [], "history": []},
        ADAPTER_CONFIG_NAME: {},
    }
    return Need(
        [plan.max_prompt_tokens + plan.max_answer_tokens] * row_count,
        placeholder,
        weight_bytes * (1 + CHECKPOINT_BYTES_PER_WEIGHT_BYTE * round_count),
        has_max_lengths=True,
    )
