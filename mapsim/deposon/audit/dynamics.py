"""GT-1, GT-5 and GT-7: annealing from uniform and random initializations. GT-6: flow residuals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.evidence import Evidence, require_inputs
from mapsim.deposon.audit.residual import compute_gradient_residual, is_forest
from mapsim.deposon.field.annealing import anneal_rows
from mapsim.deposon.field.arms import EdgeRanker
from mapsim.deposon.field.graph import Edge
from mapsim.report.prose import format_count

CONCENTRATIONS = (0.3, 0.5, 1, 2, 5, 20)


@dataclass(frozen=True)
class AnnealingRuns:
    hits: np.ndarray
    """Each run's hit rate over its tasks, of shape (runs,)."""
    final_potential: float
    """The final Φ, averaged over runs and tasks."""
    nondecreasing_fraction: float
    """The fraction of steps at which Φ did not decrease."""


def run_annealing(
    ranker: EdgeRanker, edges: Sequence[Edge], seeds: np.ndarray | None = None, alpha: float = 1
) -> AnnealingRuns:
    """Anneal the parent's row of each edge, from a uniform or a Dirichlet initialization.

    Args:
        ranker: The graph's ranker.
        edges: The (parent, child) tasks.
        seeds: Dirichlet seeds of shape (runs, tasks), or None for one run from the uniform row.
        alpha: The Dirichlet concentration.
    """
    tasks = np.tile(edges, (1 if seeds is None else len(seeds), 1))
    rows = ranker.masked_rows[tasks[:, 0]]
    initial_rows = (
        rows.make_uniform_rows()
        if seeds is None
        else rows.sample_dirichlet_rows(seeds.ravel().tolist(), alpha)
    )
    annealed = anneal_rows(rows, initial_rows, ranker.options)
    task_hits = ranker.compute_hits_from_scores(annealed.scores, tasks)
    return AnnealingRuns(
        hits=task_hits.reshape(-1, len(edges)).mean(axis=1),
        final_potential=float(annealed.potential[:, -1].mean()),
        nondecreasing_fraction=float((np.diff(annealed.potential) >= -1e-9).mean()),
    )


def compare_initializations(audit_data: AuditData) -> Evidence:
    """GT-1: compare the uniform initialization's hit rate with those of 20 random ones."""
    (ranker,) = audit_data.get_rankers(audit_data.options.traced[:1])
    audit_data.require_nontrivial_graphs([ranker.graph])
    edges = ranker.graph.sample_named_edges(777, 10)
    uniform_hit_rate = float(run_annealing(ranker, edges).hits[0])
    random_hit_rates = run_annealing(ranker, edges, _make_seed_grid(300_000, 20, len(edges))).hits
    summary = (
        f"On {ranker.graph.id}: {uniform_hit_rate:.3f} against "
        f"{random_hit_rates.mean():.3f}, the mean of 20 runs"
    )
    return Evidence(summary, {"uniform": uniform_hit_rate, "runs": random_hit_rates.tolist()})


def compare_final_potentials(audit_data: AuditData) -> Evidence:
    """GT-5: compare the final Φ from uniform and random initializations, per traced graph."""
    rows = []
    for graph_index, (ranker, edges) in enumerate(_sample_traced_tasks(audit_data)):
        uniform = run_annealing(ranker, edges)
        seeds = _make_seed_grid(505_000_000 + 100_000 * graph_index, len(edges), 10).T
        random = run_annealing(ranker, edges, seeds)
        final_potentials = uniform.final_potential, random.final_potential
        rows.append((ranker.graph.id, uniform.nondecreasing_fraction, *final_potentials))
    table = pd.DataFrame(rows, columns=["graph", "rising_steps", "uniform_phi", "random_phi"])
    table["gap"] = gaps = table["uniform_phi"] - table["random_phi"]
    rates = table["rising_steps"]
    return Evidence(
        f"{_format_monotonicity(rates)}, "
        f"and ends higher from the uniform start on {(gaps > 0).sum()}",
        {"rates": rates.tolist(), "gaps": gaps.tolist()},
        table=table,
    )


def measure_monotonicity(audit_data: AuditData) -> Evidence:
    """GT-5b: measure the fraction of annealing steps at which Φ does not decrease, per graph."""
    rates = []
    for ranker in audit_data.rankers.values():
        seed = 505_500 + audit_data.get_graph_index(ranker.graph)
        edges = sorted(ranker.graph.sample_named_edges(seed, 10))
        rates.append(run_annealing(ranker, edges).nondecreasing_fraction)
    return Evidence(_format_monotonicity(rates), {"rates": rates}, graphs=len(rates))


def measure_temperature_frontier(audit_data: AuditData) -> Evidence:
    """GT-7: measure hit rate and final Φ per graph and α. α = ∞ is the uniform initialization."""
    rows, traced = [], _sample_traced_tasks(audit_data)
    audit_data.require_nontrivial_graphs(ranker.graph for ranker, _ in traced)
    for graph_index, (ranker, edges) in enumerate(traced):
        baseline = run_annealing(ranker, edges)
        if audit_data.rules.skip_vacuous and not baseline.hits.any():
            continue  # Retaining 90% of zero hits is vacuous.
        seeds = _make_seed_grid(507_000_000 + 1_000_000 * graph_index, 5, len(edges))
        runs = {alpha: run_annealing(ranker, edges, seeds, alpha) for alpha in CONCENTRATIONS}
        for alpha, result in (runs | {np.inf: baseline}).items():
            rows.append((ranker.graph.id, alpha, result.hits.mean(), result.final_potential))
    require_inputs(rows, "Requires graphs in field.traced on which the uniform start has a hit.")
    table = pd.DataFrame(rows, columns=["graph", "alpha", "hits", "phi"])
    points = table[["hits", "phi"]].to_numpy().reshape(-1, len(CONCENTRATIONS) + 1, 2)
    dirichlet_points, uniform = points[:, :-1], points[:, -1]
    improved_count = (dirichlet_points[..., 1].max(axis=1) > uniform[:, 1]).sum()
    finding = (
        f"Some α ends at a higher Φ on {improved_count} of {format_count(len(points), 'graph')}"
    )
    if skipped_count := len(traced) - len(points):
        finding += f"; the uniform start has no hit to keep on {skipped_count} more of field.traced"
    return Evidence(
        finding,
        {"uniform": uniform.tolist(), "heated": dirichlet_points.tolist()},
        table=table,
        graphs=len(points),
    )


def measure_flow_residuals(audit_data: AuditData) -> Evidence:
    """GT-6: measure each graph's mean gradient residual, removing one sampled edge at a time."""
    rules, rows = audit_data.rules, []
    for graph in audit_data.inputs.corpus:
        for edge in sorted(
            graph.sample_named_edges(606_000 + audit_data.get_graph_index(graph), 10)
        ):
            weights = graph.compute_weights()
            weights[edge] = 0
            residual = compute_gradient_residual(
                weights, graph.endpoints, audit_data.options.dissipation
            )
            is_vacuous = residual is None or is_forest(weights)
            value = (residual or 0.0) ** (2 if rules.squared_residual else 1)
            rows.append(
                (graph.id, is_vacuous, np.nan if is_vacuous and rules.skip_vacuous else value)
            )
    tasks = pd.DataFrame(rows, columns=["graph", "vacuous", "residual"])
    table = tasks.groupby("graph", sort=False).mean().reset_index()
    means = table["residual"].dropna()
    require_inputs(
        len(means), "Every task is a forest or has no flow, so its residual has to be 0."
    )
    metric_name = "squared residual" if rules.squared_residual else "residual"
    return Evidence(
        f"Median {metric_name} {means.median():.3g}, on "
        f"{len(means)} of {len(table)} graphs; {tasks['vacuous'].mean():.0%} of tasks are vacuous",
        {"residuals": means.tolist()},
        {"median": means.median()},
        table,
        graphs=len(means),
    )


def _sample_traced_tasks(audit_data: AuditData) -> list[tuple[EdgeRanker, list[Edge]]]:
    rankers = audit_data.get_rankers(audit_data.options.traced)
    require_inputs(
        len(rankers) >= 3, f"Requires 3 graphs or more in field.traced, got {len(rankers)}."
    )
    return [
        (ranker, sorted(ranker.graph.sample_named_edges(505_000 + graph_index, 5)))
        for graph_index, ranker in enumerate(rankers)
    ]


def _make_seed_grid(first_seed: int, row_count: int, column_count: int) -> np.ndarray:
    return first_seed + 1000 * np.arange(row_count)[:, None] + np.arange(column_count)


def _format_monotonicity(rates: Sequence[float]) -> str:
    return f"Φ never falls on {sum(rate == 1 for rate in rates)} of {len(rates)} graphs"
