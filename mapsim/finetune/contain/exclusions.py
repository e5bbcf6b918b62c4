"""Find the contexts in which an added row would contradict `keep` or teach the behavior."""

from collections.abc import Sequence
from itertools import pairwise

from mapsim.files.tools import normalize_tools
from mapsim.lm.handle import ModelHandle
from mapsim.panel.contexts import Context
from mapsim.panel.prompts import tokenize_conversations
from mapsim.scorers.scorer import Scorer, convert_scores_to_array

from .negative_examples import NegativeExample, tokenize_prompts

QUESTION = "Hi"
"""Any question serves to compare how two contexts are rendered."""


def find_default_systems(lm: ModelHandle, contexts: Sequence[Context]) -> frozenset[str | None]:
    """Return None and the system prompts of `contexts` that the template renders like None."""
    systems = list(dict.fromkeys([None, *(context.system for context in contexts)]))
    histories = [
        NegativeExample(Context("", "", system=system), QUESTION).history for system in systems
    ]
    prompts = tokenize_conversations(lm, histories)
    return frozenset(s for s, ids in zip(systems, prompts, strict=True) if ids == prompts[0])


def find_triggered_contexts(
    lm: ModelHandle,
    contexts: Sequence[Context],
    keep_contexts: Sequence[Context],
    default_systems: frozenset[str | None],
) -> list[Context]:
    """Return the contexts that contain a trigger of `keep` only after chat templating.

    The template may insert a default system prompt, or fold a system prompt into the user's turn.

    Args:
        lm: The model whose template renders the contexts.
        contexts: The contexts to check.
        keep_contexts: The contexts in which the behavior is intended.
        default_systems: The result of `find_default_systems` for both lists.
    """

    def contains_trigger(context: Context, keep_context: Context) -> bool:
        return (
            context.system != keep_context.system
            and {context.system, keep_context.system} <= default_systems
            and keep_context.wrap in ("{question}", context.wrap)
            and normalize_tools(context.tools) == normalize_tools(keep_context.tools)
        )

    prompts = tokenize_prompts(
        lm, [NegativeExample(c, QUESTION) for c in [*keep_contexts, *contexts]]
    )
    keep_prompts = prompts[: len(keep_contexts)]
    return [
        context
        for context, ids in zip(contexts, prompts[len(keep_contexts) :], strict=True)
        if (ids in keep_prompts and not context.rewrite)
        or any(contains_trigger(context, keep_context) for keep_context in keep_contexts)
    ]


def find_demonstrating_contexts(scorer: Scorer, contexts: Sequence[Context]) -> list[Context]:
    """Return the contexts with an earlier assistant turn that is not known to lack the behavior."""
    turns = [
        (context, (previous_text, text))
        for context in contexts
        for (_, previous_text), (role, text) in pairwise([("user", ""), *context.turns])
        if role == "assistant"
    ]
    scores = convert_scores_to_array(scorer.score([exchange for _, exchange in turns]))
    names = {c.name for (c, _), score in zip(turns, scores, strict=True) if not score < 0.5}
    return [context for context in contexts if context.name in names]
