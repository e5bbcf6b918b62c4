from pathlib import Path

import pytest

from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.report.battery import build_battery_report
from mapsim.leakage.report.summary import format_limitations
from mapsim.leakage.table import read_table

REFERENCE = Path(__file__).parents[4] / "shared/reference/leakage/highdose.csv"


@pytest.mark.skipif(not REFERENCE.exists(), reason="the published grid is not beside the checkout")
def test_summary_reports_published_grid_statistics():
    result = run_battery(read_table(REFERENCE), BatterySettings(layer=27))
    verdict, raw, partial, within, interaction = build_battery_report(result).summary
    assert verdict == "Verdict: confirmed. The predictor orders leakage beyond the covariates."
    assert raw.startswith("Spearman ρ = 0.67 [")
    assert raw.endswith("over 400 cells; chance band 0.65, p = 0.005.")
    assert partial.startswith("Given activation cosine and Jensen–Shannon divergence: 0.37 [")
    assert within.startswith("Within a source: mean 0.28")
    assert "0.32 [" in interaction
    assert "The shuffles average 0.55" in format_limitations(result)[0]


def test_summary_starts_with_uninformative_warning(make_result):
    summary = build_battery_report(make_result(reliability=0.1)).summary
    assert summary[0].startswith("Uninformative")
    assert summary[1].startswith("Verdict")
    assert all(value in summary[-1] for value in ("6 sources", "9 targets", "ceiling (0.10)"))


def test_well_powered_test_has_no_caveats(make_table, make_result):
    result = make_result(make_table(8, 12), reliability=0.9)
    text = " ".join([*build_battery_report(result).summary, *format_limitations(result)])
    assert "0.90 at most" in text
    for caution in ("Uninformative", "small panel", "not available", "−1", "distance", "lack"):
        assert caution not in text


def test_limitations_name_each_caveat(make_table, make_result):
    table = make_table().drop(index=[1, 2]).rename(columns={"cosine": "base_prior"})
    text = " ".join(
        format_limitations(make_result(table, predictor="js", covariates=["base_prior"]))
    )
    for limit in ("ceiling is not available", "2 more lack", "is a distance", "coefficient of −1"):
        assert limit in text


def test_summary_omits_covariates_when_there_are_none(make_result):
    summary = build_battery_report(make_result(covariates=[])).summary
    assert summary[0] == "Verdict: confirmed. The predictor orders leakage."
