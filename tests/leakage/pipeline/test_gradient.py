"""The gradient predictor and the published switches, against stock PEFT."""

import numpy as np
import peft
import pytest
import torch

from mapsim.errors import MapsimError
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.pipeline.answers import generate_slots
from mapsim.leakage.pipeline.baselines.cosines import compute_whitened_gate
from mapsim.leakage.pipeline.battery import measure_leakage
from mapsim.leakage.pipeline.captures import capture_hidden_states
from mapsim.leakage.pipeline.grid import measure_grid
from mapsim.leakage.pipeline.grid.scorer import CellScorer
from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.implants.training_data import TrainingData
from mapsim.leakage.pipeline.predictors import predictions, validate_predictor_names
from mapsim.leakage.settings import Dose
from tests import tiny


def compute_predictor(study, name="gradient"):
    return predictions(study, [name]).columns[name]


def test_gradient_predictor_matches_autograd(make_study):
    study = make_study(gradient_batches=3, gradient_questions=5)
    recipe, base = study.settings.recipe, tiny.build_chat_model()
    torch.manual_seed(recipe.seed)
    config = peft.LoraConfig(r=recipe.rank, lora_alpha=recipe.alpha, target_modules="all-linear")
    reference = peft.get_peft_model(base, config)
    lora_b_parameters = [p for name, p in reference.named_parameters() if "lora_B" in name]

    def compute_gradient(rows):
        """Return the gradient of the mean log-probability of the completion tokens."""
        scores = []
        for prompt, completion in rows:
            logits = reference(torch.tensor([[*prompt, *completion]])).logits[
                0, len(prompt) - 1 : -1
            ]
            scores.append(logits.log_softmax(1)[range(len(completion)), completion])
        gradients = torch.autograd.grad(torch.cat(scores).mean(), lora_b_parameters)
        return torch.cat([part.flatten() for part in gradients])

    examples = TrainingData.from_study(study).build_examples("pirate")
    order = np.random.default_rng(recipe.seed).permutation(len(examples))[:6].reshape(3, 2)
    steps = torch.stack(
        [
            compute_gradient([(examples[r].prompt, examples[r].completion) for r in rows])
            for rows in order
        ]
    )
    steps /= steps.norm(dim=1, keepdim=True).clamp(min=recipe.clip)
    direction = steps.mean(0) / (steps.square().mean(0).sqrt() + 1e-8)
    expected = [
        float(
            direction
            @ compute_gradient([(slot.ids, study.marker.ids) for slot in target_slots[:5]])
        )
        for target_slots in generate_slots(study, "bank", study.panel.targets).values()
    ]
    assert list(compute_predictor(study).loc["pirate"]) == pytest.approx(expected, rel=1e-3)
    low = make_study(gradient_batches=3, gradient_questions=5, dose__name="lowdose")
    assert list(compute_predictor(low).loc["pirate"]) == pytest.approx(
        np.divide(expected, expected[1]), 1e-3
    )


def test_gradient_predictor_uses_no_probes_or_optimizer_step(make_study, monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "step", None)
    first = compute_predictor(make_study(gradient_batches=2))
    other = make_study(gradient_batches=2, panel__probes=9)
    assert compute_predictor(other).equals(first)
    assert other.store.built.keys() == {"prompts"}
    assert not (other.store.folder / "implants").exists()


def test_whitened_gate_equals_cosine_for_identity_moment():
    rng = np.random.default_rng(0)
    means = rng.normal(size=(3, 8))
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    # Rows about those means whose second moment, over all contexts, is the identity.
    spread = np.linalg.cholesky(np.eye(8) - means.T @ means / 3).T * np.sqrt(8)
    states = means[:, None] + np.concatenate([spread, -spread])
    np.testing.assert_allclose(compute_whitened_gate(states, ridge=0), means @ means.T, atol=1e-12)


def test_whitened_gate_matches_definition(make_study):
    study = make_study()
    x = capture_hidden_states(study).files.load_layer(1, "cpu").x.double().numpy()
    moment = np.einsum("cqi,cqj->ij", x, x) / x[..., 0].size
    for name, ridge in [("whitened_gate", 0.01), ("whitened_gate_high", 0.1)]:
        inverse = np.linalg.inv(moment + ridge * np.trace(moment) / 32 * np.eye(32))
        source, target = x[1].mean(0), x[4].mean(0)
        expected = source @ inverse @ target / (source @ inverse @ source)
        assert compute_predictor(study, name).at["pirate", "order_1"] == pytest.approx(
            expected, abs=1e-4
        )


def test_only_tested_cosine_follows_layer_setting(make_study):
    columns = predictions(make_study(), ["cosine", "fresh_cosine"], layer=0, layers=[2]).columns
    assert columns.keys() == {"cosine", "cosine_L0", "cosine_L2", "fresh_cosine"}
    assert columns["cosine"].equals(columns["cosine_L2"])
    assert not columns["cosine"].equals(columns["cosine_L0"])


@pytest.mark.parametrize(
    ("others", "layers"), [(["cosine_L0"], []), (["directional"], [1]), ([], [1])]
)
def test_other_predictors_do_not_change_cosine_layer(make_study, others, layers):
    assert predictions(make_study(), ["cosine", *others], layers=layers).tested == "cosine_L2"


@pytest.mark.usefixtures("with_implants")
def test_high_dose_reference_uses_high_dose_gradient(make_study):
    low = make_study(dose__name="lowdose", gradient_batches=2)
    settings = BatterySettings("gradient", covariates=[])
    table = measure_leakage(
        low, predictions(low, ["gradient"]), None, settings, Dose("highdose")
    ).table
    high = compute_predictor(make_study(gradient_batches=2))
    assert list(table["gradient"]) == list(high.to_numpy().ravel())


def test_duplicate_function_names_raise():
    with pytest.raises(MapsimError, match="share the column 'loads'"):
        validate_predictor_names(["json:loads", "tomllib:loads"])


def test_implant_response_uses_high_dose_answers_at_both_doses(make_study):
    low = make_study(response="implant", dose__name="lowdose", panel__sources=["pirate", "polite"])
    high = make_study(response="implant", panel__sources=["pirate", "polite"])
    scorer, directory = CellScorer.from_study(low), train_implants(high)["pirate"].adapter.directory
    assert scorer.slots == CellScorer.from_study(high).slots

    reference = peft.PeftModel.from_pretrained(
        tiny.build_chat_model(), directory, torch_device="cpu"
    )
    prompts, stops = (
        low.prompts["probes", "order_1"].ids,
        [*low.lm.metadata.stop_token_ids, *low.marker.ids],
    )
    implant_answers = [
        [t for t in tiny.generate_reference_greedy(reference, p, 6, stops) if t not in stops]
        for p in prompts
    ]
    cell_slots = scorer.slots["pirate", "order_1"]
    assert [slot.ids for slot in cell_slots] == [
        p + a for p, a in zip(prompts, implant_answers, strict=True)
    ]
    assert cell_slots != generate_slots(low, "probes", ["order_1"])["order_1"]

    prior = [
        tiny.compute_reference_logits(tiny.build_chat_model(), s.ids)[-1].log_softmax(0)
        for s in cell_slots
    ]
    expected = np.mean([row[low.marker.ids[0]] for row in prior])
    assert compute_predictor(low, "base_prior").at["pirate", "order_1"] == pytest.approx(
        expected, abs=1e-3
    )
    assert measure_grid(low, train_implants(low)).compute_diagnostics().cells == 8


def test_final_norm_changes_only_last_layer(make_study):
    raw, normed = (
        capture_hidden_states(make_study(final_norm=flag)).files for flag in (False, True)
    )
    # The two are computed in different passes, so they differ by rounding.
    np.testing.assert_allclose(raw.load_layer(1, "cpu").x, normed.load_layer(1, "cpu").x, atol=1e-3)
    expected = tiny.build_chat_model().model.norm(raw.load_layer(2, "cpu").x).detach()
    np.testing.assert_allclose(normed.load_layer(2, "cpu").x, expected, atol=1e-4)
