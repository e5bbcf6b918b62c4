"""Contextuality-by-Default for cycles of binary observables, in closed form."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from mapsim.errors import require

from .model import EmpiricalModel
from .scenario import Observable, Scenario

CNT_TOLERANCE = 1e-9
"""The per-context margin that CNT must exceed, so that rounding cannot decide CNT = 0."""
DECIMALS = 12
"""Measures are rounded to this many decimals, so that zero does not print as 5.6e-17."""
OUTCOME_PRODUCTS = np.array([1, -1, -1, 1])
OUTCOME_SIGNS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])


@dataclass(frozen=True)
class CycleMeasures:
    s_odd: float
    """The largest sum of the contexts' correlations with an odd number of minus signs."""
    delta: float
    """The summed differences between each observable's means in its two contexts."""
    cnt: float
    """s_odd − Δ − (rank − 2)"""
    cbd: bool
    """Whether the model is contextual, that is, CNT > 0."""


def cycle_measures(model: EmpiricalModel) -> CycleMeasures:
    """Return the Contextuality-by-Default measures of a cycle of any rank, in closed form."""
    require(
        is_cycle(model.scenario),
        "The model is not a cycle: expected one ring of contexts, each with two binary "
        "observables.",
    )
    return CycleMeasures(*(v.item() for v in measure_cycles(model.scenario, model.vector[None])))


def is_cycle(scenario: Scenario) -> bool:
    """Return whether the contexts form one ring of binary observable pairs, in any order."""
    if any(shape != (2, 2) for shape in scenario.shapes):
        return False
    copies = _get_observable_positions(scenario).values()
    if any(len(positions) != 2 for positions in copies):
        return False
    partners = {position: partner for a, b in copies for position, partner in [(a, b), (b, a)]}
    # Traverse the ring. position ^ 1 is the other observable of the same context.
    position, length = partners[1], 1
    while position:
        position, length = partners[position ^ 1], length + 1
    return length == len(scenario.contexts)


def find_unshared_observables(scenario: Scenario) -> list[Observable]:
    """Return the observables that occur in only one context, if all contexts are binary pairs."""
    if any(shape != (2, 2) for shape in scenario.shapes):
        return []
    return [
        name
        for name, positions in _get_observable_positions(scenario).items()
        if len(positions) == 1
    ]


def measure_cycles(scenario: Scenario, vectors: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return s_odd, Δ, CNT and the verdict, each (models,), from `vectors` (models, 4 × rank)."""
    rank = len(scenario.contexts)
    tables = vectors.reshape(len(vectors), rank, 4)
    correlations = tables @ OUTCOME_PRODUCTS
    magnitudes = np.abs(correlations)
    has_even_negatives = (correlations < 0).sum(axis=1) % 2 == 0
    s_odd = magnitudes.sum(axis=1) - 2 * has_even_negatives * magnitudes.min(axis=1)
    means = (tables @ OUTCOME_SIGNS).reshape(len(vectors), 2 * rank)
    first, second = np.transpose(list(_get_observable_positions(scenario).values()))
    delta = np.abs(means[:, first] - means[:, second]).sum(axis=1)
    cnt = s_odd - delta - (rank - 2)
    # Adding zero turns −0.0 into 0.0.
    return *(np.round([s_odd, delta, cnt], DECIMALS) + 0.0), cnt > CNT_TOLERANCE * rank


def _get_observable_positions(scenario: Scenario) -> dict[Observable, list[int]]:
    """Return each observable's positions in the concatenation of all contexts."""
    positions = defaultdict(list)
    for position, observable in enumerate(
        name for context in scenario.contexts for name in context
    ):
        positions[observable].append(position)
    return positions
