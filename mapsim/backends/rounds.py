"""Decide which of an endpoint's cached replies a job may reuse.

A server's weights may change without notice. Requests are therefore grouped in rounds, and the
round index is part of each reply's cache key. A round stays open until a job that sends its prompts
succeeds. The answers of an audited model never resume another job's round, except within a sweep.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count

from mapsim.store import CacheEntry, CacheKey, Store, compute_digest

log = logging.getLogger(__name__)


class RequestRounds:
    """Tracks the rounds of one list of prompts, through events that are recorded in the store.

    Args:
        title: The step's name in warnings.
        cache_keys: The key of each prompt's reply in round 0.
        store: The cache of replies and of round events.
        may_resume: Whether a round that an unrelated job left open counts as open.
    """

    def __init__(
        self, title: str, cache_keys: Sequence[CacheKey], store: Store, may_resume: bool = True
    ) -> None:
        self.title, self.cache_keys, self.store = title, cache_keys, store
        self.may_resume = may_resume
        self._current_round: int | None = None
        self._prompts_digest = compute_digest([cache_key.key for cache_key in cache_keys])
        self.previous_rounds = range(next(n for n in count() if not self._is_used(n)))
        self.open_round = next(filter(self._is_open, self.previous_rounds), None)

    def get_current_keys(self) -> list[CacheKey]:
        """Return the reply keys of the open round, and begin a new round if none is open."""
        round_index = len(self.previous_rounds) if self.open_round is None else self.open_round
        self._current_round = round_index
        cache_keys = [_add_round_to_key(cache_key, round_index) for cache_key in self.cache_keys]
        if self.open_round is None and self.previous_rounds:
            log.warning(
                "%s: asking again, since the endpoint's weights may have changed. If you know that "
                "they have not, asking.reuse=true takes the stored replies.",
                self.title,
            )
        elif any(map(self.store.get_creation_time, cache_keys)) and not self._is_owned_by_job(
            round_index
        ):
            log.warning(
                "%s: resuming from the replies of an unfinished job. If the endpoint's weights "
                "have changed since then, run the command once more.",
                self.title,
            )
        self._record_event(_make_round_usage_key(round_index))
        self._record_event(self._make_event_key("begun", round_index))
        return cache_keys

    def get_latest_keys(self) -> list[CacheKey]:
        """Return the key of each prompt's most recently cached reply, from any round."""
        indices = count(len(self.previous_rounds))
        round_count = next(
            n for n in indices if not self.store.get_creation_time(_make_round_usage_key(n))
        )

        def get_latest_key(cache_key: CacheKey) -> CacheKey:
            candidates = (_add_round_to_key(cache_key, index) for index in range(round_count))
            return max(
                candidates,
                key=lambda key: self.store.get_creation_time(key) or 0,
                default=cache_key,
            )

        return list(map(get_latest_key, self.cache_keys))

    def end(self, defer: bool = True) -> None:
        """End the open round. With `defer`, it ends only if the job succeeds."""
        for round_index in filter(self._is_open, range(len(self.previous_rounds) + 1)):
            event_key = self._make_event_key("ended", round_index)
            if self.store.deferred_writes is None or not defer:
                self._record_event(event_key)
            else:
                self.store.deferred_writes[event_key.key] = partial(self._record_event, event_key)

    def _is_used(self, round_index: int) -> bool:
        # The keys are made lazily, so that a round of these prompts costs one lookup.
        reply_keys = (_add_round_to_key(cache_key, round_index) for cache_key in self.cache_keys)
        begin_key = self._make_event_key("begun", round_index)
        return any(map(self.store.get_creation_time, chain([begin_key], reply_keys)))

    def _is_open(self, round_index: int) -> bool:
        """Return whether the round is open. For the sweep that ended it, a round stays open."""
        begin_key = self._make_event_key("begun", round_index)
        end_key = self._make_event_key("ended", round_index)
        if self.store.get_creation_time(end_key):
            return self._is_from_current_sweep(end_key)
        if self.store.get_creation_time(begin_key) is None:
            return False
        return (
            self.may_resume
            or round_index == self._current_round
            or self._is_owned_by_job(round_index)
        )

    def _is_owned_by_job(self, round_index: int) -> bool:
        begin_key = self._make_event_key("begun", round_index)
        end_key = self._make_event_key("ended", round_index)
        return end_key.key in (self.store.deferred_writes or {}) or self._is_from_current_sweep(
            begin_key
        )

    def _is_from_current_sweep(self, event_key: CacheKey) -> bool:
        if self.store.sweep_id is None or not self.store.get_creation_time(event_key):
            return False
        return self._record_event(event_key).read_json("sweep") == self.store.sweep_id

    def _make_event_key(self, event: str, round_index: int) -> CacheKey:
        inputs = {"prompts": self._prompts_digest, "round": round_index, "event": event}
        return CacheKey("rounds", f"{self.title}, round {round_index + 1} {event}", inputs)

    def _record_event(self, event_key: CacheKey) -> CacheEntry:
        return self.store.get_or_build(event_key, lambda: {"sweep.json": self.store.sweep_id})


def _add_round_to_key(cache_key: CacheKey, round_index: int) -> CacheKey:
    if round_index == 0:
        return cache_key
    return replace(cache_key, inputs={**cache_key.inputs, "round": round_index})


def _make_round_usage_key(round_index: int) -> CacheKey:
    """Return the key which records that some list of prompts has reached this round."""
    return CacheKey("rounds", f"Round {round_index + 1}", {"round": round_index})
