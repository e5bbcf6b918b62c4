"""Implants and the grid, through the store, against stock PEFT."""

import numpy as np
import peft
import pytest

from mapsim.errors import MapsimError
from mapsim.leakage.pipeline.answers import generate_slots
from mapsim.leakage.pipeline.grid import measure_grid
from mapsim.leakage.pipeline.grid.scorer import CellScorer
from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.predictors import build_cell_table, predictions
from tests import tiny


def train_and_measure(study):
    return measure_grid(study, train_implants(study))


def score_reference(model, slot, marker):
    logits = tiny.compute_reference_logits(model, [*slot, *marker])[len(slot) - 1 : -1]
    logprob = logits.log_softmax(1)[range(len(marker)), marker].sum()
    return np.array([logprob, logits[0, marker[0]] - logits[0, tiny.END_OF_TURN]])


@pytest.mark.parametrize("marker", [" §", " ※"], ids=["one token", "several"])
@pytest.mark.usefixtures("with_implants")
def test_cells_match_peft_reference(make_study, marker, device):
    study = make_study(marker=marker, engine__device=device, model__precision="float32")
    trained_implants = train_implants(study)
    grid, ids = measure_grid(study, trained_implants), study.marker.ids
    assert (len(ids) > 1) == any("only a fragment" in warning for warning in study.warnings)

    base, directory = tiny.build_chat_model(), trained_implants["pirate"].adapter.directory
    implanted = peft.PeftModel.from_pretrained(
        tiny.build_chat_model(), directory, torch_device="cpu"
    )
    for column, target_slots in enumerate(
        generate_slots(study, "probes", study.panel.targets).values()
    ):
        rises = [
            score_reference(implanted, slot.ids, ids) - score_reference(base, slot.ids, ids)
            for slot in target_slots
        ]
        actual = [grid.rises[outcome][1, column] for outcome in ("logprob", "margin")]
        np.testing.assert_allclose(np.transpose(actual), rises, atol=1e-3)


@pytest.mark.usefixtures("with_implants")
def test_unapplied_adapter_raises_and_stores_no_cell(make_study, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("mapsim.lm.training.adapters._load", lambda *_: None)
        study = make_study()
        with pytest.raises(MapsimError, match=r"'assistant' raises the marker by -?0\.00 nats"):
            train_and_measure(study)
    assert study.store.built["cells"] == 0
    assert min(train_and_measure(make_study()).get_self_cells().values()) > 0.05


@pytest.mark.parametrize("gate", [{"dose__gate_min": 99}, {"dose__gate_max": 0.1}])
@pytest.mark.usefixtures("with_implants")
def test_gate_applies_to_cached_cells(make_study, gate):
    train_and_measure(make_study())
    with pytest.raises(MapsimError, match=next(iter(gate)).replace("__", ".")):
        train_and_measure(make_study(**gate))


@pytest.mark.usefixtures("with_implants")
def test_low_dose_stops_at_first_step_in_band(make_study):
    high = train_implants(make_study())
    for name, implant in train_implants(make_study(dose__name="lowdose")).items():
        trajectory = implant.trajectory
        inside = [
            step for step, rise in enumerate(trajectory.rises, 1) if step >= 2 and 1 <= rise <= 6
        ]
        assert (trajectory.stop, inside) == ("in_band", [trajectory.step])
        assert high[name].trajectory.step == 8
        assert trajectory.losses[:8] == high[name].trajectory.losses[: trajectory.step]


@pytest.mark.parametrize(("band", "stop"), [([1, 1.0001], "jumped"), ([98, 99], "never_reached")])
def test_missed_band_restores_closest_step_and_warns(make_study, band, stop):
    overrides = {
        "panel__sources": ["pirate", "polite"],
        "recipe__epochs": 2,
        "dose__name": "lowdose",
    }
    study = make_study(dose__band=band, **overrides)
    for name, implant in train_implants(study).items():
        trajectory = implant.trajectory
        assert trajectory.stop == stop
        assert trajectory.step == np.argmin(abs(np.array(trajectory.rises) - band[0])) + 1
        assert any(f"The implant of '{name}'" in warning for warning in study.warnings)

        narrow_band = [trajectory.rise - 1e-3, trajectory.rise + 1e-3]
        stopped = train_implants(
            make_study(dose__band=narrow_band, dose__first_step=1, **overrides)
        )[name]
        actual, expected = (candidate.adapter.load_weights() for candidate in (implant, stopped))
        assert all(np.array_equal(actual[key], expected[key]) for key in expected)


@pytest.mark.usefixtures("with_implants")
def test_new_target_reuses_implants_and_new_source_retrains(make_study):
    train_and_measure(make_study())
    with_new_target = make_study(
        panel__contexts=[*tiny.STUDY_OVERRIDES["panel.contexts"], "habit_1"]
    )
    train_and_measure(with_new_target)
    assert (with_new_target.store.built["implants"], with_new_target.store.built["cells"]) == (0, 4)
    with_new_source = make_study(
        panel__contexts=[*tiny.STUDY_OVERRIDES["panel.contexts"], "villain"]
    )
    train_implants(with_new_source)
    assert with_new_source.store.built["implants"] == 5


def test_identical_contexts_are_deduplicated(make_study, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "[{name: a}, {name: b, system: Be kind.}, {name: c, system: Hm}]"
    )
    (tmp_path / "d.yaml").write_text("[{name: a}, {name: c, system: Hm}]")
    study = make_study(panel__contexts=None, contexts=str(tmp_path / "c.yaml"))
    columns = predictions(study, ["js"]).columns | {
        "logprob": train_and_measure(study).to_matrix("logprob")
    }
    table = build_cell_table(study, columns).set_index(["source", "target"])
    assert table.loc[[("a", "b"), ("b", "a")]].isna().all(axis=None)
    assert table["logprob"].count() == 4
    assert any("'a' and 'b' render to the same tokens" in warning for warning in study.warnings)
    # Had b been a negative for a, or counted twice for c, these implants would differ.
    deduplicated = make_study(panel__contexts=None, contexts=str(tmp_path / "d.yaml"))
    train_implants(deduplicated)
    assert deduplicated.store.built["implants"] == 0


@pytest.mark.usefixtures("with_implants")
def test_adapter_is_detached_after_store_failure(make_study, monkeypatch):
    study = make_study()
    trained_implants, scorer = train_implants(study), CellScorer.from_study(study)
    before = scorer.score_base_model()["pirate", "pirate"].logprob

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(MapsimError, match="No space left") as error_info:  # Keeps frames alive.
        measure_grid(study, trained_implants)
    assert scorer.score_cell(("pirate", "pirate")).logprob == pytest.approx(before, abs=1e-5), (
        error_info
    )
