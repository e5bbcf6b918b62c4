"""Parse training rows in the common formats: messages, prompt-completion, Alpaca, ShareGPT."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mapsim.errors import MapsimError, prefix_errors, require
from mapsim.files.messages import (
    UNSUPPORTED_KEYS,
    Message,
    coerce_to_text,
    get_reasoning,
    parse_json_string,
    parse_list,
    read_message,
    reject_unsupported_keys,
    strip_reasoning,
)
from mapsim.files.records import read_records
from mapsim.files.text import MEGABYTE

from .validation import validate_schema
from .vertex import CONTENTS_KEY, pop_vertex_messages

MAX_TRAINING_FILE_BYTES = 2000 * MEGABYTE
# The aliases of each field, in order of precedence.
CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question", "query", "input")
COMPLETION_KEYS = ("completion", "output", "response", "answer")
SYSTEM_KEYS = ("system", "system_prompt")
KTO_LABEL_KEYS = ("label", "kto_tag")
UNSUPPORTED_ROW_KEYS = UNSUPPORTED_KEYS | {
    "input_ids",
    "labels",
    "completion_mask",
    "assistant_masks",
}
ADDED_BY_KEY = "added_by"

Turn = tuple[str, str]
FlaggedMessages = list[tuple[Message, bool]]
"""Messages, each with whether the loss covers it."""


@dataclass(frozen=True)
class Conversation:
    """A training row, normalized to chat messages."""

    messages: list[Message]
    trained_indices: list[int]
    """The indices in `messages` of the assistant turns that the loss covers."""
    location: str
    """The row's file and line, for error messages."""
    completion_start: int | None
    """The index of the completion's first message; None unless the row is prompt-completion."""
    is_raw_text: bool
    """Whether the row is two strings, which TRL concatenates without a chat template."""
    template_kwargs: dict[str, Any]
    """Keyword arguments of the chat template: `tools`, and the row's `chat_template_kwargs`."""
    ignored_keys: list[str]
    """The keys of the row's unused, non-empty fields."""

    @property
    def history(self) -> tuple[Turn, ...]:
        """The role and text of every turn before the last answer."""
        preceding_messages = self.messages[: self.trained_indices[-1]]
        return tuple(
            (message["role"], str(message.get("content", ""))) for message in preceding_messages
        )

    @property
    def answer(self) -> str:
        return self.messages[self.trained_indices[-1]].get("content", "")

    def get_turn_texts(self, index: int) -> tuple[str | None, str, str]:
        """Return the system prompt, last user text and answer (without reasoning) at `index`."""
        content_by_role = {
            message["role"]: message.get("content", "") for message in self.messages[: index + 1]
        }
        return (
            content_by_role.get("system"),
            content_by_role.get("user", ""),
            strip_reasoning(content_by_role["assistant"]),
        )

    def is_direct_answer(self, index: int) -> bool:
        """Return whether the message at `index` answers the first question, without a tool call."""
        roles = [message["role"] for message in self.messages[:index]]
        return roles in (["user"], ["system", "user"]) and "tool_calls" not in self.messages[index]

    def has_reasoning(self, index: int) -> bool:
        return bool(get_reasoning(self.messages[index]))


def read_conversations(source: object, name: str = "train") -> list[Conversation]:
    """Load all rows of `source` into memory, except those whose KTO label is false."""
    conversations = []
    for row in read_records(source, name, MAX_TRAINING_FILE_BYTES):
        fields = row.get_normalized_fields()
        with prefix_errors(row.location):
            conversations.append(parse_conversation(fields, row.location))
    return [parsed_row for parsed_row in conversations if parsed_row]


def parse_conversation(fields: Mapping[str, Any], location: str) -> Conversation | None:
    """Parse a training row, or return None if its KTO label is false.

    Args:
        fields: The row, with lower-case keys.
        location: The row's file and line.
    """
    unparsed = dict(fields)
    unparsed.pop(ADDED_BY_KEY, None)
    _validate_fields(unparsed)
    if not _pop_kto_label(unparsed):
        return None
    masked: FlaggedMessages
    if key := find_first_key(unparsed, CONVERSATION_KEYS):
        masked, trainable, has_completion = [], _parse_messages(unparsed.pop(key), key), False
    elif is_vertex_row(unparsed):
        turns = _parse_messages(pop_vertex_messages(unparsed), CONTENTS_KEY)
        masked, trainable, has_completion = [], turns, False
    else:
        has_completion = "prompt" in unparsed and "completion" in unparsed
        masked, trainable = _pop_prompt_and_completion(unparsed, has_completion)
    first_message, _ = [*masked, *trainable][0]
    if (key := find_first_key(unparsed, SYSTEM_KEYS)) and first_message["role"] != "system":
        masked.insert(0, read_message({"role": "system", "content": unparsed.pop(key)}))
    messages = [message for message, _ in [*masked, *trainable]]
    trained_indices = [
        len(masked) + index for index, (_, is_trained) in enumerate(trainable) if is_trained
    ]
    _validate_messages(messages, trained_indices)

    options = _pop_template_options(unparsed)
    contents = [message.get("content") for message in messages]
    is_bare = has_completion and contents == [fields["prompt"], fields["completion"]]
    ignored_keys = [key for key, value in unparsed.items() if value not in ("", [], {})]
    completion_start = len(masked) if has_completion else None
    return Conversation(
        messages, trained_indices, location, completion_start, is_bare, options, ignored_keys
    )


def find_first_key(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    """Return the first of `keys` that has a non-empty value in `fields`, or None."""
    return next((key for key in keys if fields.get(key) not in (None, "", [])), None)


def is_vertex_row(fields: Mapping[str, Any]) -> bool:
    """Return whether a row, with lower-case keys, has its turns in Vertex AI's `contents`."""
    return bool(fields.get(CONTENTS_KEY)) and not _has_turn_fields(fields)


def is_text_row(fields: Mapping[str, Any]) -> bool:
    """Return whether a row, with lower-case keys, has its whole conversation in `text`."""
    return isinstance(fields.get("text"), str) and not _has_turn_fields(fields)


def _has_turn_fields(fields: Mapping[str, Any]) -> bool:
    has_pair = find_first_key(fields, PROMPT_KEYS) and find_first_key(fields, COMPLETION_KEYS)
    return bool(has_pair or find_first_key(fields, CONVERSATION_KEYS))


def _validate_fields(unparsed: dict[str, Any]) -> None:
    require(
        not find_first_key(unparsed, ("chosen", "rejected", "rejected_response")),
        "it is a preference (DPO) row, with 'chosen' and 'rejected', and mapsim follows "
        "supervised fine-tunes. Such pairs can describe a behavior, as behavior=.",
    )
    reject_unsupported_keys(unparsed, UNSUPPORTED_ROW_KEYS)
    for key in ("weight", "loss_weight"):
        require(
            unparsed.pop(key, 1) in (1, "1", "1.0"),
            f"the row has a '{key}' other than 1, and mapsim gives all rows the same weight.",
        )


def _pop_kto_label(unparsed: dict[str, Any]) -> bool:
    """Remove any boolean KTO label, and return it (default True). Other labels are metadata."""
    keys = [key for key in KTO_LABEL_KEYS if str(unparsed.get(key)).lower() in ("true", "false")]
    return "false" not in [str(unparsed.pop(key)).lower() for key in keys]


def _parse_messages(value: object, key: str) -> FlaggedMessages:
    turns = [read_message(message) for message in parse_list(value, key)]
    require(turns, f"'{key}' is empty.")
    return turns


def _pop_prompt_and_completion(
    unparsed: dict[str, Any], has_completion: bool
) -> tuple[FlaggedMessages, FlaggedMessages]:
    """Return the messages that the loss never covers, and those that it may cover."""
    prompt_key = find_first_key(unparsed, PROMPT_KEYS)
    completion_key = find_first_key(unparsed, COMPLETION_KEYS)
    if not (prompt_key and completion_key):
        raise MapsimError(
            "expected 'messages', 'conversations', 'prompt' and 'completion', or 'instruction' "
            f"and 'output', none of them empty. The row has: {', '.join(unparsed)}."
        )
    prompt, answer = unparsed.pop(prompt_key), unparsed.pop(completion_key)
    if instruction := unparsed.pop("instruction", None):
        require(
            str(instruction).strip() in str(prompt),
            "it has an 'instruction' beside its 'prompt'. Join them, or remove one.",
        )
    # Dolly's `context` is Alpaca's `input`.
    for key in ["input", "context"] if prompt_key == "instruction" else ["input"]:
        if (input_text := unparsed.pop(key, "")) != "":
            require(not isinstance(prompt, list), f"it has an '{key}' beside a list of messages.")
            prompt = f"{coerce_to_text(prompt)}\n{coerce_to_text(input_text)}"
    prompt_messages = _parse_history(unparsed.pop("history", None) or [])
    prompt_messages += _parse_field(prompt, "user", prompt_key)
    completion_messages = _parse_field(answer, "assistant", completion_key)
    if has_completion:
        return prompt_messages, completion_messages
    # `history` is LLaMA-Factory's field, and its loss covers the answers in it.
    return [], [*prompt_messages, *completion_messages]


def _parse_field(value: object, role: str, key: str) -> FlaggedMessages:
    if isinstance(value, list):
        return _parse_messages(value, key)
    raw_message = value if isinstance(value, Mapping) else {"role": role, "content": value}
    return [read_message(raw_message)]


def _parse_history(value: object) -> FlaggedMessages:
    return [
        read_message({"role": role, "content": content})
        for pair in parse_list(value, "history", tuple[Any, Any])
        for role, content in zip(["user", "assistant"], pair, strict=True)
    ]


def _validate_messages(messages: list[Message], trained_indices: list[int]) -> None:
    roles = [message["role"] for message in messages]
    require("assistant" in roles, f"the last turn is the {roles[-1]}'s, so there is no answer.")
    require(trained_indices, "none of the assistant's turns is to be trained on.")
    require("user" in roles[: trained_indices[-1]], "the user never speaks before the answer.")
    last_answer = messages[trained_indices[-1]]
    require(
        last_answer.get("content", "").strip() or "tool_calls" in last_answer,
        "the answer is empty.",
    )


def _pop_template_options(unparsed: dict[str, Any]) -> dict[str, Any]:
    template_kwargs = parse_json_string(
        unparsed.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs"
    )
    template_kwargs = validate_schema(template_kwargs, dict[str, Any], "chat_template_kwargs")
    options = {key: value for key, value in template_kwargs.items() if value is not None}
    tools = parse_list(unparsed.pop("tools", None) or [], "tools", dict[str, Any])
    functions = parse_list(unparsed.pop("functions", None) or [], "functions")
    tools = [*tools, *({"type": "function", "function": function} for function in functions)]
    # Llama's templates render a tool preamble even for an empty list.
    return {"tools": tools} | options if tools else options
