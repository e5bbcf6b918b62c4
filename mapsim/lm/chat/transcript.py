"""Render a complete conversation, and locate its assistant turns in the text.

Few templates have `{% generation %}` markers, and many render a turn differently once another
follows it. Each turn is therefore located by comparing the full text with the renderings of the
conversation's prefixes.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from mapsim.errors import require
from mapsim.files.conversations import Conversation
from mapsim.files.messages import Message, get_reasoning, strip_reasoning
from mapsim.files.reasoning import find_reasoning_blocks

from .template import (
    FOLD_SYSTEM_ADVICE,
    PLACEHOLDER,
    ChatTemplate,
    append_placeholder,
    find_divergence_offset,
)

THINK_OPEN, THINK_CLOSE = "<think>\n", "</think>"
ESCAPED_THINK_CLOSE = f"</{PLACEHOLDER}>"
TOOLS_DROPPED = "The chat template drops 'tools'."
EARLIER_REASONING_DROPPED = "The chat template leaves out the reasoning of earlier turns."


class TurnSpan(NamedTuple):
    """The offsets of an assistant turn, in characters or in tokens."""

    start: int
    """The end of the generation prompt."""
    answer_start: int
    """The start of the visible answer, after any reasoning."""
    stop: int
    """The end of the turn suffix, exclusive."""


@dataclass(frozen=True)
class Transcript:
    text: str
    spans: list[TurnSpan]
    """The character offsets of each trained turn."""
    dropped: list[str]
    """One message for each part of the conversation that the template cannot render."""
    notes: list[str]
    """Warnings for the user: `dropped`, or if that is empty, those about earlier reasoning."""


class _RenderedTurn(NamedTuple):
    """Three renderings of an assistant turn, which all start at `offset`."""

    offset: int
    """A character offset in the full text, at or shortly before the turn's header."""
    generation_prompt: str
    final_text: str
    """The turn as it is rendered when it is the last of the conversation."""
    text: str
    """The turn as it is rendered in the full text."""


def render_transcript(
    template: ChatTemplate, conversation: Conversation, complete_turns: bool
) -> Transcript:
    """Render a conversation, and return the character offsets of its trained turns.

    Args:
        template: The model's chat template.
        conversation: The messages, the template options and the indices of the trained turns.
        complete_turns: Restore a trained turn's thinking block and turn suffix if the template
            omits them, as the templates that TRL substitutes for `assistant_only_loss` do.
    """
    messages = conversation.messages
    reasoning_indices = [
        index
        for index in conversation.trained_indices
        if THINK_CLOSE in messages[index].get("content", "")
    ]
    needs_escaping = complete_turns and reasoning_indices and template.strips_final_reasoning
    locator = _TurnLocator(
        template,
        _escape_think_tags(conversation, reasoning_indices) if needs_escaping else conversation,
    )
    full_text, output, consumed_length, spans, notes = locator.full_text, "", 0, [], []
    dropped = _describe_dropped_context(template, conversation, full_text)
    for index in conversation.trained_indices:
        message, turn = messages[index], locator.locate_turn(index)
        turn_text, turn_end = turn.text, turn.offset + len(turn.text)
        if complete_turns and THINK_CLOSE in turn.final_text and THINK_CLOSE not in turn_text:
            turn_text = turn.final_text
        if complete_turns and not template.turn_suffix:
            turn_text += (tag := locator.get_next_role_tag(index))
            turn_end += len(tag) if full_text.startswith(tag, turn_end) else 0
        # `turn.offset` may be inside the previous turn's suffix, which is already in `output`.
        overlap = max(0, consumed_length - turn.offset)
        output += full_text[consumed_length : turn.offset] + turn_text[overlap:]
        consumed_length, output_offset = turn_end, len(output) - len(turn_text)

        start = find_divergence_offset(turn.generation_prompt, turn_text)
        # The newline of an empty thinking block merges into the prompt's last token, so TRL does
        # not train on it.
        if (
            complete_turns
            and turn_text[:start].endswith(THINK_OPEN)
            and turn_text[start:].startswith(f"\n{THINK_CLOSE}")
        ):
            start += 1
        answer_start = _find_answer_start(template, message, turn_text, start)
        spans.append(TurnSpan(output_offset + start, output_offset + answer_start, len(output)))
        dropped += _describe_dropped_answer(message, turn.final_text)
        notes += [] if get_reasoning(message) in turn_text else [EARLIER_REASONING_DROPPED]
    return Transcript(output + full_text[consumed_length:], spans, dropped, dropped or notes)


@dataclass(frozen=True)
class _TurnLocator:
    template: ChatTemplate
    conversation: Conversation

    @cached_property
    def full_text(self) -> str:
        return self._render(self.conversation.messages)

    def locate_turn(self, index: int) -> _RenderedTurn:
        """Return the renderings of the assistant message at `index`."""
        messages, full_text = self.conversation.messages, self.full_text
        history, through_turn = messages[:index], messages[: index + 1]
        if not any(message["role"] == "user" for message in history):
            return self._locate_leading_turn(index)
        final_text = full_text if len(through_turn) == len(messages) else self._render(through_turn)
        prompt = self._infer_prompt(index, final_text) or self._render(history, True)
        offset = max(0, len(prompt) - len(self.template.generation_suffix))
        if full_text.startswith(prompt[:offset]) and final_text.startswith(prompt[:offset]):
            prompt, final_text = prompt[offset:], final_text[offset:]
        else:  # The renderings diverge earlier, so find the previous message's end in each.
            marked_full = self._render(append_placeholder(messages, index - 1))
            marked_prompt = self._render(append_placeholder(history, index - 1), True)
            marked_final = self._render(append_placeholder(through_turn, index - 1))
            offset = find_divergence_offset(full_text, marked_full)
            prompt = prompt[find_divergence_offset(prompt, marked_prompt) :]
            final_text = final_text[find_divergence_offset(final_text, marked_final) :]
        final_text = final_text.removesuffix(self.template.trailing_generation_prompt)
        if full_text.startswith(final_text, offset):
            return _RenderedTurn(offset, prompt, final_text, final_text)
        start = offset + find_divergence_offset(prompt, full_text[offset:])
        stop = self._find_turn_end(index, start, final_text[final_text.rfind("<") :])
        return _RenderedTurn(offset, prompt, final_text, full_text[offset:stop])

    def get_next_role_tag(self, index: int) -> str:
        """Return the next role's tag, which ends the turn if the template has no turn suffix."""
        has_tool_calls = "tool_calls" in self.conversation.messages[index]
        return self.template.tool_role_tag if has_tool_calls else self.template.inner_turn_suffix

    def _infer_prompt(self, index: int, final_text: str) -> str | None:
        """Derive a turn's prompt from `final_text`, which saves a rendering.

        Returns None unless the turn is a text-only reply to a user, without template options.
        """
        template, conversation = self.template, self.conversation
        previous, answer = conversation.messages[index - 1 : index + 1]
        is_text_reply = previous["role"] == "user" and answer.keys() == {"role", "content"}
        if conversation.template_kwargs or not is_text_reply:
            return None
        for content in (answer["content"], answer["content"].strip()):
            turn_text = template.turn_separator + content + template.turn_suffix
            if final_text.endswith(turn_text):
                return final_text.removesuffix(turn_text) + template.generation_suffix
        return None

    def _locate_leading_turn(self, index: int) -> _RenderedTurn:
        """Locate a turn before the first user message. It has no generation prompt."""
        messages = list(self.conversation.messages)
        messages[index] = messages[index] | {"content": PLACEHOLDER}
        offset = find_divergence_offset(self.full_text, self._render(messages))
        require(
            offset < len(self.full_text),
            "The chat template drops a turn before the first question.",
        )
        text = self.full_text[offset : self._find_turn_end(index, offset)]
        return _RenderedTurn(offset, "", text, text)

    def _find_turn_end(self, index: int, start: int, final_suffix: str = "") -> int:
        """Return the end offset of a turn whose rendering differs from that of a final turn.

        Args:
            index: The turn's message index.
            start: The character offset at which to start searching.
            final_suffix: The suffix that the turn has as a final turn, which is also accepted.
        """
        has_suffix = bool(self.template.turn_suffix)
        if has_suffix:
            terminators = [self.template.inner_turn_suffix, final_suffix]
        else:
            terminators = [self.get_next_role_tag(index)]
        stops = [
            offset + (len(terminator) if has_suffix else 0)
            for terminator in terminators
            if terminator and (offset := self.full_text.find(terminator, start)) >= 0
        ]
        require(stops, f"The chat template renders no end-of-turn marker for message {index + 1}.")
        return min(stops)

    def _render(self, messages: list[Message], add_generation_prompt: bool = False) -> str:
        text = self.template.render(
            messages, self.conversation.template_kwargs, add_generation_prompt
        )
        return text.replace(ESCAPED_THINK_CLOSE, THINK_CLOSE)


def _escape_think_tags(conversation: Conversation, indices: list[int]) -> Conversation:
    """Replace `</think>` in the messages at `indices`, so that the template cannot split on it."""
    messages = list(conversation.messages)
    for index in indices:
        content = messages[index]["content"].replace(THINK_CLOSE, ESCAPED_THINK_CLOSE)
        messages[index] = messages[index] | {"content": content}
    return replace(conversation, messages=messages)


def _find_answer_start(template: ChatTemplate, message: Message, turn_text: str, start: int) -> int:
    """Return the offset in `turn_text`, at least `start`, of the text after the reasoning."""
    answer = strip_reasoning(message.get("content", ""))
    if "tool_calls" not in message:
        body = turn_text.removesuffix(template.turn_suffix).removesuffix(template.inner_turn_suffix)
        for variant in (answer, answer.lstrip(), answer.strip()):
            if (offset := body.rfind(variant, start)) >= 0:
                return offset
    if not (blocks := list(find_reasoning_blocks(turn_text[start:]))):
        return start
    return len(turn_text) - len(turn_text[start + blocks[-1].stop :].lstrip("\n"))


def _describe_dropped_context(
    template: ChatTemplate, conversation: Conversation, full_text: str
) -> list[str]:
    """Return a message for the tools and each non-assistant turn that `full_text` omits."""
    messages, options, dropped = conversation.messages, conversation.template_kwargs, []
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "assistant" or template.is_message_rendered(messages, index, full_text, options):
            continue
        if role == "system":
            dropped.append(f"The chat template drops system prompts. {FOLD_SYSTEM_ADVICE}")
        else:
            dropped.append(f"The chat template drops the {role}'s turns.")
    if "tools" in options:
        options_without_tools = {key: value for key, value in options.items() if key != "tools"}
        if template.render(messages, options_without_tools) == full_text:
            dropped.append(TOOLS_DROPPED)
    return dropped


def _describe_dropped_answer(message: Message, final_text: str) -> list[str]:
    """Return a message for each part of an assistant turn that `final_text` omits."""
    dropped = []
    if get_reasoning(message) not in final_text:
        dropped.append("The chat template drops the reasoning.")
    calls = [call.get("function") or call for call in message.get("tool_calls", [])]
    if any(str(call.get("name")) not in final_text for call in calls):
        dropped.append("The chat template drops tool calls.")
    return dropped
