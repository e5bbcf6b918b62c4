"""Enumerate the paths from a graph's start to its goal, with bounded work."""

import heapq
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mapsim.deposon.paths.graph import Graph, NodePath
from mapsim.deposon.paths.settings import SearchSettings

CUT_REASONS = {
    "dead_end": "the last node has no outgoing edge",
    "cycle": "the next node is already on the path",
    "width": "the edge is not among the search.width highest weights",
    "crowded": "search.paths paths have reached the next node",
    "stopped": "search.paths paths had reached the goal",
}


class Cut(NamedTuple):
    """A branch that the search pruned. The field names are ledger keys."""

    path: NodePath
    reason: str
    refused: NodePath = ()
    """The successors that were not expanded. Empty if the path itself was discarded."""


@dataclass(frozen=True)
class SearchResult:
    paths: tuple[NodePath, ...]
    cuts: tuple[Cut, ...]

    @cached_property
    def is_complete(self) -> bool:
        """Whether every simple path to the goal is known to be among `paths`."""
        return all(cut.reason in ("dead_end", "cycle") for cut in self.cuts)


def search_paths(graph: Graph, settings: SearchSettings) -> SearchResult:
    """Search breadth first, following each node's `settings.width` highest-weight edges.

    The paper limits only the paths that reach the goal, so its queue can grow as width^depth.
    Applying the same limit at every node bounds the queue, and finds the same paths in a DAG.
    """
    queue: deque[NodePath] = deque([(graph.start,)])
    visit_counts = dict.fromkeys(graph.types, 0)
    paths: list[NodePath] = []
    cuts: list[Cut] = []
    while queue and len(paths) < settings.paths:
        path = queue.popleft()
        successors = graph.successors[path[-1]]
        if path[-1] == graph.goal:
            paths.append(path)
            continue
        if not successors:
            cuts.append(Cut(path, "dead_end"))
        skipped_by_reason = {"cycle": [], "crowded": [], "width": successors[settings.width :]}
        for node in successors[: settings.width]:
            if node in path:
                skipped_by_reason["cycle"].append(node)
            elif visit_counts[node] == settings.paths:
                skipped_by_reason["crowded"].append(node)
            else:
                visit_counts[node] += 1
                queue.append((*path, node))
        cuts += [
            Cut(path, reason, tuple(nodes)) for reason, nodes in skipped_by_reason.items() if nodes
        ]
    return SearchResult(tuple(paths), (*cuts, *(Cut(path, "stopped") for path in queue)))


def find_best_path(
    graph: Graph, transmit: Mapping[str, float], normalize_length: bool
) -> NodePath | None:
    """Return the best-scoring path by Dijkstra's algorithm, or None if there is no path.

    Args:
        graph: The graph. No width or path limit applies.
        transmit: The fraction of energy that each node transmits, by id.
        normalize_length: Score by the minimum of `transmit` instead of its product.
    """
    heap: list[tuple[float, NodePath]] = [(-1.0, (graph.start,))]
    visited = {graph.start}
    while heap:
        cost, path = heapq.heappop(heap)
        if path[-1] == graph.goal:
            return path
        # Costs are on nodes, so the first path to reach a node is the best one to it.
        for node in graph.successors[path[-1]]:
            if node not in visited:
                visited.add(node)
                next_cost = (
                    max(cost, -transmit[node]) if normalize_length else cost * transmit[node]
                )
                heapq.heappush(heap, (next_cost, (*path, node)))
    return None
