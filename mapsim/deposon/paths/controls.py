"""Ablations of the scattering score: shuffled types, hidden trap labels and equal weights."""

import random
from collections.abc import Iterator
from dataclasses import replace

from mapsim.deposon.paths.graph import Edge, Graph

SHUFFLE_SEEDS = range(42, 47)


def shuffle_node_types(graph: Graph, question: str) -> Iterator[dict[str, str]]:
    """Yield, for each seed, the node types permuted among all nodes except the goal."""
    nodes = [node for node in graph.types if node != graph.goal]
    for seed in SHUFFLE_SEEDS:
        node_types = [graph.types[node] for node in nodes]
        # The question is in the seed so that graphs of equal structure get different permutations.
        random.Random(f"{seed} {question}").shuffle(node_types)
        yield {**graph.types, **dict(zip(nodes, node_types, strict=True))}


def mask_trap_types(graph: Graph) -> dict[str, str]:
    """Return the node types with each trap relabelled as a step or an operation."""
    replacement_type = "step" if "step" in graph.types.values() else "operation"
    return {
        node: replacement_type if node_type == "trap" else node_type
        for node, node_type in graph.types.items()
    }


def set_equal_weights(graph: Graph) -> Graph:
    return replace(
        graph, edges=tuple(Edge(source, target, 0.7) for source, target, _ in graph.edges)
    )
