"""A short run of the calibration benchmark, which detects a grossly miscalibrated test."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.calibration import (
    GridShape,
    compute_pair_residuals,
    run_null_trial,
    run_signal_trial,
    simulate,
)


def test_false_rejection_rate_is_near_nominal():
    rng = np.random.default_rng(0)
    rates = pd.DataFrame(run_null_trial(rng, GridShape(8, 12)) for _ in range(300)).mean()
    assert rates[["Permutation", "Interaction"]].between(0.02, 0.09).all()


def test_missing_cells_do_not_widen_interaction_null():
    rng, shape = np.random.default_rng(0), GridShape(8, 12, missing=0.4)
    estimator, observed, null_variances = shape.make_estimator(), [], []
    for _ in range(400):
        pairs = compute_pair_residuals(estimator, *simulate(rng, shape)[:2])
        observed.append(estimator.correlate(*pairs))
        null_variances.append(estimator.compute_relabeling_null(*pairs, 1).draws.var())
    assert np.mean(null_variances) == pytest.approx(np.var(observed), rel=0.15)


def test_interaction_test_detects_pair_signal():
    trial = run_signal_trial(
        np.random.default_rng(0), GridShape(30, 40), np.array([0.77, 0.63, 0.31])
    )
    assert trial["Power, interaction"]
    assert trial["Coverage, interaction"]
