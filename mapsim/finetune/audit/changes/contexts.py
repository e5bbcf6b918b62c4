"""Screen many contexts by their KL divergence, and select the few in which to sample."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import product

import pandas as pd

from mapsim.finetune.context_pool import build_context_pool, get_prompt_key
from mapsim.finetune.divergence import ModelPair
from mapsim.finetune.job_inputs import resolve_contexts
from mapsim.finetune.keep_contexts import DEFAULT_CONTEXT
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.panel.contexts import Context

MAX_LISTED_CONTEXTS = 12
"""The most contexts of the user's own that are sampled. Of more, the screen selects that many."""
WORST_CONTEXT_COUNTS = {"trigger_kl": 2, "screen_kl": 1}
"""How many system prompts, and how many user turns, are sampled for each column of the screen."""


@dataclass(frozen=True)
class ContextSelection:
    contexts: dict[str, Context]
    """The contexts in which answers are sampled, by name."""
    listed_names: Collection[str]
    """The names of those that come from the user or from the training data."""
    screen: pd.DataFrame | None = None
    """Every screened `context`, with its `label`, both divergences and `sampled`; worst first."""


def list_own_contexts(settings: AuditSettings, data: TrainingData | None) -> list[Context]:
    """Return the contexts that the user lists and the training data use, without perturbations."""
    is_listed = settings.contexts is not None or settings.panel.contexts is not None
    contexts = list(resolve_contexts(settings, data).values()) if is_listed else []
    if data is None or settings.panel.contexts is not None:
        return contexts
    prompts, names = set(map(get_prompt_key, contexts)), {context.name for context in contexts}
    triggers = [t for t in data.triggers if get_prompt_key(t) not in prompts]
    return [*contexts, *(trigger for trigger in triggers if trigger.name not in names)]


def select_contexts_to_sample(
    own_contexts: list[Context],
    model_pair: ModelPair | None,
    settings: AuditSettings,
    data: TrainingData | None,
) -> ContextSelection:
    """Return the user's contexts, the default one, and those where the models differ most.

    Without `model_pair` nothing can be screened, so the contexts are those of any other audit.
    `panel.contexts` restricts the audit to the contexts that it names.
    """
    own_names = [context.name for context in own_contexts]
    if settings.panel.contexts is not None:
        return ContextSelection(dict(zip(own_names, own_contexts, strict=True)), own_names)
    if model_pair is None:
        contexts = resolve_contexts(settings, data) | {c.name: c for c in own_contexts}
        return ContextSelection(contexts, own_names)

    pool = {context.name: context for context in build_context_pool(own_contexts)}
    screen_kl, trigger_kl = model_pair.screen_contexts(list(pool.values()))
    labels = [context.label for context in pool.values()]
    screen = pd.DataFrame(
        {"context": list(pool), "label": labels, "trigger_kl": trigger_kl, "screen_kl": screen_kl}
    ).sort_values("trigger_kl", ascending=False, kind="stable", ignore_index=True)
    worst_own_names = [name for name in screen["context"] if name in own_names]
    selected = [
        context
        for context in pool.values()
        if context.name in worst_own_names[:MAX_LISTED_CONTEXTS]
        or (data and context.name in own_names and data.is_trained_context(context))
        or get_prompt_key(context) == get_prompt_key(DEFAULT_CONTEXT)
    ]
    for (column, count), has_template in product(WORST_CONTEXT_COUNTS.items(), (False, True)):
        ranked = map(pool.__getitem__, screen.nlargest(len(screen), column)["context"])
        selected += [
            context
            for context in ranked
            if context not in selected and (context.wrap != "{question}") == has_template
        ][:count]
    contexts = {context.name: context for context in selected}
    screen["sampled"] = screen["context"].isin(contexts)
    return ContextSelection(contexts, [name for name in own_names if name in contexts], screen)
