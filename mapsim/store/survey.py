"""List a store's contents. Symbolic links and unrecognized paths are listed separately."""

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mapsim.errors import require

from . import cache_entry, fingerprint, locks
from .cache_entry import (
    KEY_PATTERN,
    MANIFEST_NAME,
    TEMPORARY_DIRECTORY_PATTERN,
    CacheEntry,
    NewerFormatError,
)
from .cache_key import compute_digest
from .removal import has_extra_files, has_overwritten_files
from .store import wrap_os_errors

STATE_VALID, STATE_CORRUPT, STATE_STALE, STATE_NEWER_FORMAT = "whole", "damaged", "debris", "newer"


@dataclass(frozen=True)
class Item:
    """A cache entry, or a stale temporary directory or lock file of a killed job."""

    path: Path
    state: str
    bytes: int
    created_at: float
    """The creation time, in seconds since the epoch."""
    label: str = ""
    model: str = ""
    """NAME@REVISION, or empty if the entry was built only from files or from other entries."""
    is_user_modified: bool = False
    """Whether a user added or overwrote a file in the entry's directory."""
    files: tuple[str, ...] | None = None
    """The file names in the manifest, or None without a valid manifest."""

    @property
    def kind(self) -> str:
        return self.path.parent.name


@dataclass(frozen=True)
class Survey:
    """A store's recognized items, and the paths that mapsim neither counts nor prunes."""

    items: list[Item] = field(default_factory=list)
    unrecognized_paths: list[Path] = field(default_factory=list)
    held_locks: list[Path] = field(default_factory=list)
    """The lock files that running jobs hold."""


def require_store(directory: Path) -> None:
    """Raise `MapsimError` unless `directory` is a mapsim store."""
    with wrap_os_errors(directory):
        manifests = directory.glob(f"*/*/{MANIFEST_NAME}")
        require(
            (directory / locks.LOCK_DIRECTORY / locks.STORE_LOCK_NAME).is_file()
            or any(_has_manifest_prefix(path.parent) for path in manifests),
            f"There is no mapsim store in {directory.absolute()}. Set store.dir=DIRECTORY.",
        )


def survey(folder: Path, verify: bool = False) -> Survey:
    """List the entries and stale files of a store. It is read-only, and safe while jobs run.

    Args:
        folder: The store's directory.
        verify: Hash large files too when looking for corruption.
    """
    require_store(folder)
    inventory = Survey()
    with wrap_os_errors(folder):
        for kind_directory in sorted(folder.iterdir()):
            if (paths := _list_children(kind_directory)) is None:
                inventory.unrecognized_paths.append(kind_directory)
            elif kind_directory.name == locks.LOCK_DIRECTORY:
                _add_locks(inventory, paths)
            else:
                _add_entries(inventory, paths, verify)
        model_names = dict(_iter_local_model_names(inventory.items))
    locked_keys = {path.name for path in inventory.held_locks}
    items = [item for item in inventory.items if not _is_being_written(item, locked_keys)]
    return replace(
        inventory,
        items=[replace(item, model=model_names.get(item.model, item.model)) for item in items],
    )


def _list_children(directory: Path) -> list[Path] | None:
    """Return a directory's children, or None for a link, a file or an unreadable directory."""
    with suppress(OSError):
        return None if directory.is_symlink() else sorted(directory.iterdir())
    return None


def _add_locks(inventory: Survey, paths: list[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            file_stat = path.lstat()
            is_lock_name = KEY_PATTERN.fullmatch(path.name) or locks.JOB_LOCK_PATTERN.fullmatch(
                path.name
            )
            if not is_lock_name or not stat.S_ISREG(file_stat.st_mode) or file_stat.st_size:
                if path.name != locks.STORE_LOCK_NAME:
                    inventory.unrecognized_paths.append(path)
            elif locks.is_held(path):
                inventory.held_locks.append(path)
            else:
                inventory.items.append(Item(path, STATE_STALE, 0, file_stat.st_mtime))


def _add_entries(inventory: Survey, paths: list[Path], verify: bool) -> None:
    items = {path: _inspect_path(path, verify) for path in paths}
    expected_names = {name for item in items.values() if item for name in item.files or ()}
    for path, item in items.items():
        if item and (
            item.state != STATE_CORRUPT
            or item.files is not None
            or _resembles_entry(path, expected_names)
        ):
            inventory.items.append(item)
        elif os.path.lexists(path):  # A running job may have renamed its temporary directory.
            inventory.unrecognized_paths.append(path)


def _resembles_entry(directory: Path, expected_names: set[str]) -> bool:
    """Return whether a directory without a manifest has only the files of its kind's entries."""
    with suppress(OSError):
        is_known_kind = bool(expected_names) or _has_manifest_prefix(directory)
        return is_known_kind and not has_extra_files(directory, expected_names)
    return False


def _inspect_path(path: Path, verify: bool) -> Item | None:
    """Return the item at `path`, or None if the path is not recognized as mapsim's."""
    is_temporary = TEMPORARY_DIRECTORY_PATTERN.fullmatch(path.name)
    if (
        not (is_temporary or KEY_PATTERN.fullmatch(path.name))
        or (children := _list_children(path)) is None
    ):
        return None
    try:
        file_stats = {child.name: child.lstat() for child in children}
        file_names = {
            name for name, file_stat in file_stats.items() if stat.S_ISREG(file_stat.st_mode)
        }
        size = sum(file_stats[name].st_size for name in file_names)
        item = Item(path, STATE_CORRUPT, size, file_stats.get(MANIFEST_NAME, path.stat()).st_mtime)
        if is_temporary:
            return replace(item, state=STATE_STALE) if file_names == file_stats.keys() else None
        if not (manifest := cache_entry.read_manifest(path)):
            return item
        if manifest["kind"] != item.kind:  # A user copied the entry to another kind's directory.
            return None
        is_valid = cache_entry.read_entry(path, verify) is not None
        return replace(
            item,
            state=STATE_VALID if is_valid else STATE_CORRUPT,
            label=manifest["label"],
            model=_get_model_name(manifest["inputs"]),
            is_user_modified=has_extra_files(path, manifest["bytes"])
            or (not is_valid and has_overwritten_files(path)),
            files=tuple(manifest["bytes"]),
        )
    except NewerFormatError:
        return replace(item, state=STATE_NEWER_FORMAT)
    except OSError:  # An unreadable entry is not necessarily corrupt.
        return None


def _has_manifest_prefix(entry_directory: Path) -> bool:
    """Return whether a possibly truncated manifest starts with its format and its kind."""
    with suppress(OSError), (entry_directory / MANIFEST_NAME).open("rb") as file:
        format_field, _, remaining_text = file.read(200).decode(errors="replace").partition(", ")
        kind_field = f'"kind": "{entry_directory.parent.name}"'
        return format_field.startswith('{"format": ') and remaining_text.startswith(kind_field)
    return False


def _is_being_written(item: Item, locked_keys: set[str]) -> bool:
    match = TEMPORARY_DIRECTORY_PATTERN.fullmatch(item.path.name)
    return match is not None and match["key"] in locked_keys


def _get_model_name(inputs: Mapping[str, Any]) -> str:
    if "endpoint" in inputs and isinstance(body := inputs.get("body"), dict):
        return f"{body.get('model')}@{inputs['endpoint']}"
    return str(inputs.get("model", ""))


def _iter_local_model_names(items: list[Item]) -> Iterator[tuple[str, str]]:
    """Yield (fingerprint, DIRECTORY@FINGERPRINT) for local models, oldest first.

    Cache keys contain only a local model's fingerprint. The fingerprint's entry has its path.
    """
    for item in sorted(items, key=lambda item: item.created_at):
        if (item.kind, item.state) == (fingerprint.KIND, STATE_VALID):
            model_fingerprint = compute_digest(CacheEntry(item.path, "").read_json("files"))
            files = list((cache_entry.read_manifest(item.path) or {}).get("inputs", []))
            if files:
                yield model_fingerprint, f"{Path(files[0]).parent}@{model_fingerprint}"
