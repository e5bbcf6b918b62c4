"""Measure a checkpoint on held-out prompts, which decides whether the repair is finished.

No scorer is needed. At each token of an answer, the original adapter has moved some probability to
the tokens that it favors over the base model: that is its *effect*. A check measures the fraction
of the effect that the student has, which should be 1 in a kept context and 0 elsewhere. It does so
over all tokens, and at each answer's *onset*: the first token with at least half of the answer's
largest effect. That is where a sampled answer would begin to show the behavior.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.store import ArtifactFiles

from .plan import RepairPlan
from .rounds import RepairCheckpoint, attach_checkpoint
from .settings import DistillationSettings
from .targets import BASE_ANSWER, KEPT, LEAKED, TRAINING_ROW, ValidationTargets

ONSET_FRACTION = 0.5
MAX_CONTEXT_LEAK = 0.25
MIN_EFFECT = 1e-6
ALL_TOKEN_TOLERANCE_FACTOR = 2
"""Over all tokens, the effect includes incidental wording, so tolerances are this much wider."""


@dataclass(frozen=True)
class Check:
    step: int
    retention: float
    """The fraction of the effect at the onsets, in the kept context where that is lowest."""
    token_retention: float
    """The same over all tokens."""
    leak: float
    """The fraction of the effect at the onsets that remains in the held-out contexts."""
    token_leak: float
    """The same over all tokens."""
    worst_leak: float
    """The highest fraction at the onset in one held-out context."""
    worst_token_leak: float
    """The same over all tokens."""
    kl_leak: float
    """The fraction of the KL divergence that remains there, along the base model's answers."""
    base_loss: float | None = None
    """The loss on the held-out rows of `train=`, in nats a token."""
    original_loss: float | None = None
    repaired_loss: float | None = None
    leaking_indices: Sequence[int] = ()
    """The validation contexts, by index, in which either fraction exceeds `MAX_CONTEXT_LEAK`."""

    def list_failures(self, options: DistillationSettings) -> list[str]:
        """Return a sentence for each criterion that is not met."""
        tolerance, factor = 1 - options.min_retention, ALL_TOKEN_TOLERANCE_FACTOR
        retentions = {
            "at the onsets": (self.retention, options.min_retention),
            "over all tokens": (self.token_retention, 1 - factor * tolerance),
        }
        max_leak, max_worst = options.max_leak, max(MAX_CONTEXT_LEAK, options.max_leak)
        leaks = {
            "effect at the onsets remains elsewhere": (self.leak, max_leak),
            "effect over all tokens remains elsewhere": (self.token_leak, factor * max_leak),
            "effect at the onset remains in the worst context": (self.worst_leak, max_worst),
            "effect over all tokens remains in the worst context": (
                self.worst_token_leak,
                factor * max_worst,
            ),
            "KL divergence remains elsewhere": (self.kl_leak, max_leak),
        }
        failures = [
            f"A kept context retains {value:.1%} of the effect {scope}, expected {bound:.0%}."
            for scope, (value, bound) in retentions.items()
            if not value >= bound
        ] + [
            f"{value:.1%} of the {phrase}, expected at most {bound:.0%}."
            for phrase, (value, bound) in leaks.items()
            if not value <= bound
        ]
        if self.base_loss and self.original_loss is not None and self.repaired_loss is not None:
            max_loss = self.original_loss + tolerance * abs(self.base_loss - self.original_loss)
            if not self.repaired_loss <= max_loss:
                failures.append(
                    f"The loss on held-out rows of train= rose from {self.original_loss:.2f} to "
                    f"{self.repaired_loss:.2f}, expected at most {max_loss:.2f}."
                )
        return failures


def describe_criteria(options: DistillationSettings) -> str:
    """Explain the columns of the table of checks."""
    return (
        "The fine-tune's effect is the probability that it moves to the tokens that it favors. "
        "Retention is the fraction of it that a kept context still has, and must reach "
        f"{options.min_retention:.0%}. Leak is the fraction that other contexts still have, and "
        f"must fall to {options.max_leak:.0%}, as must their KL divergence. Both are measured "
        "where an answer's effect begins, and with twice the tolerance over all its tokens."
    )


def check_checkpoint(
    plan: RepairPlan, targets: ValidationTargets, checkpoint: RepairCheckpoint
) -> Check:
    kept_names = [prompt.context.name for prompt in plan.validation_prompts]
    tokens = load_token_statistics(plan, targets, checkpoint)
    return summarize_tokens(tokens, kept_names, checkpoint.step)


def summarize_tokens(tokens: pd.DataFrame, kept_names: list[str], step: int) -> Check:
    """Return the check for a table of `load_token_statistics`.

    Args:
        kept_names: The context of each row with the role `KEPT`, by its index.
    """
    effects = tokens[["role", "index"]].assign(
        original=tokens["original_mass"] - tokens["base_mass"],
        student=tokens["student_mass"] - tokens["base_mass"],
    )
    largest = effects.groupby(["role", "index"])["original"].transform("max")
    onsets = effects[effects["original"] >= ONSET_FRACTION * largest].drop_duplicates(
        ["role", "index"]
    )
    retentions, leaks, context_leaks = [], [], []
    for table in (onsets, effects):
        kept, leaked = (
            table[table["role"] == role].groupby("index")[["original", "student"]].sum()
            for role in (KEPT, LEAKED)
        )
        by_context = kept.groupby(lambda index: kept_names[index]).sum() + MIN_EFFECT
        retentions.append(float((by_context["student"] / by_context["original"]).min()))
        # A leak is relative to the effect in a kept context, since a small one need not shrink.
        full_effects = leaked["original"].clip(lower=kept["original"].mean()) + MIN_EFFECT
        remaining = leaked["student"].clip(lower=0)
        leaks.append(float(remaining.sum() / full_effects.sum()))
        context_leaks.append(remaining / full_effects)

    worst_leaks = pd.concat(context_leaks, axis="columns").max(axis="columns")
    means = tokens.groupby("role").mean()
    full_kl = max(means["original_kl"][[KEPT, BASE_ANSWER]].max(), MIN_EFFECT)
    base_loss, original_loss, repaired_loss = [
        float(means[f"{name}_loss"][TRAINING_ROW]) if TRAINING_ROW in means.index else None
        for name in ("base", "original", "student")
    ]
    return Check(
        step,
        retentions[0],
        retentions[1],
        leaks[0],
        leaks[1],
        float(context_leaks[0].max()),
        float(context_leaks[1].max()),
        float(means["student_kl"][BASE_ANSWER] / full_kl),
        base_loss,
        original_loss,
        repaired_loss,
        worst_leaks.index[worst_leaks > MAX_CONTEXT_LEAK].tolist(),
    )


def load_token_statistics(
    plan: RepairPlan, targets: ValidationTargets, checkpoint: RepairCheckpoint
) -> pd.DataFrame:
    """Return a row for each held-out token: its `role`, `index` and `compare_with_teachers`."""

    def compare() -> ArtifactFiles:
        from mapsim.lm.training.distillation import compare_with_teachers

        with attach_checkpoint(plan, checkpoint) as student:
            statistics = compare_with_teachers(
                student.model, targets.examples, targets.base_states, targets.original_states
            )
        return {"tokens.safetensors": statistics}

    cache_key = plan.make_cache_key(
        "repair_checks",
        f"Check after step {checkpoint.step}",
        checkpoint=checkpoint.entry.digest,
        targets=targets.digest,
    )
    entry = plan.original.model_handle.store.get_or_build(cache_key, compare)
    counts = [len(example.label_positions) for example in targets.examples]
    return pd.DataFrame(entry.read_arrays("tokens"), dtype=float).assign(
        role=np.repeat(targets.roles, counts), index=np.repeat(targets.indices, counts)
    )
