"""stage=field: rank each graph's masked edges with the field and with every baseline."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from mapsim.backends.client import ChatClient, Reply
from mapsim.deposon.field.corpus import load_corpus
from mapsim.deposon.field.graph import Graph
from mapsim.deposon.field.priors import Priors, read_priors, request_priors
from mapsim.deposon.field.scoring import score_corpus
from mapsim.deposon.report import field as report
from mapsim.deposon.report.replies import build_replies_section
from mapsim.report.parts import ResultPart, extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .settings import FieldStage, GraphStage


def run(settings: FieldStage, store: Store) -> Result:
    corpus = load_corpus(settings.graph)
    priors = load_main_priors(settings, store, corpus.graphs)
    graphs = list(map(priors.apply_to, corpus.graphs)) if priors else corpus.graphs

    scored = score_corpus(graphs, settings.field, settings.inference, settings.fusion)
    notes = [*corpus.notes, *report.collect_graph_notes(graphs)]
    html_report = report.build_field_report(scored, settings.field.top, settings.inference, notes)
    results = report.collect_results(scored) | serialize_settings(settings)
    result = Result(results, html_report, shared=["hits", "graphs", "fusion", "filler"])
    return extend_result(result, build_priors_part([priors] if priors else []))


def serialize_settings(settings: GraphStage) -> dict[str, object]:
    return {"inference": settings.inference.name, "field": asdict(settings.field)}


def load_main_priors(settings: GraphStage, store: Store, graphs: Sequence[Graph]) -> Priors | None:
    """Load the priors of `prior=`, or return None if each graph retains its own."""
    if settings.prior == "model":
        return request_priors(ChatClient(settings, store), graphs)
    return read_priors(settings.prior, graphs) if settings.prior else None


def load_other_priors(settings: GraphStage, store: Store, graphs: Sequence[Graph]) -> list[Priors]:
    """Load the sources of `priors=` in order. Files are read before any request, to fail fast."""
    files = [name for name in settings.priors if Path(name).suffix.lower() == ".json"]
    priors_by_file = {name: read_priors(name, graphs) for name in files}
    return [
        priors_by_file.get(name) or request_priors(ChatClient(settings, store, name), graphs)
        for name in settings.priors
    ]


def build_priors_part(sources: Sequence[Priors]) -> ResultPart:
    request_labels = [f"{priors.source}: {graph}" for priors in sources for graph in priors.replies]
    replies = [reply for priors in sources for reply in priors.replies.values()]
    return build_replies_part("prior_replies", request_labels, replies)


def build_replies_part(
    name: str, request_labels: list[str], replies: Sequence[Reply]
) -> ResultPart:
    """Return the report section, counts and warning for a model's replies."""
    if not replies:
        return ResultPart()
    unusable_count = sum(reply.value is None for reply in replies)
    warning = f"Skipped {unusable_count} unusable {name.replace('_', ' ')} of {len(replies)}."
    counts = {name: {"asked": len(replies), "unusable": unusable_count}}
    section = build_replies_section(name, request_labels, replies)
    return ResultPart(section, counts, warnings=[warning] if unusable_count else [], shared=False)
