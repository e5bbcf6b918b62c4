"""Remove cache entries without removing any file that mapsim did not write."""

import json
import logging
import stat
from collections.abc import Collection
from itertools import count
from pathlib import Path

from safetensors import SafetensorError, safe_open

from .cache_entry import MANIFEST_NAME, read_manifest

log = logging.getLogger(__name__)


def has_extra_files(directory: Path, file_names: Collection[str]) -> bool:
    """Return whether an entry's directory has anything but its manifest and `file_names`."""
    return not all(
        path.name in (MANIFEST_NAME, *file_names) and stat.S_ISREG(path.lstat().st_mode)
        for path in directory.iterdir()
    )


def has_overwritten_files(directory: Path) -> bool:
    """Return whether a corrupt entry has a parsable file that is newer than its manifest.

    Such a file was overwritten by a user, and must not be removed.
    """
    if not (manifest := directory / MANIFEST_NAME).exists():
        return False
    created_at = manifest.stat().st_mtime_ns
    return any(
        path.stat().st_mtime_ns > created_at and _is_parsable(path) for path in directory.iterdir()
    )


def clear_corrupt_entry(directory: Path, label: str, expected_names: Collection[str]) -> None:
    """Remove a corrupt entry before it is rebuilt, or rename it if it contains a user's files.

    Args:
        directory: The entry's directory.
        label: The entry's label, for the log.
        expected_names: The file names of such an entry, in case its manifest is missing.
    """
    manifest = read_manifest(directory)
    file_names = {*expected_names, *manifest["bytes"]} if manifest else expected_names
    if (
        directory.is_symlink()
        or has_extra_files(directory, file_names)
        or has_overwritten_files(directory)
    ):
        backup_paths = (
            directory.with_name(f"{directory.name}-set-aside-{index}") for index in count(1)
        )
        backup_path = directory.rename(next(path for path in backup_paths if not path.exists()))
        log.warning(
            "%s (%s) was modified, and has been rebuilt. Its previous files are now in %s",
            *(directory, label, backup_path),
        )
    else:
        remove_item(directory)
        log.warning("%s (%s) was corrupt, and has been rebuilt", directory, label)


def remove_item(path: Path) -> None:
    """Remove a file or an entry. The manifest is last, so a partial entry stays identifiable."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    for file in sorted(path.iterdir(), key=lambda file: file.name == MANIFEST_NAME):
        file.unlink()
    path.rmdir()


def _is_parsable(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        else:
            safe_open(path, "numpy")
    except ValueError, SafetensorError:
        return False
    return True
