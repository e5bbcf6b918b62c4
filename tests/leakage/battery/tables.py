"""Synthetic tables with the columns of a measured one, and settings with few draws."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mapsim.leakage.battery.settings import BatterySettings, Inference

DRAWS = 40


def make_table(sources: int = 6, targets: int = 9, *, seed: int = 0) -> pd.DataFrame:
    """Return a table whose columns are the similarity of two contexts plus independent noise."""
    rng = np.random.default_rng(seed)
    embeddings = rng.normal(size=(max(sources, targets), 3))
    source, target = np.indices((sources, targets)).reshape(2, -1)
    similarity = -np.linalg.norm(embeddings[source] - embeddings[target], axis=1)
    effect = rng.normal(0, 0.5, sources)[source]
    shared = rng.normal(0, 0.5, len(source))

    def add_noise(scale: float) -> np.ndarray:
        return similarity + rng.normal(0, scale, len(source))

    names = np.array([f"c{index:03}" for index in range(len(embeddings))])
    columns = {
        "source": names[source],
        "target": names[target],
        "logprob": np.where(source == target, np.nan, add_noise(0.3) + effect + shared),
        "margin": np.where(source == target, np.nan, add_noise(1)),
        "cosine": similarity,
        "js": -add_noise(0.5),
        "fresh_cosine": add_noise(1),
        "directional_L14": add_noise(2),
        "directional_L27": add_noise(0.2) + effect + shared,
        "symmetric_L27": similarity**3,
    }
    return pd.DataFrame(columns)


def make_settings(inference: Inference | None = None, **overrides) -> BatterySettings:
    """Return settings for layer 27, with `DRAWS` bootstrap and permutation draws."""
    reduced = replace(inference or Inference(), bootstrap_draws=DRAWS, permutation_draws=DRAWS)
    return BatterySettings(**{"layer": 27, "inference": reduced} | overrides)


def flatten(content, prefix: str = "") -> dict:
    """Nested results as one dictionary with dotted keys, which `pytest.approx` can compare."""
    if not isinstance(content, dict | list):
        return {prefix[:-1]: content}
    items = content.items() if isinstance(content, dict) else enumerate(content)
    return {k: v for key, item in items for k, v in flatten(item, f"{prefix}{key}.").items()}
