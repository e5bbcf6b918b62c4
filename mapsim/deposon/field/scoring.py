"""Score a corpus with every arm."""

from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
import numpy as np
import pandas as pd

from mapsim.deposon.field.arms import ARM_LABELS, PRIOR_ARMS, EdgeRanker
from mapsim.deposon.field.fusion import build_fusion_table, scan_fusion_weights
from mapsim.deposon.field.graph import Graph
from mapsim.deposon.field.hits import compare_candidates, compute_hits_at_k
from mapsim.deposon.field.settings import FieldOptions, FieldRules
from mapsim.progress import create_progress_bar


@dataclass(frozen=True)
class Scored:
    """The result tables of `score_corpus`."""

    graphs: pd.DataFrame
    """One row per graph: its size statistics, and each arm's hit rate on its named edges."""
    edges: pd.DataFrame
    """One row per edge, named or filler."""
    fusion: pd.DataFrame | None
    """One row per weight of the prior. None without a prior or without weights."""

    def means(self, named: bool = True) -> pd.DataFrame:
        """Return hit rates (graphs by arms) on the named edges, or on the filler edges if false."""
        return _average_by_graph(self.edges, named)


def score_corpus(
    graphs: Sequence[Graph], options: FieldOptions, rules: FieldRules, weights: Sequence[float] = ()
) -> Scored:
    """Compute every arm's hits on each edge of each graph.

    Args:
        graphs: The graphs, for example from `read_graphs`.
        options: The hyperparameters of the field.
        rules: The flags that select the default or the published behavior.
        weights: The prior's weights in the fusion scan. If empty, the scan is skipped.
    """
    frames, scans = [], []
    with create_progress_bar("Scoring", len(graphs), "graph") as bar:
        for graph in graphs:
            ranker = EdgeRanker(graph, options, rules)
            frames.append(build_edge_table(ranker))
            if graph.prior is not None and weights:
                scans.append(scan_fusion_weights(ranker, weights))
            bar.update()
    edges = pd.concat(frames, ignore_index=True)
    table = summarize_graphs(graphs).join(_average_by_graph(edges, named=True), on="graph")
    return Scored(table, edges, build_fusion_table(scans, weights) if scans else None)


def summarize_graphs(graphs: Sequence[Graph]) -> pd.DataFrame:
    rows = [
        (
            graph.id,
            "L" if graph.is_concept_graph else "S",
            graph.size,
            len(graph.edges),
            len(graph.named),
            graph.hub,
            graph.density,
        )
        for graph in graphs
    ]
    return pd.DataFrame(
        rows, columns=["graph", "family", "nodes", "edges", "named", "hub", "density"]
    )


def build_edge_table(ranker: EdgeRanker) -> pd.DataFrame:
    """Return one row per edge, with the field's rank of the true child and each arm's hit."""
    graph, top_k = ranker.graph, ranker.options.top
    available_arms = [arm for arm in ARM_LABELS if graph.prior is not None or arm not in PRIOR_ARMS]
    edges = np.array(graph.edges)
    parts = []
    for block in ranker.split_into_blocks(len(edges)):
        tasks = edges[block.start : block.stop]
        scores = ranker.field[tasks[:, 0]]
        better, tied = (mask.sum(axis=1) for mask in compare_candidates(scores, tasks))
        parts.append(
            [
                better,
                tied,
                *(compute_hits_at_k(scores, tasks, top_k, fair) for fair in (True, False)),
            ]
        )
    better, tied, fair, index_tie_hits = map(np.concatenate, zip(*parts, strict=True))
    distances_to_target = nx.shortest_path_length(graph.to_networkx(), target=graph.target)
    return pd.DataFrame(
        {
            "graph": graph.id,
            "parent": [graph.labels[parent] for parent, _ in graph.edges],
            "child": [graph.labels[child] for _, child in graph.edges],
            "named": ranker.is_named,
            "steps_to_target": pd.array(
                [distances_to_target.get(child) for _, child in graph.edges], "Int64"
            ),
            "ranked_above": better,
            "tied_with": tied - 1,
            "undecided": tied == graph.size - 1,
            "chance": ranker.chance,
            **ranker.compute_hits(graph.edges, available_arms),
            "field_fair_ties": fair,
            "field_index_ties": index_tie_hits,
        }
    )


def _average_by_graph(edges: pd.DataFrame, named: bool) -> pd.DataFrame:
    column_order = ["chance", *ARM_LABELS, "field_fair_ties", "field_index_ties", "undecided"]
    columns = [column for column in column_order if column in edges]
    return edges[edges["named"] == named].groupby("graph", sort=False)[columns].mean()
