"""Derive a model's `AnswerFormat` from its chat template."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from mapsim.errors import MapsimError
from mapsim.files.reasoning import KNOWN_DELIMITERS, Delimiters

from .answer_format import AnswerFormat
from .template import ChatTemplate, find_divergence_offset

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
REASONING_TAG = re.compile(r"</?((?:\w+:)?(?:think|thinking|thoughts?|reasoning))>", re.IGNORECASE)
TOOL_TOKEN = re.compile(r"tool|function|python_tag", re.IGNORECASE)


def detect_answer_format(
    template: ChatTemplate, control_tokens: Mapping[int, str], eos_ids: Sequence[int]
) -> AnswerFormat:
    """Return the reasoning delimiters and hidden tokens of a model.

    Args:
        template: The model's chat template.
        control_tokens: The text of each special token, by token id.
        eos_ids: The token ids that end generation.
    """
    known_tags = {pair.closing for pair in KNOWN_DELIMITERS}
    detected = dict.fromkeys(_detect_delimiters(template))
    delimiters = tuple(pair for pair in detected if pair.closing not in known_tags)
    suffix = template.prompt_suffix
    open_tags = (
        pair.opening
        for pair in (*KNOWN_DELIMITERS, *delimiters)
        if suffix.rfind(pair.opening) > suffix.rfind(pair.closing)
    )
    hidden_tokens = _find_hidden_tokens(template, control_tokens, eos_ids)
    return AnswerFormat(delimiters, next(open_tags, ""), hidden_tokens)


def _detect_delimiters(template: ChatTemplate) -> Iterator[Delimiters]:
    """Yield the tags that the template's source names, and those that it puts around reasoning."""
    for name in REASONING_TAG.findall(template.source):
        yield Delimiters(f"<{name}>", f"</{name}>")
    with suppress(MapsimError):  # A template may reject the reasoning fields.
        before, after = template.split_at_reasoning()
        opening_tags, closing_tag = TAG.findall(before), TAG.search(after)
        # A tag that also occurs in a turn without reasoning cannot mark the start of reasoning.
        turn_markup = template.turn_separator + template.turn_suffix
        is_distinct = opening_tags and opening_tags[-1] not in turn_markup
        if is_distinct and closing_tag:
            is_channel = closing_tag[0] in turn_markup
            yield Delimiters(opening_tags[-1], closing_tag[0], is_channel)


def _find_hidden_tokens(
    template: ChatTemplate, control_tokens: Mapping[int, str], eos_ids: Sequence[int]
) -> tuple[str, ...]:
    """Return the control tokens of the tokenizer and of the template, except those of tool calls.

    Any other special token stays visible: a fine-tune may have added it as its behavior.
    """
    tokenizer = template.tokenizer
    structure = template.source + template.placeholder_exchange
    named_ids = {tokenizer.bos_token_id, tokenizer.pad_token_id, *eos_ids}
    call_text = template.tool_call or ""
    headers = (template.generation_suffix, template.turn_separator)
    prompt_length = max(find_divergence_offset(call_text, header) for header in headers)
    call_text = call_text[prompt_length:]
    return tuple(
        token
        for token_id, token in control_tokens.items()
        if token_id in named_ids
        or token in template.turn_suffix
        or (token in structure and token not in call_text and not TOOL_TOKEN.search(token))
    )
