"""Tool schemas, in the form that `apply_chat_template(tools=...)` takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

type Tools = tuple[dict[str, Any], ...]


def normalize_tools(tools: Sequence[Mapping[str, Any]]) -> tuple[str, ...]:
    """Return a hashable value that ignores the order of the tools and of their keys."""
    return tuple(sorted(json.dumps(tool, sort_keys=True, default=str) for tool in tools))


def get_tool_name(tool: Mapping[str, Any]) -> str:
    """Return the name of a bare or `function`-wrapped schema, or "" if it has none."""
    function = tool.get("function")
    if isinstance(function, Mapping):
        return str(function.get("name") or "")
    return str(tool.get("name") or "")
