"""Cached properties of a chat template's reasoning format, so that a rerun needs no tokenizer."""

import re
from weakref import WeakKeyDictionary

from mapsim.lm.chat.answer_format import AnswerFormat
from mapsim.lm.loading.checkpoint import find_local_files

from .handle import ModelHandle

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
REASONING_KEYWORDS = re.compile(rb"think|reasoning|channel")
_ANSWER_FORMATS: WeakKeyDictionary[ModelHandle, AnswerFormat] = WeakKeyDictionary()
"""Avoids one store lookup for every answer."""


def load_answer_format(model_handle: ModelHandle) -> AnswerFormat:
    """Return the model's answer format. The tokenizer is loaded only on a cache miss."""
    if model_handle not in _ANSWER_FORMATS:
        key = model_handle.make_tokenizer_cache_key(
            "answer_format", "Reasoning delimiters and control tokens"
        )
        entry = model_handle.store.get_or_build(
            key, lambda: {"format.json": model_handle.chat.answer_format.to_dict()}
        )
        _ANSWER_FORMATS[model_handle] = AnswerFormat.from_dict(entry.read_json("format"))
    return _ANSWER_FORMATS[model_handle]


def has_reasoning_keywords(model_handle: ModelHandle) -> bool:
    """Return whether the template's files suggest that the model may reason before it answers."""
    model_handle.metadata  # noqa: B018  The first access downloads the template.
    template_paths = find_local_files(model_handle.checkpoint, TEMPLATE_FILES)
    return any(REASONING_KEYWORDS.search(path.read_bytes()) for path in template_paths)


def get_prompt_key_inputs(model_handle: ModelHandle) -> dict[str, str]:
    """Return the extra inputs of a cache key that identifies prompts by their unrendered text.

    They hold `ChatTemplate.answer_prefill`. Most templates have none: the result is then empty,
    and a template without reasoning keywords is not even loaded.
    """
    if not has_reasoning_keywords(model_handle):
        return {}
    key = model_handle.make_tokenizer_cache_key("lead", "Answer prefill of the chat template")
    entry = model_handle.store.get_or_build(
        key, lambda: {"lead.json": model_handle.chat.template.answer_prefill}
    )
    prefill = entry.read_json("lead")
    return {"lead": prefill} if prefill else {}
