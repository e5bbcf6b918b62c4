"""Get independent completions of one prompt from servers that support different parameters."""

import logging
import re
import threading
from typing import TYPE_CHECKING, Any

from mapsim.errors import MapsimError
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION

from .responses import Choice, RequestRejectedError

if TYPE_CHECKING:
    from .connection import Connection

log = logging.getLogger(__name__)

MAX_CHOICES_PER_REQUEST = 16
MAX_IDENTICAL_PROBES = 16
"""The number of responses with identical choices after which `n` is no longer sent."""
MIN_LOWERED_MAX_TOKENS = 64
"""The lowest value to which a default token limit is lowered."""
OPTIONAL_PARAMETERS = ("seed", "repeat_penalty")
"""The parameters that may be omitted without changing the distribution of the completions."""
CONTEXT_LENGTH = re.compile(r"maximum context length is (\d+)")
PROMPT_LENGTH = re.compile(r"(?:\(|request has )(\d+) (?:in the messages|input tokens)")
MAX_COMPLETION_LENGTH = re.compile(r"at most (\d+) completion tokens")


class ChoiceSampler:
    """Adapts requests to one server, and remembers what that server supports. It is thread-safe.

    Some servers apply a request's seed to each of its `n` choices, which are then copies. Until a
    response has shown distinct choices, requests are therefore probes with n=2, of which only the
    first choice is kept. Keeping the second one whenever it differs would bias the sample.
    """

    def __init__(self, max_tokens_name: str) -> None:
        self._max_tokens_name = max_tokens_name
        self._max_choice_count = MAX_CHOICES_PER_REQUEST
        self._has_distinct_choices = False
        self._identical_probe_count = 0
        self._omitted_parameters: set[str] = set()
        self._lock = threading.Lock()

    def sample_choices(
        self,
        connection: Connection,
        body: dict[str, Any],
        choice_count: int,
        may_lower_max_tokens: bool,
    ) -> list[Choice]:
        """Return `choice_count` completions, from as many requests as the server needs.

        Args:
            connection: The server's client.
            body: The request without `n`. Its `seed`, if any, is that of the first completion.
            choice_count: The number of completions.
            may_lower_max_tokens: Whether the token limit may be lowered to fit the context window.
        """
        choices: list[Choice] = []
        while len(choices) < choice_count:
            is_probe = not self._has_distinct_choices
            n = min(choice_count - len(choices), self._max_choice_count)
            n = min(n, 2) if is_probe else n
            request_body = self._build_request_body(body, n, len(choices))
            try:
                received = connection.request_choices(request_body)[:n]
            except RequestRejectedError as error:
                if error.is_context_overflow:
                    max_tokens = body[self._max_tokens_name]
                    max_tokens = _lower_max_tokens(error, max_tokens, may_lower_max_tokens)
                    body = body | {self._max_tokens_name: max_tokens}
                else:
                    self._handle_rejection(error, request_body, connection.url)
                continue
            if received[0].is_rejection:
                choices += received * n
            else:
                self._record_response(n, received)
                choices += received[:1] if is_probe else received
        return choices

    def _build_request_body(self, body: dict[str, Any], n: int, offset: int) -> dict[str, Any]:
        body = {name: value for name, value in body.items() if name not in self._omitted_parameters}
        if "seed" in body:
            # vLLM gives choice i the seed `seed + i`, so the next request starts after those.
            body["seed"] += offset
        return body | {"n": n} if n > 1 else body

    def _record_response(self, n: int, choices: list[Choice]) -> None:
        with self._lock:
            if len(choices) < n:
                self._max_choice_count = min(self._max_choice_count, len(choices))
            if len(set(choices)) > 1:
                self._has_distinct_choices = True
            elif len(choices) > 1 and not self._has_distinct_choices:
                self._identical_probe_count += 1
                if self._identical_probe_count >= MAX_IDENTICAL_PROBES:
                    self._max_choice_count = 1

    def _handle_rejection(
        self, error: RequestRejectedError, body: dict[str, Any], url: str
    ) -> None:
        """Omit an optional parameter or halve `n` in later requests. Raise if neither applies."""
        mentioned_names = set(filter(error.mentions, body))
        with self._lock:
            if optional_names := mentioned_names.intersection(OPTIONAL_PARAMETERS):
                for name in optional_names - self._omitted_parameters:
                    log.info("%s rejects the optional parameter %s, so it is omitted.", url, name)
                self._omitted_parameters |= optional_names
                return
            # Servers word a rejection of `n` in many ways, so any other error may be one.
            if "n" in body:
                self._max_choice_count = min(self._max_choice_count, body["n"] // 2)
                return
        rejected_settings = [
            f"sampling.{name}={body[name]}"
            for name in vars(FULL_DISTRIBUTION)
            if name in mentioned_names
        ]
        if rejected_settings:
            raise MapsimError(
                f"{error} The server rejects {', '.join(rejected_settings)}, without which the "
                "answers would have another distribution. Omit it to use the server's default."
            )
        raise error


def _lower_max_tokens(error: RequestRejectedError, max_tokens: int, may_lower: bool) -> int:
    """Return the token limit to try after a context overflow, or raise if there is none."""
    if not may_lower or max_tokens <= MIN_LOWERED_MAX_TOKENS:
        raise MapsimError(
            f"{error} The prompt and an answer of {max_tokens} tokens exceed the server's limit. "
            "Shorten the prompt, or lower panel.max_new_tokens."
        )
    text, available_tokens = error.response_text, max_tokens
    if match := MAX_COMPLETION_LENGTH.search(text):
        available_tokens = int(match[1])
    elif (context := CONTEXT_LENGTH.search(text)) and (prompt := PROMPT_LENGTH.search(text)):
        available_tokens = int(context[1]) - int(prompt[1])
    if available_tokens >= max_tokens:  # The error does not state a usable limit.
        available_tokens = max_tokens * 3 // 4
    return max(available_tokens, MIN_LOWERED_MAX_TOKENS)
