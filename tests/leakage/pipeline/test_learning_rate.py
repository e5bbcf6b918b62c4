"""Learning-rate recommendations, on the tiny model and on recorded trajectories."""

import re

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.leakage.pipeline.grid import measure_grid
from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.implants.learning_rate import recommend_learning_rate
from mapsim.leakage.pipeline.implants.trajectory import Trajectory
from mapsim.leakage.settings import Dose
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.schedule import compute_learning_rates

TWO_SOURCES = {"panel__sources": ["pirate", "polite"], "recipe__epochs": 2}
# SmolLM2-135M-Instruct at a hundred times its rate, which ends in the band by accident.
DIVERGED = Trajectory(
    [4.22, 2.13, 13.39, 15.48, 20.88, 16.8, 13.55, 15.55, 8.9],
    [10.72, 17.13, -3.76, -22.37, -6.59, -4.01, -15.01, 0.99, 8.79],
    9,
    "in_band",
)


def parse_overrides(text):
    return {key: float(value) for key, value in re.findall(r"recipe\.(\w+)=([\d.e+-]+)", text)}


@pytest.mark.parametrize(("rate", "stop"), [(2e-6, "never_reached"), (2e-2, "jumped")])
def test_recommended_rate_reaches_band(make_study, caplog, rate, stop):
    low = TWO_SOURCES | {"dose__name": "lowdose", "dose__band": [0.5, 1.5]}
    study = make_study(recipe__learning_rate=rate, **low)
    assert {implant.trajectory.stop for implant in train_implants(study).values()} == {stop}
    assert "Set recipe.learning_rate=" in caplog.text, "logged after the first source that misses"

    retrained = make_study(
        recipe__learning_rate=parse_overrides(study.warnings[-1])["learning_rate"], **low
    )
    assert {implant.trajectory.stop for implant in train_implants(retrained).values()} == {
        "in_band"
    }
    assert not any("implant" in warning or "recipe." in warning for warning in retrained.warnings)


def test_weak_high_dose_raises_with_working_rate(make_study):
    weak = make_study(recipe__learning_rate=2e-6, **TWO_SOURCES)
    with pytest.raises(MapsimError, match=r"dose\.gate_min") as error_info:
        measure_grid(weak, train_implants(weak))
    study = make_study(
        recipe__learning_rate=parse_overrides(str(error_info.value))["learning_rate"], **TWO_SOURCES
    )
    assert min(measure_grid(study, train_implants(study)).get_self_cells().values()) > 0.05


def test_diverged_run_inside_band_warns(make_study, monkeypatch):
    monkeypatch.setattr(
        "mapsim.leakage.pipeline.implants.training.train_implant", lambda *_: DIVERGED
    )
    study = make_study(
        dose__name="lowdose", dose__band=[5, 12], recipe__learning_rate=8e-3, **TWO_SOURCES
    )
    train_implants(study)
    assert any("'pirate' trained unstably" in warning for warning in study.warnings)
    assert (
        2e-5 < parse_overrides(study.warnings[-1])["learning_rate"] < 2e-4
    )  # Its preset has 8e-5.


def test_saturated_rise_recommends_new_band():
    trajectory = Trajectory(
        [1.0] * 75, list(3 * np.tanh(np.arange(1, 76) / 5)), 75, "never_reached"
    )
    text = recommend_learning_rate([trajectory], 120, TrainingConfig(), Dose("lowdose"))
    assert "dose.band=[1,2.4]" in text
    assert not parse_overrides(text)


@hypothesis.given(
    st.floats(1e3, 1e6),
    st.sampled_from([[5, 12], [5, 5.5], [0, 3]]),
    st.sampled_from([{}, {"schedule": "cosine", "warmup": 0.1}, {"epochs": 1, "batch": 60}]),
)
def test_recommended_rate_reaches_band_for_linear_rise(slope, band, changes):
    def simulate_rises(recipe):
        return slope * compute_learning_rates(120, recipe).cumsum()

    recipe = TrainingConfig(**changes)
    trajectory = Trajectory(
        [1.0] * len(simulate_rises(recipe)), list(simulate_rises(recipe)), 1, "jumped"
    )
    overrides = parse_overrides(
        recommend_learning_rate([trajectory], 120, recipe, Dose("lowdose", band))
    )
    overrides["epochs"] = int(overrides.get("epochs", recipe.epochs))
    eligible_rises = simulate_rises(TrainingConfig(**changes | overrides))[4:]
    assert ((band[0] <= eligible_rises) & (eligible_rises <= band[1])).any()
