"""The paper's "annealing": exponentiated gradient ascent on Φ over one row of edge weights."""

from dataclasses import dataclass

import numpy as np

from mapsim.deposon.field.potential import MaskedRows
from mapsim.deposon.field.settings import FieldOptions

MAX_EXPONENT = 50


@dataclass(frozen=True)
class AnnealingResult:
    scores: np.ndarray
    """The final edge weights, of shape (tasks, nodes)."""
    potential: np.ndarray
    """Φ at the start and after each step, of shape (tasks, steps + 1)."""


def apply_multiplicative_update(rows: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Return rows · exp(exponents), with each row normalized to sum to 1. Shape (tasks, nodes)."""
    unnormalized = rows * np.exp(np.clip(exponents, -MAX_EXPONENT, MAX_EXPONENT))
    return unnormalized / np.einsum("ij->i", unnormalized)[:, None]


def take_ascent_step(rows: np.ndarray, gradient: np.ndarray, step_size: float) -> np.ndarray:
    """Return `rows` after one update. `rows` and `gradient` have shape (tasks, nodes)."""
    return apply_multiplicative_update(rows, step_size * rows * gradient)


def anneal_rows(tasks: MaskedRows, rows: np.ndarray, options: FieldOptions) -> AnnealingResult:
    """Run `options.steps` ascent steps from the initial `rows`, of shape (tasks, nodes)."""
    potential, gradient = tasks.evaluate(rows)
    potentials = [potential]
    for _ in range(options.steps):
        rows = take_ascent_step(rows, gradient, options.step_size)
        potential, gradient = tasks.evaluate(rows)
        potentials.append(potential)
    return AnnealingResult(rows, np.column_stack(potentials))
