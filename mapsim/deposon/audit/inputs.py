"""The audit's graphs, partitioned by role, with model priors and decoy labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mapsim.deposon.field.corpus import load_built_in_corpus
from mapsim.deposon.field.graph import Graph
from mapsim.deposon.field.priors import Priors
from mapsim.deposon.field.reading import Corpus
from mapsim.errors import require

Decoys = Mapping[str, Sequence[str | None]]
"""One label per attacked edge, by graph id. None marks an unusable model reply."""


@dataclass(frozen=True)
class AuditInputs:
    corpus: Sequence[Graph]
    pairs: Sequence[tuple[Graph, Graph]] = ()
    """For GT-8: (high-hub, low-hub) graphs with equal node counts."""
    held_out: Sequence[Graph] = ()
    """The graphs of `field.new_graphs`, for GT-8b and GT-8c."""
    other_priors: Sequence[Priors] = ()
    decoys: Decoys | None = None
    """None selects numbered placeholder labels."""
    notes: Sequence[str] = field(default_factory=list)


def partition_graphs(user_corpus: Corpus | None, held_out_ids: Sequence[str] = ()) -> AuditInputs:
    """Split the graphs into held-out graphs, NAME_high/NAME_low pairs and the corpus.

    If no graph remains for the corpus, the built-in corpus is used.
    """
    graphs = {graph.id: graph for graph in user_corpus.graphs} if user_corpus else {}
    for graph_id in held_out_ids:
        require(graph_id in graphs, f"field.new_graphs: there is no graph '{graph_id}' in graph=.")
    held_out = [graphs.pop(graph_id) for graph_id in held_out_ids]
    prefixes = [graph_id.removesuffix("_high") for graph_id in graphs if graph_id.endswith("_high")]
    pairs = [
        (graphs.pop(f"{prefix}_high"), graphs.pop(f"{prefix}_low"))
        for prefix in prefixes
        if f"{prefix}_low" in graphs
    ]
    for high, low in pairs:
        require(
            high.size == low.size,
            f"{high.id} and {low.id} must have equal node counts, got {high.size} and {low.size}.",
        )
        require(
            high.hub > low.hub,
            f"{high.id} must have a larger hub fraction than {low.id}, "
            f"got {high.hub:.3f} and {low.hub:.3f}.",
        )
    corpus = Corpus(list(graphs.values()), []) if graphs else load_built_in_corpus()
    return AuditInputs(
        corpus.graphs,
        pairs,
        held_out,
        notes=[*(user_corpus.notes if user_corpus else []), *corpus.notes],
    )
