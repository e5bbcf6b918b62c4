"""The analyzed cells as a table for figures, and the masks that exclude stylized contexts."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mapsim.leakage.battery.columns import ResolvedColumns
from mapsim.leakage.battery.inference import CorrelationEstimator
from mapsim.leakage.battery.results import Grid
from mapsim.stats.correlation import compute_partial_residuals, get_non_nan_mask
from mapsim.stats.regression import compute_interaction_residuals


def build_panel_masks(grid: Grid, stylized: Sequence[str]) -> dict[str, np.ndarray]:
    """Return, for each exclusion panel, a (sources, targets) mask of the cells that it retains."""
    is_unstylized_source, is_unstylized_target = np.meshgrid(
        [name not in stylized for name in grid.sources],
        [name not in stylized for name in grid.targets],
        indexing="ij",
    )
    return {
        "no_stylized_source": is_unstylized_source,
        "no_stylized_context": is_unstylized_source & is_unstylized_target,
    }


def build_cell_frame(
    estimator: CorrelationEstimator, columns: ResolvedColumns, stylized: Sequence[str]
) -> pd.DataFrame:
    """Return one row per analyzed cell, with the columns listed under `BatteryResult.cells`."""
    grid = estimator.grid
    x, y = estimator.mask_unshared_cells(
        grid.matrices[columns.predictor], grid.matrices[columns.outcome]
    )
    x_residuals, y_residuals, all_nan = np.full((3, *x.shape), np.nan)
    if columns.covariates is not None:
        covariates = [grid.matrices[name] for name in columns.covariates]
        mask = get_non_nan_mask(x, *covariates)
        weights = np.ones((1, mask.sum()))
        (x_residuals[mask],), (y_residuals[mask],) = compute_partial_residuals(
            x[mask], y[mask], weights, estimator.statistic, [matrix[mask] for matrix in covariates]
        )
    sources, targets = np.meshgrid(grid.sources, grid.targets, indexing="ij")
    matrices = {
        "source": sources,
        "target": targets,
        "predictor": x,
        "outcome": y,
        "stylized": ~build_panel_masks(grid, stylized)["no_stylized_context"],
        "cosine": grid.matrices[columns.cosine] if columns.cosine else all_nan,
        "predictor_residual": x_residuals,
        "outcome_residual": y_residuals,
        "predictor_interaction": compute_interaction_residuals(x),
        "outcome_interaction": compute_interaction_residuals(y),
    }
    return pd.DataFrame({name: matrix[~np.isnan(x)] for name, matrix in matrices.items()})
