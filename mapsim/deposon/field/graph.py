"""A directed graph with a source, a target, and the edges to predict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np

Edge = tuple[int, int]
Prior = Sequence[tuple[int, int, float]]
"""(parent, child, confidence) triples, predicted from the node labels alone."""


@dataclass(frozen=True)
class Graph:
    id: str
    labels: Sequence[str]
    edges: Sequence[Edge]
    """(parent, child) node indices. An edge's index seeds its random draws."""
    named: Sequence[Edge]
    """The sorted edges that hit rates are computed on. The paper calls the others filler."""
    source: int
    target: int
    seed: int = 0
    is_concept_graph: bool = False
    """Whether the labels are meaningful concepts: the paper's family L rather than S."""
    index: int | None = None
    """Seeds the audit's sampling of tasks. Defaults to the index of `id` in the sorted corpus."""
    prior: Prior | None = None
    has_leaked_prior: bool = False
    """Whether the prior's author knew the edges, so that its hit rate is not evidence."""

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def endpoints(self) -> Edge:
        return self.source, self.target

    @property
    def in_degrees(self) -> np.ndarray:
        return np.bincount([child for _, child in self.edges], minlength=self.size)

    @property
    def hub(self) -> float:
        """The maximum in-degree, as a fraction of the edge count."""
        return float(self.in_degrees.max()) / len(self.edges)

    @property
    def density(self) -> float:
        return len(self.edges) / (self.size * (self.size - 1))

    def compute_weights(self) -> np.ndarray:
        """Return the row-normalized adjacency matrix (nodes, nodes). A sink's row is zero."""
        adjacency = np.zeros((self.size, self.size))
        adjacency[tuple(np.transpose(self.edges))] = 1
        return adjacency / np.maximum(adjacency.sum(axis=1, keepdims=True), 1)

    def to_networkx(self) -> nx.DiGraph:
        digraph = nx.empty_graph(self.size, nx.DiGraph)
        digraph.add_edges_from(self.edges)
        return digraph

    def sample_named_edges(self, seed: int, count: int) -> list[Edge]:
        """Sample at most `count` named edges without replacement, in the order drawn."""
        named_count = len(self.named)
        indices = np.random.default_rng(seed).choice(
            named_count, min(count, named_count), replace=False
        )
        return [self.named[position] for position in indices.tolist()]


def make_index_labels(node_count: int) -> list[str]:
    """Return the default labels "0", "1", ... of unlabelled nodes."""
    return [str(node) for node in range(node_count)]


def find_longest_paths(node_count: int, edges: Sequence[Edge]) -> tuple[list[Edge], int, int]:
    """Return the sorted edges that lie on any longest path, a source and a target.

    The source is the lowest node that starts a longest path, and the target is the lowest node that
    ends one from that source.

    Raises:
        NetworkXUnfeasible: If the graph has a cycle.
    """
    topological_index = {
        node: index for index, node in enumerate(nx.topological_sort(nx.DiGraph(edges)))
    }
    sorted_edges = sorted(edges, key=lambda edge: topological_index[edge[0]])
    depths = _compute_depths(node_count, sorted_edges)
    heights = _compute_depths(
        node_count, ((child, parent) for parent, child in reversed(sorted_edges))
    )
    length = max(depths)
    named = [
        (parent, child)
        for parent, child in sorted_edges
        if depths[parent] + 1 + heights[child] == length
    ]
    source = heights.index(length)
    descendants = nx.descendants(nx.DiGraph(named), source)
    return sorted(named), source, min(node for node in descendants if depths[node] == length)


def _compute_depths(node_count: int, sorted_edges: Iterable[Edge]) -> list[int]:
    """Return the length of the longest path into each node. Edges are in topological order."""
    depths = [0] * node_count
    for parent, child in sorted_edges:
        depths[child] = max(depths[child], depths[parent] + 1)
    return depths
