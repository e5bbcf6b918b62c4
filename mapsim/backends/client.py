"""One client interface for local models and OpenAI-compatible endpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from mapsim.errors import MapsimError, require
from mapsim.files.messages import strip_reasoning
from mapsim.store import Store

from .endpoint import EndpointBackend
from .local import LocalBackend
from .responses import STOP_FINISH_REASONS
from .settings import ChatClientSettings


@dataclass(frozen=True)
class Reply[T]:
    """A model's reply, and the result of parsing it."""

    text: str
    """The raw text, including any reasoning."""
    value: T | None
    """The parsed value, or None if the reply is unusable."""
    error: str | None = None
    """The error message of an unusable reply."""
    note: str | None = None
    """Describes any parts of a usable reply that the parser discarded."""
    truncated: bool = False
    """Whether the reply reached the token limit."""


class ChatClient:
    """Caches raw replies, and loads or contacts the model only on a cache miss.

    Args:
        settings: The model, the endpoint if there is one, and the request settings.
        store: The cache of replies.
        model: Overrides `settings.model.name`, on the same backend.
        local_backend: The class that runs the model if `settings` has no endpoint.
    """

    def __init__(
        self,
        settings: ChatClientSettings,
        store: Store,
        model: str | None = None,
        local_backend: type[LocalBackend] = LocalBackend,
    ) -> None:
        self.settings, self.store, self.local_backend = settings, store, local_backend
        self.model = settings.model
        if model not in (None, settings.model.name):
            self.model = replace(settings.model, name=str(model), revision="main")

    @property
    def name(self) -> str:
        return self.model.name

    def request_replies[T](
        self,
        title: str,
        prompts: Sequence[str],
        parse_reply: Callable[[int, str], T],
        max_tokens_key: str = "max_tokens",
    ) -> list[Reply[T]]:
        """Return one reply per prompt. Only raw text is cached, so every call parses it again.

        Args:
            title: The step's name in progress bars, dry runs and errors.
            prompts: The user message of each request.
            parse_reply: Takes a prompt's index and the reply without its reasoning. Raises
                `MapsimError` if the reply is unusable.
            max_tokens_key: The field of `RequestSettings` that sets the token limit.
        """
        if not prompts:
            return []
        max_tokens = getattr(self.settings.asking, max_tokens_key)
        entries = self._backend.get_replies(title, prompts, max_tokens)

        def make_reply(index: int, text: str, finish_reason: str) -> Reply[T]:
            try:
                # A truncated reply may still parse, but to a wrong value: 12 instead of 125.
                require(
                    finish_reason != "length",
                    f"Cut off at {max_tokens} tokens (asking.{max_tokens_key}).",
                )
                require(
                    finish_reason != "content_filter", "Stopped by the endpoint's content filter."
                )
                require(
                    finish_reason != "refusal", f"The model refused the request: {text[:80]!r}."
                )
                require(
                    finish_reason in STOP_FINISH_REASONS,
                    f"Cut off by the endpoint, for the reason {finish_reason!r}.",
                )
                require(text.strip(), "The reply is empty.")
                return Reply(text, parse_reply(index, strip_reasoning(text)))
            except MapsimError as error:
                return Reply(text, None, str(error), truncated=finish_reason == "length")

        replies = (entries[index].read_json("reply") for index in range(len(prompts)))
        return [make_reply(i, reply["text"], reply["finish"]) for i, reply in enumerate(replies)]

    def close_rounds(self) -> None:
        """Make the next job request new replies from the endpoint, even if this job fails."""
        if isinstance(self._backend, EndpointBackend):
            for rounds in self._backend.completed_rounds:
                rounds.end(defer=False)

    @cached_property
    def _backend(self) -> EndpointBackend | LocalBackend:
        if self.settings.endpoint:
            return EndpointBackend(
                self.settings.endpoint, self.model, self.settings.asking, self.store
            )
        return self.local_backend(self.model, self.settings.engine, self.store)
