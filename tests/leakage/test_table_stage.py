"""stage=battery on tables as other people publish them."""

import re

import numpy as np
import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.leakage.battery.settings import Inference
from mapsim.leakage.stages import battery
from mapsim.leakage.stages.settings import BatteryStage

NAMES = ["ash", "birch", "cedar", "elm", "fir"]
NEAR, NOISE = np.random.default_rng(0).random((2, 5, 5))
MATRICES = {
    "near": pd.DataFrame(NEAR, NAMES, NAMES),
    "gain": pd.DataFrame(NEAR + NOISE, NAMES, NAMES),
}
CELLS = pd.DataFrame({name: matrix_warning.stack() for name, matrix_warning in MATRICES.items()})
CELLS = CELLS.rename_axis(["source", "target"]).reset_index()
RENAMED = CELLS.rename(columns={"source": "trained_on", "target": "tested_on"})
AXES = {"source_column": "trained_on", "target_column": "tested_on"}


def run_stage(**overrides):
    inference = Inference(bootstrap_draws=5, permutation_draws=5)
    settings = BatteryStage(
        **{"outcome": "gain", "predictor": "near", "inference": inference} | overrides
    )
    settings.covariates.columns = []
    return battery.run(settings, None)


@pytest.mark.parametrize(
    "overrides",
    [
        {"table": RENAMED, **AXES},
        {"table": MATRICES["gain"], "predictor_file": MATRICES["near"]},
        {"table": RENAMED.drop(columns="near"), "predictor_file": CELLS, **AXES},
        {"table": CELLS.drop(columns="near"), "predictor_file": RENAMED.assign(gain=0.0), **AXES},
    ],
)
def test_each_layout_gives_same_correlation(overrides):
    expected = CELLS.query("source != target")[["near", "gain"]].corr("spearman").iloc[0, 1]
    assert run_stage(**overrides).rho == pytest.approx(expected)


def test_warnings_describe_parsing_without_cell_values():
    result = run_stage(
        table=CELLS.assign(commit=["9f2a", *["7310"] * 24]), predictor_file=MATRICES["near"]
    )
    skipped_warning, matrix_warning = result.report.warnings
    assert re.search(r"table=.*commit", skipped_warning)
    assert "9f2a" not in skipped_warning
    assert re.search(r"predictor_file=.*matrix.*source", matrix_warning)


def test_outcome_is_not_used_as_predictor():
    with pytest.raises(MapsimError, match="besides the outcome, value"):
        run_stage(
            table=MATRICES["gain"], predictor_file=MATRICES["near"], outcome="value", predictor=None
        )


def test_missing_axis_columns_raise():
    with pytest.raises(MapsimError, match="no column 'trained_on'"):
        run_stage(table=CELLS, predictor_file=CELLS, **AXES)
