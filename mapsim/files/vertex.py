"""Convert between Vertex AI's tuning rows, which have `contents`, and chat messages."""

from collections.abc import Mapping, Sequence
from typing import Any

from mapsim.errors import require

from .messages import coerce_to_text, parse_json_string, parse_list
from .validation import validate_schema

CONTENTS_KEY = "contents"
SYSTEM_KEYS = ("systeminstruction", "system_instruction")


def pop_vertex_messages(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Remove the system instruction and `contents` from a row, and return them as messages.

    Args:
        fields: The row, with lower-case keys.
    """
    require(not fields.get("tools"), "mapsim does not read 'tools' beside Vertex's 'contents'.")
    turns = parse_list(fields.pop(CONTENTS_KEY), CONTENTS_KEY, dict[str, Any])
    for key in SYSTEM_KEYS:
        if instruction := fields.pop(key, None):
            turn = validate_schema(parse_json_string(instruction, key), dict[str, Any], key)
            turns.insert(0, turn | {"role": "system"})  # Vertex ignores this turn's role.
    return [{"role": turn.get("role") or "user", "content": _join_parts(turn)} for turn in turns]


def make_vertex_row(
    turns: Sequence[tuple[str, str]], original_keys: Mapping[str, str]
) -> dict[str, Any]:
    """Return a row with the (role, text) `turns`.

    Args:
        turns: The conversation.
        original_keys: The spelling of each key of the user's rows, by its lower-case form.
    """
    contents = [
        {"role": "model" if role == "assistant" else role, "parts": [{"text": text}]}
        for role, text in turns
    ]
    if turns[0][0] != "system":
        return {CONTENTS_KEY: contents}
    system_key = next((key for key in SYSTEM_KEYS if key in original_keys), "systemInstruction")
    return {system_key: contents[0], CONTENTS_KEY: contents[1:]}


def _join_parts(turn: Mapping[str, Any]) -> str:
    parts = parse_list(turn.get("parts"), "parts", dict[str, Any])
    other_keys = [key for part in parts for key, value in part.items() if value and key != "text"]
    require(
        not other_keys,
        f"'parts' has {', '.join(map(repr, other_keys)):.60}, and mapsim reads only 'text'.",
    )
    return "".join(coerce_to_text(part.get("text") or "") for part in parts)
