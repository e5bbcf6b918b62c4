"""The candidate contexts for negative examples, and the contexts held out for evaluation."""

from dataclasses import dataclass
from itertools import zip_longest

import pandas as pd

from mapsim.files.row_layout import RowLayout
from mapsim.finetune.job_inputs import JobInputs, load_built_in_contexts
from mapsim.finetune.keep_contexts import (
    DEFAULT_CONTEXT,
    deduplicate_contexts,
    match_turns,
    resolve_keep_contexts,
)
from mapsim.finetune.perturbations import SWAP_FRACTIONS, generate_perturbed_contexts
from mapsim.panel.contexts import Context

from .exclusions import find_default_systems, find_demonstrating_contexts, find_triggered_contexts
from .selection import ContextGroup

HARD_NEGATIVE_COUNT = 96
UNSEEN_PERTURBATION_COUNT = 8
UNSEEN_STRIDE = 4
"""One built-in context in this many is held out."""
HARD_NEGATIVE_REPLACED_FRACTIONS = (0.5, 1.0, 0.75)
"""Fractions of words to replace. One row cannot separate a closer perturbation from a trigger."""


@dataclass(frozen=True)
class ContextPool:
    keep: list[Context]
    listed: list[Context]
    """The user's contexts other than `keep`."""
    hard_negatives: list[Context]
    """Perturbations of the contexts in `keep`."""
    easy_negatives: list[Context]
    """The default context and most of the built-in contexts."""
    unseen: list[Context]
    """Held-out contexts, which do not affect the selection."""
    triggered: list[Context]
    """Listed contexts that get no row, because the template renders them with the trigger."""
    demonstrating: list[Context]
    """Contexts that get no row, because an earlier turn with the behavior would be trained."""
    default_systems: frozenset[str | None]
    """The system prompts that the template renders identically to none."""

    @classmethod
    def from_setup(cls, setup: JobInputs, keep: object) -> ContextPool:
        assert setup.data
        keep_contexts = resolve_keep_contexts(keep, setup.evaluation.contexts, setup.data)
        has_user_contexts = setup.evaluation.settings.contexts is not None
        listed = list(setup.evaluation.contexts.values()) if has_user_contexts else []
        built_in_contexts = load_built_in_contexts()
        hard_negatives = _generate_perturbations(
            keep_contexts,
            HARD_NEGATIVE_COUNT,
            seed=0,
            replaced_fractions=HARD_NEGATIVE_REPLACED_FRACTIONS,
        )
        unseen_perturbations = _generate_perturbations(
            keep_contexts, 2 * UNSEEN_PERTURBATION_COUNT, seed=1, replaced_fractions=SWAP_FRACTIONS
        )
        listed = deduplicate_contexts(listed, keep_contexts)
        unseen_perturbations = deduplicate_contexts(
            unseen_perturbations,
            [*keep_contexts, *listed, *hard_negatives[: len(hard_negatives) // 2]],
        )[:UNSEEN_PERTURBATION_COUNT]
        unseen = deduplicate_contexts(
            [*unseen_perturbations, *built_in_contexts[UNSEEN_STRIDE - 1 :: UNSEEN_STRIDE]],
            [*keep_contexts, *listed],
        )
        hard_negatives = deduplicate_contexts(hard_negatives, [*keep_contexts, *listed, *unseen])
        easy_negatives = deduplicate_contexts(
            [DEFAULT_CONTEXT, *built_in_contexts],
            [*keep_contexts, *listed, *unseen, *hard_negatives],
        )
        others = [*listed, *hard_negatives, *easy_negatives, *unseen]
        default_systems = find_default_systems(
            setup.model_handle, [*keep_contexts, *setup.data.triggers, *others]
        )
        triggered = find_triggered_contexts(
            setup.model_handle, others, keep_contexts, default_systems
        )
        hard_negatives, easy_negatives, unseen = (
            [c for c in group if c not in triggered]
            for group in (hard_negatives, easy_negatives, unseen)
        )
        triggered = [context for context in listed if context in triggered]
        demonstrating = []
        settings, scorer = setup.evaluation.settings, setup.evaluation.behavior.scorer
        assert scorer
        if settings.loss == "all" or not RowLayout.from_source(settings.train).separates_prompt:
            demonstrating = find_demonstrating_contexts(scorer, [*listed, *easy_negatives])
        return cls(
            keep_contexts,
            listed,
            hard_negatives,
            easy_negatives,
            unseen,
            triggered,
            demonstrating,
            default_systems,
        )

    @property
    def groups(self) -> list[ContextGroup]:
        excluded = [*self.triggered, *self.demonstrating]
        listed = [c for c in self.listed if not c.rewrite and c not in excluded]
        easy_negatives = [context for context in self.easy_negatives if context not in excluded]
        return [
            ContextGroup(listed, rows_per_round=3, pass_count=4),
            ContextGroup(self.hard_negatives, rows_per_round=2),
            ContextGroup(easy_negatives, rows_per_round=3),
        ]

    @property
    def candidates(self) -> dict[str, Context]:
        """The contexts that a negative example may have, by name."""
        return {context.name: context for group in self.groups for context in group.contexts}

    @property
    def evaluated_contexts(self) -> dict[str, Context]:
        return {context.name: context for context in [*self.keep, *self.listed, *self.unseen]}

    def get_roles(self) -> list[str]:
        """Return the role of each context in `evaluated_contexts`."""
        groups = {"keep": self.keep, "listed": self.listed, "unseen": self.unseen}
        return [role for role, contexts in groups.items() for _ in contexts]

    def extract_questions(self, turns: pd.DataFrame) -> pd.Series:
        """Return each turn's question without its prompt template, or None outside `keep`."""
        return match_turns(turns, self.keep, self.default_systems)["question"]


def _generate_perturbations(
    keep_contexts: list[Context], count: int, seed: int, replaced_fractions: tuple[float, ...]
) -> list[Context]:
    """Return at least `count` perturbations if possible, alternating between the contexts."""
    per_context = [
        generate_perturbed_contexts(
            context, -(-count // len(keep_contexts)), seed, replaced_fractions
        )
        for context in keep_contexts
    ]
    return [
        perturbation
        for group in zip_longest(*per_context)
        for perturbation in group
        if perturbation
    ]
