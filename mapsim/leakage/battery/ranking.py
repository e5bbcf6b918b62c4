"""Rank predictors on the same cells and bootstrap draws, so that their differences are paired."""

from collections.abc import Mapping

import numpy as np

from mapsim.leakage.battery.columns import ResolvedColumns
from mapsim.leakage.battery.inference import ROUNDING, CorrelationEstimator
from mapsim.leakage.battery.results import RankedCorrelation, RankedPredictor, Ranking
from mapsim.stats.bootstrap import compute_percentile_ci
from mapsim.stats.correlation import get_non_nan_mask
from mapsim.stats.regression import compute_interaction_residuals


def rank_predictors(
    estimator: CorrelationEstimator, columns: ResolvedColumns, tested_name: str
) -> Ranking | None:
    """Rank the predictor under test with those in `columns.compare`, or return None without any."""
    names_by_column = {columns.predictor: tested_name}
    for name, column in columns.compare.items():
        names_by_column.setdefault(column, name)
    if len(names_by_column) == 1:
        return None

    matrices = estimator.grid.matrices
    outcome = estimator.mask_self_cells(matrices[columns.outcome])
    # An all-NaN column would leave no shared cells for the others.
    nonempty = [
        matrices[column]
        for column in names_by_column
        if get_non_nan_mask(matrices[column], outcome).any()
    ]
    y, *_ = estimator.mask_unshared_cells(outcome, *nonempty)
    # The weighted τ is not an odd function, so negate the values and not the correlation.
    signed_predictors = {
        column: np.where(np.isnan(y), np.nan, columns.get_sign(column) * matrices[column])
        for column in names_by_column
    }
    y_residuals = compute_interaction_residuals(y)

    raw, within, interaction = (
        _rank_correlations(
            {column: bootstrap(x) for column, x in signed_predictors.items()}, columns.predictor
        )
        for bootstrap in (
            lambda x: estimator.bootstrap(x, y),
            lambda x: estimator.bootstrap_within_source(x, y),
            lambda x: estimator.bootstrap(compute_interaction_residuals(x), y_residuals),
        )
    )
    order = sorted(
        names_by_column,
        key=lambda column: (within[column].rank or np.inf, raw[column].rank or np.inf),
    )
    return Ranking(
        n=int(get_non_nan_mask(y).sum()),
        predictors={
            names_by_column[column]: RankedPredictor(
                column, columns.get_sign(column), raw[column], within[column], interaction[column]
            )
            for column in order
        },
    )


def _rank_correlations(
    bootstraps: Mapping[str, tuple[float, np.ndarray]], tested_column: str
) -> dict[str, RankedCorrelation]:
    """Rank the columns, given each one's correlation and its bootstrap draws."""
    rhos = np.array([rho for rho, _ in bootstraps.values()])
    tested_rho, tested_draws = bootstraps[tested_column]
    return {
        column: RankedCorrelation(
            rank=None if np.isnan(rho) else 1 + int((rhos > rho + ROUNDING).sum()),
            rho=rho,
            ci=compute_percentile_ci(draws),
            difference=rho - tested_rho,
            difference_ci=compute_percentile_ci(draws - tested_draws),
        )
        for column, (rho, draws) in bootstraps.items()
    }
