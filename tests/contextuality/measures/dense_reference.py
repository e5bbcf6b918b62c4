"""Reference implementations of the measures, with dense matrices."""

from itertools import product

import numpy as np
from scipy.optimize import linprog


def make_cycle_contexts(rank):
    return [[f"x{i}", f"x{(i + 1) % rank}"] for i in range(rank)]


def build_incidence_matrix(contexts, sizes):
    """Return a matrix with a row per (context, joint outcome) and a column per assignment."""
    assignments = [dict(zip(sizes, v, strict=True)) for v in product(*map(range, sizes.values()))]
    return np.array(
        [
            [tuple(assignment[name] for name in context) == joint for assignment in assignments]
            for context in contexts
            for joint in product(*(range(sizes[name]) for name in context))
        ],
        float,
    )


def compute_contextual_fraction(matrix, vector):
    return 1 + linprog(-np.ones(matrix.shape[1]), matrix, vector).fun


def compute_signalling_fraction(matrix, vector):
    """Solve over global assignments, whose weights may be negative."""
    constraints, limits = np.vstack([matrix, -matrix]), np.concatenate([vector, 0 * vector])
    return 1 + linprog(-np.ones(matrix.shape[1]), constraints, limits, bounds=(None, None)).fun


def compute_min_mismatch(contexts, table):
    """Return the minimum, over couplings, of the summed probability that two copies differ."""
    copies = [[(name, index) for name in context] for index, context in enumerate(contexts)]
    variables = [copy for context in copies for copy in context]
    mismatches = [
        len({(name, value) for (name, _), value in zip(variables, values, strict=True)})
        - len(contexts)
        for values in product([0, 1], repeat=len(variables))
    ]
    matrix = build_incidence_matrix(copies, dict.fromkeys(variables, 2))
    return linprog(mismatches, A_eq=matrix, b_eq=np.ravel(table)).fun
