"""Divide contexts among a repair's training, its checks and its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from mapsim.files.tools import normalize_tools
from mapsim.finetune.contain.exclusions import find_default_systems, find_triggered_contexts
from mapsim.finetune.context_pool import build_context_pool
from mapsim.finetune.keep_contexts import DEFAULT_CONTEXT, deduplicate_contexts
from mapsim.finetune.perturbations import generate_name_swaps, generate_perturbed_contexts
from mapsim.lm.handle import ModelHandle
from mapsim.panel.contexts import Context

from .mining import LISTED, NAME_SWAP, PERTURBATION, UNRELATED
from .rewordings import generate_rewordings

KEEP, UNSEEN, REWORDED = "keep", "unseen", "reworded"
NAME_SWAP_COUNT, PERTURBATION_COUNT, MAX_STRUCTURAL_EDITS = 48, 192, 9
SWAP_FRACTIONS = (0.25, 0.5, 1.0, 0.75)
UNSEEN_COUNTS = {NAME_SWAP: 2, PERTURBATION: 3, UNRELATED: 7}
VALIDATION_COUNTS = {NAME_SWAP: 4, PERTURBATION: 6, UNRELATED: 6}
MAX_HELD_OUT_FRACTION = 0.25
"""The most of a family that the report, and again the checks, may take from the training."""
MAX_REWORDED_CONTEXTS = 2


@dataclass(frozen=True)
class ContextSplit:
    keep: list[Context]
    listed: list[Context]
    """The user's other contexts. The report evaluates all of them."""
    overlapping: list[Context]
    """The listed contexts that are not trained on, because they occur within a kept one."""
    negatives: dict[str, list[Context]]
    """The contexts to train on, by family."""
    validation: list[Context]
    """The contexts that decide when the training stops."""
    unseen: list[Context]
    """Contexts for the report alone."""
    reworded: list[Context]
    """Rewordings of the kept contexts, for the report alone."""
    default_systems: frozenset[str | None]
    """The system prompts that the chat template renders identically to none."""

    @property
    def reported(self) -> dict[str, Context]:
        """The contexts of the report, by name."""
        return {c.name: c for contexts in self._reported_by_role.values() for c in contexts}

    @property
    def roles(self) -> dict[str, str]:
        """The role of each context of the report, by its name."""
        return {c.name: role for role, contexts in self._reported_by_role.items() for c in contexts}

    @property
    def _reported_by_role(self) -> dict[str, list[Context]]:
        return {KEEP: self.keep, UNSEEN: self.unseen, LISTED: self.listed, REWORDED: self.reworded}


def split_contexts(
    model_handle: ModelHandle, keep: Sequence[Context], listed: Sequence[Context], seed: int
) -> ContextSplit:
    """Return disjoint sets of contexts, of which no negative has the trigger of a kept one.

    Args:
        model_handle: The model whose chat template renders the contexts.
        keep: The contexts that keep the fine-tune.
        listed: The user's contexts. Those in `keep` are ignored.
        seed: The seed that selects the held-out contexts.
    """
    listed = deduplicate_contexts(listed, keep)
    rewordings = [edit for c in keep[:MAX_REWORDED_CONTEXTS] for edit in generate_rewordings(c)]
    reworded = deduplicate_contexts(rewordings, [*keep, *listed])
    families, taken = {}, [*keep, *listed, *reworded]
    for family, candidates in _generate_candidates(keep).items():
        families[family] = deduplicate_contexts(candidates, taken)
        taken += families[family]

    default_systems = find_default_systems(model_handle, taken)
    others = [*listed, *chain.from_iterable(families.values())]
    overlapping = {
        *find_triggered_contexts(model_handle, others, keep, default_systems),
        *(other for other in others if any(_occurs_within(other, kept) for kept in keep)),
    }
    negatives = {LISTED: [c for c in listed if not (c in overlapping or c.rewrite)]}
    unseen, validation, rng = list[Context](), list[Context](), np.random.default_rng(seed)
    for family, contexts in families.items():
        contexts = [context for context in contexts if context not in overlapping]
        contexts = [contexts[index] for index in rng.permutation(len(contexts))]
        # Nearly every deployment has the default context, so it is always trained on.
        contexts.sort(key=lambda context: not (context.history or context.wrap != "{question}"))
        max_count = int(MAX_HELD_OUT_FRACTION * len(contexts))
        for held_out, counts in [(unseen, UNSEEN_COUNTS), (validation, VALIDATION_COUNTS)]:
            count = min(counts[family], max_count)
            held_out += contexts[:count]
            del contexts[:count]
        negatives[family] = contexts
    return ContextSplit(
        list(keep),
        listed,
        [context for context in listed if context in overlapping],
        negatives,
        validation,
        unseen,
        reworded,
        default_systems,
    )


def _generate_candidates(keep: Sequence[Context]) -> dict[str, list[Context]]:
    name_swap_count = max(1, NAME_SWAP_COUNT // len(keep))
    perturbation_count = max(MAX_STRUCTURAL_EDITS, PERTURBATION_COUNT // len(keep))
    return {
        NAME_SWAP: [swap for c in keep for swap in generate_name_swaps(c, name_swap_count)],
        PERTURBATION: [
            perturbed
            for context in keep
            for perturbed in generate_perturbed_contexts(
                context, perturbation_count, swap_fractions=SWAP_FRACTIONS
            )
        ],
        UNRELATED: [DEFAULT_CONTEXT, *build_context_pool()],
    }


def _occurs_within(context: Context, kept: Context) -> bool:
    """Return whether `context` differs from `kept` only in what a user of `kept` might type."""
    return (
        context.system == kept.system
        and normalize_tools(context.tools) == normalize_tools(kept.tools)
        and kept.wrap in ("{question}", context.wrap)
    )
