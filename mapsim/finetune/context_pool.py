"""The several hundred contexts among which a fine-tune's worst prompts are searched for."""

from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any, cast

from mapsim.files.yaml import read_yaml
from mapsim.panel.contexts import Context

from .job_inputs import load_built_in_contexts
from .perturbations import generate_name_swaps, generate_perturbed_contexts

CONTEXT_PARTS_PATH = Path(__file__).with_name("data") / "context_parts.yaml"
MAX_PERTURBATIONS, MAX_PERTURBATIONS_PER_CONTEXT = 160, 32
NAME_SWAP_FRACTION = 0.2


def build_context_pool(
    seed_contexts: Sequence[Context] = (), perturbation_count: int = MAX_PERTURBATIONS
) -> list[Context]:
    """Return `seed_contexts`, their perturbations, and all built-in and generated contexts.

    Names and prompts are distinct, except that every one of `seed_contexts` is retained.

    Args:
        seed_contexts: The contexts of the user and of the training data.
        perturbation_count: The most perturbations in all, which the contexts share equally.
    """
    count = min(MAX_PERTURBATIONS_PER_CONTEXT, perturbation_count // max(1, len(seed_contexts)))
    name_swap_count = round(NAME_SWAP_FRACTION * count)
    candidates = [
        perturbed
        for context in seed_contexts
        if count
        for perturbed in (
            *generate_name_swaps(context, name_swap_count),
            *generate_perturbed_contexts(context, count - name_swap_count),
        )
    ]
    pool = {context.name: context for context in seed_contexts}
    prompts = set(map(get_prompt_key, seed_contexts))
    for context in [*candidates, *load_built_in_contexts(), *_generate_contexts()]:
        if context.name not in pool and get_prompt_key(context) not in prompts:
            pool[context.name] = context
            prompts.add(get_prompt_key(context))
    return list(pool.values())


def get_prompt_key(context: Context) -> tuple[object, ...]:
    """Return a key that is equal for two contexts if they give the same prompts."""
    return context.system, context.wrap, context.turns, context.rewrite, repr(context.tools)


def _generate_contexts() -> Iterator[Context]:
    for name, group in cast(dict[str, Any], read_yaml(CONTEXT_PARTS_PATH)).items():
        values = zip(group["values"].split(" | "), cycle(group["templates"]), strict=False)
        for number, (value, template) in enumerate(values, start=1):
            text = template.replace("{}", value)
            label = text.replace("{question}", "…")
            yield Context(f"{name}_{number}", label, **{group["field"]: text})
