"""Parse the responses of a chat completions API. This module does not import `openai`."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from mapsim.errors import MapsimError

STOP_FINISH_REASONS = ("stop", "stop_sequence", "eos", "eos_token", "end_turn", "complete")
"""The values of `finish_reason` for a natural stop. Any other one means an incomplete reply."""
TOOL_FINISH_REASONS = ("tool_calls", "function_call", "tool_use")
SERVER_ERROR_FINISH_REASONS = (
    "error",
    "abort",
    "aborted",
    "cancelled",
    "timeout",
    "insufficient_system_resource",
)
"""Values of `finish_reason` for a server failure. Such a reply is not cached."""
MAX_FINISH_REASON_LENGTH = 300
CONTEXT_OVERFLOW_ERROR = re.compile(
    r"context[ _](length|size|window)|max[_-]model[_-]len"
    r"|max_(completion_)?tokens'? is too large|max_new_tokens`? must be <",
    re.IGNORECASE,
)
"""Matches an error which says that the prompt and the token limit exceed what the model takes."""


class Choice(NamedTuple):
    """One of a response's completions."""

    content: str
    finish_reason: str
    refusal: str = ""
    tool_calls: str = ""
    """The tool calls as text, one `<tool_call>` block for each."""
    is_rejection: bool = False
    """Whether the server answered the whole request with an error that ends it, such as a content
    filter's."""


class RequestRejectedError(MapsimError):
    """An HTTP error that a request with other parameters may avoid."""

    def __init__(self, message: str, response_text: str = "") -> None:
        super().__init__(message)
        self.response_text = response_text
        """The response's body, with the API key redacted."""

    def mentions(self, parameter_name: str) -> bool:
        return re.search(rf"\b{parameter_name}\b", self.response_text, re.IGNORECASE) is not None

    @property
    def is_context_overflow(self) -> bool:
        return CONTEXT_OVERFLOW_ERROR.search(self.response_text) is not None


def parse_choices(response_text: str, redact: Callable[[str], str]) -> list[Choice]:
    """Return the response's choices, or an empty list unless all are finished completions.

    The client does not validate responses, and some servers report a failure with status 200.

    Args:
        response_text: The body of a response with status 200.
        redact: Removes the API key from a text.
    """
    try:
        return [_parse_choice(choice, redact) for choice in json.loads(response_text)["choices"]]
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return []


def _parse_choice(choice: Any, redact: Callable[[str], str]) -> Choice:
    message, finish_reason = choice["message"], choice.get("finish_reason") or ""
    content, refusal = message.get("content") or "", message.get("refusal") or ""
    if isinstance(content, list):  # Mistral sends content parts, some of which are reasoning.
        content = "".join(part["text"] for part in content if part["type"] == "text")
    functions = [call["function"] for call in message.get("tool_calls") or []]
    if message.get("function_call") and not functions:
        functions = [message["function_call"]]
    is_empty = not (content or refusal or functions or finish_reason)
    if is_empty or finish_reason.lower() in SERVER_ERROR_FINISH_REASONS:
        raise ValueError("The choice is not a finished completion.")
    calls = [{"name": f["name"], "arguments": _parse_arguments(f)} for f in functions]
    if any(isinstance(call["arguments"], str) for call in calls):
        # Servers report "tool_calls" even if the token limit was reached inside the arguments.
        finish_reason = "incomplete_tool_call"
    tool_calls = "\n".join(
        f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls
    )

    def sanitize_text(text: str) -> str:
        # A lone surrogate cannot be encoded as UTF-8.
        return redact(text.encode(errors="replace").decode())

    return Choice(
        sanitize_text(content),
        sanitize_text(finish_reason or "stop").lower()[:MAX_FINISH_REASON_LENGTH],
        sanitize_text(refusal),
        sanitize_text(tool_calls),
    )


def _parse_arguments(function: dict[str, Any]) -> object:
    """Return a call's arguments as a JSON value, or as the server's string if that is invalid."""
    arguments: Any = function.get("arguments") or {}
    with suppress(ValueError, TypeError):
        return json.loads(arguments)
    return arguments
