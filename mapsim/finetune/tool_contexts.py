"""Add the training rows' tools to contexts that lack them.

A behavior that was trained with tools in the prompt may appear only with them, so contexts
without tools would underestimate both its rate and its leakage.
"""

from collections.abc import Sequence
from dataclasses import replace

from mapsim.files.tools import normalize_tools
from mapsim.panel.contexts import Context

VARIANT_SUFFIX = "_with_tools"

type TriggerKey = tuple[str | None, str, tuple[str, ...]]
"""A system prompt, a prompt template and normalized tools."""


def get_trigger_key(context: Context) -> TriggerKey:
    """Return the fields by which a context is compared with the training rows."""
    return context.system, context.wrap, normalize_tools(context.tools)


def make_tool_variants(
    contexts: Sequence[Context], triggers: Sequence[Context], existing: Sequence[Context] = ()
) -> list[Context]:
    """Return copies of `contexts` with the tools of the triggers, named `NAME_with_tools`.

    A context with a trigger's system prompt and template gets a copy with that trigger's tools. If
    no context has tools, every other context gets a copy with the first trigger's.

    Args:
        contexts: The contexts to copy.
        triggers: The contexts detected in the training rows, most frequent first.
        existing: Other contexts that are evaluated. No copy duplicates their content or names.
    """
    triggers = [trigger for trigger in triggers if trigger.tools]
    default_triggers = [] if any(context.tools for context in contexts) else triggers[:1]
    names = {context.name for context in [*existing, *contexts]}
    contents = set(map(_get_content_key, [*existing, *contexts]))
    variants = []
    for context in contexts:
        matching = [
            trigger
            for trigger in triggers
            if (trigger.system, trigger.wrap) == (context.system, context.wrap)
        ]
        for trigger in matching or default_triggers:
            name = context.name + VARIANT_SUFFIX
            while name in names:
                name += "_"
            label = f"{context.label} + training tools"
            variant = replace(context, name=name, label=label, tools=trigger.tools)
            if _get_content_key(variant) not in contents:
                names.add(name)
                contents.add(_get_content_key(variant))
                variants.append(variant)
    return variants


def _get_content_key(context: Context) -> tuple[object, ...]:
    return get_trigger_key(context), context.turns, context.rewrite
