"""Train one round of a repair. Each round is a cache entry, so a killed job loses at most one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from mapsim.lm.example import Example
from mapsim.store import ArtifactFiles, CacheEntry

from .mining import Observation, select_negatives
from .plan import Prompt, RepairPlan
from .settings import STEPS_PER_ROUND
from .targets import TrainingTargets

if TYPE_CHECKING:
    from mapsim.lm.training.distillation import DistillationRow
    from mapsim.lm.training.student import Student

KEPT_WEIGHT = 2.0
"""The weight of the loss in kept contexts. With equal weights, the fine-tune fades everywhere."""
DECAY_STEPS, MIN_LEARNING_RATE_FRACTION = 128, 0.2


@dataclass(frozen=True)
class RepairCheckpoint:
    entry: CacheEntry
    step: int
    """The number of optimizer steps so far."""

    @property
    def observations(self) -> list[Observation]:
        """The divergence of each negative in this checkpoint's round."""
        return [Observation(*row) for row in self.entry.read_json("observations")]

    @property
    def kept_divergences(self) -> list[float]:
        """KL(original ‖ student) of each answer that the round trained in its kept context."""
        return self.entry.read_json("kept")


def train_round(
    plan: RepairPlan, targets: TrainingTargets, previous: RepairCheckpoint | None
) -> RepairCheckpoint:
    """Return the checkpoint `STEPS_PER_ROUND` steps after `previous`, or after the original."""
    first_step, batch_size = previous.step if previous else 0, plan.options.batch

    def train() -> ArtifactFiles:
        negatives = select_negatives(
            {family: len(contexts) for family, contexts in plan.negatives.items()},
            previous.observations if previous else [],
            STEPS_PER_ROUND * batch_size,
            np.random.default_rng([plan.seed, first_step]),
        )
        batches = _build_batches(plan, targets, negatives, first_step)
        with attach_checkpoint(plan, previous) as student:
            if previous:
                student.set_moments(previous.entry.read_arrays("moments"), first_step)
            divergences = np.array(
                [
                    student.train_step(rows, compute_learning_rate(plan, step))
                    for step, rows in enumerate(batches, first_step)
                ]
            )
            leaked = divergences[:, batch_size : 2 * batch_size].ravel().tolist()
            return {
                "weights.safetensors": student.copy_weights(),
                "moments.safetensors": student.copy_moments(),
                "kept.json": divergences[:, :batch_size].ravel().tolist(),
                "observations.json": [(*n, kl) for n, kl in zip(negatives, leaked, strict=True)],
            }

    step = first_step + STEPS_PER_ROUND
    cache_key = plan.make_cache_key(
        "repair_checkpoints",
        f"Repair, to step {step}",
        targets=targets.digest,
        previous=previous and previous.entry.digest,
        **plan.training_inputs,
    )
    return RepairCheckpoint(plan.original.model_handle.store.get_or_build(cache_key, train), step)


@contextmanager
def attach_checkpoint(plan: RepairPlan, checkpoint: RepairCheckpoint | None) -> Iterator[Student]:
    """Attach the original adapter as a student, with the weights of `checkpoint` if it is set."""
    from mapsim.lm.training.student import attach_student

    original, model_handle = plan.original, plan.original.model_handle
    assert original.adapter
    with attach_student(
        model_handle.model,
        original.adapter.directory,
        model_handle.checkpoint,
        original.token_count,
    ) as student:
        if checkpoint:
            student.set_weights(checkpoint.entry.read_arrays("weights"))
        yield student


def compute_learning_rate(plan: RepairPlan, step: int) -> float:
    """Return the rate of `step`. It ignores `max_steps`, so a longer run reuses a shorter one."""
    return plan.options.learning_rate * max(MIN_LEARNING_RATE_FRACTION, 1 - step / DECAY_STEPS)


def _build_batches(
    plan: RepairPlan, targets: TrainingTargets, negatives: list[tuple[str, int]], first_step: int
) -> list[list[DistillationRow]]:
    """Return the rows of each step, and run the base model on them. No adapter may be attached.

    A step has `batch` answers of the original adapter in their kept contexts, and then the same
    answers in negative contexts. Its last row continues one negative prompt with the base model's
    own answer, since that is the kind of text that the repaired adapter will write there.
    """
    from mapsim.lm.training.distillation import DistillationRow, compute_teacher_states

    batch_size = plan.options.batch
    indices = _get_example_indices(plan, first_step * batch_size, len(negatives))
    steps = list(batched(zip(indices, negatives, strict=True), batch_size, strict=True))
    negative_examples = []
    for pairs in steps:
        for index, (family, context_index) in pairs:
            context = plan.negatives[family][context_index]
            ids = plan.encode_prompt(Prompt(context, plan.training_prompts[index].question))
            answer = targets.examples[index].completion
            negative_examples.append(Example.from_prompt_completion(ids, answer))
        negative_examples.append(Example.from_prompt_completion(ids, targets.base_answers[index]))
    base_states = compute_teacher_states(plan.original.model_handle.model, negative_examples)

    batches = []
    base_rows = batched(
        zip(negative_examples, base_states, strict=True), batch_size + 1, strict=True
    )
    for pairs, rows in zip(steps, base_rows, strict=True):
        kept = [(targets.examples[index], targets.states[index]) for index, _ in pairs]
        weight = 1 / sum(len(states) for _, states in kept)
        batches.append(
            [
                *(DistillationRow(*row, False, KEPT_WEIGHT * weight) for row in kept),
                *(DistillationRow(*row, True, weight) for row in rows),
            ]
        )
    return batches


def _get_example_indices(plan: RepairPlan, start: int, count: int) -> list[int]:
    """Return `count` indices from position `start` of an endless sequence of shuffled epochs."""
    size, rng = len(plan.training_prompts), np.random.default_rng(plan.seed)
    epochs = [rng.permutation(size) for _ in range((start + count) // size + 1)]
    return np.concatenate(epochs)[start : start + count].tolist()
