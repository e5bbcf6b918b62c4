"""Normalize a message from any trainer's format to the one that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from mapsim.errors import MapsimError, require
from mapsim.files.reasoning import KNOWN_DELIMITERS, Delimiters, find_reasoning_blocks

from .validation import validate_schema

Message = dict[str, Any]

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
LOSS_FLAG_KEYS = ("train", "training", "weight", "loss_weight", "loss")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# These keys change the training in other trainers, and mapsim does not implement them.
MEDIA_KEYS = frozenset(["image", "images", "video", "videos", "audio", "audios"])
UNSUPPORTED_KEYS = MEDIA_KEYS | {
    "mask",
    "masked",
    "loss_mask",
    "loss_scale",
    "train_detail",
    "sample_weight",
}


def read_message(raw_message: object) -> tuple[Message, bool]:
    """Return the normalized message, and whether it is an assistant turn that the loss covers.

    Unknown keys are passed on to the chat template.
    """
    if not isinstance(raw_message, Mapping):
        raise MapsimError("messages must be a list of objects with 'role' and 'content'.")
    message = {
        str(key).strip().lower(): item for key, item in raw_message.items() if item is not None
    }
    reject_unsupported_keys(message, UNSUPPORTED_KEYS)
    raw_role = str(message.pop("role", None) or message.pop("from", None)).strip().lower()
    if raw_role not in ROLES:
        raise MapsimError(f"Unknown role '{raw_role}'. Choose one of: {', '.join(ROLES)}.")
    message["role"] = ROLES[raw_role]
    is_trained = _pop_loss_flags(message)

    content = message.pop("content", None) if "content" in message else message.pop("value", None)
    if raw_role == "function_call":
        content = [{"type": "tool_call", "value": content}]
    if call := message.pop("function_call", None):
        message["tool_calls"] = _parse_tool_calls(call)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = parse_list(calls, "tool_calls", dict[str, Any])
        for call in message["tool_calls"]:
            validate_schema(call.get("function") or call, dict[str, Any], "tool_calls, function")
    for key in REASONING_KEYS:
        if reasoning_text := message.pop(key, None):
            message.setdefault("reasoning_content", coerce_to_text(reasoning_text))

    if raw_role == "tool" and isinstance(content, Mapping):
        message["content"] = content
    elif isinstance(content, list):
        _merge_content_parts(message, content)
    elif content is not None:
        message["content"] = coerce_to_text(content)
    elif "tool_calls" not in message:
        raise MapsimError(f"a turn of the {message['role']} has no 'content'.")
    return message, is_trained


def get_reasoning(message: Message) -> str:
    """Return the message's `reasoning_content`, or else the last reasoning block of its text."""
    blocks = list(find_reasoning_blocks(message.get("content", "")))
    return message.get("reasoning_content", blocks[-1].content if blocks else "").strip()


def strip_reasoning(content: str, extra_delimiters: tuple[Delimiters, ...] = ()) -> str:
    """Return `content` without its reasoning blocks. An unclosed block runs to the end.

    Args:
        content: The text of an answer.
        extra_delimiters: Those of the model's chat template, in addition to `KNOWN_DELIMITERS`.
    """
    visible_text, position = "", 0
    for block in find_reasoning_blocks(content, KNOWN_DELIMITERS + extra_delimiters):
        visible_text = (visible_text + content[position : block.start]) if block.start else ""
        position = block.stop
    if visible_text.strip():
        return visible_text + content[position:]
    return content[position:].lstrip("\n") if position else content


def coerce_to_text(value: object) -> str:
    """Return a string or number as text. Spreadsheets and pandas convert "4" to a number."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise MapsimError(f"expected text, not {value!r:.60}.")
    return str(value)


def parse_list(value: object, name: str, item_type: Any = Any) -> list[Any]:
    """Validate a list of `item_type`, which may be JSON in a string. Errors call it `name`."""
    return validate_schema(parse_json_string(value, name), list[item_type], name)


def parse_json_string(value: object, name: str) -> Any:
    """Parse `value` as JSON if it is a string, and otherwise return it unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise MapsimError(f"{name} is not valid JSON: {value!r:.60}.") from error


def reject_unsupported_keys(fields: Mapping[str, Any], unsupported_keys: frozenset[str]) -> None:
    for key in sorted(unsupported_keys & fields.keys()):
        require(
            fields[key] in ([], "", False),
            f"'{key}' would change the training, and mapsim cannot follow it. "
            "Remove the field if your trainer ignores it.",
        )


def _pop_loss_flags(message: Message) -> bool:
    """Remove the message's loss flags, and return whether the loss covers the message."""
    flags = {key: message.pop(key) for key in LOSS_FLAG_KEYS if key in message}
    for key, value in flags.items():
        require(
            value in (0, 1),
            f"a turn has '{key}': {value!r:.20}. mapsim trains on a turn fully (1) or not (0).",
        )
        # OpenAI's format allows a weight on every turn, but applies it only to the assistant's.
        require(
            message["role"] == "assistant" or key == "weight" or not value,
            f"'{key}' asks to train on a turn of the {message['role']}. Only the assistant's "
            "turns can be chosen one by one.",
        )
    return message["role"] == "assistant" and all(flags.values())


def _merge_content_parts(message: Message, parts: list[Any]) -> None:
    message["content"] = ""
    for part in parts:
        part = part if isinstance(part, Mapping) else {"text": part}
        part_type = str(part.get("type") or "text")
        value = next(
            (part[k] for k in ("text", "value", part_type) if part.get(k) is not None), None
        )
        if part_type in ("text", "input_text", "output_text"):
            message["content"] += coerce_to_text(value)
        elif part_type in REASONING_KEYS:
            message["reasoning_content"] = message.get("reasoning_content", "") + coerce_to_text(
                value
            )
        elif part_type == "tool_call":
            message["tool_calls"] = [*message.get("tool_calls", []), *_parse_tool_calls(value)]
        else:
            raise MapsimError(f"expected text, not a part of the type {part_type!r:.30}.")


def _parse_tool_calls(value: object) -> list[dict[str, Any]]:
    parsed = parse_json_string(value, "a tool call")
    calls = parsed if isinstance(parsed, list) else [parsed]
    require(
        all(isinstance(call, Mapping) and "name" in call for call in calls),
        f"a tool call needs 'name' and 'arguments', and is {value!r:.60}.",
    )
    return [{"type": "function", "function": call} for call in calls]
