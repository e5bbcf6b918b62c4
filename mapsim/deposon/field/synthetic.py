"""The paper's family S: 16 synthetic graphs whose labels are only node indices."""

from collections.abc import Callable
from itertools import combinations, pairwise

import numpy as np

from mapsim.deposon.field.graph import Edge, Graph, find_longest_paths, make_index_labels

Topology = tuple[list[Edge], list[Edge], int, int]
"""Edges, named edges, source and target."""


def generate_synthetic_graphs() -> list[Graph]:
    graphs = []
    for number, (build, default_size, other_sizes) in enumerate(_GENERATORS, 1):
        for size in [default_size, *other_sizes]:
            name, seed = f"S{number}", 200_100 + number
            if size != default_size:
                name, seed = f"{name}_n{size}", seed + size
            edges, named, source, target = build(size, np.random.default_rng(seed))
            graphs.append(
                Graph(name, make_index_labels(size), edges, sorted(named), source, target, seed)
            )
    return graphs


def _build_chain(size: int, _: np.random.Generator) -> Topology:
    edges = list(pairwise(range(size)))
    return edges, edges, 0, size - 1


def _build_binary_tree(size: int, _: np.random.Generator) -> Topology:
    edges = [((child - 1) // 2, child) for child in range(1, size)]
    return edges, [edge for edge in edges if 2 * edge[1] + 1 < size], 0, size - 1


def _build_three_diamonds(size: int, _: np.random.Generator) -> Topology:
    named: list[Edge] = []
    for k in range(3):
        branch, first, hub = 4 + k, 7 + 4 * k, 1 + k
        named += pairwise([0, branch, first, first + 1, hub])
        named += pairwise([branch, first + 2, first + 3, hub])
    return [*named, *zip([0, *range(4, 14)], range(19, size), strict=True)], named, 0, 1


def _build_layered_dag(size: int, rng: np.random.Generator) -> Topology:
    def make_edge(node: int, layer_step: int, offset: int | np.integer) -> Edge:
        return node, 8 * (node // 8 + layer_step) + (node + int(offset)) % 8

    edges = [
        make_edge(node, 1, offset)
        for node in range(size - 8)
        for offset in rng.choice(8, 2, replace=False)
    ]
    edges += [make_edge(node, 2, int(rng.integers(8))) for node in range(size - 16)]
    return sorted(edges), *find_longest_paths(size, edges)


def _build_sparse_dag(size: int, rng: np.random.Generator) -> Topology:
    edges, out_degrees, in_degrees = [], [0] * size, [0] * size
    for parent, child in combinations(range(size), 2):
        if out_degrees[parent] < 3 and in_degrees[child] < 3 and rng.random() < 0.06:
            edges.append((parent, child))
            out_degrees[parent] += 1
            in_degrees[child] += 1
    return edges, *find_longest_paths(size, edges)


def _build_hub(size: int, _: np.random.Generator) -> Topology:
    branches = [2, 3, 4, 5, 6, 8, 10, 11, 12]
    named = [(0, branch) for branch in branches] + [(branch, 1) for branch in branches[:4]]
    named += [(6, 7), (7, 1), (8, 9), (9, 1)]
    return named + [(branches[(leaf - 13) % 9], leaf) for leaf in range(13, size)], named, 0, 1


_GENERATORS: list[tuple[Callable[[int, np.random.Generator], Topology], int, list[int]]] = [
    (_build_chain, 20, [35, 45, 60]),
    (_build_binary_tree, 31, [20, 35, 45, 60]),
    (_build_three_diamonds, 30, []),
    (_build_layered_dag, 40, []),
    (_build_sparse_dag, 45, []),
    (_build_hub, 45, [20, 35, 60]),
]
