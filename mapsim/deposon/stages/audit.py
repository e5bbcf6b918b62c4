"""stage=audit: test the Deposon paper's claims about its field, which ranks a graph's edges.

Each claim has a verdict rule whose source is hashed, so `field.registered` can detect a change.
A *prior* holds the edges that a language model predicts from the node labels alone. A *decoy* is an
added node whose label is meant to evade the keyword rule.
"""

from dataclasses import replace

from mapsim.backends.client import ChatClient, Reply
from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.decoys import read_decoys, request_decoys
from mapsim.deposon.audit.inputs import partition_graphs
from mapsim.deposon.audit.run import check_registration, run_audit
from mapsim.deposon.field.reading import read_graphs
from mapsim.deposon.report import audit as report
from mapsim.deposon.report.field import collect_graph_notes
from mapsim.report.parts import extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .field import (
    build_priors_part,
    build_replies_part,
    load_main_priors,
    load_other_priors,
    serialize_settings,
)
from .settings import AuditStage


def run(settings: AuditStage, store: Store) -> Result:
    """Load the graphs, priors and decoy labels, test every claim, and build the report."""
    check_registration(settings.field.registered)
    inputs = partition_graphs(
        read_graphs(settings.graph) if settings.graph else None, settings.field.new_graphs
    )
    if settings.decoy_labels not in (None, "model"):
        inputs = replace(inputs, decoys=read_decoys(str(settings.decoy_labels), inputs.corpus))

    graphs = [*inputs.corpus, *inputs.held_out]
    if priors := load_main_priors(settings, store, graphs):
        corpus = list(map(priors.apply_to, inputs.corpus))
        held_out = list(map(priors.apply_to, inputs.held_out))
        inputs = replace(inputs, corpus=corpus, held_out=held_out)
    inputs = replace(inputs, other_priors=load_other_priors(settings, store, graphs))
    request_labels: list[str] = []
    replies: list[Reply[str]] = []
    if settings.decoy_labels == "model":
        decoys, request_labels, replies = request_decoys(ChatClient(settings, store), inputs.corpus)
        inputs = replace(inputs, decoys=decoys)

    audit_data = AuditData(inputs, settings.field, settings.inference)
    claim_results = run_audit(audit_data)
    html_report = report.build_audit_report(
        claim_results, audit_data, [*inputs.notes, *collect_graph_notes(inputs.corpus)]
    )
    result = Result(
        report.collect_results(claim_results) | serialize_settings(settings),
        html_report,
        shared=html_report.names,
    )
    priors_part = build_priors_part([*filter(None, [priors]), *inputs.other_priors])
    return extend_result(
        result, priors_part, build_replies_part("decoy_replies", request_labels, replies)
    )
