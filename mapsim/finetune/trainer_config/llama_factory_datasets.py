"""Look up LLaMA-Factory's data sets in dataset_info.json, and convert rows as it does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from mapsim.errors import MapsimError, require
from mapsim.files.conversations import parse_conversation
from mapsim.files.json import read_json
from mapsim.files.messages import coerce_to_text, parse_list
from mapsim.files.validation import validate_schema

from .data_plan import DataPlan, DatasetEntry
from .dataset_location import DatasetLocation
from .section import ConfigSection, require_no_url

DEFAULT_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
COLUMN_KEYS = (*DEFAULT_COLUMNS, "history", "system", "tools")
DEFAULT_TAGS = {
    "role_tag": "from",
    "content_tag": "value",
    "user_tag": "human",
    "assistant_tag": "gpt",
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}
ROLES_BY_TAG = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "observation",
    "function_tag": "function_call",
    "system_tag": "system",
}
ALTERNATING_ROLES = (("user", "observation"), ("assistant", "function_call"))


@dataclass(frozen=True)
class RowFormat:
    """The options that decide a row's turns. A column that `columns` omits is not read."""

    default_system: str | None
    masks_history: bool
    enables_thinking: bool
    is_sharegpt: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    tags: Mapping[str, str] = field(default_factory=dict)

    def convert_row(self, fields: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the row as `messages`, or None if LLaMA-Factory skips it."""
        values = {key: fields[name] for key, name in self.columns.items() if name in fields}
        required_key = "messages" if self.is_sharegpt else "response"
        require(
            required_key in values,
            f"dataset_info.json expects the {required_key} in the column "
            f"{self.columns.get(required_key)!r}, and the row has: {', '.join(fields)}.",
        )
        messages = self._parse_sharegpt(values) if self.is_sharegpt else _parse_alpaca(values)
        system = values.get("system")
        if messages and messages[0]["role"] == "system":
            system = messages.pop(0)["content"]
        roles = [message["role"] for message in messages]
        if len(roles) % 2 or any(r not in ALTERNATING_ROLES[i % 2] for i, r in enumerate(roles)):
            return None
        if system:
            messages.insert(0, {"role": "system", "content": system})
        return self._apply_options(messages, {"tools": values.get("tools")})

    def convert_explicit_row(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Apply the options to a row of `train=`, which has any layout that mapsim reads."""
        if not self.default_system and not self.masks_history and self.enables_thinking:
            return dict(fields)
        try:
            row = parse_conversation({key.lower(): value for key, value in fields.items()}, "")
        except MapsimError:
            row = None
        if row is None:
            return dict(fields)  # It is reported or skipped with the other unusable rows.
        messages = [
            message | ({} if index in row.trained_indices else {"train": False})
            for index, message in enumerate(row.messages)
        ]
        return self._apply_options(messages, row.template_kwargs)

    def _apply_options(
        self, messages: list[dict[str, Any]], template_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        if self.default_system and messages and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self.default_system}, *messages]
        if self.masks_history:
            messages = [*(message | {"train": False} for message in messages[:-1]), *messages[-1:]]
        options = {
            **template_kwargs,
            **({} if self.enables_thinking else {"enable_thinking": False}),
        }
        row = {"messages": messages, "tools": options.pop("tools", None)}
        return {
            key: value for key, value in (row | {"chat_template_kwargs": options}).items() if value
        }

    def _parse_sharegpt(self, values: Mapping[str, Any]) -> list[dict[str, Any]]:
        roles = {self.tags[key]: role for key, role in ROLES_BY_TAG.items() if key in self.tags}
        role_key, content_key = self.tags.get("role_tag", ""), self.tags.get("content_tag", "")
        return [
            {"role": roles.get(str(turn.get(role_key))), "content": turn.get(content_key)}
            for turn in parse_list(values["messages"], "messages", dict[str, Any])
        ]


def read_llama_factory_data(config: ConfigSection, seed: int) -> DataPlan:
    row_format = RowFormat(
        config.read("default_system", str),
        config.read("mask_history", bool, False),
        config.read("enable_thinking", bool, True),
    )
    if not row_format.enables_thinking:
        config.add_note("enable_thinking to false", "mapsim does not remove a row's reasoning")
    names, directory = read_names(config, "dataset"), config.read("dataset_dir", str, "data")
    max_row_count = config.read("max_samples", PositiveInt)
    entries = []
    if names and "train" not in config.explicit_keys:
        entries = _look_up_datasets(config, names, directory, row_format)
    return DataPlan(
        [replace(entry, max_row_count=max_row_count) for entry in entries],
        config.read("val_size", NonNegativeFloat, 0),
        seed,
        convert_explicit_row=row_format.convert_explicit_row,
    )


def read_names(config: ConfigSection, key: str) -> list[str]:
    """Read a list of names, which may be one comma-separated string."""
    value = config.read(key, list[str] | str, [])
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _look_up_datasets(
    config: ConfigSection, names: list[str], directory: str, row_format: RowFormat
) -> list[DatasetEntry]:
    for value in (directory, *names):
        require_no_url(value, f"{config.source_name}: dataset or dataset_dir")
    path = Path(directory, "dataset_info.json")
    if directory == "ONLINE":
        descriptions = {name: {"hf_hub_url": name} for name in names}
    elif path.is_file():
        descriptions = validate_schema(read_json(path), dict[str, dict[str, Any]], str(path))
    else:
        cause = f"must be a local directory with dataset_info.json, and {path} does not exist"
        config.reject("dataset_dir", cause, "train")
        return []
    entries = []
    for name in names:
        if name in descriptions:
            description = config.make_child(descriptions[name], f"{path}: {name}")
            entries.append(_read_description(description, directory, row_format))
        else:
            config.reject("dataset", f"has {name!r:.60}, which {path} does not define", "train")
    return entries


def _read_description(
    description: ConfigSection, directory: str, row_format: RowFormat
) -> DatasetEntry:
    hub_name, file_name = description.read("hf_hub_url", str), description.read("file_name", str)
    if not (hub_name or file_name):
        description.reject("file_name", "is missing, and so is hf_hub_url", "train")
    path = Path(directory, file_name or "")
    files = sorted(map(str, path.iterdir())) if file_name and path.is_dir() else [str(path)]
    subset, folder = description.read("subset", str), description.read("folder", str)
    split = description.read("split", str, "train")
    location = (
        DatasetLocation(hub_name, subset, split, data_dir=folder)
        if hub_name
        else DatasetLocation("json", split=split, data_files=files)
    )
    formatting = description.read("formatting", str, "alpaca")
    if formatting not in ("alpaca", "sharegpt"):
        description.reject("formatting", f"is {formatting!r:.60}, not alpaca or sharegpt", "train")
    # Either mapping replaces all of its defaults.
    columns = description.make_child(
        description.read("columns", dict[str, str | None], DEFAULT_COLUMNS), "columns"
    )
    row_format = replace(
        row_format,
        is_sharegpt=formatting == "sharegpt",
        columns={key: name for key in COLUMN_KEYS if (name := columns.read(key, str))},
        tags=description.read("tags", dict[str, str], DEFAULT_TAGS),
    )
    entry = DatasetEntry(
        location, row_format.convert_row, description.read("num_samples", PositiveInt)
    )
    description.require_values({"ranking": [False]})
    description.ignore("ms_hub_url om_hub_url file_sha1")
    for section in (columns, description):
        section.reject_unread_keys("train")
    return entry


def _parse_alpaca(values: Mapping[str, Any]) -> list[dict[str, Any]]:
    question = "\n".join(coerce_to_text(values[k]) for k in ("prompt", "query") if values.get(k))
    history = parse_list(values.get("history") or [], "history", tuple[Any, Any])
    return [
        {"role": role, "content": content}
        for pair in [*history, (question, values["response"])]
        for role, content in zip(["user", "assistant"], pair, strict=True)
    ]
