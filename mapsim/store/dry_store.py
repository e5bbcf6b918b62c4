"""The store of a dry run, which records missing entries and returns placeholders for them.

A stage that runs on it requests the same entries as in a real run, in the same order.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from . import cache_entry
from .cache_entry import ArtifactFiles, CacheEntry
from .cache_key import CacheKey
from .need import Need
from .store import Store

ENTRY_OVERHEAD_BYTES = 16_000
"""The disk usage of an entry's manifest and file headers, with 4 kB blocks."""


@dataclass(frozen=True)
class MissingEntry:
    """The estimated cost of one missing entry."""

    row_count: int
    token_count: int
    byte_count: int
    is_upper_bound: bool


class DryRunComplete(Exception):
    """Ends a dry run once the stage has requested all its expensive entries."""


class DryRunStore(Store):
    """A store that reads `directory` and writes only to `scratch_directory`.

    A missing entry that is requested without a `Need` is cheap, and is built for real.
    """

    def __init__(self, directory: Path, scratch_directory: Path, verify: bool = False) -> None:
        super().__init__(directory, verify)
        self.scratch_directory = scratch_directory
        self.missing: dict[str, list[MissingEntry]] = defaultdict(list)
        """The cost of each missing entry, by the title of the step that requested it."""
        self.notes: list[str] = []
        """Warnings about work that the estimates exclude."""
        self.duration_range: tuple[float, float] | None = None
        """The least and most seconds that the missing entries should take, if a stage knows."""
        self._has_placeholder_prompts = False

    def get_or_build_batched[Name: Hashable](
        self,
        title: str,
        cache_keys: Mapping[Name, CacheKey],
        build: Callable[[list[Name]], Iterable[ArtifactFiles]],
        get_group: Callable[[Name], Hashable],
        need: Callable[[Name], Need] | None = None,
        worker_count: int = 1,
    ) -> dict[Name, CacheEntry]:
        for name, cache_key in cache_keys.items():
            if self.contains(cache_key):
                continue
            if need:
                self.missing[title].append(self._write_placeholder(cache_key, need(name)))
            else:
                (content,) = build([name])
                self._store_entry(cache_key, content)
        return {name: self._entries[cache_key.key] for name, cache_key in cache_keys.items()}

    def get_persistent_store(self) -> Store:
        return Store(self.folder, self.verify)

    def stop_dry_run(self) -> None:
        raise DryRunComplete

    def _write_placeholder(self, cache_key: CacheKey, need: Need) -> MissingEntry:
        # Including the key makes each placeholder's digest unique. Otherwise, entries that depend
        # on two equal placeholders would share one key.
        placeholder = need.create_placeholder(seed=int(cache_key.key, 16))
        self._store_entry(cache_key, {**placeholder, "stand_in.json": cache_key.key})
        placeholder_bytes = sum(
            (self.scratch_directory / cache_key.key / name).stat().st_size
            for name in need.placeholder
        )
        is_upper_bound = need.is_upper_bound or (self._has_placeholder_prompts and bool(need.rows))
        self._has_placeholder_prompts |= need.affects_later_prompts
        return MissingEntry(
            len(need.rows),
            need.token_count,
            max(need.bytes, placeholder_bytes) + ENTRY_OVERHEAD_BYTES,
            is_upper_bound,
        )

    def _store_entry(self, cache_key: CacheKey, content: ArtifactFiles) -> None:
        self._entries[cache_key.key] = cache_entry.write_entry(
            self.scratch_directory / cache_key.key, cache_key, content, {}
        )

    def _register_job(self) -> None:
        """Do nothing, because a dry run writes no lock file to the store."""
