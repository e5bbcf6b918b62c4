"""The HTML report and the results.json values of stage=field."""

import math
from collections.abc import Sequence
from typing import Any

import networkx as nx
import pandas as pd

from mapsim.deposon.field.arms import ARM_LABELS
from mapsim.deposon.field.fusion import MAX_TASKS
from mapsim.deposon.field.graph import Graph
from mapsim.deposon.field.scoring import Scored
from mapsim.deposon.field.settings import FieldRules
from mapsim.deposon.report.field_figures import ARM_STYLES, make_fusion_figure, make_hits_figure
from mapsim.report.content import Block, Report, Section, Table
from mapsim.report.prose import format_count

NEAR_TARGET_DISTANCE = 2  # edges between a child and the target
LEAKED_PRIORS_NOTE = (
    "The model that wrote the built-in graphs also wrote their priors, so these are no independent "
    "evidence. prior=model asks a model that sees only the labels."
)


def collect_results(scored: Scored) -> dict[str, Any]:
    """Return hit rates averaged over graphs. Prior and hybrid use only graphs with a prior."""
    named, edges = scored.means(), scored.edges[scored.edges["named"]]
    near_target = (edges["steps_to_target"] <= NEAR_TARGET_DISTANCE).fillna(False)
    arms = ["chance", *(arm for arm in ARM_LABELS if arm in named)]
    return {
        "n_graphs": len(named),
        "hits": named[arms].mean().to_dict(),
        "filler_hits": scored.means(named=False)[arms].mean().to_dict(),
        "hits_with_prior": named.dropna()[arms].mean().to_dict() if "prior" in named else None,
        "ties": {
            "fair": named["field_fair_ties"].mean(),
            "by_index": named["field_index_ties"].mean(),
            "undecided": edges["undecided"].mean(),
        },
        "near_target": {
            "edges": near_target.mean(),
            "field_hits": edges["field"][near_target].sum() / (edges["field"].sum() or math.nan),
        },
        "graphs": scored.graphs.set_index("graph").to_dict("index"),
        "fusion": None if scored.fusion is None else scored.fusion.to_dict("records"),
    }


def build_field_report(
    scored: Scored, top_k: int, rules: FieldRules, notes: Sequence[str]
) -> Report:
    sections = [
        Section("Hits", _build_hit_blocks(scored, top_k, rules)),
        Section("Fusion", _build_fusion_blocks(scored.fusion, top_k)),
        Section("Edges", _build_edge_blocks(scored)),
    ]
    return Report(
        "The field, and what it is compared with", _format_summary(scored, top_k), sections, notes
    )


def collect_graph_notes(graphs: Sequence[Graph]) -> list[str]:
    notes = [LEAKED_PRIORS_NOTE] if any(graph.has_leaked_prior for graph in graphs) else []
    if disconnected_ids := [
        graph.id for graph in graphs if not nx.has_path(graph.to_networkx(), *graph.endpoints)
    ]:
        notes.append(
            f"No path leads from the source to the target in: {', '.join(disconnected_ids)}."
        )
    return notes


def _format_summary(scored: Scored, top_k: int) -> list[str]:
    results, table = collect_results(scored), scored.graphs
    hits, ties = results["hits"], results["ties"]
    lines = [
        f"Hits@{top_k} on {format_count(int(table['named'].sum()), 'named edge')} of "
        f"{format_count(len(table), 'graph')}: field {hits['field']:.3f}, random "
        f"{hits['random']:.3f}, "
        f"in-degree {hits['degree']:.3f}, shared parents {hits['shared_parents']:.3f}. "
        f"Exact chance is {hits['chance']:.3f}.",
        f"The field gets {ties['fair']:.3f} with ties shared, {ties['by_index']:.3f} with ties to "
        f"the lower node number, and {hits['unannealed']:.3f} without annealing.",
    ]
    if (near_target := results["near_target"])["field_hits"] > near_target["edges"]:
        lines.append(
            f"The field takes the target as input: {near_target['field_hits']:.0%} of its hits "
            f"are on the {near_target['edges']:.0%} of named edges that end "
            f"within {NEAR_TARGET_DISTANCE} steps of the target."
        )
    if ties["undecided"]:
        lines.append(
            f"For {ties['undecided']:.0%} of named edges it ties all candidates, as the source "
            "barely reaches the parent, or not at all."
        )
    if hits_with_prior := results["hits_with_prior"]:
        lines.append(
            f"On the {format_count(int(table['prior'].count()), 'graph')} with a prior: field "
            f"{hits_with_prior['field']:.3f}, prior {hits_with_prior['prior']:.3f}, "
            f"hybrid {hits_with_prior['hybrid']:.3f}."
        )
    return lines


def _build_hit_blocks(scored: Scored, top_k: int, rules: FieldRules) -> list[Block]:
    table = scored.graphs
    arms = [arm for arm in ARM_LABELS if arm in table]
    tie_description = (
        "get partial credit" if rules.fair_ties else "are broken by node index or at random"
    )
    chance_description = "its exact expectation" if rules.exact_chance else "one draw"
    plotted_arms = [arm for arm in ARM_STYLES if arm in table]
    tie_columns = ["undecided", "field_fair_ties", "field_index_ties"]
    return [
        "For each edge, all of its parent's edges are hidden, and every other node is a candidate "
        f"child. It is a hit if the true child is in the top {top_k}. Ties {tie_description}, "
        f"and the random "
        f"arm is {chance_description}. Each graph counts equally in a mean.",
        make_hits_figure(
            "hits_by_graph", "Each graph's hits, beside exact chance.", table, plotted_arms, top_k
        ),
        Table("hits", "Every arm, on the named edges.", table[["graph", "chance", *arms]]),
        Table(
            "graphs",
            "Each graph's shape, and what ties do to the field. The hub is the maximum "
            "in-degree over the edge count. An edge is undecided if all its candidates tie.",
            table[["graph", "family", "nodes", "edges", "named", "hub", *tie_columns]],
        ),
    ]


def _build_fusion_blocks(table: pd.DataFrame | None, top_k: int) -> list[Block]:
    if table is None:
        return ["Not run. It needs a prior (in the graph, or by prior=) and weights (fusion=)."]
    return [
        "The hybrid is (1 − λ) · field + λ · prior, each scaled from 0 to 1 within a row. A gain "
        "owes something to the prior's edges only if it beats random edges, and to its "
        "confidences only if it beats their shuffle. Above λ = 1 the field's weight is negative: "
        "a gain that an empty prior shares comes from reversing the field.",
        make_fusion_figure(table, top_k),
        Table(
            "fusion",
            f"Means over the graphs with a prior, on at most {MAX_TASKS:,} named edges of each. "
            "The gain is over the field. Each p is one-sided, and not corrected for the scan.",
            table,
        ),
    ]


def _build_edge_blocks(scored: Scored) -> list[Block]:
    filler = scored.means(named=False)
    arms = [arm for arm in ARM_LABELS if arm in filler]
    blocks: list[Block] = []
    if len(filler):
        caption = "Every arm, on the edges that are not named."
        blocks.append(Table("filler", caption, filler[["chance", *arms]].reset_index()))
    rank_columns = [
        "graph",
        "parent",
        "child",
        "named",
        "steps_to_target",
        "ranked_above",
        "tied_with",
    ]
    caption = "Every edge: where the field puts the true child, and each arm's hit."
    return [*blocks, Table("edges", caption, scored.edges[[*rank_columns, *arms]])]
