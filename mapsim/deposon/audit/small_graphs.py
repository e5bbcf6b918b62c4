"""The 61 small graphs of the formal tests."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import networkx as nx
import numpy as np

from mapsim.deposon.field.graph import Edge, Graph, make_index_labels


def generate_small_graphs() -> list[Graph]:
    return [
        _set_farthest_endpoints(Graph(name, make_index_labels(size), edges, edges, 0, 0))
        for name, size, edges in _generate_topologies()
        if edges
    ]


def _generate_topologies() -> Iterator[tuple[str, int, list[Edge]]]:
    for size in range(2, 9):
        yield f"chain_{size}", size, list(pairwise(range(size)))
    for size in range(3, 9):
        yield f"out_star_{size}", size, [(0, leaf) for leaf in range(1, size)]
        yield f"in_star_{size}", size, [(leaf, 0) for leaf in range(1, size)]
        yield f"cycle_{size}", size, list(pairwise([*range(size), 0]))
    rng = np.random.default_rng(210_021)
    for number in range(8):
        size = int(rng.integers(4, 9))
        yield f"tree_{number}", size, [(int(rng.integers(0, i)), i) for i in range(1, size)]
    for number in range(14):
        size = int(rng.integers(4, 9))
        yield f"dag_{number}", size, _list_edges(np.triu(rng.random((size, size)) < 0.35))
        size = int(rng.integers(3, 9))
        yield f"digraph_{number}", size, _list_edges(rng.random((size, size)) < 0.3)


def _list_edges(adjacency: np.ndarray) -> list[Edge]:
    return [(u, v) for u, v in np.argwhere(adjacency).tolist() if u != v]


def _set_farthest_endpoints(graph: Graph) -> Graph:
    """Return `graph` with source and target set to the first pair at the greatest distance."""
    path_lengths = nx.all_pairs_shortest_path_length(graph.to_networkx())
    distances_by_pair = {
        (source, target): distance
        for source, distances in path_lengths
        for target, distance in distances.items()
    }
    source, target = max(distances_by_pair, key=distances_by_pair.__getitem__)
    return replace(graph, source=source, target=target)
