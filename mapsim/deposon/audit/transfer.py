"""GT-3, GT-8b and GT-8c: does a prior beat the field with other models, and on new graphs?"""

from collections.abc import Sequence

import pandas as pd

from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.evidence import Evidence, require_inputs
from mapsim.deposon.field.graph import Graph
from mapsim.deposon.field.hits import TIE_TOLERANCE


def compute_kendall_w(scores: pd.DataFrame) -> float | None:
    """Return Kendall's W of `scores` (items by raters), or None with fewer than two items.

    Ties get average ranks without a tie correction, which lowers W.
    """
    item_count, rater_count = scores.shape
    if item_count < 2:
        return None
    rank_sums = scores.round(9).rank().sum(axis=1)
    return float(
        12
        * ((rank_sums - rank_sums.mean()) ** 2).sum()
        / (rater_count**2 * (item_count**3 - item_count))
    )


def compare_model_priors(audit_data: AuditData) -> Evidence:
    """GT-3: count the concept graphs on which each other model's prior beats the field."""
    sources = audit_data.inputs.other_priors
    require_inputs(
        len(sources) >= 2, "Requires priors from two other models: priors=[NAME,NAME], or files."
    )
    graphs = [ranker.graph for ranker in audit_data.get_concept_rankers()]
    field = audit_data.hits.set_index("graph")["field"][[graph.id for graph in graphs]]
    priors = pd.DataFrame(
        {
            source.source: _compute_prior_hit_rates(audit_data, list(map(source.apply_to, graphs)))
            for source in sources
        },
        index=field.index,
    )
    unusable_sources = ", ".join(priors.columns[priors.isna().all()])
    require_inputs(not unusable_sources, f"There is no usable prior from {unusable_sources}.")
    differences = priors.sub(field, axis=0)
    wins = (differences > TIE_TOLERANCE).sum().tolist()
    fails = (differences <= TIE_TOLERANCE).sum().tolist()
    agreement = compute_kendall_w(priors.dropna())
    return Evidence(
        f"Priors win on {', '.join(map(str, wins))} of {len(graphs)} graphs; Kendall's W "
        + ("is undefined" if agreement is None else f"= {agreement:.2f}"),
        {"graphs": len(graphs), "wins": wins, "fails": fails, "w": agreement},
        table=pd.concat([field, priors], axis=1).reset_index(),
        graphs=len(graphs),
    )


def compare_on_held_out_graphs(audit_data: AuditData, use_other_model: bool) -> Evidence:
    """Compare prior and field on held-out graphs: GT-8b, or GT-8c if `use_other_model`."""
    graphs, sources = audit_data.inputs.held_out, audit_data.inputs.other_priors
    require_inputs(graphs, "Requires two new concept graphs: graph=, and field.new_graphs=[ID,ID].")
    audit_data.require_nontrivial_graphs(graphs)
    if use_other_model:
        require_inputs(sources, "Requires another model's priors: priors=[NAME], or a file.")
        graphs = [sources[0].apply_to(graph) for graph in graphs]
    for graph in graphs:
        require_inputs(graph.prior is not None, f"There is no usable prior for {graph.id}.")
    table = pd.DataFrame(
        audit_data.make_ranker(graph).compute_named_hit_rates(["prior", "field"])
        for graph in graphs
    )
    comparison_text = "; ".join(
        f"{prior:.3f} against {field:.3f}" for prior, field in table.to_numpy()
    )
    return Evidence(f"Prior against field: {comparison_text}", table.to_dict("list"))


def _compute_prior_hit_rates(audit_data: AuditData, graphs: Sequence[Graph]) -> list[float]:
    return [
        float("nan")
        if graph.prior is None
        else audit_data.make_ranker(graph).compute_named_hit_rates(["prior"])["prior"]
        for graph in graphs
    ]
