"""The arms (methods) that rank a node's candidate children: the field and its baselines."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from mapsim.deposon.field.annealing import anneal_rows
from mapsim.deposon.field.graph import Edge, Graph, Prior
from mapsim.deposon.field.hits import compute_chance_hit_rate, compute_hits_at_k, compute_tie_margin
from mapsim.deposon.field.potential import MaskedRows, mask_each_row
from mapsim.deposon.field.settings import FieldOptions, FieldRules
from mapsim.deposon.keywords import has_keyword

ARM_LABELS = {
    "field": "Field",
    "unannealed": "Field, not annealed",
    "random_start": "Field, random start",
    "random": "Random",
    "degree": "In-degree",
    "shared_parents": "Shared parents",
    "rule": "Keyword rule",
    "prior": "Prior",
    "hybrid": "Hybrid",
}
PRIOR_ARMS = ("prior", "hybrid")
HYBRID_WEIGHT = 0.5
JITTER = 1e-6
BLOCK_SIZE = 50_000  # scores per block, sized to fit the CPU cache


class EdgeRanker:
    """Scores one graph's edges under every arm.

    A task masks all outgoing edges of a parent, and ranks every other node as its child. The
    property named after an arm caches its scores, of shape (parents, candidates).
    """

    def __init__(self, graph: Graph, options: FieldOptions, rules: FieldRules) -> None:
        self.graph, self.options, self.rules = graph, options, rules
        self.chance = compute_chance_hit_rate(graph.size, options.top)

    def compute_hits(self, edges: Sequence[Edge], arms: Sequence[str]) -> dict[str, np.ndarray]:
        """Return each arm's hit per edge, of shape (edges,). An edge's index seeds its draws."""
        hits_by_arm: dict[str, list[np.ndarray]] = {arm: [] for arm in arms}
        for block in self.split_into_blocks(len(edges)):
            tasks = np.array(edges[block.start : block.stop])
            jitter, random_scores = self.draw_random_scores(tasks, block)
            for arm in arms:
                hits_by_arm[arm].append(self._compute_arm_hits(arm, tasks, jitter, random_scores))
        return {arm: np.concatenate(parts) for arm, parts in hits_by_arm.items()}

    def compute_named_hit_rates(self, arms: Sequence[str]) -> dict[str, float]:
        """Return each arm's mean hit over the graph's named (evaluated) edges."""
        hits_by_arm = self.compute_hits(self.graph.edges, arms)
        return {arm: float(values[self.is_named].mean()) for arm, values in hits_by_arm.items()}

    def compute_hits_from_scores(self, scores: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        """Return hits (tasks,) from `scores` (tasks, nodes) and the true edges (tasks, 2)."""
        return compute_hits_at_k(scores, tasks, self.options.top, self.rules.fair_ties)

    def split_into_blocks(self, task_count: int) -> list[range]:
        block_length = max(1, BLOCK_SIZE // self.graph.size)
        return [
            range(start, min(start + block_length, task_count))
            for start in range(0, task_count, block_length)
        ]

    def draw_random_scores(self, tasks: np.ndarray, positions: Sequence[int]) -> np.ndarray:
        """Return the tie-breaking jitter and the random arm's scores, as (2, tasks, nodes).

        Args:
            tasks: (parent, child) pairs, of shape (tasks, 2).
            positions: Each task's index in the edge list, which seeds its draws.
        """
        samples = np.zeros((2, len(tasks), self.graph.size))
        if not (self.rules.fair_ties and self.rules.exact_chance):
            for row, (parent, position) in enumerate(zip(tasks[:, 0], positions, strict=True)):
                rng = np.random.default_rng(self.graph.seed * 100_003 + int(position))
                samples[:, row] = np.insert(rng.random((2, self.graph.size - 1)), parent, 0, axis=1)
            samples[0] *= 0 if self.rules.fair_ties else JITTER
        return samples

    @cached_property
    def is_named(self) -> np.ndarray:
        named = set(self.graph.named)
        return np.array([edge in named for edge in self.graph.edges])

    @cached_property
    def masked_rows(self) -> MaskedRows:
        return mask_each_row(self.graph, self.options)

    @cached_property
    def field(self) -> np.ndarray:
        """The edge weights after annealing from the uniform initialization."""
        return self._anneal_all_rows(lambda rows, _: rows.make_uniform_rows())

    @cached_property
    def random_start(self) -> np.ndarray:
        seed = self.graph.seed
        return self._anneal_all_rows(
            lambda rows, nodes: rows.sample_dirichlet_rows([(seed, node) for node in nodes])
        )

    @cached_property
    def unannealed(self) -> np.ndarray:
        """The gradient of Φ at the uniform initialization, which ranks by walks to the target."""
        return self.masked_rows.evaluate(self.masked_rows.make_uniform_rows())[1]

    @cached_property
    def shared_parents(self) -> np.ndarray:
        """The number of common parents. There are no self-loops, so masked edges never count."""
        adjacency = (self.graph.compute_weights() > 0).astype(np.float32)
        return (adjacency.T @ adjacency).astype(float)

    @cached_property
    def rule(self) -> np.ndarray:
        is_keyword_free = [
            not has_keyword(label, self.rules.whole_words) for label in self.graph.labels
        ]
        return np.broadcast_to(np.array(is_keyword_free, float), (self.graph.size, self.graph.size))

    @cached_property
    def prior(self) -> np.ndarray:
        return build_prior_matrix(self.graph.prior or [], self.graph.size)

    @cached_property
    def hybrid(self) -> np.ndarray:
        nodes = np.arange(self.graph.size)
        return fuse_scores(
            normalize_min_max(self.field, nodes),
            normalize_min_max(self.prior, nodes),
            HYBRID_WEIGHT,
        )

    @cached_property
    def _in_degrees(self) -> np.ndarray:
        return self.graph.in_degrees.astype(float)

    def _anneal_all_rows(
        self, initialize_rows: Callable[[MaskedRows, range], np.ndarray]
    ) -> np.ndarray:
        parts = [
            (self.masked_rows[nodes], nodes) for nodes in self.split_into_blocks(self.graph.size)
        ]
        return np.vstack(
            [
                anneal_rows(rows, initialize_rows(rows, nodes), self.options).scores
                for rows, nodes in parts
            ]
        )

    def _compute_arm_hits(
        self, arm: str, tasks: np.ndarray, jitter: np.ndarray, random_scores: np.ndarray
    ) -> np.ndarray:
        if arm == "random":
            if self.rules.exact_chance:
                return np.full(len(tasks), self.chance)
            return self.compute_hits_from_scores(random_scores, tasks)
        if arm == "degree":
            scores = self._in_degrees + jitter
            scores[np.arange(len(tasks)), tasks[:, 1]] -= 1
            return self.compute_hits_from_scores(scores, tasks)
        scores = getattr(self, arm)[tasks[:, 0]]
        needs_jitter = arm in ("shared_parents", "rule", *PRIOR_ARMS)
        return self.compute_hits_from_scores(scores + jitter if needs_jitter else scores, tasks)


def build_prior_matrix(prior: Prior, node_count: int) -> np.ndarray:
    matrix = np.zeros((node_count, node_count))
    for parent, child, confidence in prior:
        matrix[parent, child] = confidence
    return matrix


def normalize_min_max(scores: np.ndarray, parents: np.ndarray) -> np.ndarray:
    """Scale each row of `scores` to [0, 1] over its candidates, or to 0 if they all tie.

    Args:
        scores: Shape (tasks, nodes).
        parents: Each task's masked node, which is not a candidate. Shape (tasks,).
    """
    rows = np.arange(len(parents))
    scores = scores.copy()
    scores[rows, parents] = scores[rows, parents - 1]  # Exclude the parent from the range.
    scores -= (lowest := scores.min(axis=1, keepdims=True))
    span = scores.max(axis=1, keepdims=True)
    return scores / np.where(span > compute_tie_margin(span, lowest), span, np.inf)


def fuse_scores(field: np.ndarray, prior: np.ndarray, weight: float) -> np.ndarray:
    return (1 - weight) * field + weight * prior
