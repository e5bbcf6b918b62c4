"""Statistics that source effects cannot inflate: within-source correlation and interaction.

`x` (the predictor) and `y` (the outcome) have shape (sources, targets).
"""

import numpy as np

from mapsim.leakage.battery.inference import CorrelationEstimator, compute_nanmean
from mapsim.leakage.battery.results import Estimate, Interaction, WithinSource
from mapsim.stats.bootstrap import compute_percentile_ci
from mapsim.stats.ranks import compute_rank_bounds
from mapsim.stats.regression import compute_interaction_residuals, standardize_rows

TOP_K = 3


def analyze_within_source(
    estimator: CorrelationEstimator, x: np.ndarray, y: np.ndarray, sign: int
) -> WithinSource:
    """Return each source's correlation, and the overlap of the top-k targets of x and y."""
    mean, draws = estimator.bootstrap_within_source(x, y)
    rhos = dict(zip(estimator.grid.sources, estimator.correlate_by_source(x, y), strict=True))
    top_k_overlaps, chance_overlaps = {}, []
    for source, x_row, y_row in zip(
        estimator.grid.sources, *estimator.mask_unshared_cells(x, y), strict=True
    ):
        mask = ~np.isnan(y_row)
        top_k_overlaps[source] = np.nan
        if mask.sum() > TOP_K:
            top_k_overlaps[source] = float(
                _compute_top_k_probabilities(sign * x_row[mask])
                @ _compute_top_k_probabilities(y_row[mask])
            )
            chance_overlaps.append(TOP_K**2 / mask.sum())
    defined = {source: rho for source, rho in rhos.items() if not np.isnan(rho)}
    worst_source = min(defined, key=lambda source: round(sign * defined[source], 12), default=None)
    return WithinSource(
        rho=mean,
        ci=compute_percentile_ci(draws),
        dropped_draws=int(np.isnan(draws).sum()),
        worst=np.nan if worst_source is None else rhos[worst_source],
        worst_source=worst_source,
        by_source=rhos,
        top_found=compute_nanmean(list(top_k_overlaps.values())),
        top_chance=compute_nanmean(chance_overlaps),
        top_by_source=top_k_overlaps,
    )


def analyze_interaction(
    estimator: CorrelationEstimator, x: np.ndarray, y: np.ndarray, sign: int
) -> Interaction:
    """Correlate the residuals of x and y after regressing out source and target effects.

    The residuals are fitted once; the bootstrap and the permutation test treat them as data.
    """
    x, y = map(compute_interaction_residuals, estimator.mask_unshared_cells(x, y))
    return Interaction(
        **vars(estimator.estimate(x, y)), null=estimator.compute_relabeling_null(x, y, sign)
    )


def estimate_standardized(
    estimator: CorrelationEstimator, x: np.ndarray, y: np.ndarray
) -> Estimate:
    """Return the correlation with the outcome z-scored within each non-constant source."""
    x, y = estimator.mask_unshared_cells(x, y)
    return estimator.estimate(x, standardize_rows(y))


def _compute_top_k_probabilities(values: np.ndarray) -> np.ndarray:
    """Return each value's probability of being in the top k, with ties broken at random."""
    (above,), (through,) = compute_rank_bounds(-values, np.ones((1, len(values))))
    return np.clip((TOP_K - above) / (through - above), 0, 1)
