"""The published grid gives the published numbers."""

import json
from functools import cache

import pandas as pd
import pytest

from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings, Inference
from tests.leakage.battery.published import FIGURES, SKIP_REASON, TABLE, get_by_dotted_key

pytestmark = pytest.mark.skipif(not TABLE.exists(), reason=SKIP_REASON)


@cache
def compute_results(job: str, full_draws: bool) -> dict:
    overrides = json.loads(job)
    inference = Inference.published() if overrides["inference"] == "published" else Inference()
    if not full_draws:
        inference.bootstrap_draws = inference.permutation_draws = 10
    settings = BatterySettings(**overrides | {"inference": inference})
    return run_battery(pd.read_csv(TABLE), settings).to_dict()


def format_test_id(figure) -> str:
    job = (str(value) for name, value in figure.overrides.items() if name != "stylized")
    return "-".join([*job, figure.key])


@pytest.mark.parametrize("figure", FIGURES, ids=format_test_id)
def test_result_matches_published_figure(figure):
    actual = get_by_dotted_key(
        compute_results(json.dumps(figure.overrides), figure.key != "rho"), figure.key
    )
    assert actual == pytest.approx(figure.value, abs=figure.tolerance)


@pytest.mark.parametrize(
    ("inference", "r2"), [(Inference.published(), -0.055), (Inference(), 0.702)]
)
def test_only_published_heldout_design_depends_on_offset(inference, r2):
    table = pd.read_csv(TABLE)
    table["symmetric_L27"] += 100
    inference.bootstrap_draws = inference.permutation_draws = 10
    result = run_battery(table, BatterySettings("symmetric", layer=27, inference=inference))
    assert result.heldout["target"].predictor.r2 == pytest.approx(r2, abs=5e-4)
