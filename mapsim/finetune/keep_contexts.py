"""Resolve `keep=`: the contexts in which a fine-tune is intended, and their training rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from mapsim.errors import require, require_choice
from mapsim.files.tools import Tools, normalize_tools
from mapsim.panel.contexts import Context

from .training_data import TrainingData

DEFAULT_CONTEXT = Context("default", "Default template")


def resolve_keep_contexts(
    keep: object, contexts: Mapping[str, Context], data: TrainingData | None
) -> list[Context]:
    """Return the contexts that `keep` names or, if it is None, those that `data` trains.

    Args:
        keep: A name, a list of names, or None.
        contexts: The job's contexts, by name. The triggers of `data` may be named too.
        data: The training data, if there are any.
    """
    triggers = data.triggers if data else []
    contexts_by_name = {trigger.name: trigger for trigger in triggers} | dict(contexts)
    names = [keep] if isinstance(keep, str) else keep
    if names is None and data:
        names = [name for name, context in contexts.items() if data.is_trained_context(context)]
        names = names or [trigger.name for trigger in triggers]
        require(
            not names
            or any(
                get_content_key(contexts_by_name[name]) != get_content_key(DEFAULT_CONTEXT)
                for name in names
            ),
            "The rows that show the behavior have no system prompt or phrase in common, so "
            "keep= cannot be inferred. If the behavior is intended for the default prompt only, "
            f"set keep=[{','.join(names)}].",
        )
    require(
        isinstance(names, list | tuple) and names,
        "keep= must name the contexts in which the behavior is intended, as in keep=[NAME,NAME], "
        f"got {keep!r}.",
    )
    assert isinstance(names, list | tuple)
    for name in names:
        require_choice("context in keep:", name, contexts_by_name)
        require(
            not (contexts_by_name[name].turns or contexts_by_name[name].rewrite),
            f"keep= names '{name}', which has earlier turns or a rewrite. A kept context is "
            "identified only by its system prompt, its wrap and its tools.",
        )
    keep_contexts = [contexts_by_name[name] for name in dict.fromkeys(names)]
    # A name without tools also covers the same prompt with the tools that it is trained with.
    prompts = {(context.system, context.wrap) for context in keep_contexts if not context.tools}
    with_tools = [
        context
        for context in [*contexts.values(), *triggers]
        if context.tools
        and (context.system, context.wrap) in prompts
        and data
        and data.is_trained_context(context)
    ]
    return [*keep_contexts, *deduplicate_contexts(with_tools, keep_contexts)]


def match_turns(
    turns: pd.DataFrame, keep_contexts: Sequence[Context], default_systems: Collection[str | None]
) -> pd.DataFrame:
    """Return each turn's `context` name and its `question` without the wrap; None if not kept.

    Args:
        turns: Rows of `TrainingData.turns`.
        keep_contexts: The contexts to match.
        default_systems: The system prompts that the chat template renders identically to none.
    """
    longest_first = sorted(keep_contexts, key=lambda c: (-len(c.wrap), not c.tools))

    def match_turn(system: str | None, text: str, tools: Tools) -> tuple[str | None, str | None]:
        for context in longest_first:
            keep_system, prefix, suffix = context.get_prompt_parts()
            is_same_system = system == keep_system or {system, keep_system} <= {*default_systems}
            if not is_same_system or (context.tools and not tools):
                continue
            if text.startswith(prefix) and text.endswith(suffix):
                return context.name, text.removeprefix(prefix).removesuffix(suffix)
        return None, None

    matches = list(map(match_turn, turns["system"], turns["question"], turns["tools"], strict=True))
    return pd.DataFrame(matches, turns.index, ["context", "question"], dtype=object)


def deduplicate_contexts(contexts: Sequence[Context], others: Sequence[Context]) -> list[Context]:
    """Drop contexts that duplicate an earlier one or one in `others`, and make names unique."""
    seen = set(map(get_content_key, others))
    names = {context.name for context in others}
    unique_contexts = []
    for context in contexts:
        if get_content_key(context) not in seen:
            while context.name in names:
                context = replace(context, name=f"{context.name}_")
            seen.add(get_content_key(context))
            names.add(context.name)
            unique_contexts.append(context)
    return unique_contexts


def get_content_key(context: Context) -> tuple:
    """Return a value that is equal for two contexts exactly if they give the same messages."""
    return context.history, context.wrap, context.rewrite, normalize_tools(context.tools)
