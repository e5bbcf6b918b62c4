"""Contextuality-by-Default for any scenario, as a linear program over couplings.

Each context has its own copy of an observable. A coupling is a joint distribution of all copies
whose marginals are the contexts' distributions. A model is contextual if no coupling makes the
copies agree as often as their individual distributions allow.
"""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy import sparse

from .cycles import DECIMALS
from .fractions import build_marginal_matrix, solve_unexplained_mass
from .scenario import Observable, Scenario

MAX_COUPLING_VARIABLES = 300_000
"""The maximum variable count of one program, which has one per combination of joint outcomes."""

Connection = tuple[Observable, tuple[int, ...]]
"""An observable, and the indices of the contexts whose copies of it are compared."""


def iter_connections(scenario: Scenario) -> Iterator[Connection]:
    """Yield each pair of copies of a binary observable, and all copies of any other observable.

    Binary copies always have a coupling that maximizes the agreement of every pair (the
    multimaximal coupling). With more outcomes, such a coupling may not exist.
    """
    for name, outcome_count in scenario.outcome_counts.items():
        context_indices = tuple(
            index for index, context in enumerate(scenario.contexts) if name in context
        )
        if len(context_indices) > 1:
            group_size = 2 if outcome_count == 2 else len(context_indices)
            yield from ((name, group) for group in combinations(context_indices, group_size))


def count_coupling_variables(scenario: Scenario, vectors: np.ndarray) -> int:
    """Return the program's variable count, ignoring unshared observables and unseen outcomes."""
    return math.prod(
        int(table.any(axis=0).sum()) for _, table in _marginalize_to_shared(scenario, vectors)
    )


def measure_couplings(scenario: Scenario, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Δ and CNT, each with shape (models,), for `vectors` of shape (models, entries).

    Δ is twice the sum of each connection's minimum probability of disagreement. CNT is twice the
    additional disagreement of the best coupling of all connections. On a cycle, it equals
    max(closed-form CNT, 0).
    """
    shared_tables = _marginalize_to_shared(scenario, vectors)
    connections = list(iter_connections(scenario))
    occurring = [np.flatnonzero(table.any(axis=0)) for _, table in shared_tables]
    # Shape (contexts, variables): each context's joint outcome under each variable.
    joint_outcomes = np.array(list(_iter_product_columns(occurring)))
    disagreements, separate_minimum = np.zeros(joint_outcomes.shape[1]), np.zeros(len(vectors))
    for name, context_indices in connections:
        copies = [
            scenario.project_outcomes(shared_tables[i][0], [name])[joint_outcomes[i]]
            for i in context_indices
        ]
        disagreements += np.ptp(copies, axis=0) > 0
        marginals = [
            shared_tables[i][1] @ build_marginal_matrix(scenario, shared_tables[i][0], [name]).T
            for i in context_indices
        ]
        separate_minimum += 1 - np.min(marginals, axis=0).sum(axis=1)

    # cost_scale makes every objective weight positive, so the optimum has total mass 1.
    cost_scale = len(connections) + 1
    columns = np.arange(joint_outcomes.shape[1])
    incidence = sparse.vstack(
        [
            sparse.coo_array((np.ones(len(row)), (row, columns)), (table.shape[1], len(row)))
            for row, (_, table) in zip(joint_outcomes, shared_tables, strict=True)
        ]
    )
    tables = np.hstack([table for _, table in shared_tables])
    joint_minimum = cost_scale * solve_unexplained_mass(
        "Couplings", 1 - disagreements / cost_scale, incidence, tables
    )
    delta, cnt = np.maximum(
        [2 * separate_minimum, 2 * (joint_minimum - separate_minimum)], 0
    ).round(DECIMALS - 2)
    return delta, cnt


def _iter_product_columns(choices: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the columns of the Cartesian product. NumPy's grids are limited to 64 axes."""
    positions = np.arange(math.prod(map(len, choices)))
    for options in choices:
        positions, option_indices = np.divmod(positions, len(options))
        yield options[option_indices]


def _marginalize_to_shared(
    scenario: Scenario, vectors: np.ndarray
) -> list[tuple[list[Observable], np.ndarray]]:
    """Return each context's shared observables, and their marginal of shape (models, outcomes)."""
    connected = {name for name, _ in iter_connections(scenario)}
    tables = np.split(vectors, np.cumsum(scenario.joint_outcome_counts)[:-1], axis=1)
    shared_names = [
        [name for name in context if name in connected] for context in scenario.contexts
    ]
    return [
        (names, table @ build_marginal_matrix(scenario, context, names).T)
        for context, names, table in zip(scenario.contexts, shared_names, tables, strict=True)
    ]
