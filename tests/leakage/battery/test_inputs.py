"""Settings, column names and malformed tables."""

import numpy as np
import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.leakage.battery.columns import resolve_columns
from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings, Inference
from tests.leakage.battery.tables import make_settings, make_table


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"statistic": "rho"}, "statistic 'rho'.*spearman"),
        ({"dose": "high"}, "dose 'high'.*highdose, lowdose"),
        ({"sign": 0}, "sign.*not 0"),
        ({"layer": -1}, "layer.*-1"),
        ({"layers": [1.5]}, r"layers.*1\.5"),
        ({"covariates": "cosine"}, "covariates.*list.*'cosine'"),
        ({"reference": np.nan}, "reference.*nan"),
        ({"inference": "published"}, "inference.*'published'"),
    ],
)
def test_invalid_settings_raise(changes, message):
    with pytest.raises(MapsimError, match=message):
        BatterySettings(**changes)


@pytest.mark.parametrize(
    "changes", [{"bootstrap_draws": 0}, {"permutation_draws": 10**9}, {"sort_contexts": "no"}]
)
def test_invalid_inference_raises(changes):
    with pytest.raises(MapsimError, match=next(iter(changes))):
        Inference(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer": None}, "Choose a layer for the predictor 'directional'.*14, 27"),
        ({"layer": 5}, "layer 5.*14, 27"),
        ({"layers": [5]}, "Choose a layer.*14, 27"),
        ({"predictor": "nope"}, "no column 'nope' for the predictor"),
        ({"outcome": "nope"}, "no column 'nope' for the outcome"),
        ({"covariates": ["cosin"]}, "no column 'cosin' for the covariate.*cosine"),
        ({"compare": ["nope"]}, "no column 'nope'"),
        ({"stylized": ["pirate"]}, "Unknown stylized context 'pirate'.*c000"),
    ],
)
def test_unknown_names_raise(changes, message):
    with pytest.raises(MapsimError, match=message):
        run_battery(make_table(), make_settings(**changes))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda t: pd.concat([t, t[1:2]]), "c000 → c001 comes twice"),
        (lambda t: t.drop(columns="target"), "no column 'target'"),
        (lambda t: t.assign(JS=0.0), "more than one column 'js'"),
        (lambda t: t.assign(js="low"), "'js' holds text"),
        (lambda t: t.assign(js=t.js.mask(t.index == 2, np.inf)), "row 3, column 'js' is infinite"),
        (lambda t: t.assign(source=t.source.mask(t.index == 3)), "row 4, column 'source' is empty"),
        (lambda t: t.assign(logprob=np.nan), "No cell has both"),
        (lambda t: t[:0], "has no rows"),
        (lambda t: make_table(2, 1001), "at most 1,000"),
        (lambda t: t.to_numpy(), "a Dataset, not ndarray"),
    ],
)
def test_malformed_table_raises(corrupt, message):
    with pytest.raises(MapsimError, match=message):
        run_battery(corrupt(make_table()), make_settings())


def test_reliability_above_one_raises():
    with pytest.raises(MapsimError, match=r"grid_reliability.*95"):
        run_battery(make_table(), make_settings(), grid_reliability=95)


def test_nullable_types_and_unused_text_columns_are_accepted():
    table = make_table()
    other = table.convert_dtypes().assign(note="text").astype({"source": "category"})
    assert (
        run_battery(other, make_settings()).to_dict()
        == run_battery(table, make_settings()).to_dict()
    )


@pytest.mark.parametrize(
    ("header", "changes", "column", "layer"),
    [
        (["directional_L3", "gate_L14"], {}, "directional_L3", 3),
        (["directional"], {"layer": 27}, "directional", None),
        (["a_L1", "a_L2"], {"predictor": "A_l02"}, "a_L2", 2),
        (["a_L1", "a_L2", "b"], {"predictor": "b"}, "b", None),
        (["a", "a_L0", "a_L2"], {"predictor": "a", "layer": 0}, "a_L0", 0),
    ],
)
def test_predictor_column_and_layer_are_resolved(header, changes, column, layer):
    columns = resolve_columns(["logprob", *header], BatterySettings(**changes))
    assert (columns.predictor, columns.layer) == (column, layer)


def test_covariate_prefers_column_without_layer():
    settings = BatterySettings("x", layer=2, covariates=["a", "b"])
    columns = resolve_columns(["logprob", "x_L2", "a", "a_L2", "b_L1", "b_L2"], settings)
    assert columns.covariates == ("a", "b_L2")
