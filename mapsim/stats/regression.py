"""Least squares on the cells of a matrix: residuals, and row and column effects."""

import numpy as np

from mapsim.stats.correlation import CONSTANT_TOLERANCE, RESIDUAL_TOLERANCE
from mapsim.stats.ranks import merge_ties

# Eigenvalues of the equilibrated Gram matrix below this fraction of the largest count as 0.
RANK_TOLERANCE = 1e-13


def solve_minimum_norm(gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Return the solution of `lstsq(X, y)`, from the normal equations.

    Columns are scaled to unit norm first, so that their units do not affect the numerical rank.

    Args:
        gram: (feature_count, feature_count) XᵀX.
        moments: (feature_count,) Xᵀy.
    """
    column_norms = np.sqrt(np.diag(gram))
    column_norms[column_norms == 0] = 1
    eigenvalues, eigenvectors = np.linalg.eigh(gram / np.outer(column_norms, column_norms))
    # Unscaling would amplify the rounding error in a column with a very small norm.
    eigenvectors = np.where(
        np.abs(eigenvectors) > RANK_TOLERANCE, eigenvectors / column_norms[:, None], 0
    )
    is_nonzero = eigenvalues > RANK_TOLERANCE * eigenvalues[-1]
    solution = eigenvectors[:, is_nonzero] @ (
        moments @ eigenvectors[:, is_nonzero] / eigenvalues[is_nonzero]
    )
    null_space = np.linalg.qr(eigenvectors[:, ~is_nonzero]).Q
    return solution - null_space @ (solution @ null_space)


def encode_one_hot(labels: np.ndarray) -> np.ndarray:
    """Return the one-hot encoding of `labels`, of shape (cell_count, distinct_label_count)."""
    return (labels[:, None] == np.unique(labels)).astype(float)


def build_two_way_design(mask: np.ndarray) -> np.ndarray:
    """Return one-hot row and column features for each true cell of a 2-D mask."""
    return np.hstack([encode_one_hot(labels) for labels in np.nonzero(mask)])


def standardize(values: np.ndarray) -> np.ndarray:
    """Return the z-scores of a vector (ddof=0), or zeros if it is constant."""
    centered = _center(values)
    return centered / centered.std() if centered.any() else centered


def standardize_rows(matrix: np.ndarray) -> np.ndarray:
    """Return z-scores within each row. NaN is kept, and a constant row becomes NaN."""
    result = np.full(matrix.shape, np.nan)
    for row, scores in zip(matrix, result, strict=True):
        mask = ~np.isnan(row)
        if mask.any() and (z := standardize(row[mask])).any():
            scores[mask] = z
    mask = ~np.isnan(result)
    result[mask] = merge_ties(result[mask])
    return result


def regress_out(values: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return least-squares residuals, which are exact zeros if the fit is perfect.

    Args:
        values: (cell_count,)
        design: (cell_count, feature_count) Its column space must contain the constant vector.
    """
    centered = _center(values)
    residuals = centered - design @ solve_minimum_norm(design.T @ design, centered @ design)
    if np.linalg.norm(residuals) <= RESIDUAL_TOLERANCE * np.linalg.norm(centered):
        return np.zeros_like(residuals)
    return merge_ties(residuals)


def compute_interaction_residuals(matrix: np.ndarray) -> np.ndarray:
    """Return a matrix minus its least-squares row and column effects. NaN is kept."""
    mask = ~np.isnan(matrix)
    result = matrix.copy()
    if mask.any():
        result[mask] = regress_out(matrix[mask], build_two_way_design(mask))
    return result


def _center(values: np.ndarray) -> np.ndarray:
    centered = values - values.mean()
    is_constant = np.linalg.norm(centered) <= CONSTANT_TOLERANCE * np.linalg.norm(values)
    return np.zeros_like(centered) if is_constant else centered
