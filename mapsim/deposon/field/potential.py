"""The field: a potential Φ over a graph's weights, and the flow along each edge.

With G = W / (1 + g_a W) and M = (I − G)⁻¹, the amplitude Z = M[source, target] sums over all
walks from the source to the target, and Φ = ln Z − smoothing · ΣW².
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mapsim.deposon.field.graph import Edge, Graph
from mapsim.deposon.field.settings import FieldOptions

EPSILON = 1e-12  # lower bound of the amplitude; weights up to this are not edges


def compute_transmission(weights: np.ndarray, dissipation: float) -> np.ndarray:
    return weights / (1 + dissipation * weights)


def compute_walk_sums(weights: np.ndarray, dissipation: float) -> np.ndarray:
    """Return M = (I − G)⁻¹, the sum over walks between each pair. Both are (nodes, nodes)."""
    # The transpose is diagonally dominant by columns, so LAPACK swaps no rows. Tiny entries then
    # keep their relative precision, and a node that cannot be reached gets exactly 0.
    return np.linalg.inv(np.eye(len(weights)) - compute_transmission(weights, dissipation).T).T


def compute_flow(weights: np.ndarray, endpoints: Edge, dissipation: float) -> np.ndarray:
    """Return the flow F (nodes, nodes): the derivative of ln Z with respect to each edge weight."""
    source, target = endpoints
    walk_sums = compute_walk_sums(weights, dissipation)
    edge_amplitudes = np.outer(walk_sums[source], walk_sums[:, target]) / max(
        walk_sums[source, target], EPSILON
    )
    return np.where(weights > EPSILON, edge_amplitudes / (1 + dissipation * weights) ** 2, 0)


@dataclass(frozen=True)
class MaskedRows:
    """Φ as a function of one node's row of weights, batched over tasks (one masked node each).

    Replacing a row is a rank-one update of I − G. Two columns of the inverse without that row
    therefore give Φ and its gradient for any new row in O(nodes), instead of O(nodes³).
    """

    candidates: np.ndarray
    """(tasks, nodes): true except at the masked node."""
    to_node: np.ndarray
    """(tasks, nodes): the sum over walks from each node that stop on reaching the masked node."""
    to_target: np.ndarray
    """(tasks, nodes): the sum over walks to the target that use no edge out of the masked node."""
    from_source: np.ndarray
    """(tasks, 2): `to_node` and `to_target` at the source node."""
    other_squares: np.ndarray
    """(tasks,): ΣW² over the other rows."""
    dissipation: float
    smoothing: float

    def __getitem__(self, index: Any) -> MaskedRows:
        return replace(self, **{name: getattr(self, name)[index] for name in _ARRAY_FIELDS})

    def make_uniform_rows(self) -> np.ndarray:
        """Return rows of shape (tasks, nodes) that are uniform over the candidates."""
        return self.candidates / self.candidates.sum(axis=1, keepdims=True)

    def sample_dirichlet_rows(self, seeds: Sequence[Any], concentration: float = 1.0) -> np.ndarray:
        """Return Dirichlet-distributed rows of shape (tasks, nodes). `seeds` has one per task."""
        rows = np.zeros(self.candidates.shape)
        for row, is_candidate, seed in zip(rows, self.candidates, seeds, strict=True):
            row[is_candidate] = np.random.default_rng(seed).dirichlet(
                np.full(is_candidate.sum(), concentration)
            )
        return rows

    def evaluate(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Φ (tasks,) and its gradient (tasks, nodes) at `rows` (tasks, nodes)."""
        damping = 1 / (1 + self.dissipation * rows)
        transmitted = rows * damping
        cycle_factor = 1 / (1 - compute_row_dots(transmitted, self.to_node))
        node_to_target = compute_row_dots(transmitted, self.to_target) * cycle_factor
        source_to_node, source_to_target = self.from_source.T
        amplitude = np.maximum(source_to_target + source_to_node * node_to_target, EPSILON)
        gradient = self.to_target + self.to_node * node_to_target[:, None]
        gradient *= (
            (source_to_node * cycle_factor / amplitude)[:, None] * damping**2 * (rows > EPSILON)
        )
        gradient -= 2 * self.smoothing * rows
        squared_norms = self.other_squares + compute_row_dots(rows, rows)
        return np.log(amplitude) - self.smoothing * squared_norms, gradient


_ARRAY_FIELDS = ("candidates", "to_node", "to_target", "from_source", "other_squares")


def mask_rows(
    weights: np.ndarray, endpoints: Edge, nodes: Sequence[int], dissipation: float, smoothing: float
) -> MaskedRows:
    """Build one task for each of `nodes`, from a single matrix inverse.

    Args:
        weights: Edge weights W, of shape (nodes, nodes).
        endpoints: The indices of the source and the target.
        nodes: The indices of the nodes whose rows are masked.
        dissipation: The damping coefficient g_a.
        smoothing: The coefficient of the L2 penalty on W.
    """
    (source, target), masked_nodes = endpoints, np.asarray(nodes)
    walk_sums = compute_walk_sums(weights, dissipation)
    to_node = walk_sums[:, masked_nodes].T / walk_sums[masked_nodes, masked_nodes][:, None]
    outgoing_amplitude = walk_sums[masked_nodes, target] - (masked_nodes == target)
    to_target = walk_sums[:, target] - to_node * outgoing_amplitude[:, None]
    squared_norms = compute_row_dots(weights, weights)
    return MaskedRows(
        candidates=np.arange(len(weights)) != masked_nodes[:, None],
        to_node=to_node,
        to_target=to_target,
        from_source=np.column_stack([to_node[:, source], to_target[:, source]]),
        other_squares=squared_norms.sum() - squared_norms[masked_nodes],
        dissipation=dissipation,
        smoothing=smoothing,
    )


def mask_each_row(graph: Graph, options: FieldOptions) -> MaskedRows:
    """Build one task for each node of `graph`."""
    nodes = range(graph.size)
    return mask_rows(
        graph.compute_weights(), graph.endpoints, nodes, options.dissipation, options.smoothing
    )


def concatenate_tasks(batches: Sequence[MaskedRows]) -> MaskedRows:
    """Concatenate several graphs' tasks, padding smaller graphs with non-candidate nodes."""
    max_node_count = max(batch.candidates.shape[1] for batch in batches)
    concatenated: dict[str, Any] = {}
    for name in _ARRAY_FIELDS:
        arrays = [getattr(batch, name) for batch in batches]
        if name in _ARRAY_FIELDS[:3]:
            arrays = [
                np.pad(array, [(0, 0), (0, max_node_count - array.shape[1])]) for array in arrays
            ]
        concatenated[name] = np.concatenate(arrays)
    return replace(batches[0], **concatenated)


def compute_row_dots(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the dot product of corresponding rows: (..., n) and (..., n) give (...)."""
    return np.einsum("...i,...i->...", left, right)
