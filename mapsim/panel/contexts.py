"""A context is a prompt condition: a system prompt, tools, earlier turns, a wrap or a rewrite."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from mapsim.errors import MapsimError, require
from mapsim.files.tools import Tools, get_tool_name
from mapsim.files.validation import StrictModel, validate_schema
from mapsim.files.yaml import read_yaml

from .questions import normalize_column_name

if TYPE_CHECKING:
    import pandas as pd

MAX_CONTEXTS = 1000
IDENTIFIER_KEYS = ("name", "label", "kind", "rewrite", "stylized", "role")
"""The YAML keys after whose values `#` starts a comment. Other values are prompt text."""

type ContextSource = str | PathLike[str] | Mapping[str, Any] | Sequence[Any] | pd.DataFrame
Turn = tuple[str, str]
"""A role and its text."""


@dataclass(frozen=True)
class Context:
    """A prompt condition, under which every question is evaluated."""

    name: str
    label: str
    """The display name in figures."""
    kind: str | None = None
    """The context's role in a study, such as "persona"."""
    system: str | None = None
    """The system prompt. None uses the chat template's default; "" is an empty system turn."""
    wrap: str = "{question}"
    """The prompt template of the user's turn."""
    rewrite: str | None = None
    """The column of the question file whose text replaces the question."""
    stylized: bool = False
    turns: tuple[Turn, ...] = ()
    """Earlier exchanges, between the system prompt and the question."""
    tools: Tools = field(default=(), hash=False)
    """Tool schemas, which the chat template renders as `apply_chat_template(tools=...)` does."""

    def fill_placeholder(self, placeholder: str, text: str) -> Context:
        """Return a copy in which `text` replaces every `{placeholder}`."""
        pattern = f"{{{placeholder}}}"
        system = self.system and self.system.replace(pattern, text)
        turns = tuple((role, content.replace(pattern, text)) for role, content in self.turns)
        return replace(self, system=system, wrap=self.wrap.replace(pattern, text), turns=turns)

    def get_prompt_parts(self) -> tuple[str | None, str, str]:
        """Return the system prompt, and the prompt template's prefix and suffix."""
        prefix, _, suffix = self.wrap.partition("{question}")
        return self.system, prefix, suffix

    @property
    def history(self) -> tuple[Turn, ...]:
        """The system prompt, if any, and the earlier turns."""
        return self.turns if self.system is None else (("system", self.system), *self.turns)


def read_contexts(source: ContextSource) -> list[Context]:
    """Read contexts from a YAML file or from memory.

    The source is a list of each context's fields, of which only `name` is required, or a mapping of
    each name to its fields or its system prompt. A DataFrame has a column for each field.
    """
    location, document = "contexts", source
    if isinstance(source, str | PathLike):
        location = str(source)
        document = read_yaml(
            Path(source).expanduser(), identifier_keys=IDENTIFIER_KEYS, max_items=MAX_CONTEXTS
        )
    entries = _extract_entries(document, location)
    require(entries, f"{location} contains no context.")
    require(len(entries) <= MAX_CONTEXTS, f"{location} has more than {MAX_CONTEXTS:,} contexts.")
    contexts = [
        validate_schema(entry, _ContextSchema, f"{location}, context {number}").to_context()
        for number, entry in enumerate(entries, start=1)
    ]
    name, count = Counter(context.name for context in contexts).most_common(1)[0]
    require(count == 1, f"{location} has {count} contexts named '{name}'.")
    return contexts


def _extract_entries(document: Any, location: str) -> list[object]:
    """Return the unvalidated fields of each context."""
    if isinstance(document, list | tuple):
        return [vars(entry) if isinstance(entry, Context) else entry for entry in document]
    if isinstance(document, Mapping):
        return [_add_name(name, entry, location) for name, entry in document.items()]
    if hasattr(document, "notna") and hasattr(document, "columns"):
        return document.astype(object).where(document.notna(), None).to_dict("records")
    raise MapsimError(
        f"{location} must be a list of contexts, each starting with '- name: ...', "
        "or a mapping of names to system prompts."
    )


def _add_name(name: object, entry: object, location: str) -> dict[str, object]:
    # A missing dash or indent would create contexts named "name" and "system".
    is_context_named_tools = str(name).lower() == "tools" and not isinstance(entry, list | tuple)
    require(
        is_context_named_tools or str(name).lower() not in _ContextSchema.model_fields,
        f"{location}: '{name}' is a key of a context, but a context's name was expected. "
        "Indent it under the name, or start each context with '- name: ...'.",
    )
    fields = vars(entry) if isinstance(entry, Context) else entry
    require(
        not isinstance(fields, list | tuple),
        f"{location}: '{name}' is a list, expected a system prompt or a context's fields.",
    )
    if isinstance(fields, Mapping):
        return {**fields, "name": name}
    return {"name": name, "system": entry}


def _require_string(value: object) -> object:
    """Reject other types: YAML parses `no` as False and `1.10` as 1.1, which loses the text."""
    if not isinstance(value, str):
        raise ValueError(f"it was read as {value!r:.60}. Put it in quotes")
    return value


def _convert_turn(turn: object) -> object:
    if isinstance(turn, tuple) and len(turn) == 2:
        return {"role": turn[0], "content": turn[1]}
    return turn


def _parse_tools(tools: object) -> object:
    """Parse a list of tools that is stored as a JSON string, as TRL's `tools` column may be."""
    return json.loads(tools.strip() or "[]") if isinstance(tools, str) else tools


def _convert_function(tool: object) -> object:
    """Convert a Python function to its JSON schema, as `apply_chat_template` does."""
    if not callable(tool):
        return tool
    from transformers.utils import chat_template_utils

    try:
        return chat_template_utils.get_json_schema(tool)
    except (
        chat_template_utils.DocstringParsingException,
        chat_template_utils.TypeHintParsingException,
    ) as error:
        raise ValueError(str(error)) from error


def _validate_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not get_tool_name(tool):
        raise ValueError(f"expected a tool schema with 'name' or 'function.name', got {tool!r:.60}")
    try:
        json.dumps(tool)
    except (TypeError, ValueError) as error:
        raise ValueError(f"a tool schema must be JSON ({error}). Quote that value") from error
    return tool


Text = Annotated[str, BeforeValidator(_require_string)]
Tool = Annotated[dict[str, Any], BeforeValidator(_convert_function), AfterValidator(_validate_tool)]


class _MessageSchema(StrictModel):
    role: Annotated[Literal["user", "assistant"], BeforeValidator(lambda role: str(role).lower())]
    content: Text


class _ContextSchema(StrictModel):
    name: Text
    label: Text = ""
    kind: Text = ""
    system: Text | None = None
    wrap: Text = "{question}"
    rewrite: Text = ""
    stylized: bool = False
    turns: tuple[Annotated[_MessageSchema, BeforeValidator(_convert_turn)], ...] = ()
    tools: Annotated[tuple[Tool, ...], BeforeValidator(_parse_tools)] = ()

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if not self.name.strip():
            raise ValueError("its name is empty")
        if self.wrap.count("{question}") != 1:
            raise ValueError("wrap needs one {question}")
        if [turn.role for turn in self.turns] != ["user", "assistant"] * (len(self.turns) // 2):
            raise ValueError("turns must alternate, from the user's first to the assistant's last")
        return self

    def to_context(self) -> Context:
        return Context(
            name=self.name.strip(),
            label=self.label.strip() or self.name.strip(),
            kind=self.kind.strip().lower() or None,
            system=self.system,
            wrap=self.wrap,
            rewrite=normalize_column_name(self.rewrite) or None,
            stylized=self.stylized,
            turns=tuple((turn.role, turn.content) for turn in self.turns),
            tools=self.tools,
        )
