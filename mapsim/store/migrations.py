"""Read what older releases of mapsim stored.

File names and keys in this module describe those releases, so they do not follow current constants.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from .cache_key import CacheKey, compute_digest


def get_recorded_file_hashes(manifest: Mapping[str, Any]) -> dict[str, str] | None:
    """Return a manifest's SHA-256 by file name, or None if it has only 0.2.0's combined digest."""
    file_hashes = manifest.get("hashes")
    return file_hashes if isinstance(file_hashes, dict) else None


def compute_reference_digest(manifest: Mapping[str, Any]) -> str:
    """Return the digest by which the keys of dependent entries refer to an entry.

    Version 0.2.0 read large entries without hashing them, so their dependents may derive from
    corrupt data. Later releases mark a large entry as `guarded`, which changes its reference
    digest. Rebuilding a corrupt 0.2.0 entry thus invalidates its dependents, even if the new files
    equal the original ones.
    """
    if manifest.get("guarded"):
        return compute_digest([manifest["digest"], "guarded"])
    return manifest["digest"]


def resolve_fingerprint_hashes(
    file_hashes: dict[str, str],
    stored_fingerprints: Iterable[tuple[int, dict[str, str]]],
    is_ignored: Callable[[str], bool],
) -> dict[str, str]:
    """Return the newest stored fingerprint that adds only ignored files, or else `file_hashes`.

    Version 0.2.0 also hashed the ignored files. Reusing its fingerprint preserves its cache keys.

    Args:
        file_hashes: The SHA-256 of each file that is not ignored, by relative path.
        stored_fingerprints: The modification time and the file hashes of each stored fingerprint.
        is_ignored: Returns whether a relative path is excluded from fingerprints.
    """
    matches = {
        modified_at: stored_hashes
        for modified_at, stored_hashes in stored_fingerprints
        if stored_hashes != file_hashes
        and file_hashes
        == {name: sha for name, sha in stored_hashes.items() if not is_ignored(name)}
    }
    return matches[max(matches)] if matches else file_hashes


def resolve_training_cache_key(
    cache_key: CacheKey, is_stored: Callable[[CacheKey], bool]
) -> CacheKey:
    """Return the key of a training result, which does not depend on the generation engine.

    Version 0.2.0 keyed training results by that engine, so such a key is retained if it is stored.

    Args:
        cache_key: The key with the job's generation engine in `inputs["engine"]`.
        is_stored: Returns whether the store contains a key.
    """
    if cache_key.inputs["engine"] == "transformers" or is_stored(cache_key):
        return cache_key
    return replace(cache_key, inputs={**cache_key.inputs, "engine": "transformers"})


@dataclass(frozen=True)
class LegacyJob:
    """The files that version 0.2.0 wrote to a job directory, as relative POSIX paths."""

    file_names: list[str]
    is_dry_run: bool


def read_legacy_job(directory: Path) -> LegacyJob:
    """Identify mapsim's files in a job directory of version 0.2.0, which wrote no manifest."""
    file_names: list[str] = []
    results = _read_json_object(directory / "results.json")
    hydra_path = directory / ".hydra" / "hydra.yaml"
    if hydra_path.is_file() and re.search(rb"(?m)^    name: mapsim\s*$", hydra_path.read_bytes()):
        file_names += [f".hydra/{name}.yaml" for name in ("config", "hydra", "overrides")]
        file_names += ["mapsim.log", "error.txt"]
    has_mapsim_keys = results.keys() >= {"format", "stage", "store", "versions"}
    if has_mapsim_keys and (file_names or results["stage"] == "summary"):
        file_names += ["results.json", *_list_report_files(directory, "ledger" in results)]
    return LegacyJob(
        [name for name in file_names if (directory / name).is_file()],
        is_dry_run=results.get("stage") == "dry_run",
    )


def _list_report_files(directory: Path, has_ledger: bool) -> list[str]:
    """Return report.html, and the files that it links and that were not edited afterwards."""
    if not (report_path := directory / "report.html").is_file():
        return []
    links = re.findall(r'<a href="([^"#]+)">(?:CSV|PNG|PDF)<', report_path.read_text("utf-8"))
    linked_names = [*map(unquote, links), *(["ledger.jsonl"] if has_ledger else [])]
    finished_at = report_path.stat().st_mtime_ns  # A job wrote its report last.
    return [report_path.name] + [
        name
        for name in linked_names
        if (path := directory / name).is_file() and path.stat().st_mtime_ns <= finished_at
    ]


def _read_json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}
