"""Benchmark the field and the formal tests against one matrix inverse per step.

OMP_NUM_THREADS=1 python -m benchmarks.deposon_field
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from mapsim.deposon.audit.formal import FormalTests
from mapsim.deposon.audit.small_graphs import generate_small_graphs
from mapsim.deposon.field.arms import EdgeRanker
from mapsim.deposon.field.corpus import load_built_in_corpus
from mapsim.deposon.field.graph import Graph
from mapsim.deposon.field.reading import parse_graph
from mapsim.deposon.field.schema import GraphFile
from mapsim.deposon.field.settings import FieldOptions, FieldRules
from tests.command import run_command
from tests.deposon.field import naive

from .rows import check_speedup, print_header, print_row, time_call


def generate_random_graph(node_count: int) -> dict:
    """Return graph JSON: three parents per node, all edges named, and a prior on half of them."""
    rng = np.random.default_rng(0)
    edges = [
        [int(u), v] for v in range(1, node_count) for u in rng.choice(v, min(v, 3), replace=False)
    ]
    prior = [[*edge, round(rng.uniform(0.5, 1), 2)] for edge in edges[::2]]
    return {"edges": edges, "named": "all", "prior": prior}


def benchmark_field_hits(label: str, graphs: list[Graph]) -> bool:
    def compute_hits() -> list[np.ndarray]:
        rankers = (EdgeRanker(graph, FieldOptions(), FieldRules()) for graph in graphs)
        return [ranker.compute_hits(ranker.graph.named, ["field"])["field"] for ranker in rankers]

    actual, seconds = time_call(compute_hits)
    expected, naive_seconds = time_call(
        lambda: [naive.compute_field_hits(graph) for graph in graphs]
    )
    max_error = np.abs(np.concatenate(actual) - np.concatenate(expected)).max()
    return print_row(
        label,
        (seconds, naive_seconds),
        check_speedup(2, (seconds, naive_seconds)),
        (max_error, 1e-9),
    )


def benchmark_best_responses() -> bool:
    graphs = generate_small_graphs()[::5]  # All 61 would take the naive version minutes.
    actual, seconds = time_call(
        lambda: (
            FormalTests(graphs, FieldOptions())
            .measure_best_response_distance()
            .arguments["distance"]
        )
    )
    expected, naive_seconds = time_call(lambda: naive.compute_best_response_distance(graphs))
    label = f"P1a on {len(graphs)} of its graphs"
    return print_row(
        label,
        (seconds, naive_seconds),
        check_speedup(2, (seconds, naive_seconds)),
        (abs(actual - expected), 1e-6),
    )


def benchmark_command(label: str, target_seconds: int, directory: str, *arguments: str) -> None:
    _, seconds = time_call(
        lambda: run_command(directory, "study=deposon", "tracker=offline", *arguments)
    )
    missed = ", missed" if seconds >= target_seconds else ""
    print(f"| {label} | {seconds:.1f} s | | | under {target_seconds} s{missed} | |", flush=True)


def main() -> bool:
    print_header("The Deposon field, against one inverse for each step")
    large_graph = parse_graph(GraphFile(**generate_random_graph(400)), "large", "")
    targets_met = [
        benchmark_field_hits("Field hits, 22 built-in graphs", load_built_in_corpus().graphs),
        benchmark_field_hits(
            "Field hits, 10 edges among 400 nodes",
            [replace(large_graph, named=large_graph.named[:10])],
        ),
        benchmark_best_responses(),
    ]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "g.json").write_text(
            json.dumps(generate_random_graph(1000)), encoding="utf-8"
        )
        benchmark_command("`stage=audit`", 15, directory, "stage=audit")
        benchmark_command(
            "`stage=field`, 1,000 nodes", 60, directory, "stage=field", "graph=g.json"
        )
    return all(targets_met)


if __name__ == "__main__":
    sys.exit(not main())
