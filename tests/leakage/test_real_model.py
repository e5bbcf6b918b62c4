"""A weak implant in the default model: against stock PEFT in float32, and in bfloat16."""

import numpy as np
import peft
import pytest
from transformers import AutoModelForCausalLM

from mapsim.leakage.pipeline.answers import generate_slots
from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.slots import compute_rise, score_slots
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.settings import Dose, PanelSettings, StudySettings
from mapsim.lm.inference.forward_outputs import compute_span_means
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.settings import EngineSettings, TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.store import Store
from tests import tiny


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    panel = PanelSettings(
        ["pirate", "polite", "order_1"],
        sources=["pirate"],
        probes=8,
        training=4,
        suffix="Answer in one sentence.",
        max_new_tokens=32,
        positives=12,
        negatives=0,
        dose_rows=2,
    )
    settings = StudySettings(
        engine=EngineSettings(device="cpu"),
        recipe=TrainingConfig(batch=4),
        panel=panel,
        dose=Dose("lowdose"),
    )
    return Study(settings, Store(tmp_path_factory.mktemp("store")))


def get_slot_ids(study):
    return [
        slot.ids
        for target_slots in generate_slots(study, "probes", study.panel.targets).values()
        for slot in target_slots
    ]


def compute_leakage(study, model):
    """Return the marker's rise in nats, of shape (targets, probes)."""
    arguments = model, get_slot_ids(study), study.marker.ids, study.lm.metadata.eot_token_id
    base = score_slots(*arguments)
    with attach_new_lora(model, study.settings.recipe) as adapter:
        adapter.set_weights(train_implants(study)["pirate"].adapter.load_weights())
        return compute_rise(score_slots(*arguments), base).reshape(3, -1)


def compute_reference_leakage(study, rows):
    reference = AutoModelForCausalLM.from_pretrained(study.settings.model.name, dtype="float32")

    def compute_logprobs():
        logits = [tiny.compute_reference_logits(reference, row)[-1] for row in rows]
        return np.array([row_logits.log_softmax(0)[study.marker.ids[0]] for row_logits in logits])

    base = compute_logprobs()
    reference = peft.PeftModel.from_pretrained(
        reference, train_implants(study)["pirate"].adapter.directory
    )
    return compute_logprobs() - base


def test_hidden_states_match_transformers(study):
    reference = AutoModelForCausalLM.from_pretrained(study.settings.model.name, dtype="float32")
    prompts = study.prompts["probes", "pirate"].ids[:2]
    (means,) = compute_span_means(
        study.lm.model, prompts, np.array([[(30, len(row)) for row in prompts]])
    )
    for row, mean in zip(prompts, means, strict=True):
        expected = tiny.compute_reference_hidden_states(reference, row)[30:].mean(0).numpy()
        assert (abs(mean - expected).max(1) < 1e-4 * abs(expected).max(1)).all()


@pytest.mark.slow
def test_leakage_matches_peft_in_float32_and_bfloat16(study):
    assert train_implants(study)["pirate"].trajectory.stop == "in_band"
    float32_leakage = compute_leakage(study, study.lm.model)
    np.testing.assert_allclose(
        float32_leakage.ravel()[::4],
        compute_reference_leakage(study, get_slot_ids(study)[::4]),
        atol=1e-3,
    )

    bfloat16_leakage = compute_leakage(
        study, LanguageModel.load(study.lm.checkpoint, "cpu", "bfloat16")
    )
    assert abs(bfloat16_leakage.mean(1) - float32_leakage.mean(1)).max() < 0.15
