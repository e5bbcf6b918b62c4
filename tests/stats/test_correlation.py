import hypothesis
import numpy as np
import pytest
import statsmodels.api as sm
from hypothesis import settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats

from mapsim.errors import MapsimError
from mapsim.stats import concordance
from mapsim.stats.correlation import correlate, correlate_draws
from mapsim.stats.ranks import compute_midranks, merge_ties
from tests.stats import reference_statistics

every_statistic = pytest.mark.parametrize("statistic", reference_statistics.SCIPY_FUNCTIONS)
fast_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
# Rows are x, y, a covariate and the multiplicities. The small range produces many ties.
samples = st.lists(st.tuples(*[st.integers(0, 4)] * 4), min_size=1, max_size=15).map(
    lambda rows: np.array(rows, dtype=float).T
)


@fast_settings
@hypothesis.given(samples)
def test_weighted_midranks_equal_ranks_of_repeated_values(sample):
    values, multiplicities = sample[0], sample[3].astype(int)
    for shaped in (values, values[None]):
        ranks = compute_midranks(shaped, sample[3:])[0]
        assert_allclose(ranks.repeat(multiplicities), stats.rankdata(values.repeat(multiplicities)))


@every_statistic
@fast_settings
@hypothesis.given(sample=samples, partial=st.booleans())
def test_weighted_correlation_equals_correlation_of_repeated_values(statistic, sample, partial):
    x, y, *covariates = sample[: 2 + partial]
    x_repeated, y_repeated, *repeated_covariates = sample[: 2 + partial].repeat(
        sample[3].astype(int), axis=1
    )
    assert_allclose(
        correlate_draws(x, y, sample[3:], statistic, covariates),
        reference_statistics.compute_correlation(
            x_repeated, y_repeated, statistic, repeated_covariates
        ),
        atol=1e-12,
    )


@pytest.mark.parametrize("statistic", ["kendall", "weighted_tau"])
def test_pairwise_tau_equals_scipy_tau_at_size_threshold(statistic, monkeypatch):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, concordance.MAX_PAIRWISE_CELLS)).round(2)
    weights = rng.poisson(1, (3, len(x))) * np.array([[1.0], [4.0], [0.0]])
    pairwise = correlate_draws(x, x + y, weights, statistic)
    monkeypatch.setattr(concordance, "MAX_PAIRWISE_CELLS", 0)
    assert_allclose(pairwise, correlate_draws(x, x + y, weights, statistic), atol=1e-12)


def test_partial_correlation_matches_regression_t_value():
    x, y, a, b = np.random.default_rng(0).normal(size=(4, 50)).cumsum(axis=0)
    fit = sm.OLS(y, sm.add_constant(np.column_stack([x, a, b]))).fit()
    t = fit.tvalues[1]
    assert correlate(x, y, "pearson", [a, b]) == pytest.approx(t / np.sqrt(t**2 + fit.df_resid))


@every_statistic
def test_undefined_correlations_are_nan(statistic):
    x, y = np.random.default_rng(0).normal(size=(2, 20))
    assert np.isnan(correlate(np.full(20, 0.1), y, statistic))
    assert np.isnan(correlate(x, y, statistic, [3 - 2 * x]))
    assert np.isnan(correlate(x, y, statistic, [y]))
    assert np.isnan(correlate(x[:2], y[:2], statistic))
    assert np.isnan(correlate([], [], statistic))


@every_statistic
def test_correlate_ignores_redundant_covariates_and_nan(statistic):
    x, y, z = np.random.default_rng(0).normal(size=(3, 20))
    expected = correlate(x[1:], y[1:], statistic, [z[1:]])
    x[0] = np.nan
    assert correlate(x, y, statistic, [z, np.ones(20), 2 * z]) == pytest.approx(expected)


def test_correlate_rejects_unknown_statistic_and_unequal_shapes():
    with pytest.raises(MapsimError, match="Unknown statistic 'rho'"):
        correlate([1, 2, 3], [1, 2, 3], "rho")
    with pytest.raises(MapsimError, match=r"shapes \(3,\), \(2,\)"):
        correlate([1, 2, 3], [1, 2])


def test_merge_ties_merges_only_rounding_error():
    assert merge_ties(np.array([0.1 + 0.2, 1, 0.3, 1.000001])).tolist() == [0.3, 1, 0.3, 1.000001]
