"""Compare adapters and their training with unmodified PEFT."""

import json
import math
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import save_file
from transformers import get_scheduler

from mapsim.errors import MapsimError
from mapsim.lm.example import Example
from mapsim.lm.inference.forward_outputs import compute_last_hidden_states
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.scoring import compute_logprob_gradient, compute_sequence_logprobs
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.lm.training.fused_lora import FusedLoraLinear
from mapsim.lm.training.trainer import compute_loss_and_gradients, train_lora
from tests import tiny

TRAINING_CONFIG = TrainingConfig(
    rank=4, alpha=8, rank_stabilized=True, learning_rate=1e-3, batch=4, epochs=2
)
EXAMPLES = [
    Example.from_prompt_completion(row, [7, tiny.END_OF_TURN, 9][n % 2 :])
    for n, row in enumerate(tiny.make_random_sequences(10))
]


def perturb_adapter(adapter, noise_std=0.05):
    rng = np.random.default_rng(0)
    perturbed_weights = {
        k: w + rng.normal(0, noise_std, w.shape).astype("f4")
        for k, w in adapter.copy_weights().items()
    }
    adapter.set_weights(perturbed_weights)


def load_in_peft(reference_model, adapter, directory):
    save_file(adapter.copy_weights(), directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(adapter.config))
    return peft.PeftModel.from_pretrained(
        reference_model, directory, is_trainable=True, torch_device="cpu"
    ).eval()


def compute_reference_loss(reference_model, batch):
    """Return transformers' loss on a padded batch, with labels only for the completions."""
    ids = torch.zeros(len(batch), 30, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, example in enumerate(batch):
        start, stop = len(example.prompt), len(example.prompt) + len(example.completion)
        ids[row, :stop] = torch.tensor([*example.prompt, *example.completion])
        labels[row, start:stop] = ids[row, start:stop]
    return reference_model(ids, labels=labels).loss


def get_lora_parameters(reference_model):
    return {
        n.replace(".default", ""): p
        for n, p in reference_model.named_parameters()
        if p.requires_grad
    }


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("batch_tokens", [100, 4096])
def test_loss_and_gradient_cover_exactly_the_label_tokens(
    architecture, batch_tokens, device, tmp_path
):
    model = LanguageModel(tiny.build_model(architecture).to(device), batch_tokens)
    with attach_new_lora(model, TRAINING_CONFIG) as adapter:
        perturb_adapter(adapter)
        reference_model = load_in_peft(tiny.build_model(architecture), adapter, tmp_path)
        expected = compute_reference_loss(reference_model, EXAMPLES)
        expected.backward()
        loss, gradients = compute_loss_and_gradients(
            model, list(adapter.parameters.values()), EXAMPLES, np.inf
        )
        assert loss == pytest.approx(expected.item(), abs=1e-4)
        assert adapter.parameters.keys() == get_lora_parameters(reference_model).keys()
        for key, actual_gradient in zip(adapter.parameters, gradients, strict=True):
            np.testing.assert_allclose(
                actual_gradient.cpu(), get_lora_parameters(reference_model)[key].grad, atol=1e-3
            )
        expected_logprobs = [
            -compute_reference_loss(reference_model, [row]).item() * len(row.completion)
            for row in EXAMPLES
        ]
        assert compute_sequence_logprobs(model, EXAMPLES) == pytest.approx(
            expected_logprobs, abs=1e-3
        )


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_bfloat16_gradient_approximates_float32(architecture, device):
    gradients_by_precision = []
    for precision in [torch.float32, torch.bfloat16]:
        hf_model = tiny.build_model(architecture, initializer_range=0.05)
        model = LanguageModel(hf_model.to(device, precision))
        with attach_new_lora(model, TRAINING_CONFIG) as adapter:
            perturb_adapter(adapter)
            gradients_by_precision.append(
                compute_loss_and_gradients(model, list(adapter.parameters.values()), EXAMPLES, 1e9)[
                    1
                ]
            )
        assert all(weight.is_contiguous() for weight in hf_model.parameters())
    for exact, rounded in zip(*gradients_by_precision, strict=True):
        assert (rounded - exact).norm() < 0.1 * exact.norm()


def test_bfloat16_inference_matches_training_forward_pass(device):
    model = LanguageModel(tiny.build_model().to(device, torch.bfloat16))
    with attach_new_lora(model, TRAINING_CONFIG) as adapter:
        perturb_adapter(adapter)
        training_logprob = compute_logprob_gradient(
            model, list(adapter.parameters.values()), EXAMPLES, [1] * 10
        )[0]
        assert compute_sequence_logprobs(model, EXAMPLES).sum() == pytest.approx(
            training_logprob, abs=1e-2
        )


@pytest.mark.parametrize(
    "overrides",
    [
        {"schedule": "cosine"},
        {"schedule": "linear", "max_steps": 7, "weight_decay": 30.0},
        {"schedule": "linear", "max_steps": 4, "target_modules": ["q_proj", "v_proj", "lm_head"]},
    ],
)
def test_training_matches_reference_loop(overrides, device, tmp_path):
    training_config = replace(TRAINING_CONFIG, warmup=0.3, seed=0, **overrides)
    model = LanguageModel(tiny.build_model().to(device))
    with attach_new_lora(model, training_config) as adapter:
        reference_model = load_in_peft(tiny.build_model(), adapter, tmp_path)
        losses = list(train_lora(model, adapter, EXAMPLES, training_config))
    adapted_modules = {key.split(".")[-3] for key in adapter.parameters}
    assert sorted(adapted_modules) == sorted(training_config.target_modules or adapted_modules)

    parameters = list(get_lora_parameters(reference_model).values())
    steps = training_config.max_steps or 6
    optimizer = torch.optim.AdamW(parameters, 1e-3, weight_decay=training_config.weight_decay)
    schedule = get_scheduler(training_config.schedule, optimizer, math.ceil(0.3 * steps), steps)
    rng, expected = np.random.default_rng(0), []
    batches = [rows for _ in range(3) for rows in np.split(rng.permutation(10), [4, 8])]
    for rows in batches[:steps]:
        loss = compute_reference_loss(reference_model, [EXAMPLES[row] for row in rows])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        schedule.step()
        expected.append(loss.item())
    assert losses == pytest.approx(expected, abs=1e-3)


def test_dropout_is_seeded_acts_only_in_training_and_has_pefts_gradient():
    model, training_config = LanguageModel(tiny.build_model()), replace(TRAINING_CONFIG, epochs=1)

    def compute_losses(dropout):
        with attach_new_lora(model, replace(training_config, dropout=dropout)) as adapter:
            step_losses = list(
                train_lora(model, adapter, EXAMPLES, replace(training_config, dropout=dropout))
            )
            assert np.array_equal(
                compute_sequence_logprobs(model, EXAMPLES),
                compute_sequence_logprobs(model, EXAMPLES),
            )
        return step_losses

    assert compute_losses(0.5) == compute_losses(0.5) != compute_losses(0)
    with attach_new_lora(model, replace(training_config, dropout=0.5)) as adapter:
        perturb_adapter(adapter)
        layer, x = model.blocks[0].self_attn.q_proj.train(), torch.randn(9, 32, requires_grad=True)
        gradients = []
        for forward in [FusedLoraLinear.forward, peft.tuners.lora.Linear.forward]:
            torch.manual_seed(0)
            inputs = [x, layer.lora_A.default.weight, layer.lora_B.default.weight]
            gradients.append(torch.autograd.grad(forward(layer, x).square().sum(), inputs))
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_unknown_target_module_raises():
    training_config = replace(TRAINING_CONFIG, target_modules=["q_proj", "value"])
    with pytest.raises(MapsimError, match=r"names 'value'.*It has: q_proj, k_proj"):
        attach_new_lora(LanguageModel(tiny.build_model()), training_config).__enter__()


def test_adapter_is_seeded_targets_only_projections_and_detaches(device):
    model, rows = LanguageModel(tiny.build_model().to(device)), tiny.make_random_sequences(2)
    before, weights = compute_last_hidden_states(model, rows, [1, 1]), []
    for seed in [0, 0, 1]:
        with attach_new_lora(model, TrainingConfig(seed=seed)) as adapter:
            weights.append(np.concatenate([w.ravel() for w in adapter.copy_weights().values()]))
            assert len(adapter.parameters) == tiny.LAYER_COUNT * 7 * 2
            perturb_adapter(adapter)
            assert not torch.allclose(compute_last_hidden_states(model, rows, [1, 1]), before)
        assert torch.equal(compute_last_hidden_states(model, rows, [1, 1]), before)
    assert np.array_equal(weights[0], weights[1])
    assert not np.array_equal(weights[0], weights[2])


def test_mismatched_weight_keys_raise():
    with attach_new_lora(LanguageModel(tiny.build_model()), TRAINING_CONFIG) as adapter:
        renamed = {key.replace("base_model.", ""): w for key, w in adapter.copy_weights().items()}
        with pytest.raises(MapsimError, match="does not fit"):
            adapter.set_weights(renamed)


@pytest.mark.parametrize("projection", ["q_proj", "o_proj"], ids=["bias", "no bias"])
def test_update_below_one_ulp_is_preserved_in_bfloat16(projection, device):
    model = LanguageModel(tiny.build_model().to(device, torch.bfloat16))
    x = torch.randn(20_000, 32).to(device, torch.bfloat16)
    with attach_new_lora(model, TRAINING_CONFIG) as adapter, torch.no_grad():
        layer = getattr(model.blocks[0].self_attn, projection)
        before = layer(x).float()
        perturb_adapter(adapter, noise_std=2e-4)
        update = layer.lora_B.default(layer.lora_A.default(x.float())) * layer.scaling["default"]

        def compute_preserved_fraction(after):
            return float(((after.float() - before) * update).sum() / update.square().sum())

        assert compute_preserved_fraction(layer(x)) == pytest.approx(1, abs=0.05)
        # Control: adding to an already rounded output loses much of the update.
        assert compute_preserved_fraction(before.bfloat16() + update.bfloat16()) < 0.7
