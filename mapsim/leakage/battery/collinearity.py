"""The collinearity gate: further tests for a predictor that correlates with the cosine."""

import numpy as np

from mapsim.leakage.battery.inference import CorrelationEstimator
from mapsim.leakage.battery.results import Collinearity
from mapsim.stats.correlation import correlate
from mapsim.stats.regression import regress_out, standardize

PEARSON_THRESHOLD = 0.6


def analyze_collinearity(
    estimator: CorrelationEstimator, x: np.ndarray, y: np.ndarray, cosine: np.ndarray, sign: int
) -> Collinearity:
    """Control for the cosine in two more ways, if its Pearson r with x exceeds the threshold.

    The partial correlation removes only a linear trend in ranks. Terciles assume no functional
    form, and the quadratic regression allows curvature.

    Args:
        x: The predictor, of shape (sources, targets). `y` (the outcome) and `cosine` have that
            shape too.
        sign: -1 if the predictor is a distance, and otherwise 1.
    """
    x, y, cosine = (
        matrix[~np.isnan(matrix)] for matrix in estimator.mask_unshared_cells(x, y, cosine)
    )
    pearson = correlate(x, cosine, "pearson")
    if not sign * pearson > PEARSON_THRESHOLD:
        return Collinearity(pearson, triggered=False, terciles=None, residual_rho=None)

    # The boundaries are order statistics, so rounding cannot move a value across one. A value on a
    # boundary belongs to the upper tercile.
    boundaries = np.sort(cosine)[[-(-k * (len(cosine) - 1) // 3) for k in (1, 2)]]
    tercile = np.digitize(cosine, boundaries)
    quadratic = np.vander(standardize(cosine), 3)
    return Collinearity(
        pearson,
        triggered=True,
        terciles=tuple(
            correlate(x[tercile == k], y[tercile == k], estimator.statistic) for k in range(3)
        ),
        residual_rho=correlate(
            regress_out(x, quadratic), regress_out(y, quadratic), estimator.statistic
        ),
    )
