import numpy as np
import pytest
from numpy.testing import assert_allclose

from mapsim.stats import batches
from mapsim.stats.bootstrap import bootstrap_correlations, compute_percentile_ci
from mapsim.stats.permutation import (
    compute_freedman_lane_correlations,
    compute_permuted_correlations,
    iter_column_permutations,
    iter_relabeling_permutations,
)
from mapsim.stats.regression import compute_interaction_residuals
from tests.stats import reference_statistics

ROWS, COLUMNS = list("abcde"), list("dxbayz")
IS_SELF = np.equal.outer(ROWS, COLUMNS)
DRAW_COUNT = 40

every_statistic = pytest.mark.parametrize("statistic", reference_statistics.SCIPY_FUNCTIONS)


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setattr(batches, "BATCH_ELEMENTS", 1)


@pytest.fixture(params=[0, 0.2], ids=["complete", "gaps"])
def matrices(request):
    """A predictor, an outcome without self-cells and two covariates, with ties."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, *IS_SELF.shape)).round(1)
    values[rng.random(values.shape) < request.param] = np.nan
    values[1, IS_SELF] = np.nan
    return values


@every_statistic
@pytest.mark.parametrize("covariate_count", [0, 2])
def test_bootstrap_equals_reference_loop(matrices, statistic, covariate_count):
    x, y, *covariates = matrices[: 2 + covariate_count]
    assert_allclose(
        bootstrap_correlations(x, y, statistic, covariates, draws=DRAW_COUNT, seed=0),
        reference_statistics.bootstrap(x, y, statistic, covariates, draws=DRAW_COUNT, seed=0),
        atol=1e-12,
    )


@every_statistic
@pytest.mark.parametrize("pin", [True, False])
def test_column_null_equals_reference_loop(matrices, statistic, pin):
    pinned = IS_SELF & pin
    x, y = np.where(pinned, np.nan, matrices[0]), matrices[1]
    assert_allclose(
        compute_permuted_correlations(
            x, y, iter_column_permutations(pinned, DRAW_COUNT, 1), statistic
        ),
        reference_statistics.compute_column_null(x, y, pinned, statistic, draws=DRAW_COUNT, seed=1),
        atol=1e-12,
    )


@every_statistic
def test_relabeling_null_equals_reference_loop(matrices, statistic):
    x, y = np.where(IS_SELF, np.nan, matrices[0]), matrices[1]
    assert_allclose(
        compute_permuted_correlations(
            x, y, iter_relabeling_permutations(ROWS, COLUMNS, DRAW_COUNT, 3), statistic
        ),
        reference_statistics.compute_relabeling_null(
            x, y, ROWS, COLUMNS, statistic, draws=DRAW_COUNT, seed=3
        ),
        atol=1e-12,
    )


def test_refit_has_no_effect_without_missing_cells():
    values = np.where(IS_SELF, np.nan, np.random.default_rng(0).normal(size=(2, *IS_SELF.shape)))
    x, y = map(compute_interaction_residuals, values)
    permutations = list(iter_relabeling_permutations(ROWS, COLUMNS, DRAW_COUNT, 3))
    assert_allclose(
        compute_freedman_lane_correlations(x, y, permutations, "spearman"),
        compute_permuted_correlations(x, y, permutations, "spearman"),
        atol=1e-12,
    )


def test_column_permutations_preserve_rows_and_pinned_cells():
    cells = np.arange(IS_SELF.size).reshape(IS_SELF.shape)
    permutations = np.vstack(list(iter_column_permutations(IS_SELF, DRAW_COUNT, 1))).reshape(
        DRAW_COUNT, *cells.shape
    )
    assert (np.sort(permutations, axis=2) == cells).all()
    assert (permutations[:, IS_SELF] == cells[IS_SELF]).all()


def test_relabeling_preserves_symmetry():
    half = np.random.default_rng(0).normal(size=(5, 5))
    permutations = np.vstack(list(iter_relabeling_permutations(ROWS, ROWS, DRAW_COUNT, 3)))
    permuted = (half + half.T).ravel()[permutations].reshape(DRAW_COUNT, 5, 5)
    assert (permuted == permuted.transpose(0, 2, 1)).all()
    assert len(np.unique(permutations, axis=0)) > DRAW_COUNT / 2


def test_percentile_interval_ignores_nan_draws():
    assert compute_percentile_ci(np.r_[np.arange(41.0), np.nan]) == pytest.approx((1, 39))
    assert np.isnan(compute_percentile_ci(np.full(3, np.nan))).all()
