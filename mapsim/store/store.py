"""Look up cache entries, build the missing ones under locks, and count both."""

import logging
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from mapsim.errors import MapsimError
from mapsim.progress import create_progress_bar

from . import cache_entry, locks, removal
from .cache_entry import ArtifactFiles, CacheEntry
from .cache_key import CacheKey
from .concurrent import run_until_done
from .need import Need

log = logging.getLogger(__name__)
# Each lock is an open file, and macOS allows 256 per process. Larger groups are split.
MAX_LOCK_COUNT = 128


class Store:
    """A cache directory that any number of jobs may share.

    Pruning is blocked from this object's first lookup until it is closed or garbage-collected.

    Args:
        folder: The cache directory, which is created if it does not exist.
        verify: Hash large files at lookup, so that corrupt entries are rebuilt. By default they are
            hashed before their first use, and corruption raises `MapsimError`.
    """

    def __init__(self, folder: str | Path, verify: bool = False) -> None:
        self.folder, self.verify = Path(folder), verify
        self.provenance: dict[str, object] = {}
        """Metadata, such as the device, that is recorded in new entries but not in their keys."""
        self.built: Counter[str] = Counter()
        self.reused: Counter[str] = Counter()
        """The number of entries of each kind that this object has built and has reused."""
        self.model_cache: Any = None
        """The `ModelCache` of a caller that keeps models loaded between jobs, or None."""
        self.sweep_id: str | None = None
        """The id of the sweep launch that the job belongs to, or None."""
        self.deferred_writes: dict[str, Callable[[], object]] | None = None
        """Writes, by key, that the runner performs if the job succeeds. None without a runner."""
        self._entries: dict[str, CacheEntry] = {}
        self._unverified_entries: list[CacheEntry] = []
        self._state_lock = threading.Lock()
        self._unregister: Callable[[], object] | None = None

    def get_or_build(
        self,
        cache_key: CacheKey,
        build: Callable[[], ArtifactFiles],
        need: Callable[[], Need] | None = None,
    ) -> CacheEntry:
        """Return one entry, and build it first if it is missing.

        Args:
            cache_key: The entry's key.
            build: Returns the entry's files.
            need: Returns the entry's token count, size and placeholder files, which a dry run uses
                instead of calling `build`. Omit it only if the entry is cheap.
        """
        need_by_name = (lambda _: need()) if need else None
        cache_keys = {cache_key.key: cache_key}
        entries = self.fetch_each(cache_key.label, cache_keys, lambda _: build(), need_by_name)
        return entries[cache_key.key]

    def fetch_each[Name: Hashable](
        self,
        title: str,
        units: Mapping[Name, CacheKey],
        build: Callable[[Name], ArtifactFiles],
        need: Callable[[Name], Need] | None = None,
        workers: int = 1,
    ) -> dict[Name, CacheEntry]:
        """Return entries by name, and build each missing one separately.

        Args:
            title, need: These are the same as for `get_or_build_batched`.
            units: The cache key of each entry, by a name of the caller's choice.
            build: Takes one name, and returns the files of its entry.
            workers: The number of entries built concurrently, for network-bound work.
        """
        return self.get_or_build_batched(
            title, units, lambda names: map(build, names), lambda name: name, need, workers
        )

    def get_or_build_batched[Name: Hashable](
        self,
        title: str,
        cache_keys: Mapping[Name, CacheKey],
        build: Callable[[list[Name]], Iterable[ArtifactFiles]],
        get_group: Callable[[Name], Hashable],
        need: Callable[[Name], Need] | None = None,
        worker_count: int = 1,
    ) -> dict[Name, CacheEntry]:
        """Return entries by name, and build the missing ones in groups.

        A group that another job has locked moves to the end of the queue, so jobs that share a
        store divide the work without other coordination.

        Args:
            title: The step's name in the progress bar, the log and a dry run's report.
            cache_keys: The key of each entry, by a name of the caller's choice.
            build: Takes the missing names of one group, and yields their files in that order. Each
                entry is stored as soon as it is yielded.
            get_group: Returns a name's group. Entries that are cheaper to build together share one.
            need: Returns a missing entry's cost, for a dry run. Omit it only for cheap entries.
            worker_count: The number of groups built concurrently, for network-bound work.
        """
        new_names = {
            cache_key.key: name
            for name, cache_key in cache_keys.items()
            if cache_key.key not in self._entries
        }
        groups = defaultdict(list)
        for name in new_names.values():
            if not self._load_entry(cache_keys[name]):
                groups[get_group(name)].append(name)
        queue = deque(
            (names[start : start + MAX_LOCK_COUNT], False)
            for names in groups.values()
            for start in range(0, len(names), MAX_LOCK_COUNT)
        )
        built_names: list[Name] = []

        def build_next_group() -> bool:
            with self._state_lock:
                if not queue:
                    return False
                names, wait = queue.popleft()
            group = {name: cache_keys[name] for name in names}
            if (entry_locks := self._acquire_entry_locks(list(group.values()), wait)) is None:
                queue.append((names, True))
                return True
            with entry_locks:
                built_names.extend(self._build_group(group, build))
            # Update once per group: its entries may all finish at once, which would distort the
            # time estimate.
            with self._state_lock:
                progress_bar.update(len(names))
            return True

        start = time.monotonic()
        with create_progress_bar(title, sum(map(len, groups.values())), "entry") as progress_bar:
            run_until_done(build_next_group, worker_count)
        if new_names:
            duration_text = f" in {time.monotonic() - start:.1f} s" if built_names else ""
            log.info(
                "%s: built %d%s, reused %d",
                title,
                len(built_names),
                duration_text,
                len(new_names) - len(built_names),
            )
        return {name: self._entries[cache_key.key] for name, cache_key in cache_keys.items()}

    def contains(self, cache_key: CacheKey) -> bool:
        """Return whether a valid entry exists. If so, it counts as reused."""
        return cache_key.key in self._entries or self._load_entry(cache_key)

    def get_creation_time(self, cache_key: CacheKey) -> float | None:
        """Return an entry's creation time in seconds since the epoch, or None if it is missing.

        The entry is neither validated nor counted as reused.
        """
        manifest_path = self._get_entry_directory(cache_key) / cache_entry.MANIFEST_NAME
        with wrap_os_errors(self.folder):
            return manifest_path.stat().st_mtime if manifest_path.is_file() else None

    def get_persistent_store(self) -> Store:
        """Return the store for expensive entries that even a dry run must build and persist."""
        return self

    def stop_dry_run(self) -> None:
        """End a dry run before a slow analysis that needs no further expensive entry.

        This is a no-op here. `DryRunStore` overrides it to raise `DryRunComplete`.
        """

    def verify_entries(self) -> None:
        """Raise `MapsimError` if a large file of any entry returned so far is corrupt."""
        while self._unverified_entries:
            self._unverified_entries[-1].verify_files()
            self._unverified_entries.pop()

    def close(self) -> None:
        """Allow pruning, which may then remove the entries returned so far."""
        if self._unregister:
            self._unregister()
        self._unregister = None
        self._entries.clear()
        self._unverified_entries.clear()

    def _register_job(self) -> None:
        """Acquire the lock that blocks pruning, unless this object already holds it."""
        self._unregister = self._unregister or weakref.finalize(
            self, locks.register_job(self.folder).close
        )

    def _get_entry_directory(self, cache_key: CacheKey) -> Path:
        return self.folder / cache_key.kind / cache_key.key

    def _load_entry(self, cache_key: CacheKey) -> bool:
        self._register_job()
        with wrap_os_errors(self.folder):
            entry = cache_entry.read_entry(self._get_entry_directory(cache_key), self.verify)
        if entry:
            self._entries[cache_key.key] = entry
            self._unverified_entries.append(entry)
            self.reused[cache_key.kind] += 1
        return entry is not None

    def _build_group[Name: Hashable](
        self,
        group: Mapping[Name, CacheKey],
        build: Callable[[list[Name]], Iterable[ArtifactFiles]],
    ) -> list[Name]:
        """Build the missing entries of a locked group, and return their names."""
        with self._state_lock:
            # Another job may have built some entries since the first lookup.
            missing_names = [
                name for name, cache_key in group.items() if not self._load_entry(cache_key)
            ]
            if not missing_names:
                return []
            # `build` may read any entry returned so far, so none of them may be corrupt.
            self.verify_entries()
        contents = build(missing_names)
        try:
            for name, content in zip(missing_names, contents, strict=True):
                with self._state_lock:
                    self._store_entry(group[name], content)
        finally:
            # A traceback would keep the generator suspended, possibly with an adapter attached.
            if isinstance(contents, Generator):
                contents.close()
        return missing_names

    def _store_entry(self, cache_key: CacheKey, content: ArtifactFiles) -> None:
        entry_directory = self._get_entry_directory(cache_key)
        with wrap_os_errors(self.folder):
            entry_directory.parent.mkdir(exist_ok=True)
            if (
                entry_directory.exists()
                and cache_entry.read_entry(entry_directory, self.verify) is None
            ):
                removal.clear_corrupt_entry(entry_directory, cache_key.label, content)
        self._entries[cache_key.key] = cache_entry.write_entry(
            entry_directory, cache_key, content, self.provenance
        )
        self.built[cache_key.kind] += 1

    def _acquire_entry_locks(self, cache_keys: list[CacheKey], wait: bool) -> ExitStack | None:
        """Acquire the locks of all keys, or return None if one is held and `wait` is false."""
        lock_directory, unfinished_keys = self.folder / locks.LOCK_DIRECTORY, defaultdict(set)
        with wrap_os_errors(self.folder), ExitStack() as stack:
            lock_directory.mkdir(parents=True, exist_ok=True)
            # All jobs lock in the same order, which prevents deadlocks.
            for cache_key in sorted(cache_keys, key=lambda cache_key: cache_key.key):
                path = lock_directory / cache_key.key
                if path.exists():  # A lock file remains only if its entry was not finished.
                    unfinished_keys[cache_key.kind].add(cache_key.key)
                if not (lock := locks.acquire_lock(path, wait=False)) and wait:
                    log.info(
                        "Waiting for another job to build %s (%s)", cache_key.kind, cache_key.label
                    )
                    lock = locks.acquire_lock(path, wait=True)
                if not lock:
                    return None
                stack.callback(self._remove_lock_file, cache_key)
                stack.callback(lock.release)
            for kind, keys in unfinished_keys.items():
                cache_entry.remove_temporary_directories(self.folder / kind, keys)
            return stack.pop_all()

    def _remove_lock_file(self, cache_key: CacheKey) -> None:
        # Two jobs may then lock different files of the same name, which is harmless because both
        # find the finished entry.
        if cache_key.key in self._entries:
            locks.remove_lock_file(self.folder / locks.LOCK_DIRECTORY / cache_key.key)


@contextmanager
def wrap_os_errors(store_directory: Path) -> Iterator[None]:
    """Convert an `OSError` into a `MapsimError` that names the store's directory."""
    try:
        yield
    except OSError as error:
        raise MapsimError(f"Cannot use store.dir={store_directory}: {error}.") from error
