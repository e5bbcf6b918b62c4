"""Benchmark stage=paths against a naive implementation, and time writing and verifying ledgers."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from mapsim.deposon.ledger.hash_chain import encode_ledger
from mapsim.deposon.ledger.records import generate_records
from mapsim.deposon.ledger.verify import verify_ledger
from mapsim.deposon.paths.arms import solve
from mapsim.deposon.paths.problems import Problem
from mapsim.deposon.paths.search import search_paths
from mapsim.deposon.paths.settings import PathSettings
from mapsim.deposon.paths.synthetic import synthetic_problems
from tests.deposon.paths import cases, naive

from .rows import check_speedup, print_header, print_row, time_call

SETTINGS, RULES = PathSettings(), cases.PUBLISHED


def main() -> bool:
    print_header("Paths, against the method as the paper states it")
    targets_met = [_benchmark_arms(synthetic_problems(RULES) * copies) for copies in (1, 10)]
    targets_met.append(_benchmark_search(depth=5))
    print("\n| Ledger of | Solve | Write | Verify | Size |\n|---|---|---|---|---|")
    _benchmark_ledger("2,000 problems", synthetic_problems(RULES) * 10)
    dense_graphs = {
        "8^36 paths": cases.build_layered_graph(36),
        "100 nodes, all linked": cases.build_complete_graph(100),
    }
    for name, graph in dense_graphs.items():
        _benchmark_ledger(name, [Problem("dense", "", 1.0, graph)])
    return all(targets_met)


def _time_best_of_three[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result and seconds of the fastest of three runs, to reduce scheduling noise."""
    return min((time_call(function) for _ in range(3)), key=lambda run: run[1])


def _benchmark_arms(problems: list[Problem]) -> bool:
    actual, seconds = _time_best_of_three(lambda: solve(problems, SETTINGS, RULES))
    expected, naive_seconds = _time_best_of_three(
        lambda: [naive.evaluate_arms(problem, "A") for problem in problems]
    )
    mismatch_count = sum(
        solution.choices[arm].path != path
        for solution, arms in zip(actual, expected, strict=True)
        for arm, (path, _) in arms.items()
    )
    timings = seconds, naive_seconds
    return print_row(
        f"Every arm, {len(problems):,} problems",
        timings,
        check_speedup(2, timings),
        (mismatch_count, 0),
    )


def _benchmark_search(depth: int) -> bool:
    graph = cases.build_layered_graph(depth)
    actual, seconds = _time_best_of_three(partial(search_paths, graph, SETTINGS.search))
    expected, naive_seconds = _time_best_of_three(partial(naive.search_paths, graph))
    timings, mismatch_count = (seconds, naive_seconds), list(actual.paths) != expected
    return print_row(
        f"Search, 8^{depth} paths", timings, check_speedup(2, timings), (mismatch_count, 0)
    )


def _benchmark_ledger(name: str, problems: list[Problem]) -> None:
    with TemporaryDirectory() as directory:
        path = Path(directory) / "ledger.jsonl"
        solutions, solve_seconds = time_call(lambda: solve(problems, SETTINGS, RULES))
        (ledger, digest), write_seconds = time_call(
            lambda: encode_ledger(generate_records(solutions, SETTINGS, RULES))
        )
        path.write_bytes(ledger)
        _, verify_seconds = time_call(lambda: verify_ledger(path, digest))
        times = " | ".join(
            f"{seconds:.2f} s" for seconds in (solve_seconds, write_seconds, verify_seconds)
        )
        print(f"| {name} | {times} | {path.stat().st_size / 1e6:.1f} MB |", flush=True)


if __name__ == "__main__":
    sys.exit(not main())
