"""Leave-one-group-out cross-validation of least squares."""

import numpy as np

from mapsim.stats.regression import solve_minimum_norm, standardize


def predict_leave_one_group_out(
    design: np.ndarray, y: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    """Predict each group from the minimum-norm least-squares fit to the other groups.

    Args:
        design: The design matrix, of shape (row_count, feature_count).
        y: The targets, of shape (row_count,).
        groups: Each row's group label, of shape (row_count,).

    Returns:
        An array of shape (row_count,).
    """
    # A fold's normal equations are those of all rows minus those of the held-out rows.
    gram, moments = design.T @ design, y @ design
    nonzero_counts = np.count_nonzero(design, axis=0)
    predictions = np.empty_like(y)
    for group in np.unique(groups):
        is_held_out = groups == group
        held_out_rows = design[is_held_out]
        # Mask columns that are nonzero only in this group, where subtraction leaves rounding error.
        is_in_training = nonzero_counts > np.count_nonzero(held_out_rows, axis=0)
        coefficients = solve_minimum_norm(
            (gram - held_out_rows.T @ held_out_rows) * np.outer(is_in_training, is_in_training),
            (moments - y[is_held_out] @ held_out_rows) * is_in_training,
        )
        predictions[is_held_out] = held_out_rows @ coefficients
    return predictions


def compute_r_squared(y: np.ndarray, predictions: np.ndarray) -> float:
    """Return the coefficient of determination R², or NaN if `y` is constant."""
    if y.size == 0 or not standardize(y).any():
        return np.nan
    return float(1 - np.mean((y - predictions) ** 2) / y.var())
