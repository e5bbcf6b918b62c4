"""The list of files that mapsim wrote to an output directory. No others are removed or replaced."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from mapsim.errors import require

MANIFEST_FORMAT_VERSION = 1
STATE_DIRECTORY = ".mapsim"
"""The hidden subdirectory for the manifest, the lock and staged files."""
RESULTS_FILE = "results.json"
REPORT_FILE = "report.html"
LOG_FILE = "mapsim.log"
ERROR_FILE = "error.txt"
CONFIG_FILE, HYDRA_CONFIG_FILE, OVERRIDES_FILE = (
    f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")
)
METADATA_FILES = (CONFIG_FILE, HYDRA_CONFIG_FILE, OVERRIDES_FILE, LOG_FILE, ERROR_FILE)
"""The files that a job writes even if it fails."""


class Manifest:
    def __init__(self, directory: Path) -> None:
        self.directory, self.path = directory, directory / STATE_DIRECTORY / "manifest.json"
        saved = _read_json_object(self.path) or _build_initial_manifest(directory)
        require(
            saved.get("format") == MANIFEST_FORMAT_VERSION,
            f"A newer mapsim wrote {directory}. Upgrade, or choose another hydra.run.dir=.",
        )
        self.files: dict[str, list[str]] = {
            name: hashes for name, hashes in saved["files"].items() if _is_contained_path(name)
        }
        """The valid hashes of each file: one, or the old and the new during a replacement."""
        self.is_dry_run: bool = saved["dry"]
        """Whether the directory's results come from a dry run."""

    def is_managed(self, name: str) -> bool:
        """Return whether mapsim wrote the file at relative path `name`, and it is unmodified."""
        path = self.directory / name
        if name not in self.files or path.is_symlink() or not path.is_file():
            return False
        return _hash_file(path) in self.files[name]

    def is_available(self, name: str) -> bool:
        """Return whether `name` is absent, a managed file, or a directory of managed files."""
        path = self.directory / name
        if path.is_symlink() or not path.is_dir():
            return not os.path.lexists(path) or self.is_managed(name)
        contained_paths = [
            child for child in path.rglob("*") if child.is_symlink() or not child.is_dir()
        ]
        names = [child.relative_to(self.directory).as_posix() for child in contained_paths]
        has_managed_files = any(managed_name.startswith(f"{name}/") for managed_name in self.files)
        return has_managed_files and all(map(self.is_managed, names))

    def replace_files(self, old_names: Collection[str], new_files: Mapping[str, Path]) -> None:
        """Remove the files `old_names`, and move each of `new_files` to its relative path.

        The manifest stays valid if the process is killed at any point. report.html is removed first
        and added last, so a directory that has it contains one complete job.
        """
        hashes = {name: [_hash_file(path)] for name, path in new_files.items()}
        for name in new_files:
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
        transitional_hashes = {
            name: [*self.files.get(name, []), *hashes[name]] for name in new_files
        }
        self._save_manifest(self.files | transitional_hashes)
        for name in sorted(old_names, key=_get_write_order, reverse=True):
            if self.directory / name not in new_files.values():
                (self.directory / name).unlink(missing_ok=True)
        for name in sorted(new_files, key=_get_write_order):
            new_files[name].replace(self.directory / name)
        for name in old_names:
            with suppress(OSError):  # rmdir fails unless the directory is empty.
                for parent in PurePosixPath(name).parents[:-1]:
                    (self.directory / parent).rmdir()
        self._save_manifest(
            {name: file_hashes for name, file_hashes in self.files.items() if name not in old_names}
            | hashes
        )

    def _save_manifest(self, files: dict[str, list[str]]) -> None:
        text = json.dumps(
            {"format": MANIFEST_FORMAT_VERSION, "dry": self.is_dry_run, "files": files}, indent=1
        )
        write_and_fsync(self.path.with_suffix(".draft"), text.encode()).replace(self.path)
        self.files = files


def write_and_fsync(path: Path, content: bytes) -> Path:
    """Write and fsync a file. A network file system reports a full disk only on the flush."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    return path


def _hash_file(path: Path) -> str:
    """Return a file's SHA-256. A log is appended to, so only its first line is hashed."""
    with path.open("rb") as file:
        if re.fullmatch(r"mapsim(-\d+)?\.log", path.name):
            return hashlib.sha256(file.readline()).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_write_order(name: str) -> int:
    return {RESULTS_FILE: 1, REPORT_FILE: 2}.get(PurePosixPath(name).name, 0)


def _is_contained_path(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _read_json_object(path: Path) -> dict:
    with suppress(OSError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _build_initial_manifest(directory: Path) -> dict:
    """Return the manifest of a directory that has none: a new one, or one from version 0.2.0."""
    if not any((directory / name).exists() for name in (RESULTS_FILE, HYDRA_CONFIG_FILE)):
        return {"format": MANIFEST_FORMAT_VERSION, "dry": False, "files": {}}
    # mapsim.store imports NumPy, which a command with an invalid config must not wait for.
    from mapsim.store.migrations import read_legacy_job

    job = read_legacy_job(directory)
    files = {name: [_hash_file(directory / name)] for name in job.file_names}
    return {"format": MANIFEST_FORMAT_VERSION, "dry": job.is_dry_run, "files": files}
