"""Correlations and polynomial fits between a word feature and an instance's SF or Δ."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from mapsim.contextuality.resampling import Estimate, PairBootstrap
from mapsim.stats.binned import (
    assign_quantile_bins,
    compute_binned_kendall,
    compute_binned_spearman,
)

BIN_COUNT, BOOTSTRAP_BIN_COUNT, MAX_DEGREE = 1024, 64, 3


def compute_associations(
    features: Mapping[str, np.ndarray], target: np.ndarray, bootstrap: PairBootstrap
) -> Iterator[tuple[str, str, Estimate]]:
    """Yield (feature name, statistic name, estimate over all instances).

    Args:
        features: Each has shape (pairs, 1), or (pairs, sets) if it varies with the adjective set.
        target: SF or Δ, with shape (pairs, sets, permutations).
        bootstrap: The resamples of the pairs.
    """
    target_bins = assign_quantile_bins(target, BIN_COUNT)
    means = target.mean(axis=2, dtype=float)
    mean_squares = np.einsum("pso,pso->p", target, target, dtype=float) / target[0].size
    for name, feature in features.items():
        correlations = _compute_rank_correlations(
            assign_quantile_bins(feature, BIN_COUNT), target_bins, bootstrap
        )
        group_means = means if feature.shape[1] > 1 else means.mean(axis=1, keepdims=True)
        fits = _fit_polynomials(feature, group_means, mean_squares, bootstrap)
        for statistic, value in (correlations | fits).items():
            yield name, statistic, value


def _compute_rank_correlations(
    feature_bins: np.ndarray, target_bins: np.ndarray, bootstrap: PairBootstrap
) -> dict[str, Estimate]:
    """Estimate Kendall's τ and Spearman's ρ from a contingency table of quantile bins.

    The resamples use coarser tables, so they supply only the deviations from the point estimate.
    """
    fine_table, coarse_tables, step = np.zeros(BIN_COUNT**2), [], BIN_COUNT // BOOTSTRAP_BIN_COUNT
    for start, stop in pairwise(bootstrap.group_offsets):
        row_bins = feature_bins[start:stop, :, None].astype(np.intp)
        column_bins = target_bins[start:stop]
        np.add.at(fine_table, (row_bins * BIN_COUNT + column_bins).ravel(), 1.0)
        cells = row_bins // step * BOOTSTRAP_BIN_COUNT + column_bins // step
        coarse_tables.append(np.bincount(cells.ravel(), minlength=BOOTSTRAP_BIN_COUNT**2))
    tables = bootstrap.sum_resamples(
        np.reshape(coarse_tables, (-1, BOOTSTRAP_BIN_COUNT, BOOTSTRAP_BIN_COUNT))
    )
    estimates = {}
    for name, statistic in {
        "kendall": compute_binned_kendall,
        "spearman": compute_binned_spearman,
    }.items():
        value, draws = float(statistic(fine_table.reshape(BIN_COUNT, BIN_COUNT))), statistic(tables)
        estimates[name] = bootstrap.make_estimate(value, value + draws[1:] - draws[0])
    return estimates


def _fit_polynomials(
    x: np.ndarray, means: np.ndarray, mean_squares: np.ndarray, bootstrap: PairBootstrap
) -> dict[str, Estimate]:
    """Estimate Pearson's r, and the R² of a polynomial of each degree.

    Instances with the same feature value enter as their mean, which leaves the fit unchanged.
    `mean_squares`, the mean squared target of each pair, restores the within-group variance.
    """
    from statsmodels.regression.linear_model import OLS

    names = ["pearson", "r2_linear", "r2_quadratic", "r2_cubic"]
    variance = mean_squares.mean() - means.mean() ** 2
    if np.ptp(x) == 0 or variance < 1e-12:
        return dict.fromkeys(names, Estimate(np.nan, (np.nan, np.nan)))
    powers = np.vander(((x - x.mean()) / x.std()).ravel(), MAX_DEGREE + 1, increasing=True)
    # Use at most one term per distinct value of x, or the fit is underdetermined.
    term_counts = np.minimum(np.arange(2, MAX_DEGREE + 2), len(np.unique(x)))
    fits = (OLS(means.ravel(), powers[:, :count], hasconst=True).fit() for count in term_counts)
    slopes, r2_values = zip(
        *((fit.params[1], fit.ess / fit.nobs / variance) for fit in fits), strict=True
    )
    values = [slopes[0] / np.sqrt(variance), *r2_values]
    draws = _bootstrap_polynomial_fits(powers.reshape(*x.shape, -1), means, mean_squares, bootstrap)
    return {
        name: bootstrap.make_estimate(value, resampled_values[1:])
        for name, value, resampled_values in zip(names, values, draws, strict=True)
    }


def _bootstrap_polynomial_fits(
    powers: np.ndarray, means: np.ndarray, mean_squares: np.ndarray, bootstrap: PairBootstrap
) -> list[np.ndarray]:
    """Return Pearson's r and each R², with shape (1 + draws,), from per-group moments."""
    sums = []
    for start, stop in pairwise(bootstrap.group_offsets):
        rows = np.dstack([powers[start:stop], means[start:stop]]).reshape(-1, MAX_DEGREE + 2)
        sums.append(rows.T @ rows)
        sums[-1][-1, -1] = mean_squares[start:stop].sum() * means.shape[1]
    totals = bootstrap.sum_resamples(np.array(sums))
    moments = totals / totals[:, :1, :1]
    covariance = moments[:, 1:, 1:] - moments[:, 1:, :1] * moments[:, :1, 1:]
    # A resample can have zero variance, for example if it contains a single pair.
    target_covariance, variances = covariance[:, :, -1], covariance[:, [0, -1], [0, -1]]
    feature_variance, target_variance = np.where(variances > 1e-12, variances, np.nan).T
    statistics = [target_covariance[:, 0] / np.sqrt(feature_variance * target_variance)]
    for degree in range(1, MAX_DEGREE + 1):
        inverse = np.linalg.pinv(covariance[:, :degree, :degree], rtol=1e-10, hermitian=True)
        terms = target_covariance[:, :degree]
        statistics.append(np.einsum("ni,nij,nj->n", terms, inverse, terms) / target_variance)
    return statistics
