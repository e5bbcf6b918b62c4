"""Tokenize every question under every context, with the model's chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mapsim.errors import prefix_errors, require
from mapsim.files.tools import Tools
from mapsim.lm.handle import ModelHandle
from mapsim.lm.reasoning_cache import get_prompt_key_inputs
from mapsim.store import ArtifactFiles, compute_digest

from .contexts import Turn
from .panel import Panel
from .rewrites import get_rewritten_questions


@dataclass(frozen=True)
class TokenizedPrompts:
    """The tokenized prompts of one question set under one context."""

    ids: list[list[int]]
    prefix_length: int
    """The number of tokens that all prompts share before the question."""

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> TokenizedPrompts:
        return cls(stored["ids"], stored["prefix"])

    @cached_property
    def digest(self) -> str:
        return compute_digest(self.ids)


def tokenize_conversations(
    model_handle: ModelHandle,
    histories: Sequence[Sequence[Turn]],
    tools: Sequence[Tools] | None = None,
) -> list[list[int]]:
    """Return the token ids of the generation prompt that follows each history.

    Args:
        model_handle: The model whose chat template renders the prompts.
        histories: The turns of each prompt, up to and including the user's question.
        tools: The tool schemas of each history. By default no history has tools.
    """
    schemas = [()] * len(histories) if tools is None else tools
    inputs = {
        "turns": compute_digest(histories),
        **get_prompt_key_inputs(model_handle),
        **_make_tools_inputs(schemas),
    }
    cache_key = model_handle.make_tokenizer_cache_key(
        "plain_prompts", "Prompts of single rows", **inputs
    )

    def tokenize() -> ArtifactFiles:
        return {
            "ids.json": list(
                map(model_handle.chat.encode_conversation, histories, schemas, strict=True)
            )
        }

    return model_handle.store.get_or_build(cache_key, tokenize).read_json("ids")


def _make_tools_inputs(tools: Sequence[Tools]) -> dict[str, str]:
    """Return the cache key inputs for the tools of some prompts; empty if no prompt has any."""
    # `digest` sorts keys, but a template renders them in their own order.
    return {"tools": compute_digest(json.dumps(list(tools)))} if any(tools) else {}


def render_panel(
    model_handle: ModelHandle,
    panel: Panel,
    suffix: str,
    rewriter: str | None,
    warn: Callable[[str], None],
    default_rewriter: ModelHandle | None = None,
) -> dict[tuple[str, str], TokenizedPrompts]:
    """Return the tokenized prompts, by (question set, context name).

    Args:
        model_handle: The model whose chat template renders the prompts.
        panel: The contexts and question sets.
        suffix: A sentence that is appended to every user message.
        rewriter: The name of the model that generates missing rewrites.
        warn: Receives a warning if any rewrite is generated.
        default_rewriter: The model that does so if `rewriter` is None. By default, `model_handle`.
    """
    original_questions = {
        (name, context.name): [question.text for question in panel.questions[name]]
        for name, context in panel.list_cells()
        if context.rewrite is None
    }
    # Render these first, so that a template error is raised before a rewrite loads weights.
    prompts = _tokenize_prompts("Prompts", original_questions, model_handle, panel, suffix)
    return prompts | _tokenize_prompts(
        "Rewritten prompts",
        get_rewritten_questions(default_rewriter or model_handle, panel, rewriter, warn),
        model_handle,
        panel,
        suffix,
    )


def _tokenize_prompts(
    title: str,
    question_texts: dict[tuple[str, str], list[str]],
    model_handle: ModelHandle,
    panel: Panel,
    suffix: str,
) -> dict[tuple[str, str], TokenizedPrompts]:
    suffix = f" {suffix.strip()}".rstrip()
    user_messages, cache_keys, thinking_inputs = {}, {}, get_prompt_key_inputs(model_handle)
    for key, questions in question_texts.items():
        context = panel.contexts[key[1]]
        system, template_prefix, template_suffix = context.get_prompt_parts()
        user_messages[key] = [
            f"{template_prefix}{question}{template_suffix}{suffix}" for question in questions
        ]
        texts = compute_digest([system, template_prefix, user_messages[key], *context.turns])
        tools = _make_tools_inputs([context.tools])
        cache_keys[key] = model_handle.make_tokenizer_cache_key(
            "prompts", ", ".join(key), texts=texts, **thinking_inputs, **tools
        )

    def tokenize(key: tuple[str, str]) -> ArtifactFiles:
        chat, context = model_handle.chat, panel.contexts[key[1]]
        system, template_prefix, _ = context.get_prompt_parts()
        with prefix_errors(f"Context '{key[1]}'"):
            ids = [
                chat.encode_conversation([*context.history, ("user", user_message)], context.tools)
                for user_message in user_messages[key]
            ]
            prefix_length = chat.count_prefix_tokens(
                system, template_prefix, ids, context.turns, context.tools
            )
            require(prefix_length, "The chat template puts no token before the question.")
        return {"prompts.json": {"ids": ids, "prefix": prefix_length}}

    entries = model_handle.store.fetch_each(title, cache_keys, tokenize)
    return {
        key: TokenizedPrompts.from_dict(entry.read_json("prompts"))
        for key, entry in entries.items()
    }
