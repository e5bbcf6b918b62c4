"""Resolve a file's node references: ids, labels or, with non-numeric labels, 0-based indices."""

from collections import Counter
from collections.abc import Sequence
from unicodedata import normalize

from mapsim.deposon.field.graph import Edge, Prior, make_index_labels
from mapsim.deposon.field.schema import GraphFile, Link, NodeReference, WeightedLink
from mapsim.errors import MapsimError, require

MAX_NODES = 3000


class NodeResolver:
    """Converts the node references in a graph file to indices into `labels`.

    The `location` argument of each method is the file or item that its error messages name.

    Args:
        labels: The label of each node.
        ids: The id of each node, or empty if the nodes have no separate ids.
    """

    def __init__(self, labels: Sequence[str], ids: Sequence[str] = ()) -> None:
        self.labels = list(labels)
        self.has_numeric_labels = all(label.isdigit() for label in labels)
        self._accepts_indices = not (self.has_numeric_labels or any(map(str.isdigit, ids)))
        self._indices_by_name = {
            name: index for names in (labels, ids) for index, name in enumerate(names)
        }

    @staticmethod
    def from_graph_file(graph: GraphFile, location: str) -> NodeResolver:
        """Take the nodes from the file's node list, its node count `N`, or its edge endpoints."""
        ids = [str(node.id) for node in graph.nodes if node.id is not None]
        names = [node.label or node.name or node.id for node in graph.nodes]
        require(None not in names, f"{location}: a node has neither an id nor a label.")
        labels = list(map(str, graph.labels or names))
        endpoints = [endpoint for edge in graph.edges for endpoint in (edge.parent, edge.child)]
        if not labels and all(isinstance(endpoint, str) for endpoint in endpoints):
            labels = _infer_labels(list(map(str, endpoints)), location)
        elif not labels and graph.n is None:
            labels = list(
                map(str, sorted({endpoint for endpoint in endpoints if isinstance(endpoint, int)}))
            )
        node_count = len(labels) or graph.n or 0
        require(
            graph.n in (None, node_count),
            f"{location}: N is {graph.n}, but there are {node_count} labels.",
        )
        require(
            len(ids) in (0, node_count),
            f"{location} has {len(ids)} ids of nodes for {node_count} labels.",
        )
        require(
            node_count <= MAX_NODES,
            f"{location} has {node_count:,} nodes; the limit is {MAX_NODES:,}.",
        )
        for kind, values in [("label", labels), ("id", ids)]:
            for name, count in Counter(values).items():
                require(count == 1, f"{location}: {count} nodes have the {kind} '{name}'.")
        return NodeResolver(labels or make_index_labels(node_count), [] if ids == labels else ids)

    def find_index(self, node: NodeReference, location: str) -> int:
        if self._accepts_indices and isinstance(node, int) and 0 <= node < len(self.labels):
            require(
                self._indices_by_name.get(str(node), node) == node,
                f"{location}: {node} is one node's label and another's index. Quote the label.",
            )
            return node
        if str(node) in self._indices_by_name:
            return self._indices_by_name[str(node)]
        hint = f"The nodes are [{', '.join(self._indices_by_name):.80}]."
        if self._accepts_indices:
            hint = f"Expected a label, or an unquoted index from 0 to {len(self.labels) - 1}."
        raise MapsimError(f"{location}: there is no node {node!r:.60}. {hint}")

    def resolve_edges(self, links: Sequence[Link], location: str) -> list[Edge]:
        """Return the edges as node indices, in input order and without duplicates."""
        edges = (
            self._resolve_edge(link, f"{location}, item {number}")
            for number, link in enumerate(links, 1)
        )
        return list(dict.fromkeys(edges))

    def resolve_prior(self, links: Sequence[WeightedLink], location: str) -> Prior:
        """Return a (parent index, child index, confidence) triple for each distinct edge."""
        confidences: dict[Edge, float] = {}
        for number, link in enumerate(links, 1):
            item_location = f"{location}, item {number}"
            require(
                confidences.setdefault(self._resolve_edge(link, item_location), link.confidence)
                == link.confidence,
                f"{item_location}: duplicate edge with a different confidence, {link.confidence}.",
            )
        return [(*edge, confidence) for edge, confidence in confidences.items()]

    def _resolve_edge(self, link: Link, location: str) -> Edge:
        edge = self.find_index(link.parent, location), self.find_index(link.child, location)
        require(
            edge[0] != edge[1], f"{location}: self-loop on '{self.labels[edge[0]]}' is not allowed."
        )
        return edge


def _infer_labels(endpoints: list[str], location: str) -> list[str]:
    """Return the distinct labels. Reject spelling variants, which would create duplicate nodes."""
    spellings: dict[str, str] = {}
    for label in endpoints:
        first_spelling = spellings.setdefault(
            normalize("NFKC", label).casefold().rstrip("."), label
        )
        require(
            first_spelling == label,
            f"{location}: the edges have both '{first_spelling}' and '{label}'. "
            "Use one spelling, or list both under nodes.",
        )
    labels = list(spellings.values())
    # Numbers give the same graph with and without quotes.
    return sorted(labels, key=float) if all(map(str.isdecimal, labels)) else labels
