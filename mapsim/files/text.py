"""Read UTF-8 text files, with errors that name the cause."""

import os
from pathlib import Path

from mapsim.errors import MapsimError

MEGABYTE = 1_000_000
DEFAULT_MAX_BYTES = 100 * MEGABYTE


def validate_file(path: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
    """Raise if `path` is missing, unreadable or larger than `max_bytes`, without opening it."""
    if path.is_dir():
        raise MapsimError(f"{path} is a directory, expected a file.")
    if not path.is_file():
        raise MapsimError(f"{path}: no such file.")
    if not os.access(path, os.R_OK):
        raise MapsimError(f"{path}: no permission to read it.")
    size = path.stat().st_size
    if size > max_bytes:
        raise MapsimError(
            f"{path} is too large: {size / MEGABYTE:,.1f} MB, "
            f"and the limit is {max_bytes / MEGABYTE:g} MB."
        )


def read_text(path: Path | str, max_bytes: int = DEFAULT_MAX_BYTES) -> str:
    """Return the content of a UTF-8 file, with all line endings converted to newlines."""
    path = Path(path)
    validate_file(path, max_bytes)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise MapsimError(
            f"{path}, line {line}: not UTF-8 text. Save the file as UTF-8 (in Excel, 'CSV UTF-8')."
        ) from None
