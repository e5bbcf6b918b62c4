"""At high dose, a correlation inside its chance band supports no claim about the predictor."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from mapsim.leakage.battery import fingerprint
from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings, Inference
from mapsim.leakage.report.battery import build_battery_report

# The covariates, and the verdict that the published rule gives with them.
PUBLISHED_VERDICTS = [
    (["source_effect"], "redundant"),
    (["suppressor"], "suppressed"),
    (["cosine"], "inconclusive"),  # The table has no such column.
    ([], "confirmed"),
]


def run_on_source_effects(covariates, inference):
    """Run a battery on a grid whose predictor and outcome share only their source effects."""
    rng = np.random.default_rng(0)
    source, target = np.indices((12, 16)).reshape(2, -1)
    source_effect = 3 * rng.normal(size=12)[source]
    predictor, outcome = source_effect + rng.normal(size=(2, len(source)))
    table = pd.DataFrame({"source": source, "target": target}).map("c{:02}".format)
    table = table.assign(
        x=predictor, logprob=outcome, source_effect=source_effect, suppressor=predictor + outcome
    )
    inference = replace(inference, bootstrap_draws=200, permutation_draws=200)
    return run_battery(table, BatterySettings("x", covariates=covariates, inference=inference))


@pytest.mark.parametrize("covariates", [covariates for covariates, _ in PUBLISHED_VERDICTS])
def test_correlation_inside_band_is_inconclusive(covariates):
    result = run_on_source_effects(covariates, Inference())
    assert 0 < result.raw.ci[0] < result.raw.rho < result.null.band
    assert result.verdict.label == "inconclusive"
    assert f"{result.null.band:.2f}" in result.verdict.reason
    for text in (result.verdict.reason, *build_battery_report(result).summary):
        assert "The predictor orders leakage" not in text


@pytest.mark.parametrize(("covariates", "label"), PUBLISHED_VERDICTS)
def test_published_inference_ignores_band(covariates, label):
    assert run_on_source_effects(covariates, Inference.published()).verdict.label == label


@pytest.mark.parametrize(
    ("settings", "released_hash", "is_unchanged"),
    [
        (BatterySettings(inference=Inference.published()), "24add02a64782af0", True),
        (BatterySettings(dose="lowdose"), "d3e235ec98b33d3f", True),
        (BatterySettings(), "75d6fccb302b0aee", False),
    ],
    ids=["published", "lowdose", "highdose"],
)
def test_protocol_hash_changes_only_where_band_rule_applies(settings, released_hash, is_unchanged):
    """`released_hash` is the start of the hash in release 0.3.0, which had no band rule."""
    assert fingerprint.hash_protocol(settings).startswith(released_hash) == is_unchanged
