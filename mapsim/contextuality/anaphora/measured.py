"""Joint distributions computed by the chain rule, with no imposed zeros (`joint=measured`)."""

import numpy as np
from scipy.special import expit

from mapsim.contextuality.measures.judgement import judge_many

from .imposed import get_context_indices, list_adjective_triples

CYCLE_CONTEXTS = [["X1", "X2"], ["X2", "X3"], ["X3", "X1"]]


def compute_joint_tables(logit_diffs: np.ndarray, adjective_count: int) -> np.ndarray:
    """Return P(first referent | both masked) × P(second referent | first referent).

    Args:
        logit_diffs: Shape (..., 3, k(k − 1)), ordered as in `SentenceBuilder.build_measured`.
        adjective_count: k.

    Returns:
        An array of shape (..., instances, 3 contexts, 4 joint outcomes).
    """
    first_mask, given_noun1, given_noun2 = np.moveaxis(logit_diffs.astype(float), -2, 0)
    probabilities = [
        expit(first_sign * first_mask) * expit(second_sign * second_mask)
        for first_sign, second_mask in [(1, given_noun1), (-1, given_noun2)]
        for second_sign in (1, -1)
    ]
    return np.stack(probabilities, axis=-1)[..., get_context_indices(adjective_count).T, :]


def judge_tables(tables: np.ndarray, adjective_count: int) -> dict[str, np.ndarray]:
    """Return each measure and verdict by column name, with shape (pairs, instances).

    `tables` has shape (pairs, instances, 3, 4). All three sentences have the same wording, so the
    rotations of a triple are one empirical model, which is solved once.
    """
    triples = list_adjective_triples(adjective_count)
    rotated = np.take_along_axis(
        triples, (triples.argmin(axis=1)[:, None] + np.arange(3)) % 3, axis=1
    )
    _, unique_indices, inverse_indices = np.unique(
        rotated, axis=0, return_index=True, return_inverse=True
    )
    judgements = judge_many(CYCLE_CONTEXTS, tables[:, unique_indices].reshape(-1, 3, 4))
    return {
        name: value.reshape(len(tables), -1)[:, inverse_indices]
        for name, value in judgements.to_dict().items()
    }
