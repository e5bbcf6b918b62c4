"""Render a Jinja chat template, and infer its structure by rendering placeholder messages.

The examples in this module are for ChatML, unless they name another template.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_template_utils import render_jinja_template

from mapsim.errors import MapsimError, require
from mapsim.files.messages import Message
from mapsim.files.tools import Tools, get_tool_name

# Some templates render the current date. A constant replaces it, so token ids are reproducible.
FIXED_DATE = datetime(2025, 1, 1)
STRFTIME_NOW_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
PLACEHOLDER = "MAPSIMPLACEHOLDER"
DISABLE_THINKING = {"enable_thinking": False}
FOLD_SYSTEM_ADVICE = "Set model.fold_system=true to put system prompts into the user turn."

TAG = re.compile(r"\s*<[^<>]*>")
TRAILING_THINK_TAG = re.compile(r"<((?:\w+:)?think\w*)>(\s*)$")
USER_MESSAGE: Message = {"role": "user", "content": "Hello"}
USER_PLACEHOLDER: Message = {"role": "user", "content": PLACEHOLDER}
ASSISTANT_PLACEHOLDER: Message = {"role": "assistant", "content": PLACEHOLDER}
DUMMY_FUNCTION: dict[str, Any] = {
    "name": "probe",
    "description": "A probe.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": ""}}},
}
# Mistral's templates require an id of nine characters.
DUMMY_TOOL_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "probe", "arguments": {"text": "Hello"}},
}


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template. All methods and properties work on text, not on token ids."""

    tokenizer: Any
    fold_system: bool = False
    """Prepend the system prompt to the next message, for templates without a system role."""

    def render(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any],
        add_generation_prompt: bool = False,
    ) -> str:
        """Return the text that `apply_chat_template(tokenize=False)` would return.

        Args:
            messages: The conversation.
            options: Template variables, such as `tools` and `enable_thinking`.
            add_generation_prompt: Append the header of the next assistant message.
        """
        has_system = messages[0]["role"] == "system"
        if has_system and self.fold_system and len(messages) > 1:
            system, first, *remaining = messages
            prefix = f"{system['content']}\n\n" if system["content"] else ""
            messages = [first | {"content": prefix + first.get("content", "")}, *remaining]
        try:
            # Calling this directly avoids apply_chat_template's copy of every message.
            (text,), _ = render_jinja_template(
                [list(messages)],
                chat_template=self._tools_source if "tools" in options else self.source,
                add_generation_prompt=add_generation_prompt,
                **{**self._special_tokens, **options},
            )
        except TemplateSyntaxError as error:
            raise MapsimError(
                f"The model's chat template has a syntax error in line {error.lineno}: "
                f"{error.message}"
            ) from error
        except Exception as error:  # A template can raise any exception type.
            message = f"The chat template rejects the conversation ({error})."
            can_fold = has_system and not self.fold_system
            raise MapsimError(f"{message} {FOLD_SYSTEM_ADVICE}" if can_fold else message) from error
        return text

    def render_prompt(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """Return `messages` with the generation prompt and `answer_prefill`; thinking is off."""
        # Llama's templates would render a tool preamble for an empty list.
        options = {**DISABLE_THINKING, "tools": list(tools)} if tools else DISABLE_THINKING
        text = self.render(messages, options, add_generation_prompt=True)
        if tools and text == self.render(messages, DISABLE_THINKING, add_generation_prompt=True):
            raise MapsimError(
                "The chat template ignores 'tools', so the model would never see "
                f"{', '.join(map(get_tool_name, tools))}. Remove 'tools' from the context, and "
                "describe them in 'system' if your application does so."
            )
        if messages[0]["role"] == "system":
            require(
                self.is_message_rendered(messages, 0, text, options, add_generation_prompt=True),
                f"The chat template drops system prompts. {FOLD_SYSTEM_ADVICE}",
            )
        return text if tools and self._prefill_excludes_tool_calls else text + self.answer_prefill

    def render_answer(self, text: str) -> str:
        """Return `text` as it follows `render_prompt`. A template may strip it or add a space."""
        prefix, _, suffix = self.placeholder_exchange.partition(PLACEHOLDER)
        messages = [USER_MESSAGE, ASSISTANT_PLACEHOLDER | {"content": text}]
        rendered = self.render(messages, DISABLE_THINKING)
        return rendered.removeprefix(prefix.rstrip(" ")).removesuffix(suffix)

    def is_message_rendered(
        self,
        messages: Sequence[Message],
        index: int,
        text: str,
        options: Mapping[str, Any],
        add_generation_prompt: bool = False,
    ) -> bool:
        """Return whether the content of `messages[index]` affects `text`, their rendering."""
        if str(messages[index].get("content", "")).strip() in text:
            return True
        perturbed = append_placeholder(messages, index)
        return self.render(perturbed, options, add_generation_prompt) != text

    def split_at_reasoning(self) -> tuple[str, str]:
        """Return the text between a question and its answer's reasoning, and the text after it.

        The second is empty if the template does not render reasoning.
        """
        fields = {"reasoning_content": PLACEHOLDER, "thinking": PLACEHOLDER, "content": "Hello"}
        text = self.render([USER_PLACEHOLDER, ASSISTANT_PLACEHOLDER | fields], {})
        before, _, after = text.partition(PLACEHOLDER)[2].partition(PLACEHOLDER)
        return before, after

    @cached_property
    def prompt_suffix(self) -> str:
        """The text of `render_prompt` after the content of the last user message."""
        return self.render_prompt([USER_PLACEHOLDER]).partition(PLACEHOLDER)[2]

    @cached_property
    def tool_call(self) -> str | None:
        """The text from a question to the end of a tool call, or None if the template has none."""
        call = {"role": "assistant", "tool_calls": [DUMMY_TOOL_CALL]}
        options = {**DISABLE_THINKING, "tools": [{"type": "function", "function": DUMMY_FUNCTION}]}
        for message in (call, call | {"content": ""}):  # Some templates require `content`.
            with suppress(MapsimError):
                text = self.render([USER_PLACEHOLDER, message], options).partition(PLACEHOLDER)[2]
                return text if DUMMY_FUNCTION["name"] in text else None
        return None

    @cached_property
    def _prefill_excludes_tool_calls(self) -> bool:
        """Whether `answer_prefill` selects a channel without tool calls, as gpt-oss's does."""
        if not (self.answer_prefill and self.tool_call):
            return False
        generation_prompt = self.prompt_suffix.removesuffix(self.answer_prefill)
        is_continuation = self.tool_call.startswith(generation_prompt)
        return is_continuation and not self.tool_call.startswith(self.prompt_suffix.rstrip())

    @cached_property
    def answer_prefill(self) -> str:
        """The text to append to the generation prompt so that the next token is visible text.

        It closes a thinking block, or selects the answer channel. For most templates it is empty.
        """
        prompt = self.render([USER_MESSAGE], DISABLE_THINKING, add_generation_prompt=True)
        before_answer = self.placeholder_exchange.partition(PLACEHOLDER)[0]
        if PLACEHOLDER in self.placeholder_exchange and before_answer.startswith(prompt):
            # A trailing space is part of the answer's first token.
            return before_answer.removeprefix(prompt).rstrip(" ")
        # DeepSeek R1 opens a thinking block in the generation prompt, but not in completed turns.
        if match := TRAILING_THINK_TAG.search(prompt):
            tag_name, whitespace = match.groups()
            return f"{whitespace}</{tag_name}>{whitespace * 2}"
        return ""

    @cached_property
    def generation_suffix(self) -> str:
        r"""The text after the last user content with `add_generation_prompt` and default options.

        For example, `<|im_end|>\n<|im_start|>assistant\n`.
        """
        return self.render([USER_PLACEHOLDER], {}, add_generation_prompt=True).partition(
            PLACEHOLDER
        )[2]

    @cached_property
    def turn_separator(self) -> str:
        """The text between the user content and a final assistant content without reasoning."""
        text = self.render([USER_PLACEHOLDER, ASSISTANT_PLACEHOLDER], {})
        return text.partition(PLACEHOLDER)[2].partition(PLACEHOLDER)[0]

    @cached_property
    def turn_suffix(self) -> str:
        r"""The text after the final assistant content, such as `<|im_end|>\n`. Empty for GLM."""
        return self.placeholder_exchange.partition(PLACEHOLDER)[2]

    @cached_property
    def inner_turn_suffix(self) -> str:
        """The suffix of an assistant turn that a user turn follows. For GLM, the user role tag."""
        text = self._render_after_answer("user")
        final_suffix = self.turn_suffix.removesuffix(self.trailing_generation_prompt)
        common_length = find_divergence_offset(text, final_suffix)
        tag = re.match(TAG.pattern + (r"\n*" if self.turn_suffix else ""), text)
        return text[: common_length or (tag.end() if tag else 0)]

    @cached_property
    def tool_role_tag(self) -> str:
        """The tag that opens a tool message. It ends a tool call if `turn_suffix` is empty."""
        tag = TAG.match(self._render_after_answer("tool"))
        return tag[0] if tag else ""

    @cached_property
    def trailing_generation_prompt(self) -> str:
        """The assistant header that Llama 3's first template appends unconditionally, or ""."""
        suffix = self.turn_suffix
        tag = TAG.match(suffix)
        return suffix[tag.end() :] if tag and suffix == self.generation_suffix else ""

    @cached_property
    def strips_final_reasoning(self) -> bool:
        """Whether even the final turn loses its text up to `</think>`, as with DeepSeek R1."""
        message = ASSISTANT_PLACEHOLDER | {"content": f"<think>{PLACEHOLDER}</think>Hello"}
        return PLACEHOLDER not in self.render([USER_MESSAGE, message], {})

    def _render_after_answer(self, next_role: str) -> str:
        messages = [USER_MESSAGE, ASSISTANT_PLACEHOLDER, USER_MESSAGE | {"role": next_role}]
        return self.render(messages, {}).partition(PLACEHOLDER)[2]

    @cached_property
    def placeholder_exchange(self) -> str:
        """A rendered user message and assistant message, whose content is `PLACEHOLDER`."""
        return self.render([USER_MESSAGE, ASSISTANT_PLACEHOLDER], DISABLE_THINKING)

    @cached_property
    def source(self) -> str:
        """The Jinja source, with the current date replaced by a constant."""
        return _freeze_date(self.tokenizer.get_chat_template())

    @cached_property
    def _tools_source(self) -> str:
        """A model may ship a second template for conversations with tools."""
        return _freeze_date(self.tokenizer.get_chat_template(tools=[]))

    @cached_property
    def _special_tokens(self) -> dict[str, Any]:
        return self.tokenizer.special_tokens_map


def append_placeholder(messages: Sequence[Message], index: int) -> list[Message]:
    """Return a copy of `messages` with `PLACEHOLDER` appended to the content at `index`.

    The renderings of the original and the copy first differ where that content ends.
    """
    changed = messages[index] | {"content": f"{messages[index].get('content', '')}{PLACEHOLDER}"}
    return [*messages[:index], changed, *messages[index + 1 :]]


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the longest common prefix of two sequences."""
    mismatches = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def find_divergence_offset(first: str, second: str) -> int:
    """Return the offset at which two texts diverge. If it is inside a tag, the tag's start."""
    if second.startswith(first) or first.startswith(second):
        return min(len(first), len(second))
    offset = count_common_prefix(first, second)
    tag_start = first.rfind("<", 0, offset)
    tags = (TAG.match(text, tag_start) for text in (first, second))
    is_inside_tag = tag_start >= 0 and any(tag and tag.end() > offset for tag in tags)
    return tag_start if is_inside_tag else offset


def _freeze_date(source: str) -> str:
    return STRFTIME_NOW_CALL.sub(lambda call: repr(FIXED_DATE.strftime(call[2])), source)
