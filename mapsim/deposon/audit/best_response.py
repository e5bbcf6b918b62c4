"""The paper's "best response": the row at a local maximum of Φ, found by gradient ascent."""

import numpy as np

from mapsim.deposon.field.annealing import apply_multiplicative_update
from mapsim.deposon.field.potential import MaskedRows

MAX_ITERATIONS = 1000
MAX_STEP_SIZE = 0.5


def compute_best_response(tasks: MaskedRows, initial_rows: np.ndarray) -> np.ndarray:
    """Maximize Φ for each task with an adaptive step size. Converged tasks leave the batch.

    Args:
        tasks: The masked rows to optimize.
        initial_rows: Shape (tasks, nodes).

    Returns:
        The optimized rows, of shape (tasks, nodes).
    """
    best_rows = initial_rows.copy()
    rows = initial_rows.copy()
    active_indices = np.arange(len(initial_rows))
    step_sizes = np.full(len(initial_rows), MAX_STEP_SIZE)
    potential, gradient = tasks.evaluate(rows)
    for _ in range(MAX_ITERATIONS):
        proposed_rows = apply_multiplicative_update(rows, step_sizes[:, None] * gradient)
        # Without dissipation a step can close a cycle, where Φ is infinite. It is rejected.
        with np.errstate(divide="ignore", invalid="ignore"):
            new_potential, new_gradient = tasks.evaluate(proposed_rows)
        is_accepted = np.isfinite(new_potential) & (new_potential >= potential - 1e-15)
        has_converged = is_accepted & (np.abs(proposed_rows - rows) < 1e-10).all(axis=1)
        step_sizes = np.where(
            is_accepted, np.minimum(1.2 * step_sizes, MAX_STEP_SIZE), step_sizes / 2
        )
        for old, new in [
            (rows, proposed_rows),
            (potential, new_potential),
            (gradient, new_gradient),
        ]:
            new[~is_accepted] = old[~is_accepted]
        rows, potential, gradient = proposed_rows, new_potential, new_gradient
        if (is_done := has_converged | (step_sizes < 1e-12)).any():
            best_rows[active_indices[is_done]] = rows[is_done]
            remaining = np.flatnonzero(~is_done)
            tasks, active_indices, step_sizes = (
                tasks[remaining],
                active_indices[remaining],
                step_sizes[remaining],
            )
            rows, potential, gradient = rows[remaining], potential[remaining], gradient[remaining]
            if not len(active_indices):
                break
    best_rows[active_indices] = rows
    return best_rows
