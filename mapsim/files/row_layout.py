"""Append rows to a user's training data, in the data's own layout."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mapsim.errors import MapsimError, require
from mapsim.files import conversations as layouts
from mapsim.files.conversations import Turn, find_first_key, parse_conversation
from mapsim.files.json_lines import ColumnParsers, encode_line, infer_column_parsers, join_lines
from mapsim.files.messages import parse_list
from mapsim.files.records import Row, describe_source, read_records
from mapsim.files.tools import Tools
from mapsim.files.vertex import make_vertex_row

SCHEMA_BYTES = 10 << 20
"""`datasets` infers a file's schema from this many bytes, and rejects a field that comes later."""
SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}
TEXT_COLUMNS = {*layouts.PROMPT_KEYS, *layouts.COMPLETION_KEYS, *layouts.SYSTEM_KEYS, "context"}
"""In a CSV file these stay strings, even if every cell is a number."""


def extend_training_file(
    source: object,
    added_rows: Sequence[tuple[tuple[Turn, ...], str]],
    tools: Sequence[Tools] | None = None,
) -> bytes:
    """Return JSON Lines with the rows of `source`, then the added rows in the same layout.

    Args:
        source: Anything that `read_records` takes. Lines of JSON Lines are kept byte for byte.
        added_rows: The history and the answer of each added row.
        tools: The tool schemas of each added row. By default no row has tools.
    """
    layout = RowLayout.from_source(source)
    parsers = infer_column_parsers(
        read_records(source, "train", layouts.MAX_TRAINING_FILE_BYTES), TEXT_COLUMNS
    )
    added_lines = [
        encode_line(_parse_cells(layout.make_row(history, answer, schemas), parsers))
        for (history, answer), schemas in zip(
            added_rows, tools or [()] * len(added_rows), strict=True
        )
    ]
    rows = read_records(source, "train", layouts.MAX_TRAINING_FILE_BYTES)
    return join_lines([_encode_row(row, parsers) for row in rows], added_lines, SCHEMA_BYTES)


@dataclass(frozen=True)
class RowLayout:
    """The row format of a source. New rows use only fields that its trainer already reads."""

    example_row: dict[str, Any]
    """The first usable row, with lower-case keys."""
    original_keys: dict[str, str]
    """The original spelling of every key of any row, by its lower-case form."""
    has_tool_lists: bool
    """Whether some row stores its tools as a list, and not as a JSON string."""

    @classmethod
    def from_source(cls, source: object) -> RowLayout:
        example_row: dict[str, Any] = {}
        original_keys: dict[str, str] = {}
        has_tool_lists = False
        for row in read_records(source, "train", layouts.MAX_TRAINING_FILE_BYTES):
            has_tool_lists |= any(
                isinstance(value, list) and key.strip().lower() in ("tools", "functions")
                for key, value in row.fields.items()
            )
            original_keys |= {key.strip().lower(): key for key in row.fields}
            if not example_row and _is_usable(row):
                example_row = row.get_normalized_fields()
        require(
            example_row or "text" not in original_keys,
            f"{describe_source(source, 'train')} has rows of 'text', to which mapsim cannot add "
            "rows. Write them as 'messages'.",
        )
        require(example_row, f"{describe_source(source, 'train')} has no row to train on.")
        return cls(example_row, original_keys, has_tool_lists)

    @property
    def has_system_field(self) -> bool:
        """Whether the layout has a system field. If not, the system prompt prefixes the prompt."""
        return self._has_messages or any(key in self.original_keys for key in layouts.SYSTEM_KEYS)

    @property
    def separates_prompt(self) -> bool:
        """Whether rows have `prompt` and `completion`: the only layout whose history TRL masks."""
        has_fields = (self._prompt_key, self._completion_key) == ("prompt", "completion")
        return has_fields and not find_first_key(self.example_row, layouts.CONVERSATION_KEYS)

    def make_row(self, history: tuple[Turn, ...], answer: str, tools: Tools = ()) -> dict[str, Any]:
        """Return the fields of a new row that trains on `answer` after the turns of `history`."""
        row: dict[str, Any]
        if key := find_first_key(self.example_row, layouts.CONVERSATION_KEYS):
            row = {key: self._format_messages(key, [*history, ("assistant", answer)])}
        elif layouts.is_vertex_row(self.example_row):
            row = make_vertex_row([*history, ("assistant", answer)], self.original_keys)
        elif self._has_messages:
            row = {
                self._prompt_key: self._format_messages(self._prompt_key, history),
                self._completion_key: answer,
            }
        else:
            row = self._make_text_fields(history) | {self._completion_key: answer}
        if (
            isinstance(self.example_row.get(self._completion_key), list)
            and self._completion_key in row
        ):
            row[self._completion_key] = self._format_messages(
                self._completion_key, [("assistant", answer)]
            )
        labels = {key: str(self.example_row.get(key)).lower() for key in layouts.KTO_LABEL_KEYS}
        row |= {key: self.example_row[key] for key, label in labels.items() if label == "true"}
        row |= self._make_tool_fields(tools) if tools else {}
        if "chat_template_kwargs" in self.example_row:  # SFTTrainer fails on a row that lacks them.
            row["chat_template_kwargs"] = self.example_row["chat_template_kwargs"]
        fields = {self.original_keys.get(key, key): value for key, value in row.items()}
        return fields | {layouts.ADDED_BY_KEY: "mapsim"}

    @property
    def _prompt_key(self) -> str:
        return find_first_key(self.example_row, layouts.PROMPT_KEYS) or "prompt"

    @property
    def _completion_key(self) -> str:
        return find_first_key(self.example_row, layouts.COMPLETION_KEYS) or "completion"

    @property
    def _has_messages(self) -> bool:
        if layouts.is_vertex_row(self.example_row):
            return True
        conversation_key = find_first_key(self.example_row, layouts.CONVERSATION_KEYS)
        return bool(conversation_key) or isinstance(self.example_row[self._prompt_key], list)

    def _make_tool_fields(self, tools: Tools) -> dict[str, Any]:
        key, schemas = "tools", list(tools)
        if "functions" in self.original_keys and "tools" not in self.original_keys:
            key, schemas = "functions", [tool.get("function", tool) for tool in tools]
        return {key: schemas if self.has_tool_lists else json.dumps(schemas, ensure_ascii=False)}

    def _make_text_fields(self, history: tuple[Turn, ...]) -> dict[str, Any]:
        row: dict[str, Any] = {}
        if history[0][0] == "system" and self.has_system_field:
            row[next(key for key in layouts.SYSTEM_KEYS if key in self.original_keys)] = history[0][
                1
            ]
            history = history[1:]
        row[self._prompt_key] = "\n\n".join(text for _, text in history if text)
        # A formatting function would print a null.
        return {key: "" for key in ["input", "context"] if key in self.original_keys} | row

    def _format_messages(self, key: str, turns: Sequence[Turn]) -> list[dict[str, Any]] | str:
        example_message = {
            k: v for k, v in parse_list(self.example_row[key], key)[0].items() if v is not None
        }
        message_keys = {name.strip().lower(): name for name in example_message}
        role_key = message_keys.get("role") or message_keys["from"]
        content_key = message_keys.get("content") or message_keys.get("value", "content")
        is_sharegpt = "from" in message_keys and example_message[role_key] not in (
            "user",
            "assistant",
        )
        loss_flag = next((name for name in ["train", "loss_weight"] if name in message_keys), None)
        messages = []
        for turn_number, (role, text) in enumerate(turns, start=1):
            content: Any = text
            if isinstance(parts := example_message.get(content_key), list):
                text_key = (
                    "value" if isinstance(parts[0], dict) and parts[0].get("value") else "text"
                )
                content = [{"type": "text", text_key: text}]
            message = {
                role_key: SHAREGPT_ROLES[role] if is_sharegpt else role,
                content_key: content,
            }
            # The loss covers only the new answer, and no answer in the history.
            is_trained = role == "assistant" and turn_number == len(turns)
            if loss_flag:
                message[message_keys[loss_flag]] = type(example_message[message_keys[loss_flag]])(
                    is_trained
                )
            elif role == "assistant" and not is_trained and key in layouts.CONVERSATION_KEYS:
                message["weight"] = 0
            messages.append(message)
        return json.dumps(messages) if isinstance(self.example_row[key], str) else messages


def _is_usable(row: Row) -> bool:
    try:
        return parse_conversation(row.get_normalized_fields(), row.location) is not None
    except MapsimError:
        return False


def _encode_row(row: Row, parsers: ColumnParsers) -> bytes:
    if row.raw_line is not None:
        return (row.raw_line if row.raw_line.endswith("\n") else f"{row.raw_line}\n").encode()
    return encode_line(_parse_cells(row.fields, parsers) if row.is_delimited else row.fields)


def _parse_cells(fields: dict[str, Any], parsers: ColumnParsers) -> dict[str, Any]:
    return fields | {key: parsers[key](str(fields[key])) for key in parsers.keys() & fields.keys()}
