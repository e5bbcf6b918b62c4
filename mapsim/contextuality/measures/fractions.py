"""The contextual fraction and the signalling fraction, each solved as a linear program.

`vectors` has shape (models, entries), where the entries are the joint outcomes of all contexts of
one scenario. A *global assignment* gives one outcome to every observable.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from itertools import combinations, pairwise

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from mapsim.errors import require
from mapsim.progress import create_progress_bar

from .cycles import DECIMALS, is_cycle
from .model import EmpiricalModel
from .scenario import Observables, Scenario

MAX_CONTEXTS = 200
MAX_PROBABILITIES = 2_000
"""The maximum number of probabilities in one model."""
MAX_MATRIX_ENTRIES = 20_000_000
"""The maximum of probabilities × global assignments, the size of the incidence matrix."""
BATCH_ENTRIES = 10_000
"""Small programs are batched up to this many nonzeros, to amortize the solver's overhead."""
# The default tolerances (1e-7) would hide signalling of that size, but not the contextual fraction
# that it causes. Presolve removes little here, and takes longer than solving.
SOLVER_OPTIONS = {
    "primal_feasibility_tolerance": 1e-10,
    "dual_feasibility_tolerance": 1e-10,
    "presolve": False,
}


def contextual_fraction(model: EmpiricalModel) -> float:
    """Return the fraction of `model` that no distribution over global assignments explains."""
    return float(compute_contextual_fractions(model.scenario, model.vector[None])[0])


def signalling_fraction(model: EmpiricalModel) -> float:
    """Return the fraction of `model` that no table with consistent marginals explains."""
    return float(compute_signalling_fractions(model.scenario, model.vector[None])[0])


def compute_sheaf_excess[Number: (float, np.ndarray)](
    cf: Number, sf: Number, context_count: int
) -> Number:
    """Return CF − 2 × context_count × SF. The sheaf criterion holds if it is positive."""
    return cf - 2 * context_count * sf


def count_matrix_entries(scenario: Scenario) -> int:
    """Return the size of the contextual fraction's incidence matrix."""
    return math.prod(scenario.outcome_counts.values()) * sum(scenario.joint_outcome_counts)


def check_size(scenario: Scenario) -> None:
    """Raise if the contextual fraction's linear program exceeds the size limits."""
    _check_table_size(scenario)
    assignment_count = math.prod(scenario.outcome_counts.values())
    probability_count = sum(scenario.joint_outcome_counts)
    require(
        count_matrix_entries(scenario) <= MAX_MATRIX_ENTRIES,
        f"the scenario is too large to solve: its {len(scenario.outcome_counts)} observables have "
        f"{Decimal(assignment_count):,.7g} global assignments, and with {probability_count:,} "
        "probabilities the limit is "
        f"{MAX_MATRIX_ENTRIES // probability_count:,}.{_get_cycle_hint(scenario)}",
    )


def compute_contextual_fractions(scenario: Scenario, vectors: np.ndarray) -> np.ndarray:
    """Return 1 − max Σb per model, for assignment weights b ≥ 0 with incidence @ b ≤ vector."""
    check_size(scenario)
    observables = list(scenario.outcome_counts)
    incidence = sparse.vstack(
        [build_marginal_matrix(scenario, observables, context) for context in scenario.contexts]
    )
    return solve_unexplained_mass(
        "Contextual fraction", np.ones(incidence.shape[1]), incidence, vectors
    )


def compute_signalling_fractions(scenario: Scenario, vectors: np.ndarray) -> np.ndarray:
    """Return 1 − the maximum mass of a table 0 ≤ u ≤ vector whose marginals agree on overlaps."""
    _check_table_size(scenario)

    def make_constraints(blocks: sparse.sparray, upper_bounds: np.ndarray) -> dict:
        bounds = np.column_stack([np.zeros_like(upper_bounds), upper_bounds])
        return {"A_eq": blocks, "b_eq": np.zeros(blocks.shape[0]), "bounds": bounds}

    mass = (np.arange(vectors.shape[1]) < scenario.joint_outcome_counts[0]).astype(float)
    return solve_unexplained_mass(
        "Signalling fraction", mass, _build_consistency_matrix(scenario), vectors, make_constraints
    )


def _check_table_size(scenario: Scenario) -> None:
    for size, limit, quantity in [
        (len(scenario.contexts), MAX_CONTEXTS, "contexts"),
        (sum(scenario.joint_outcome_counts), MAX_PROBABILITIES, "probabilities"),
    ]:
        require(
            size <= limit,
            f"the scenario is too large to solve: {size:,} {quantity}, expected at most {limit:,}."
            + _get_cycle_hint(scenario),
        )


def _get_cycle_hint(scenario: Scenario) -> str:
    hint = " From Python, cycle_measures(model) still gives its Contextuality-by-Default."
    return hint if is_cycle(scenario) else ""


def build_marginal_matrix(
    scenario: Scenario, observables: Observables, subset: Observables
) -> sparse.coo_array:
    """Return the matrix that maps a distribution over `observables` to its `subset` marginal."""
    rows = scenario.project_outcomes(observables, subset)
    return sparse.coo_array((np.ones(len(rows)), (rows, np.arange(len(rows)))))


def _build_consistency_matrix(scenario: Scenario) -> sparse.csr_array:
    """Return the matrix that maps a vector to the differences between overlapping marginals."""
    contexts, starts = scenario.contexts, np.cumsum([0, *scenario.joint_outcome_counts])
    context_sets = [set(context) for context in contexts]

    def build_overlap_marginal(index: int, overlap: Observables) -> sparse.csr_array:
        selector = sparse.eye_array(
            scenario.joint_outcome_counts[index], starts[-1], k=starts[index]
        )
        return build_marginal_matrix(scenario, contexts[index], overlap) @ selector

    # The empty overlap constrains all contexts to equal mass, including disjoint ones.
    overlaps = {tuple(sorted(a & b, key=str)): None for a, b in combinations(context_sets, 2)} | {
        (): None
    }
    rows = [sparse.csr_array((0, starts[-1]))]
    for overlap in overlaps:
        marginals = [
            build_overlap_marginal(i, overlap)
            for i, context in enumerate(context_sets)
            if context.issuperset(overlap)
        ]
        rows += [first - second for first, second in pairwise(marginals)]
    return sparse.vstack(rows, format="csr")


def _make_inequality_constraints(blocks: sparse.sparray, upper_bounds: np.ndarray) -> dict:
    return {"A_ub": blocks, "b_ub": upper_bounds}


def solve_unexplained_mass(
    title: str,
    mass: np.ndarray,
    matrix: sparse.sparray,
    vectors: np.ndarray,
    make_constraints: Callable[[sparse.sparray, np.ndarray], dict] = _make_inequality_constraints,
) -> np.ndarray:
    """Solve one linear program per model, batched as a block-diagonal program.

    Args:
        title: The label of the progress bar and of errors.
        mass: The objective's weights, with shape (variables,).
        matrix: The constraint matrix of one model, with shape (constraints, variables).
        vectors: Shape (models, entries).
        make_constraints: Builds `linprog` arguments from a batch's matrix and flattened vectors.
            The default is matrix @ x ≤ vector.

    Returns:
        1 − max(mass · x), clipped to [0, 1], with shape (models,).
    """
    batch_size = max(1, BATCH_ENTRIES // max(matrix.nnz, len(mass)))
    explained = np.empty(len(vectors))
    with create_progress_bar(title, len(vectors), "model") as bar:
        for start in range(0, len(vectors), batch_size):
            batch = vectors[start : start + batch_size]
            blocks = sparse.kron(sparse.eye_array(len(batch)), matrix, format="coo")
            program = make_constraints(blocks, batch.ravel())
            result = linprog(
                -np.tile(mass, len(batch)), **program, method="highs", options=SOLVER_OPTIONS
            )
            require(result.success, f"{title}: the solver failed. {result.message}")
            explained[start : start + batch_size] = result.x.reshape(len(batch), -1) @ mass
            bar.update(len(batch))
    return np.clip(1 - explained, 0, 1).round(DECIMALS)
