"""Atomic writes of files outside the store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mapsim.errors import RESUME_HINT, MapsimError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the same suffix, and rename it to `path` on success."""
    temporary_path = path.with_name(f".{path.name}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        fsync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        raise MapsimError(
            f"Could not write {path}: {error.strerror or error}. {RESUME_HINT}"
        ) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def fsync_file(path: Path) -> None:
    """Call `fsync` on a file. A network file system may report a full disk only at this point."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
