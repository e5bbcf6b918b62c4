"""Hits@k: whether the true child is among the top-k candidates, with partial credit for ties."""

import numpy as np

TIE_TOLERANCE = 1e-9
# Differences below this are floating-point rounding error.
ROUNDING_TOLERANCE = 1e-14
# A row whose range is below this fraction of its scores counts as a single tie. Otherwise the tie
# margin would span much of the range, and credit candidates that are far from the best.
CONSTANT_ROW_TOLERANCE = 1e-11


def compare_candidates(
    scores: np.ndarray, edges: np.ndarray, tolerance: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Find the candidates that outscore each true child, and those that tie with it.

    Args:
        scores: Shape (tasks, nodes).
        edges: The masked parent, which is not a candidate, and the true child. Shape (tasks, 2).
        tolerance: Absolute tie tolerance. Defaults to a margin relative to each row, because a
            large graph's scores are small and close together.

    Returns:
        Boolean masks (better, tied) of shape (tasks, nodes). `tied` includes the true child.
    """
    task_indices = np.arange(len(edges))
    true_scores = scores[task_indices, edges[:, 1]][:, None]
    differences = scores - true_scores
    differences[task_indices, edges[:, 0]] = 0
    margin = (
        compute_tie_margin(np.ptp(differences, axis=1, keepdims=True), true_scores)
        if tolerance is None
        else tolerance
    )
    differences[task_indices, edges[:, 0]] = -np.inf
    better = differences > margin
    return better, (differences >= -margin) ^ better


def compute_tie_margin(span: np.ndarray, reference_score: np.ndarray) -> np.ndarray:
    """Return the largest difference that is a tie, in rows with range `span`."""
    magnitude = np.abs(reference_score)
    return np.where(
        span > CONSTANT_ROW_TOLERANCE * magnitude,
        np.maximum(TIE_TOLERANCE * span, ROUNDING_TOLERANCE * magnitude),
        span,
    )


def compute_hits_at_k(
    scores: np.ndarray, edges: np.ndarray, top_k: int, fair_ties: bool
) -> np.ndarray:
    """Return each task's hit, in [0, 1], as an array of shape (tasks,).

    Args:
        scores: Shape (tasks, nodes).
        edges: The masked parent and the true child. Shape (tasks, 2).
        top_k: The number of top candidates that count as a hit.
        fair_ties: Return the hit probability under random tie-breaking. If false, the lower node
            index wins a tie, and each hit is 0 or 1.
    """
    if fair_ties:
        better, tied = compare_candidates(scores, edges)
        return np.clip((top_k - better.sum(axis=1)) / tied.sum(axis=1), 0, 1)
    better, tied = compare_candidates(
        scores, edges, ROUNDING_TOLERANCE
    )  # The paper compares exactly.
    is_earlier = np.arange(scores.shape[1]) < edges[:, 1:]
    is_ranked_above = better | (tied & is_earlier)
    return (is_ranked_above.sum(axis=1) < top_k).astype(float)


def compute_chance_hit_rate(node_count: int, top_k: int) -> float:
    return min(1.0, top_k / (node_count - 1))
