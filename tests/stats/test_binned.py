import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import stats

from mapsim.stats import binned


def compute_binned_and_exact(x, y, bin_count):
    table = np.zeros((bin_count, bin_count))
    np.add.at(
        table,
        (binned.assign_quantile_bins(x, bin_count), binned.assign_quantile_bins(y, bin_count)),
        1,
    )
    actual = binned.compute_binned_kendall(table), binned.compute_binned_spearman(table)
    return actual, (stats.kendalltau(x, y).statistic, stats.spearmanr(x, y).statistic)


@hypothesis.given(st.integers(0, 1000), st.integers(2, 40))
def test_binned_correlations_are_exact_for_few_values_with_ties(seed, distinct_count):
    x, y = np.random.default_rng(seed).integers(distinct_count, size=(2, 60))
    actual, expected = compute_binned_and_exact(x, x + y, 64)
    assert actual == pytest.approx(expected, abs=1e-12)


def test_binned_correlations_approximate_scipy_for_many_values(monkeypatch):
    monkeypatch.setattr(binned, "MAX_SAMPLE_SIZE", 30_000)
    x, noise = np.random.default_rng(0).standard_normal((2, 100_000))
    actual, expected = compute_binned_and_exact(x, np.exp(0.2 * x + noise), 1024)
    assert actual == pytest.approx(expected, abs=2e-4)
