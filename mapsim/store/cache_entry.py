"""Read and write a cache entry: a directory of JSON and safetensors files with a manifest."""

import json
import re
import shutil
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from mapsim.errors import RESUME_HINT, MapsimError, require

from .atomic import fsync_file
from .cache_key import CacheKey, compute_digest, compute_file_digest
from .migrations import compute_reference_digest, get_recorded_file_hashes

FORMAT_VERSION = 1
MANIFEST_NAME = "unit.json"
REQUIRED_MANIFEST_FIELDS = {
    "format": int,
    "kind": str,
    "label": str,
    "inputs": dict,
    "digest": str,
    "bytes": dict,
}
"""The type of each field that a valid manifest must have."""
FILE_NAME_PATTERN = re.compile(r"[^/\\\0]+\.(json|safetensors)")
KEY_PATTERN = re.compile(r"[0-9a-f]{32}")
TEMPORARY_DIRECTORY_PATTERN = re.compile(
    rf"\.(?P<key>{KEY_PATTERN.pattern})\.{KEY_PATTERN.pattern}"
)
MAX_EAGER_HASH_BYTES = 4_000_000
"""Files up to this size are hashed at lookup. Larger ones are hashed only before use."""

ArtifactFiles = Mapping[str, Any]
"""Data by file name: a JSON value for `NAME.json`, a dict of arrays for `NAME.safetensors`."""


@dataclass(frozen=True)
class CacheEntry:
    """Read access to a stored cache entry."""

    directory: Path
    digest: str
    """A hash of the content, by which the keys of dependent entries refer to this entry."""
    unverified_hashes: dict[str, str] = field(default_factory=dict, compare=False)
    """The expected SHA-256 of each large file that has not been verified yet."""

    def verify_files(self, *names: str) -> None:
        """Raise `MapsimError` if a file's hash is wrong. Call this before reading a file by path.

        Args:
            names: The file names to verify. By default, all files are verified.
        """
        for name in [name for name in self.unverified_hashes if name in names or not names]:
            require(
                compute_file_digest(self.directory / name) == self.unverified_hashes[name],
                f"{self.directory / name} is corrupt: its SHA-256 differs from the manifest's. "
                "It was not used. Run the command again with store.verify=true to rebuild it.",
            )
            del self.unverified_hashes[name]

    def read_json(self, name: str) -> Any:
        """Return the value in `{name}.json`."""
        return json.loads(self._get_verified_path(f"{name}.json").read_bytes())

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        """Return the arrays in `{name}.safetensors`."""
        return load_file(self._get_verified_path(f"{name}.safetensors"))

    def read_column(self, name: str, array: str, index: int) -> np.ndarray:
        """Return `array[:, index]` from `{name}.safetensors`, without loading the whole file."""
        with safe_open(self._get_verified_path(f"{name}.safetensors"), "numpy") as file:
            return file.get_slice(array)[:, index : index + 1][:, 0]

    def _get_verified_path(self, name: str) -> Path:
        self.verify_files(name)
        return self.directory / name


class NewerFormatError(MapsimError):
    """An entry has a newer store format, so this release neither reads nor removes it."""


def read_entry(directory: Path, verify: bool = False) -> CacheEntry | None:
    """Return the entry in `directory`, or None if it is missing or corrupt.

    Args:
        directory: The entry's directory.
        verify: Hash large files now instead of before their first use.
    """
    manifest = read_manifest(directory)
    try:
        return _validate_entry(directory, manifest, verify) if manifest else None
    except FileNotFoundError:
        return None


def read_manifest(directory: Path) -> dict[str, Any] | None:
    """Return an entry's manifest, or None if it is missing or malformed."""
    try:
        manifest = json.loads((directory / MANIFEST_NAME).read_bytes())
    except FileNotFoundError, ValueError:
        return None
    if not isinstance(manifest, dict):
        return None
    if isinstance(manifest.get("format"), int) and manifest["format"] > FORMAT_VERSION:
        raise NewerFormatError(
            f"{directory} has store format {manifest['format']}, from a newer mapsim; expected "
            f"at most {FORMAT_VERSION}. Upgrade mapsim, or choose another store.dir."
        )
    has_required_fields = all(
        isinstance(manifest.get(name), field_type)
        for name, field_type in REQUIRED_MANIFEST_FIELDS.items()
    )
    is_valid = has_required_fields and all(map(FILE_NAME_PATTERN.fullmatch, manifest["bytes"]))
    return manifest if is_valid else None


def _validate_entry(
    directory: Path, manifest: Mapping[str, Any], verify: bool
) -> CacheEntry | None:
    """Return the entry if sizes match, and so do the hashes of small or modified files."""
    file_stats = {name: (directory / name).stat() for name in manifest["bytes"]}
    if {name: file_stat.st_size for name, file_stat in file_stats.items()} != manifest["bytes"]:
        return None
    created_at = (directory / MANIFEST_NAME).stat().st_mtime_ns
    recorded_hashes = get_recorded_file_hashes(manifest)
    unverified_hashes = {}
    if recorded_hashes is not None and not verify:
        unverified_hashes = {
            name: str(recorded_hashes.get(name))
            for name, file_stat in file_stats.items()
            if file_stat.st_size > MAX_EAGER_HASH_BYTES and file_stat.st_mtime_ns <= created_at
        }
    hashes = {
        name: unverified_hashes.get(name) or compute_file_digest(directory / name)
        for name in file_stats
    }
    if compute_digest(hashes) != manifest["digest"]:
        return None
    return CacheEntry(directory, compute_reference_digest(manifest), unverified_hashes)


def write_entry(
    directory: Path, cache_key: CacheKey, content: ArtifactFiles, provenance: Mapping[str, object]
) -> CacheEntry:
    """Write an entry to a temporary directory, and publish it with one atomic rename.

    If another writer published the entry first, that entry is returned unchanged.

    Args:
        directory: The entry's final directory.
        cache_key: The key, whose fields are recorded in the manifest.
        content: The files to write.
        provenance: Metadata that is recorded in the manifest but is not part of the key.
    """
    temporary_directory = directory.with_name(f".{directory.name}.{uuid.uuid4().hex}")
    try:
        temporary_directory.mkdir()
        for name, data in content.items():
            _write_file(temporary_directory / name, data)
        hashes = {name: compute_file_digest(temporary_directory / name) for name in content}
        sizes = {name: (temporary_directory / name).stat().st_size for name in content}
        manifest = {
            "format": FORMAT_VERSION,
            "kind": cache_key.kind,
            "version": cache_key.version,
            "label": cache_key.label,
            "inputs": cache_key.inputs,
            "digest": compute_digest(hashes),
            "bytes": sizes,
            "hashes": hashes,
            "guarded": sum(sizes.values()) > MAX_EAGER_HASH_BYTES,
            "provenance": provenance,
        }
        _write_file(temporary_directory / MANIFEST_NAME, manifest)
        temporary_directory.rename(directory)
        return CacheEntry(directory, compute_reference_digest(manifest))
    except (OSError, SafetensorError) as error:
        if existing_entry := read_entry(directory):
            return existing_entry
        raise MapsimError(
            f"Could not store {cache_key.kind} ({cache_key.label}) in {directory.parent}: "
            f"{error}. {RESUME_HINT}"
        ) from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def remove_temporary_directories(kind_directory: Path, keys: Collection[str]) -> None:
    """Remove what killed writers left for `keys`. The caller must hold those keys' locks."""
    for path in kind_directory.glob(".*"):
        if (match := TEMPORARY_DIRECTORY_PATTERN.fullmatch(path.name)) and match["key"] in keys:
            shutil.rmtree(path, ignore_errors=True)


def _write_file(path: Path, data: Any) -> None:
    if path.suffix == ".json":
        path.write_text(json.dumps(data, allow_nan=False), encoding="utf-8")
    else:
        save_file({name: np.ascontiguousarray(array) for name, array in data.items()}, path)
        # safetensors creates files with mode 0600, which other users of the store cannot read.
        path.chmod(path.parent.stat().st_mode & 0o666)
    fsync_file(path)
