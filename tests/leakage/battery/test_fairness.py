from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from mapsim.leakage.battery.fairness import EFFECT, power
from mapsim.leakage.battery.inference import CorrelationEstimator
from mapsim.leakage.battery.results import Grid
from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings, Inference
from mapsim.leakage.report.battery import build_battery_report
from mapsim.leakage.table import build_table_from_matrices

DRAW_COUNTS = {"bootstrap_draws": 100, "permutation_draws": 300}


def simulate_grid(sources, targets, within, source_effects, seed=0):
    """Return a predictor and an outcome with shared source effects, correlated at `within`."""
    rng = np.random.default_rng(seed)
    effects = source_effects * rng.normal(size=(sources, 1))
    x, noise = rng.normal(size=(2, sources, targets))
    return effects + x, effects + within * x + np.sqrt(1 - within**2) * noise


def run_low_dose_battery(x, y, skill=None, inference=None, **settings):
    names = [f"c{index:02}" for index in range(x.shape[1])]
    frames = {k: pd.DataFrame(v, names[: len(x)], names) for k, v in [("x", x), ("logprob", y)]}
    table = build_table_from_matrices(frames, names[: len(x)], names)
    reduced = replace(inference or Inference(), **DRAW_COUNTS)
    battery_settings = BatterySettings(
        "x", covariates=[], inference=reduced, dose="lowdose", **settings
    )
    return run_battery(table, battery_settings, map_skill=skill)


@pytest.mark.parametrize("sign", [1, -1])
def test_small_grid_is_underpowered_unless_inference_is_published(sign):
    x, y = simulate_grid(3, 6, within=0.3, source_effects=2, seed=3)
    result = run_low_dose_battery(sign * x, y, sign=sign)
    assert sign * result.raw.rho > 0.6
    assert (result.verdict.label, result.power < 0.8) == ("underpowered", True)
    assert "no better than" not in " ".join(build_battery_report(result).summary)
    published = run_low_dose_battery(sign * x, y, inference=Inference.published(), sign=sign)
    assert published.verdict.label == "no_signal"


@pytest.mark.parametrize(("shape", "within"), [((12, 20), 0), ((3, 6), -0.99)])
def test_no_signal_stands_with_high_power_or_reversed_interval(shape, within):
    assert (
        run_low_dose_battery(*simulate_grid(*shape, within, source_effects=0)).verdict.label
        == "no_signal"
    )


@pytest.mark.parametrize(("shape", "source_effects"), [((3, 7), 0), ((4, 9), 1), ((8, 12), 1)])
def test_power_matches_simulated_rejection_rate(shape, source_effects):
    grid = Grid((), (), {}, np.eye(*shape, dtype=bool))
    estimator = CorrelationEstimator(grid, "spearman", Inference(**DRAW_COUNTS))
    passed = []
    powers = []
    for seed in range(100):
        x, y = simulate_grid(*shape, EFFECT, source_effects, seed)
        null = estimator.compute_target_null(x, y, 1)
        passed.append(estimator.correlate(x, y) > null.band)
        powers.append(power(*estimator.mask_unshared_cells(x, y), null, 1))
    assert np.mean(powers) == pytest.approx(np.mean(passed), abs=0.12)


@pytest.mark.parametrize(
    ("changes", "label"),
    [
        ({"skill": -0.02}, "no_skill"),
        ({"skill": 0.3}, "replicated"),
        ({"skill": -0.02, "inference": Inference.published()}, "replicated"),
    ],
)
def test_low_map_skill_gives_no_skill_verdict(changes, label):
    assert run_low_dose_battery(*simulate_grid(6, 9, 0.9, 0), **changes).verdict.label == label
