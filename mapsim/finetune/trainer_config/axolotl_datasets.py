"""Read axolotl's `datasets`, and convert rows as its prompt strategies do."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat

from mapsim.errors import require
from mapsim.files.messages import LOSS_FLAG_KEYS, parse_list

from .data_plan import DataPlan, DatasetEntry
from .dataset_location import DataFiles, DatasetLocation
from .section import ConfigSection
from .training_arguments import TEMPLATE_NOTE

ALPACA_COLUMNS = ("instruction", "input", "output")
SUPPORTED_CHAT_VALUES: dict[str, list[object]] = {
    "train_on_eos": ["turn"],
    "train_on_eot": ["turn"],
    "split_thinking": [False],
}


@dataclass(frozen=True)
class ChatRowFormat:
    """The options of a data set with `type: chat_template`."""

    messages_field: str
    tools_field: str
    source_keys: dict[str, str]
    """For a key of a chat message, the key that holds its value in the rows."""
    role_names: dict[str, str]
    """The chat role for each role name in the rows."""
    drops_system_message: bool
    template_kwargs: dict[str, Any]

    def convert_row(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        require(
            self.messages_field in fields,
            f"field_messages is '{self.messages_field}', and the row has: {', '.join(fields)}.",
        )
        turns = parse_list(fields[self.messages_field], self.messages_field, dict[str, Any])
        messages = list(map(self._convert_turn, turns))
        if messages and messages[0].get("role") != "system" and "system" in fields:
            messages.insert(0, {"role": "system", "content": fields["system"]})
        if self.drops_system_message and messages and messages[0].get("role") == "system":
            del messages[0]
        tools = {"tools": fields[self.tools_field]} if fields.get(self.tools_field) else {}
        return _add_template_kwargs({"messages": messages, **tools}, self.template_kwargs)

    def _convert_turn(self, turn: Mapping[str, Any]) -> dict[str, Any]:
        # axolotl follows a turn's loss flag only if message_field_training names it.
        skipped_keys = {*self.source_keys.values(), *LOSS_FLAG_KEYS}
        message = {key: value for key, value in turn.items() if key not in skipped_keys}
        message |= {key: turn[name] for key, name in self.source_keys.items() if name in turn}
        if (role := str(message.get("role"))) in self.role_names:
            message["role"] = self.role_names[role]
        return message


def read_axolotl_data(config: ConfigSection, seed: int) -> DataPlan:
    template_kwargs = config.read("chat_template_kwargs", dict[str, Any], {})
    _note_chat_template(config)
    entries = [
        _read_dataset(config.make_child(values, f"datasets[{index}]"), template_kwargs)
        for index, values in enumerate(config.read("datasets", list[dict[str, Any]], []))
    ]
    return DataPlan(
        entries,
        config.read("val_set_size", NonNegativeFloat, 0),
        seed,
        holds_out_last_rows=True,
        convert_explicit_row=partial(_add_template_kwargs, template_kwargs=template_kwargs),
    )


def _read_dataset(dataset: ConfigSection, template_kwargs: dict[str, Any]) -> DatasetEntry:
    path = dataset.read_required("path", str, "train")
    data_files = dataset.read("data_files", DataFiles)
    if path and data_files and Path(path).is_dir():
        path = "json"  # axolotl then ignores the directory. The files' suffixes select the format.
    location = DatasetLocation(
        path,
        dataset.read("name", str),
        dataset.read("split", str, "train"),
        data_files,
        revision=dataset.read("revision", str),
    )
    dataset.ignore("ds_type trust_remote_code preprocess_shards")
    dataset_type = dataset.read("type", Any)
    if dataset_type == "chat_template":
        entry = DatasetEntry(location, _read_chat_format(dataset, template_kwargs).convert_row)
    else:
        entry = DatasetEntry(location, _select_alpaca_columns)
        if dataset_type == "alpaca":
            dataset.add_note(
                "type: alpaca",
                f"axolotl trains on Alpaca's prompt format, and {TEMPLATE_NOTE}. With type: "
                "chat_template the two agree",
            )
        else:
            dataset.reject("type", "is neither chat_template nor alpaca", "train")
    dataset.reject_unread_keys("train")
    return entry


def _read_chat_format(dataset: ConfigSection, template_kwargs: dict[str, Any]) -> ChatRowFormat:
    _note_chat_template(dataset)
    dataset.require_values(SUPPORTED_CHAT_VALUES)
    if not set(dataset.read("roles_to_train", list[str], [])) <= {"assistant", "gpt"}:
        dataset.reject("roles_to_train", "has a role other than the assistant", "recipe.loss")
    dataset.ignore("template_thinking_key")
    source_keys = {
        "role": dataset.read("message_field_role", str, "role"),
        "content": dataset.read("message_field_content", str, "content"),
        "reasoning_content": dataset.read("field_thinking", str, "reasoning_content"),
        **dataset.read("message_property_mappings", dict[str, str], {}),
    }
    if training_field := dataset.read("message_field_training", str):
        source_keys["train"] = training_field
    roles = dataset.read("roles", dict[str, list[str]], {})
    return ChatRowFormat(
        dataset.read("field_messages", str, "messages"),
        dataset.read("field_tools", str, "tools"),
        source_keys,
        {name: role for role, names in roles.items() for name in names},
        dataset.read("drop_system_message", bool, False),
        template_kwargs,
    )


def _note_chat_template(config: ConfigSection) -> None:
    if not config.read("chat_template", str, "tokenizer_default").startswith("tokenizer_default"):
        config.add_note("chat_template", TEMPLATE_NOTE)


def _select_alpaca_columns(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: fields[key] for key in ALPACA_COLUMNS if key in fields}


def _add_template_kwargs(
    fields: Mapping[str, Any], template_kwargs: dict[str, Any]
) -> dict[str, Any]:
    return {**fields, **({"chat_template_kwargs": template_kwargs} if template_kwargs else {})}
