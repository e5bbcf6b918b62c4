"""Content hashes of large files, cached so that a job does not reread unchanged files."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from . import cache_entry
from .cache_entry import KEY_PATTERN, MANIFEST_NAME, ArtifactFiles
from .cache_key import CacheKey, compute_digest, compute_file_digest
from .migrations import resolve_fingerprint_hashes
from .store import Store, wrap_os_errors

KIND = "fingerprint"


def fingerprint_files(
    files: Sequence[Path],
    store: Store,
    label: str,
    is_ignored: Callable[[str], bool] | None = None,
) -> str:
    """Return a digest of the files' contents and of their paths relative to the common parent.

    The files are hashed again only when a size or a timestamp changes.

    Args:
        files: The files to hash.
        store: Caches the hash of each file.
        label: The label of the cache entry.
        is_ignored: Returns whether a file name is excluded from the digest.
    """
    files = [path.absolute() for path in files]
    if is_ignored is None:
        return compute_digest(_get_file_hashes(files, store, label))
    # If the hashes of all files are cached, filtering them avoids rereading any file.
    if not store.contains(_make_cache_key(files, label)):
        files = [path for path in files if not is_ignored(path.name)]
    file_hashes = {
        name: sha
        for name, sha in _get_file_hashes(files, store, label).items()
        if not is_ignored(name)
    }
    stored_fingerprints = _read_stored_fingerprints(store)
    return compute_digest(resolve_fingerprint_hashes(file_hashes, stored_fingerprints, is_ignored))


def _make_cache_key(files: Sequence[Path], label: str) -> CacheKey:
    return CacheKey(KIND, label, {str(path): _get_file_signature(path.stat()) for path in files})


def _get_file_signature(file_stat: os.stat_result) -> list[int]:
    """Return the size and timestamps that reveal a modification.

    On Windows and on some mounts, `st_ctime` is the creation time, which a write does not update.
    """
    signature = [file_stat.st_size, max(file_stat.st_ctime_ns, file_stat.st_mtime_ns)]
    return [*signature, file_stat.st_mtime_ns] if os.name == "nt" else signature


def _get_file_hashes(files: Sequence[Path], store: Store, label: str) -> dict[str, str]:
    def hash_files() -> ArtifactFiles:
        common_parent = os.path.commonpath([path.parent for path in files])
        return {
            "files.json": {
                path.relative_to(common_parent).as_posix(): compute_file_digest(path)
                for path in files
            }
        }

    return store.get_or_build(_make_cache_key(files, label), hash_files).read_json("files")


def _read_stored_fingerprints(store: Store) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the modification time in nanoseconds and the file hashes of each fingerprint entry."""
    with wrap_os_errors(store.folder):
        for directory in (store.folder / KIND).glob("*"):
            if KEY_PATTERN.fullmatch(directory.name) and (
                entry := cache_entry.read_entry(directory)
            ):
                yield (directory / MANIFEST_NAME).stat().st_mtime_ns, entry.read_json("files")
