"""An empirical model: a joint distribution for each context of a scenario.

Here a *context* is a set of observables (random variables) that are measured together, not a
prompt. A *scenario* lists the contexts and the outcomes of each observable.
"""

from numbers import Real
from typing import Any

import numpy as np

from mapsim.errors import MapsimError, require

from .rounding import (
    compute_sum_tolerance,
    estimate_rounding_error,
    is_integer_array,
    is_percentage_table,
)
from .scenario import Contexts, Outcomes, Scenario, is_list, make_scenario

SUM_TOLERANCE = 1e-5
"""A row whose sum is within this of 1, as a float32 row's is, is renormalized silently."""
NEGATIVE_TOLERANCE = 1e-12
"""A probability computed as 1 − p − q can be this far below zero, and is clipped to zero."""
MAX_RESPONDENTS = 10**15


class EmpiricalModel:
    """A validated scenario and its probabilities, with their sample sizes and rounding error.

    Args:
        contexts: Lists of the observables that are measured together.
        table: A row for each context, with the count, probability or percentage of each joint
            outcome. The context's last observable varies fastest: 00, 01, 10, 11. A row may be a
            block with an axis for each observable, and the rows may come as one flat list.
        outcomes: A count or a list of outcomes for all observables, or a mapping that gives each
            its own. Two by default.
        respondents: For a table of proportions, the sample size of each context or of all.
        exact: Take the probabilities as exact, however few decimals they have.

    Attributes:
        respondents: (contexts,), or None if the table does not come from a sample.
        error: The maximum rounding error of each entry of `vector`. Zeros if it is exact.
        notes: Warnings about how the input was interpreted.
    """

    def __init__(
        self,
        contexts: Contexts,
        table: Any,
        outcomes: Outcomes = None,
        respondents: Any = None,
        exact: bool = False,
    ) -> None:
        self.scenario = scenario = make_scenario(contexts, outcomes)
        self.notes: list[str] = []
        self.respondents = (
            None if respondents is None else _parse_respondents(scenario, respondents)
        )
        rows = _parse_table(scenario, table)
        if self._is_count_table(rows):
            self.respondents = _parse_respondents(scenario, [row.sum() for row in rows])
            rows, exact = [row / row.sum() for row in rows], True
        elif is_percentage_table(rows):
            rows = [row / 100 for row in rows]
        self.table = tuple(
            normalize_rows(scenario, index, row[None], compute_sum_tolerance(row))[0]
            for index, row in enumerate(rows)
        )
        if (sum_error := max(abs(row.sum() - 1) for row in rows)) > SUM_TOLERANCE:
            self.notes.append(
                f"Rounded row sums differ from 1 by up to {sum_error:.2g}, and are rescaled."
            )
        error = 0.0 if exact else estimate_rounding_error(rows)
        self.error = (
            error + np.abs(np.concatenate(rows) - self.vector) if error else 0 * self.vector
        )
        if error and self.respondents is not None:
            self._restore_counts(rows, self.respondents, error)

    @property
    def vector(self) -> np.ndarray:
        """The concatenated rows of `table`, with shape (entries,)."""
        return np.concatenate(self.table)

    def __repr__(self) -> str:
        rows = [row.tolist() for row in self.table]
        sample_sizes = None if self.respondents is None else self.respondents.tolist()
        contexts, outcome_counts = self.scenario.contexts, self.scenario.outcome_counts
        # The digest `inputs.models` in results.json is computed from this text.
        return f"EmpiricalModel({contexts}, {rows}, {outcome_counts}, {sample_sizes})"

    def _is_count_table(self, rows: list[np.ndarray]) -> bool:
        numbers, sums = np.concatenate(rows), np.array([row.sum() for row in rows])
        if not is_integer_array(numbers) or numbers.min() < 0 or sums.max() <= 1:
            return False
        if self.respondents is not None:
            return bool((sums == self.respondents).all())
        if is_percentage_table(rows):
            self.notes.append("Read as counts. If they are percentages, give 'respondents'.")
        return True

    def _restore_counts(
        self, rows: list[np.ndarray], sample_sizes: np.ndarray, error: float
    ) -> None:
        """Replace rounded proportions by exact ones, if only one count rounds to each."""
        counts = [np.round(row * size) for row, size in zip(rows, sample_sizes, strict=True)]
        if (
            sample_sizes.max() * error <= 0.5
            and [row.sum() for row in counts] == sample_sizes.tolist()
        ):
            self.table = tuple(row / row.sum() for row in counts)
            self.error = 0 * self.error


def normalize_rows(
    scenario: Scenario, index: int, rows: np.ndarray, tolerance: float = 0.0
) -> np.ndarray:
    """Validate the distributions of one context, and rescale them to sum to 1.

    Args:
        scenario: The scenario.
        index: The index of the context.
        rows: Probabilities of shape (models, joint outcomes).
        tolerance: The allowed deviation of a row's sum from 1, if above `SUM_TOLERANCE`.
    """
    require(
        rows.shape[1] == scenario.joint_outcome_counts[index],
        f"{scenario.describe_context(index)} has {scenario.joint_outcome_counts[index]} joint "
        f"outcomes, but its row has {rows.shape[1]} numbers. Observables have two outcomes unless "
        "'outcomes' says otherwise.",
    )
    sums = rows.sum(axis=1)
    is_valid = (rows >= -NEGATIVE_TOLERANCE).all(axis=1) & (
        np.abs(sums - 1) <= max(tolerance, SUM_TOLERANCE)
    )
    if not is_valid.all():
        invalid_index = int(is_valid.argmin())
        prefix = f"tables[{invalid_index}], " if len(rows) > 1 else ""
        minimum = rows[invalid_index].min()
        problem = f"sums to {sums[invalid_index]:.7g}, expected 1 up to rounding"
        if not minimum >= -NEGATIVE_TOLERANCE:
            problem = f"contains {minimum:.7g}, expected non-negative numbers"
        raise MapsimError(
            f"{prefix}{scenario.describe_context(index)} is not a distribution: its row {problem}."
        )
    rows = np.maximum(rows, 0)
    return rows / rows.sum(axis=1, keepdims=True)


def _parse_table(scenario: Scenario, table: Any) -> list[np.ndarray]:
    require(is_list(table), f"table must be a list with one row per context, got {table!r:.60}.")
    table = np.asarray(table) if hasattr(table, "ndim") else table
    if len(table) == sum(scenario.joint_outcome_counts) and not any(map(is_list, table)):
        table = np.split(np.array(table, object), np.cumsum(scenario.joint_outcome_counts)[:-1])
    require(
        len(table) == len(scenario.contexts),
        f"table has {len(table)} rows, expected {len(scenario.contexts)} (one per context).",
    )
    return [_parse_row(scenario, index, row) for index, row in enumerate(table)]


def _parse_row(scenario: Scenario, index: int, row: Any) -> np.ndarray:
    location, shape = scenario.describe_context(index), scenario.shapes[index]
    require(is_list(row), f"{location}: its row must be a list of numbers, got {row!r:.60}.")
    block = np.array(row, object)
    require(
        block.ndim == 1 or block.shape == shape,
        f"{location}: its block has shape {block.shape}, expected {shape}.",
    )
    for value in block.ravel():
        if isinstance(value, bool) or not isinstance(value, Real):
            raise MapsimError(f"{location}: {value!r:.60} in its row is not a number.")
    try:
        return block.astype(float).ravel()
    except OverflowError as error:
        raise MapsimError(f"{location} has a number that overflows float64.") from error


def _parse_respondents(scenario: Scenario, respondents: Any) -> np.ndarray:
    context_count = len(scenario.contexts)
    sample_sizes = list(respondents) if is_list(respondents) else [respondents] * context_count
    require(
        len(sample_sizes) == context_count,
        f"'respondents' has {len(sample_sizes)} entries, expected {context_count} (one per "
        "context).",
    )
    for index, size in enumerate(sample_sizes):
        require(
            isinstance(size, Real)
            and 1 <= float(size) <= MAX_RESPONDENTS
            and size == int(float(size)),
            f"{scenario.describe_context(index)}: 'respondents' must be a positive integer, "
            f"got {size}.",
        )
    return np.array(sample_sizes, np.int64)
