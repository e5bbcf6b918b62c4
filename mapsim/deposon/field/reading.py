"""Read graphs from a JSON, GraphML or edge-list file, or from a directory of such files."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networkx as nx

from mapsim.deposon.field.graph import Edge, Graph, find_longest_paths
from mapsim.deposon.field.nodes import NodeResolver
from mapsim.deposon.field.schema import GraphFile
from mapsim.deposon.values import normalize_word
from mapsim.errors import MapsimError, require, require_choice
from mapsim.files.graphs import read_graph_data
from mapsim.files.json import read_json
from mapsim.files.text import MEGABYTE
from mapsim.files.validation import LowercaseKeyDict, validate_schema

MAX_BYTES = 20 * MEGABYTE
MAX_GRAPHS = 500
GRAPH_SUFFIXES = (".json", ".graphml", ".edgelist")
IGNORED_KEYS = {"origin", "multigraph", "graph"}


@dataclass(frozen=True)
class Corpus:
    graphs: list[Graph]
    notes: list[str]
    """Warnings about the input, for the report."""


def read_graphs(path: Path | str) -> Corpus:
    """Read the graphs of a JSON, GraphML or edge-list file, or of a directory of such files.

    Raises:
        MapsimError: If a graph is invalid, two have the same id, or there are none or too many.
    """
    path = Path(path).expanduser()
    files = sorted(filter(Path.is_file, path.glob("[!.]*"))) if path.is_dir() else [path]
    graph_paths = [file for file in files if file == path or file.suffix.lower() in GRAPH_SUFFIXES]
    require(
        len(graph_paths) <= MAX_GRAPHS,
        f"{path} contains {len(graph_paths):,} graph files; the limit is {MAX_GRAPHS}.",
    )
    entries_by_path = {file: _read_entries(file, is_required=file == path) for file in graph_paths}
    entries = [entry for file in graph_paths for entry in entries_by_path[file]]
    require(entries, f"{path} contains no graph.")
    require(
        len(entries) <= MAX_GRAPHS,
        f"{path} contains {len(entries):,} graphs; the limit is {MAX_GRAPHS}.",
    )
    graphs = [parse_graph(*entry) for entry in entries]
    for name, count in Counter(graph.id.lower() for graph in graphs).items():
        require(count == 1, f"{path}: {count} graphs have the id '{name}'.")
    notes = []
    if skipped_names := [file.name for file in files if not entries_by_path.get(file)]:
        notes.append(
            f"Skipped files that contain no readable graph: {', '.join(skipped_names):.400}."
        )
    extra_keys = {key for graph_file, _, _ in entries for key in graph_file.model_extra or {}}
    if unknown_keys := extra_keys - IGNORED_KEYS:
        notes.append(f"Ignored unknown keys in {path.name}: {', '.join(sorted(unknown_keys))}.")
    return Corpus(graphs, notes)


def read_values_by_graph(path: Path | str, graphs: Sequence[Graph]) -> list[tuple[Graph, Any, str]]:
    """Read a JSON object keyed by graph id, as (graph, value, location for errors) triples."""
    path = Path(path).expanduser()
    graphs_by_id = {graph.id.lower(): graph for graph in graphs}
    values_by_id = validate_schema(read_json(path, MAX_BYTES), LowercaseKeyDict, str(path))
    require(values_by_id, f"{path} is empty; expected an object keyed by graph id.")
    for key in values_by_id:
        ids = ", ".join(graph.id for graph in graphs)
        require(
            key in graphs_by_id, f"{path}: no graph has the id '{key}'. The ids are: {ids:.400}."
        )
    return [
        (graphs_by_id[key], value, f"{path}, {graphs_by_id[key].id}")
        for key, value in values_by_id.items()
    ]


def _read_entries(path: Path, is_required: bool) -> list[tuple[GraphFile, str, str]]:
    """Return (graph file, default id, location) for each graph in a file.

    Unless `is_required`, a file without edges gives an empty list instead of an error.
    """
    value = read_graph_data(path, MAX_BYTES)
    if isinstance(value, dict):
        value = validate_schema(value, LowercaseKeyDict, str(path)).get("graphs", value)
    items = [(value, path.stem, str(path))]
    if isinstance(value, list):
        items = [
            (item, f"{path.stem}_{number}", f"{path}, graph {number}")
            for number, item in enumerate(value, 1)
        ]
    keys = {normalize_word(key) for item, _, _ in items if isinstance(item, dict) for key in item}
    if not (is_required or keys & {"edges", "links"}):
        return []
    return [
        (_validate_graph_file(item, location), name, location) for item, name, location in items
    ]


def _validate_graph_file(value: object, location: str) -> GraphFile:
    keys = validate_schema(value, LowercaseKeyDict, location)
    graph_attributes = keys.get("graph")  # Node-link data nests graph attributes under this key.
    return validate_schema(
        graph_attributes | keys if isinstance(graph_attributes, dict) else keys, GraphFile, location
    )


def parse_graph(graph_file: GraphFile, name: str, location: str) -> Graph:
    """Build a graph. `name` is its default id, and `location` prefixes error messages."""
    require(
        graph_file.directed,
        f"{location} is undirected, so its edges have no parent. Save a DiGraph.",
    )
    resolver = NodeResolver.from_graph_file(graph_file, location)
    edges = resolver.resolve_edges(graph_file.edges, f"{location}, edges")
    if graph_file.named is None:
        edges.sort()
    name = graph_file.id.strip() or name
    is_synthetic = resolver.has_numeric_labels or re.fullmatch(r"S[1-6](_n\d+)?", name)
    family = graph_file.family.upper() or ("S" if is_synthetic else "L")
    require_choice(f"family in {location}:", family, ["L", "S"])
    prior = (
        None
        if graph_file.prior is None
        else resolver.resolve_prior(graph_file.prior, f"{location}, prior")
    )
    tasks = _resolve_tasks(graph_file, resolver, edges, location)
    return Graph(
        name,
        resolver.labels,
        edges,
        *tasks,
        graph_file.seed,
        family == "L",
        graph_file.index,
        prior,
    )


def _resolve_tasks(
    graph_file: GraphFile, resolver: NodeResolver, edges: list[Edge], location: str
) -> tuple[list[Edge], int, int]:
    """Return the named edges, source and target. Unspecified ones come from the longest paths."""
    named, source, target = edges, 0, 0
    if missing_keys := [
        key for key in ("named", "source", "target") if getattr(graph_file, key) is None
    ]:
        try:
            named, source, target = find_longest_paths(len(resolver.labels), edges)
        except nx.NetworkXUnfeasible:
            cycle = " → ".join(resolver.labels[u] for u, _ in nx.find_cycle(nx.DiGraph(edges))[:12])
            raise MapsimError(
                f"{location} has a cycle, through {cycle}, and so no longest path. "
                f"Break the cycle, or give it as JSON with the keys: {', '.join(missing_keys)}."
            ) from None
    if graph_file.named is not None:
        named = (
            edges
            if graph_file.named == "all"
            else resolver.resolve_edges(graph_file.named, f"{location}, named")
        )
        require(named, f'{location}: named must list some edges, or be "all".')
        for parent, child in set(named) - set(edges):
            edge = f"{resolver.labels[parent]} → {resolver.labels[child]}"
            raise MapsimError(f"{location}: {edge} is named, but is not among the edges.")
    source = (
        source
        if graph_file.source is None
        else resolver.find_index(graph_file.source, f"{location}, source")
    )
    target = (
        target
        if graph_file.target is None
        else resolver.find_index(graph_file.target, f"{location}, target")
    )
    require(source != target, f"{location}: '{resolver.labels[source]}' is both source and target.")
    return sorted(named), source, target
