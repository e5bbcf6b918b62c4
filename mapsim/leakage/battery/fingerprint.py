"""Hashes that identify a result's protocol and its input cells."""

import hashlib
import inspect
import json

import numpy as np

from mapsim.files.serialization import to_json_compatible
from mapsim.leakage.battery import band_rule, fairness, verdict
from mapsim.leakage.battery.results import Grid
from mapsim.leakage.battery.settings import BatterySettings


def hash_protocol(settings: BatterySettings) -> str:
    """Return the SHA-256 of the settings and of the source code of the verdict rules in use."""
    # `fair_trial` is hashed as its rule's source, so that hashes from before it existed stay valid.
    values = to_json_compatible(settings)
    rules = [verdict, fairness] if values["inference"].pop("fair_trial") else [verdict]
    if band_rule.uses_band_rule(settings):
        rules.append(band_rule)
    return _hash_json([values, *map(inspect.getsource, rules)])


def hash_cells(grid: Grid) -> str:
    """Return the SHA-256 of the contexts and of every analyzed column, sorted by name."""
    sorted_indices = np.ix_(np.argsort(grid.sources), np.argsort(grid.targets))
    # Adding 0.0 turns -0.0 into 0.0, which JSON would serialize differently.
    values = {
        name: (matrix[sorted_indices] + 0.0).tolist() for name, matrix in grid.matrices.items()
    }
    return _hash_json([sorted(grid.sources), sorted(grid.targets), values])


def _hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
