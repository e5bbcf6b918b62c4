"""Baselines that compare the hidden states of two contexts by an inner product."""

import numpy as np


def compute_paired_cosine(states: np.ndarray) -> np.ndarray:
    """Return the cosine between two contexts' states for a question, averaged over questions.

    `states` is (contexts, questions, hidden_size), and the result is (contexts, contexts).
    """
    total = np.zeros((len(states), len(states)))
    for question_states in states.swapaxes(0, 1):
        total += _compute_cosine_matrix(question_states.astype(float))
    return total / states.shape[1]


def compute_centered_cosine(vectors: np.ndarray) -> np.ndarray:
    """Return the cosine matrix of (contexts, hidden_size) vectors, after mean-centering them."""
    return _compute_cosine_matrix(vectors - vectors.mean(0, dtype=float))


def compute_whitened_gate(states: np.ndarray, ridge: float = 0.01) -> np.ndarray:
    """Return cₛᵀMcₜ / cₛᵀMcₛ for mean states c, where M inverts the states' second moment.

    Args:
        states: Hidden states of shape (contexts, questions, hidden_size).
        ridge: Added to the second moment's diagonal, in units of its mean eigenvalue.

    Returns:
        An array of shape (contexts, contexts), with sources in rows.
    """
    hidden_size = states.shape[2]
    second_moment = np.zeros((hidden_size, hidden_size))
    for rows in states:
        rows_float64 = rows.astype(float)
        second_moment += rows_float64.T @ rows_float64
    second_moment /= states[..., 0].size
    second_moment += ridge * np.trace(second_moment) / hidden_size * np.eye(hidden_size)
    means = states.mean(1, dtype=float)
    gates = means @ np.linalg.solve(second_moment, means.T)
    return gates / gates.diagonal()[:, None]


def _compute_cosine_matrix(vectors: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    directions = vectors / np.where(norms > 0, norms, np.nan)
    return directions @ directions.T
