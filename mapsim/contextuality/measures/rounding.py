"""Classify a table as counts, rounded proportions or exact probabilities, and bound its error."""

from collections.abc import Sequence

import numpy as np

MAX_DECIMALS = 6
"""A number with more decimals is treated as exact."""
MAX_SUM_TOLERANCE = 0.05
"""The largest deviation of a row's sum from 1 that is attributed to rounding."""
FLOAT_TOLERANCE = 1e-11


def is_integer_array(numbers: np.ndarray) -> bool:
    return bool((np.isfinite(numbers) & (numbers == np.round(numbers))).all())


def is_percentage_table(rows: Sequence[np.ndarray]) -> bool:
    return all(abs(row.sum() / 100 - 1) <= MAX_SUM_TOLERANCE for row in rows)


def compute_sum_tolerance(row: np.ndarray) -> float:
    """Return the largest deviation of the row's sum from 1 that rounding can explain."""
    return min(float(_compute_half_units(row[row != 0]).sum()) + FLOAT_TOLERANCE, MAX_SUM_TOLERANCE)


def estimate_rounding_error(rows: Sequence[np.ndarray]) -> float:
    """Return the maximum absolute rounding error of a probability, or 0 for an exact table.

    A table is exact if its rows sum to 1 and its entries are multiples of 1/20 or 1/64.
    """
    numbers = np.concatenate(rows)
    unnormalized_rows = [row for row in rows if abs(row.sum() - 1) > FLOAT_TOLERANCE]
    if not unnormalized_rows and (_is_on_grid(numbers, 20) | _is_on_grid(numbers, 64)).all():
        return 0.0
    # Next to 0.3333, 0.25 means 0.2500, unless its row's sum shows coarser rounding.
    min_errors = [_compute_half_units(row).min() for row in [numbers, *unnormalized_rows]]
    return float(
        max(*min_errors, *(abs(row.sum() - 1) / len(row) for row in unnormalized_rows), 0.0)
    )


def _is_on_grid(numbers: np.ndarray, denominator: int) -> np.ndarray:
    return np.isclose(
        numbers, np.round(numbers * denominator) / denominator, rtol=0, atol=FLOAT_TOLERANCE
    )


def _compute_half_units(numbers: np.ndarray) -> np.ndarray:
    """Return half a unit in each number's last decimal place, assuming at least two decimals."""
    half_units = np.zeros(len(numbers))
    for decimals in range(MAX_DECIMALS, 1, -1):
        half_units[_is_on_grid(numbers, 10**decimals)] = 0.5 / 10**decimals
    return half_units
