"""A small cache entry for the store's tests."""

import numpy as np

from mapsim.store import CacheKey

CACHE_KEY = CacheKey("numbers", "some numbers", {"seed": 0, "size": [2, 3]})


def make_content(value=1.0):
    return {"a.safetensors": {"x": np.full((2, 3), value, np.float32)}, "b.json": [value]}
