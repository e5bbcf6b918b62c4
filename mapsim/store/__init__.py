"""The store: a content-addressed cache on disk, with atomic writes, shared between jobs."""

from .cache_entry import ArtifactFiles, CacheEntry
from .cache_key import CacheKey, compute_digest
from .need import Need, Noise, PlaceholderTokens
from .store import Store

__all__ = [
    "ArtifactFiles",
    "CacheEntry",
    "CacheKey",
    "Need",
    "Noise",
    "PlaceholderTokens",
    "Store",
    "compute_digest",
]
