"""Sweep the weight of the prior in the hybrid score, and compare it with null priors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.deposon.field.arms import EdgeRanker, build_prior_matrix, fuse_scores, normalize_min_max
from mapsim.deposon.field.graph import Prior
from mapsim.deposon.field.hits import TIE_TOLERANCE

MAX_TASKS = 1000  # per graph; larger graphs are subsampled


@dataclass(frozen=True)
class FusionScan:
    """One graph's hit rates. The last axis of each array indexes the prior's weight."""

    field: float
    hybrid: np.ndarray
    empty: np.ndarray
    """With an all-zero prior. Above a weight of 1, this reverses the field's ranking."""
    shuffled: np.ndarray
    """Shape (draws, weights): the prior's edges, with permuted confidences."""
    random: np.ndarray
    """Shape (draws, weights): the prior's confidences, assigned to random edges."""


def scan_fusion_weights(ranker: EdgeRanker, weights: Sequence[float]) -> FusionScan:
    """Return the hit rates of (1 − w) · field + w · prior, and of the nulls, for each weight w."""
    graph, prior = ranker.graph, ranker.graph.prior or []
    rng = np.random.default_rng(graph.seed)
    positions = rng.permutation(np.flatnonzero(ranker.is_named))[:MAX_TASKS]
    tasks = np.array(graph.edges)[positions]
    parents = tasks[:, 0]
    field = normalize_min_max(ranker.field[parents], parents)
    jitter = ranker.draw_random_scores(tasks, positions.tolist())[0]

    def compute_hit_rates(triples: Prior) -> list[float]:
        matrix, hit_sums = build_prior_matrix(triples, graph.size), np.zeros(len(weights))
        for block in ranker.split_into_blocks(len(tasks)):
            task_slice = slice(block.start, block.stop)
            prior_scores = normalize_min_max(matrix[parents[task_slice]], parents[task_slice])
            for column, weight in enumerate(weights):
                scores = fuse_scores(field[task_slice], prior_scores, weight) + jitter[task_slice]
                hit_sums[column] += ranker.compute_hits_from_scores(scores, tasks[task_slice]).sum()
        return (hit_sums / len(tasks)).tolist()

    draws = range(ranker.options.null_draws)
    return FusionScan(
        field=float(ranker.compute_hits_from_scores(ranker.field[parents], tasks).mean()),
        hybrid=np.array(compute_hit_rates(prior)),
        empty=np.array(compute_hit_rates([])),
        shuffled=np.array([compute_hit_rates(shuffle_confidences(prior, rng)) for _ in draws]),
        random=np.array(
            [compute_hit_rates(sample_random_edges(prior, graph.size, rng)) for _ in draws]
        ),
    )


def shuffle_confidences(prior: Prior, rng: np.random.Generator) -> Prior:
    order = rng.permutation(len(prior)).tolist()
    return [
        (parent, child, prior[index][2])
        for (parent, child, _), index in zip(prior, order, strict=True)
    ]


def sample_random_edges(prior: Prior, node_count: int, rng: np.random.Generator) -> Prior:
    """Return the prior's confidences on distinct random edges, without self-loops."""
    parents, offsets = np.divmod(
        rng.choice(node_count * (node_count - 1), len(prior), replace=False), node_count - 1
    )
    children = offsets + (offsets >= parents)
    return list(zip(parents, children, (confidence for _, _, confidence in prior), strict=True))


def build_fusion_table(scans: Sequence[FusionScan], weights: Sequence[float]) -> pd.DataFrame:
    """Return one row per weight, with hit rates averaged over graphs.

    Each `*_p` column is the one-sided Monte Carlo p-value of a null matching the hybrid's rate.
    """

    def average_over_graphs(name: str) -> np.ndarray:
        return np.mean([getattr(scan, name) for scan in scans], axis=0)

    hybrid = average_over_graphs("hybrid")
    columns = {
        "hybrid": hybrid,
        "gain": hybrid - average_over_graphs("field"),
        "empty_prior": average_over_graphs("empty"),
    }
    for name, label in [("shuffled", "shuffled"), ("random", "random_edges")]:
        null_hit_rates = average_over_graphs(name)
        columns[label] = null_hit_rates.mean(axis=0)
        columns[f"{label}_p"] = (1 + (null_hit_rates >= hybrid - TIE_TOLERANCE).sum(axis=0)) / (
            1 + len(null_hit_rates)
        )
    return pd.DataFrame({"weight": np.array(weights, float), **columns})
