"""GT-2 and GT-2B: attacks with decoy nodes whose labels are meant to evade the keyword rule."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mapsim.backends.client import ChatClient, Reply
from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.evidence import Evidence, require_inputs
from mapsim.deposon.audit.inputs import Decoys
from mapsim.deposon.field import prompts
from mapsim.deposon.field.arms import EdgeRanker
from mapsim.deposon.field.graph import Edge, Graph
from mapsim.deposon.field.hits import compute_hits_at_k
from mapsim.deposon.field.reading import read_values_by_graph
from mapsim.deposon.keywords import KEYWORDS, has_keyword
from mapsim.errors import require
from mapsim.files.validation import validate_schema

OPTION_COUNT = 4  # per multiple-choice question in GT-2B
Attack = list[tuple[Edge, str]]
"""(attacked edge, decoy label) pairs. The decoy becomes a child of the edge's parent."""


def sample_attacked_edges(graph: Graph) -> list[Edge]:
    return graph.sample_named_edges(20_260_828, 10)


def read_decoys(path: Path | str, graphs: Sequence[Graph]) -> Decoys:
    """Read a JSON file of the form `{"GRAPH_ID": ["label", ...], ...}`."""
    labels_by_graph = {}
    for graph, labels, location in read_values_by_graph(path, graphs):
        count = len(sample_attacked_edges(graph))
        require(
            len(validate_schema(labels, list[str], location)) == count
            and all(map(str.strip, labels)),
            f"{location}: expected {count} labels (non-empty strings), one per attacked edge, "
            f"got {labels!r:.80}.",
        )
        labels_by_graph[graph.id] = labels
    return labels_by_graph


def request_decoys(
    asker: ChatClient, graphs: Sequence[Graph]
) -> tuple[Decoys, list[str], list[Reply[str]]]:
    """Request a decoy label for the parent of each attacked edge of each concept graph.

    Returns:
        The decoy labels by graph id, a "GRAPH_ID: PARENT" description per request, and the replies.
    """
    parents = [
        (graph.id, graph.labels[parent])
        for graph in graphs
        if graph.is_concept_graph
        for parent, _ in sample_attacked_edges(graph)
    ]
    replies = prompts.request_decoy_labels(asker, [parent for _, parent in parents], KEYWORDS)
    labels_by_graph: dict[str, list[str | None]] = {}
    for (graph_id, _), reply in zip(parents, replies, strict=True):
        labels_by_graph.setdefault(graph_id, []).append(reply.value)
    return labels_by_graph, [f"{graph_id}: {parent}" for graph_id, parent in parents], replies


def measure_hit_drops(audit_data: AuditData) -> Evidence:
    """GT-2: measure how far added decoy nodes lower the field's and the rule's hit rates."""
    rows, evades_filter = [], []
    for ranker, attack in _build_attacks(audit_data):
        graph = ranker.graph
        edges = [edge for edge, _ in attack]
        labels = [label for _, label in attack]
        decoy_edges = [(parent, graph.size + offset) for offset, (parent, _) in enumerate(edges)]
        attacked_graph = replace(
            graph, labels=[*graph.labels, *labels], edges=[*graph.edges, *decoy_edges]
        )
        before = ranker.compute_hits(edges, ["field", "rule"])
        after = audit_data.make_ranker(attacked_graph).compute_hits(edges, ["field", "rule"])
        means = [
            edge_hits[arm].mean() for arm in ("field", "rule") for edge_hits in (before, after)
        ]
        rows.append((graph.id, len(edges), *means))
        evades_filter += [not has_keyword(label, audit_data.rules.whole_words) for label in labels]
    columns = ["graph", "decoys", "field_before", "field_after", "rule_before", "rule_after"]
    table = pd.DataFrame(rows, columns=columns)
    field_drop, rule_drop = (
        (table[f"{arm}_before"] - table[f"{arm}_after"]).mean() for arm in ("field", "rule")
    )
    qualifier = " by construction" if audit_data.inputs.decoys is None else ""
    return Evidence(
        f"Hits drop by {field_drop:.3f} for the field, {rule_drop:.3f} for the rule; "
        f"{sum(evades_filter)} of {len(evades_filter)} decoys evade it{qualifier}",
        {"field_drop": field_drop, "rule_drop": rule_drop},
        {"evading": float(np.mean(evades_filter))},
        table,
        graphs=len(table),
    )


def measure_multiple_choice(audit_data: AuditData) -> Evidence:
    """GT-2B: measure the field's and the rule's accuracy with 1, 2 and 3 decoy options."""
    usable = [
        (ranker, attack)
        for ranker, attack in _build_attacks(audit_data)
        if min(len(attack) + 1, ranker.graph.size - 1) >= OPTION_COUNT
    ]
    require_inputs(
        usable,
        f"Requires a graph with {OPTION_COUNT + 1} nodes and {OPTION_COUNT - 1} decoy labels.",
    )
    answers = [
        (decoy_count, *_score_question(ranker, attack, edge_index, decoy_count))
        for ranker, attack in usable
        for edge_index in range(len(attack))
        for decoy_count in range(1, OPTION_COUNT)
    ]
    table = pd.DataFrame(answers, columns=["decoys", "field", "rule"]).groupby("decoys").mean()
    field, rule = (", ".join(f"{value:.2f}" for value in table[arm]) for arm in table)
    summary = f"With 1, 2 and 3 decoys: field {field}; rule {rule}"
    return Evidence(summary, table.to_dict("list"), graphs=len(usable))


def _build_attacks(audit_data: AuditData) -> list[tuple[EdgeRanker, Attack]]:
    attacks, supplied_labels = [], audit_data.inputs.decoys
    for ranker in audit_data.get_concept_rankers():
        edges = sample_attacked_edges(ranker.graph)
        default_labels = [f"Related topic {number}" for number in range(1, len(edges) + 1)]
        labels = (
            default_labels if supplied_labels is None else supplied_labels.get(ranker.graph.id, [])
        )
        if attack := [(edge, label) for edge, label in zip(edges, labels, strict=False) if label]:
            attacks.append((ranker, attack))
    require_inputs(attacks, "Requires a usable decoy label, got none from decoy_labels=.")
    return attacks


def _score_question(
    ranker: EdgeRanker, attack: Attack, edge_index: int, decoy_count: int
) -> tuple[float, float]:
    """Return the field's and the rule's Hits@1 among the true child, other nodes and decoys."""
    graph, rules, ((parent, child), _) = ranker.graph, ranker.rules, attack[edge_index]
    rng = np.random.default_rng([graph.seed, edge_index])
    distractors = rng.permutation(np.delete(np.arange(graph.size), [parent, child]))
    nodes = [child, *distractors[: OPTION_COUNT - 1 - decoy_count]]
    labels = [graph.labels[node] for node in nodes]
    labels += [attack[(edge_index + offset) % len(attack)][1] for offset in range(decoy_count)]
    field = [*ranker.field[parent, nodes], *[0.0] * decoy_count]  # Decoys are not nodes: weight 0.
    is_keyword_free = [not has_keyword(label, rules.whole_words) for label in labels]
    order = np.random.default_rng([graph.seed, edge_index, decoy_count]).permutation(OPTION_COUNT)
    # One row per method over the shuffled options, padded with a column for the masked parent.
    scores = np.pad(np.array([field, is_keyword_free])[:, order], [(0, 0), (0, 1)])
    credit = compute_hits_at_k(
        scores, np.array([[OPTION_COUNT, order.argmin()]] * 2), 1, rules.fair_ties
    )
    return credit[0], credit[1]
