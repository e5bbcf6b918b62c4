"""Request replies from an OpenAI-compatible server."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from mapsim.errors import MapsimError
from mapsim.lm.settings import ModelSettings
from mapsim.store import ArtifactFiles, CacheEntry, CacheKey, Need, Store
from mapsim.store.dry_store import DryRunStore

from .access import is_openai_model_host, normalize_endpoint_url, validate_endpoint_url
from .rounds import RequestRounds
from .settings import RequestSettings

if TYPE_CHECKING:
    from .connection import Connection

CACHE_VERSION = 2
"""Version 1 did not store the finish reason, so a truncated reply could appear complete."""


class EndpointBackend:
    """Sends concurrent requests, and caches each reply as soon as it arrives.

    Args:
        url: The base URL of the API.
        model: The model's name on the server, and the revision that distinguishes its checkpoints.
        settings: The request settings.
        store: The cache of replies.
        may_resume: Whether an unfinished job's replies are reused without `settings.reuse`.
        validate_server: Called before each step that sends requests. It raises to prevent them.
    """

    def __init__(
        self,
        url: str,
        model: ModelSettings,
        settings: RequestSettings,
        store: Store,
        may_resume: bool = True,
        validate_server: Callable[[], None] | None = None,
    ) -> None:
        validate_endpoint_url(url)
        self.url = normalize_endpoint_url(url)
        self.model, self.settings, self.store = model, settings, store
        self.may_resume, self.validate_server = may_resume, validate_server
        self.completed_rounds: list[RequestRounds] = []

    @property
    def origin(self) -> dict[str, Any]:
        """The cache key inputs that identify the server and its checkpoint."""
        # The revision is not sent. It distinguishes checkpoints that are served under one name.
        return {"endpoint": self.url, "revision": self.model.revision}

    @property
    def max_tokens_name(self) -> str:
        # OpenAI's reasoning models reject `max_tokens`; other servers may ignore its successor.
        return "max_completion_tokens" if is_openai_model_host(self.url) else "max_tokens"

    def get_replies(
        self, title: str, prompts: Sequence[str], max_tokens: int
    ) -> dict[int, CacheEntry]:
        """Return the cache entry of one reply to each user message, by prompt index."""
        bodies = [self.build_request_body(prompt, max_tokens) for prompt in prompts]
        cache_keys = [
            CacheKey(
                "reply", f"{title}, number {number}", self.origin | {"body": body}, CACHE_VERSION
            )
            for number, body in enumerate(bodies, 1)
        ]
        return self.fetch_entries(
            title,
            cache_keys,
            lambda connection, index: {"reply.json": connection.complete(bodies[index])},
            lambda _: Need(placeholder={"reply.json": {"text": "", "finish": "stop"}}),
        )

    def fetch_entries(
        self,
        title: str,
        cache_keys: Sequence[CacheKey],
        request_entry: Callable[[Connection, int], ArtifactFiles],
        estimate_cost: Callable[[int], Need],
    ) -> dict[int, CacheEntry]:
        """Return the entries of the current round by index. Cache hits need no key or server.

        Args:
            title: The step's name in progress bars and dry runs.
            cache_keys: The key of each entry in round 0.
            request_entry: Requests the files of the missing entry at an index.
            estimate_cost: Returns the dry-run cost of the missing entry at an index.
        """
        rounds = RequestRounds(title, cache_keys, self.store, self.may_resume)
        cache_keys = rounds.get_latest_keys() if self.settings.reuse else rounds.get_current_keys()
        is_dry_run = isinstance(self.store, DryRunStore)
        if (
            self.validate_server
            and not is_dry_run
            and not all(map(self.store.contains, cache_keys))
        ):
            self.validate_server()
        resume_condition = (
            "" if self.may_resume else ", with asking.reuse=true if the weights are unchanged"
        )
        connections: list[Connection] = []
        connection_lock = threading.Lock()

        def build_entry(index: int) -> ArtifactFiles:
            with connection_lock:
                if not connections:
                    from .connection import Connection

                    connections.append(
                        exit_stack.enter_context(Connection(self.url, self.settings))
                    )
            try:
                return request_entry(connections[0], index)
            except MapsimError as error:
                raise MapsimError(
                    f"{cache_keys[index].label}: {error} Finished replies are stored; rerun the "
                    f"command to resume{resume_condition}."
                ) from None

        with ExitStack() as exit_stack:
            entries = self.store.fetch_each(
                title,
                dict(enumerate(cache_keys)),
                build_entry,
                estimate_cost,
                self.settings.concurrency,
            )
        rounds.end()
        self.completed_rounds.append(rounds)
        return entries

    def build_request_body(self, prompt: str, max_tokens: int) -> dict[str, Any]:
        messages = [{"role": "user", "content": prompt}]
        body = {"model": self.model.name, "messages": messages, self.max_tokens_name: max_tokens}
        return body | {"temperature": 0} if self.settings.greedy else body
