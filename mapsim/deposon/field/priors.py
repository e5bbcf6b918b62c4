"""Load edge priors from a separate JSON file, or request them from a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mapsim.backends.client import ChatClient, Reply
from mapsim.deposon.field import prompts
from mapsim.deposon.field.graph import Graph, Prior
from mapsim.deposon.field.nodes import NodeResolver
from mapsim.deposon.field.reading import read_values_by_graph
from mapsim.deposon.field.schema import WeightedLink
from mapsim.errors import require
from mapsim.files.validation import validate_schema


@dataclass(frozen=True)
class Priors:
    """Edge priors by graph id, from one `source`: a file path or a model name."""

    source: str
    by_graph: dict[str, Prior]
    replies: dict[str, Reply[Any]] = field(default_factory=dict)
    """The model's replies by graph id. An unusable reply leaves its graph with no prior."""

    def apply_to(self, graph: Graph) -> Graph:
        """Return `graph` with this source's prior, or with None; sources are never mixed."""
        return replace(graph, prior=self.by_graph.get(graph.id), has_leaked_prior=False)


def read_priors(path: Path | str, graphs: Sequence[Graph]) -> Priors:
    """Read a JSON file of the form `{"GRAPH_ID": [[parent, child, confidence], ...]}`."""
    priors_by_graph = {
        graph.id: NodeResolver(graph.labels).resolve_prior(
            validate_schema(triples, list[WeightedLink], location), location
        )
        for graph, triples, location in read_values_by_graph(path, graphs)
    }
    return Priors(str(path), priors_by_graph)


def request_priors(asker: ChatClient, graphs: Sequence[Graph]) -> Priors:
    """Request a prior for each concept graph (family L) among `graphs`."""
    concept_graphs = [graph for graph in graphs if graph.is_concept_graph]
    require(
        concept_graphs,
        "A model's prior requires a graph with meaningful labels (family L), got none.",
    )
    ordered_replies = prompts.request_edge_priors(asker, [graph.labels for graph in concept_graphs])
    replies = {
        graph.id: reply for graph, reply in zip(concept_graphs, ordered_replies, strict=True)
    }
    usable: dict[str, Prior] = {
        graph_id: reply.value for graph_id, reply in replies.items() if reply.value is not None
    }
    return Priors(asker.name, usable, replies)
