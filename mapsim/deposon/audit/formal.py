"""P1 to P3: search for counterexamples to the formal claims, on every node of small graphs."""

from collections.abc import Sequence
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from mapsim.deposon.audit.best_response import compute_best_response
from mapsim.deposon.audit.evidence import Evidence
from mapsim.deposon.audit.residual import compute_gradient_residual, is_forest
from mapsim.deposon.field.annealing import take_ascent_step
from mapsim.deposon.field.graph import Edge, Graph
from mapsim.deposon.field.potential import (
    compute_row_dots,
    concatenate_tasks,
    mask_each_row,
    mask_rows,
)
from mapsim.deposon.field.settings import FieldOptions

STEP_COUNT = 20
TEMPERATURES = np.linspace(0, 4, 81)
STEP_SIZES = (1, 0.1, 0.01, 0.001, 0.0001)
DISSIPATIONS = (0, 0.1, 1)

_InitialState = tuple[np.ndarray, Edge, int]  # weights, endpoints, index of the uniform row


class FormalTests:
    """The first `STEP_COUNT` annealing steps of every node's row, from the uniform initialization.

    A state is one task before one step. The row arrays have shape (states, nodes).
    """

    def __init__(self, graphs: Sequence[Graph], options: FieldOptions) -> None:
        self.graphs, self.options = graphs, options
        tasks = concatenate_tasks([mask_each_row(graph, options) for graph in self.graphs])
        trajectory = [tasks.make_uniform_rows()]
        for _ in range(STEP_COUNT):
            _, gradient = tasks.evaluate(trajectory[-1])
            trajectory.append(take_ascent_step(trajectory[-1], gradient, options.step_size))
        self.states = tasks[np.tile(np.arange(len(trajectory[0])), STEP_COUNT)]
        self.rows_before = np.concatenate(trajectory[:-1])
        self.rows_after = np.concatenate(trajectory[1:])
        self.potential, self.gradient = self.states.evaluate(self.rows_before)
        self.best_responses = compute_best_response(self.states, self.rows_before)

    def measure_best_response_distance(self) -> Evidence:
        """P1a: measure the largest elementwise distance between a step and the best response."""
        distance = np.abs(self.rows_after - self.best_responses).max()
        rows = []
        for step_size in STEP_SIZES:
            updates = (
                take_ascent_step(self.rows_before, self.gradient, step_size) - self.rows_before
            )
            cosine_distances = 1 - compute_row_cosines(
                updates, self.best_responses - self.rows_before
            )
            rows.append((step_size, cosine_distances.mean(), cosine_distances.max()))
        task_count = len(self.rows_before) // STEP_COUNT
        return Evidence(
            f"Largest difference {distance:.4f}, "
            f"over {task_count} tasks on {len(self.graphs)} graphs",
            {"distance": distance},
            {"graphs": len(self.graphs), "tasks": task_count},
            pd.DataFrame(rows, columns=["step_size", "mean_deviation", "largest_deviation"]),
        )

    def measure_step_improvement(self) -> Evidence:
        """P1b: measure each step's cosine with the direction to the best response, and its ΔΦ."""
        cosines = compute_row_cosines(
            self.rows_after - self.rows_before, self.best_responses - self.rows_before
        )
        gains = self.states.evaluate(self.rows_after)[0] - self.potential
        counterexample_count = int(((cosines < 0) | (gains < -1e-9)).sum())
        return Evidence(
            f"Least cosine {cosines.min():.3f}, least ΔΦ {gains.min():.6f}; "
            f"{counterexample_count} of {len(gains):,} steps are counterexamples",
            {"cosine": cosines.min(), "gain": gains.min()},
            {"counterexamples": counterexample_count},
        )

    def measure_entropic_alignment(self, shared_temperature: bool) -> Evidence:
        """P1c: compare steps with entropy-regularized ascent, at one τ or the best per state."""
        cosines = self._entropic_cosines
        worst_cosine = (
            cosines.min(axis=1).max() if shared_temperature else cosines.max(axis=0).min()
        )
        return Evidence(f"Cosine {worst_cosine:.3f} in the worst state", {"cosine": worst_cosine})

    def measure_forest_residuals(self) -> Evidence:
        """P2: measure the largest gradient residual on forests."""
        residuals = self._residuals[self._is_forest]
        summary = f"Largest residual {residuals.max():.1g}, on {len(residuals)} forests"
        return Evidence(summary, {"residual": residuals.max()})

    def measure_cyclic_residuals(self) -> Evidence:
        """P2: measure the fraction of gradient residuals above 0.3 on graphs with cycles."""
        residuals = self._residuals[~self._is_forest]
        median, fraction = np.median(residuals), (residuals > 0.3).mean()
        summary = f"Median residual {median:.3f}; {fraction:.1%} of {len(residuals)} exceed 0.3"
        return Evidence(summary, {"share": fraction}, {"median": median})

    def measure_residual_change(self) -> Evidence:
        """P3: measure the largest change of the gradient residual from dissipation 0 to 0.1."""
        undamped, damped = (
            _compute_residuals(self._convergent_states, dissipation)
            for dissipation in DISSIPATIONS[:2]
        )
        change = np.abs(damped - undamped).max()
        skipped_count = len(self._initial_states) - len(self._convergent_states)
        summary = (
            f"Largest change {change:.4f}; {skipped_count} tasks diverge "
            f"at g_a = 0, and are skipped"
        )
        return Evidence(summary, {"change": change}, {"skipped": skipped_count})

    def measure_best_response_shift(self) -> Evidence:
        """P3: measure the largest change of a best response between any two `DISSIPATIONS`."""
        responses, smoothing = [], self.options.smoothing
        for dissipation in DISSIPATIONS:
            tasks = concatenate_tasks(
                [
                    mask_rows(weights, endpoints, [node], dissipation, smoothing)
                    for weights, endpoints, node in self._convergent_states
                ]
            )
            responses.append(compute_best_response(tasks, tasks.make_uniform_rows()))
        distance = max(np.abs(first - second).max() for first, second in combinations(responses, 2))
        return Evidence(f"Largest move {distance:.4f}", {"distance": distance})

    @cached_property
    def _entropic_cosines(self) -> np.ndarray:
        """Cosine of each step with the entropy-regularized replicator's: (temperatures, states)."""
        rows, cosines = self.rows_before, []
        entropy = np.log(np.where(rows > 0, rows, 1)) + 1
        for temperature in TEMPERATURES:
            update = rows * (self.gradient - temperature * entropy)
            cosines.append(
                compute_row_cosines(
                    self.rows_after - rows, update - rows * update.sum(axis=1, keepdims=True)
                )
            )
        return np.array(cosines)

    @cached_property
    def _initial_states(self) -> list[_InitialState]:
        states = []
        for graph in self.graphs:
            for node, row in enumerate(mask_each_row(graph, self.options).make_uniform_rows()):
                weights = graph.compute_weights()
                weights[node] = row
                states.append((weights, graph.endpoints, node))
        return states

    @cached_property
    def _convergent_states(self) -> list[_InitialState]:
        """The states with spectral radius below 1, whose walk sums converge without dissipation.

        Solver errors are no substitute for this check: they miss some divergent states.
        """
        return [
            state
            for state in self._initial_states
            if np.abs(np.linalg.eigvals(state[0])).max() < 1 - 1e-9
        ]

    @cached_property
    def _residuals(self) -> np.ndarray:
        return _compute_residuals(self._initial_states, self.options.dissipation)

    @cached_property
    def _is_forest(self) -> np.ndarray:
        return np.array([is_forest(weights) for weights, _, _ in self._initial_states])


def compute_row_cosines(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the cosine similarity of corresponding rows, or 1 where either row is zero."""
    norms = np.sqrt([compute_row_dots(left, left), compute_row_dots(right, right)])
    is_nonzero = norms.min(axis=0) >= 1e-14
    return np.divide(
        compute_row_dots(left, right), norms.prod(axis=0), np.ones(len(left)), where=is_nonzero
    )


def _compute_residuals(states: list[_InitialState], dissipation: float) -> np.ndarray:
    return np.array(
        [
            compute_gradient_residual(weights, endpoints, dissipation) or 0.0
            for weights, endpoints, _ in states
        ]
    )
