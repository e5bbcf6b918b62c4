"""The graph of one problem, which the search traverses and the ledger records."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mapsim.deposon.values import Answer
from mapsim.errors import MapsimError, require

NODE_TYPES = ("number", "operation", "step", "trap", "answer")
MAX_NODES, MAX_EDGES = 300, 10_000
NodePath = tuple[str, ...]


class Edge(NamedTuple):
    source: str
    target: str
    weight: float
    """Determines only the search order, not the score."""


@dataclass(frozen=True)
class Graph:
    types: Mapping[str, str]
    """Each node's type, by its id."""
    edges: tuple[Edge, ...]
    start: str
    goal: str
    answers: Mapping[str, Answer]
    """Answers by node id. The goal node has the answer of the true chain."""
    labels: Mapping[str, str]
    """Display text by node id, such as `16 − 3 = 13`. It does not affect scores."""
    flags: tuple[str, ...] = ()
    """Warnings about how the graph or its answer was derived.

    Text from the decomposition may appear only after a colon: the part before it goes to W&B.
    """

    def __post_init__(self) -> None:
        check_size(len(self.types), len(self.edges))
        pairs = [edge[:2] for edge in self.edges]
        for node in [self.start, self.goal, *self.degrees]:
            if node not in self.types:
                raise MapsimError(f"the graph has no node {node!r:.40}.")
        require(self.start != self.goal, f"start and goal must differ; both are {self.goal!r:.40}.")
        if len(set(pairs)) < len(pairs):
            source, target = Counter(pairs).most_common(1)[0][0]
            raise MapsimError(f"the edge from {source!r:.40} to {target!r:.40} is listed twice.")

    @cached_property
    def degrees(self) -> Counter[str]:
        """In-degree plus out-degree, by node id."""
        return Counter(node for edge in self.edges for node in edge[:2])

    @cached_property
    def successors(self) -> dict[str, list[str]]:
        """Each node's successors by descending edge weight, with ties in edge order."""
        successors: dict[str, list[str]] = {node: [] for node in self.types}
        for source, target, _ in sorted(self.edges, key=lambda edge: -edge.weight):
            successors[source].append(target)
        return successors

    @property
    def structure_key(self) -> tuple:
        """A hashable key of everything that the search and the scores depend on."""
        return tuple(self.types.items()), self.edges, self.start, self.goal

    @property
    def chain_length(self) -> int:
        return sum(node_type in ("operation", "step") for node_type in self.types.values())

    def get_answer(self, path: NodePath) -> Answer:
        """Return the answer of the first node on `path` that has one, or None."""
        return next((self.answers[node] for node in path if node in self.answers), None)


def check_size(node_count: int, edge_count: int = 0) -> None:
    if node_count > MAX_NODES or edge_count > MAX_EDGES:
        raise MapsimError(
            f"the graph is too large: the limits are {MAX_NODES} nodes and {MAX_EDGES:,} edges."
        )
