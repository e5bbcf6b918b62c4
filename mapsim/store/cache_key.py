"""Cache keys: hashes of exactly the inputs that determine an entry's content."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path


def compute_digest(value: object) -> str:
    """Return 32 hex digits that hash a JSON value, regardless of process and key order."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class CacheKey:
    """Identifies one cache entry, such as one context's completions or one trained adapter."""

    kind: str
    """The type of the entry, which is also its subdirectory in the store."""
    label: str
    """A human-readable name, which is not hashed."""
    inputs: Mapping[str, object]
    """All that determines the content, as JSON values. Other entries appear as their digest."""
    version: int = 1
    """Increment this when the code starts to build different content from the same inputs."""

    @cached_property
    def key(self) -> str:
        """The hash of `kind`, `version` and `inputs`, which names the entry's directory."""
        return compute_digest([self.kind, self.version, self.inputs])
