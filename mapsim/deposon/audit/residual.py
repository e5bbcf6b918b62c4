"""Measure how far an edge flow is from the gradient of a scalar potential on the nodes."""

import numpy as np

from mapsim.deposon.field.graph import Edge
from mapsim.deposon.field.potential import EPSILON, compute_flow
from mapsim.stats.regression import solve_minimum_norm


def compute_gradient_residual(
    weights: np.ndarray, endpoints: Edge, dissipation: float
) -> float | None:
    """Return min over p of ‖F − (p_i − p_j)‖ / ‖F‖ on the edges, or None if the flow F is zero.

    Args:
        weights: Edge weights, of shape (nodes, nodes).
        endpoints: The indices of the source and the target.
        dissipation: The damping coefficient g_a.
    """
    flows = compute_flow(weights, endpoints, dissipation)
    if not flows.any():
        return None
    flows /= flows.max()
    support = weights > EPSILON
    adjacency = support.astype(float) + support.T
    laplacian = np.diag(adjacency.sum(axis=1)) - adjacency
    node_potentials = solve_minimum_norm(laplacian, flows.sum(axis=1) - flows.sum(axis=0))
    residuals = (flows - (node_potentials[:, None] - node_potentials))[support]
    return float(np.linalg.norm(residuals) / np.linalg.norm(flows))


def is_forest(weights: np.ndarray) -> bool:
    """Return whether the undirected graph is acyclic; i → j with j → i counts as a cycle.

    On a forest, every flow is a gradient.
    """
    component_ids = np.arange(len(weights))
    for parent, child in np.argwhere(weights > EPSILON):
        if component_ids[parent] == component_ids[child]:
            return False
        component_ids[component_ids == component_ids[child]] = component_ids[parent]
    return True
