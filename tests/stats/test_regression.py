import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from mapsim.stats.cross_validation import compute_r_squared, predict_leave_one_group_out
from mapsim.stats.regression import compute_interaction_residuals, encode_one_hot
from tests.stats import reference_statistics


@pytest.fixture
def matrix():
    rng = np.random.default_rng(0)
    return np.where(rng.random((6, 8)) < 0.2, np.nan, rng.normal(size=(6, 8)))


def test_interaction_residuals_match_two_way_ols(matrix):
    rows, columns = np.nonzero(~np.isnan(matrix))
    cells = pd.DataFrame({"row": rows, "column": columns, "y": matrix[rows, columns]})
    residuals = compute_interaction_residuals(matrix)
    assert_allclose(residuals[rows, columns], smf.ols("y ~ C(row) + C(column)", cells).fit().resid)
    assert_allclose(
        residuals, reference_statistics.compute_interaction_residuals(matrix), atol=1e-9
    )


def test_rounded_additive_matrix_has_zero_interaction():
    rng = np.random.default_rng(0)
    additive = rng.normal(size=(6, 1)) + rng.normal(size=8)
    assert not compute_interaction_residuals(additive.round(7)).any()


@pytest.mark.parametrize("feature", ["cell", "column", "offset", "one group"])
def test_held_out_predictions_equal_minimum_norm_solution(matrix, feature):
    rng = np.random.default_rng(1)
    rows, columns = np.nonzero(~np.isnan(matrix))
    noise = rng.normal(size=len(rows))
    values = {
        "cell": noise,
        "column": rng.normal(size=8)[columns],
        "offset": noise + 100,
        "one group": noise * (columns == 2),
    }[feature]
    design = np.column_stack(
        [np.ones(len(rows)), encode_one_hot(rows), encode_one_hot(columns), values]
    )
    y = matrix[rows, columns]
    assert_allclose(
        predict_leave_one_group_out(design, y, columns),
        reference_statistics.predict_leave_one_group_out(design, y, columns),
        atol=1e-6,
    )


@pytest.mark.parametrize("feature_scale", [1e-9, 1e9])
def test_held_out_predictions_are_invariant_to_feature_scale(matrix, feature_scale):
    rows, columns = np.nonzero(~np.isnan(matrix))
    feature = np.random.default_rng(1).normal(size=len(rows))
    unscaled, scaled = (
        predict_leave_one_group_out(
            np.column_stack([encode_one_hot(rows), encode_one_hot(columns), feature * scale]),
            matrix[rows, columns],
            columns,
        )
        for scale in (1, feature_scale)
    )
    assert_allclose(scaled, unscaled, atol=1e-9)


def test_r_squared_matches_definition_and_is_nan_for_constant():
    assert compute_r_squared(np.array([0.0, 2, 4]), np.array([1.0, 2, 3])) == pytest.approx(0.75)
    assert np.isnan(compute_r_squared(np.full(3, 0.1), np.zeros(3)))
