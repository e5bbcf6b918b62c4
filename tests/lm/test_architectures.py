"""Compare hybrid, MoE, logit-scaling, LongRoPE and quantized models with transformers and PEFT."""

import json
import logging
import sys
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from safetensors.numpy import save_file

from mapsim.errors import MapsimError
from mapsim.lm.example import Example
from mapsim.lm.inference.forward_outputs import compute_span_means
from mapsim.lm.inference.generation import generate
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.scoring import compute_logprob_gradient, compute_sequence_logprobs
from mapsim.lm.loading.checkpoint import resolve_checkpoint
from mapsim.lm.loading.pretrained import load_config
from mapsim.lm.loading.quantization import import_bitsandbytes
from mapsim.lm.settings import ModelSettings, TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora, load_adapter
from mapsim.store import Store
from tests import tiny

PADDED_ARCHITECTURES = ["qwen3_5_text", "gpt_oss", "lfm2", "falcon", "llama4_text"]
ROWS = tiny.make_random_sequences(4)
# Two turns of each row are scored, with a gap between them.
EXAMPLES = [Example(row, [2, 3, len(row) - 2, len(row) - 1]) for row in ROWS]
TRAINING_CONFIG = TrainingConfig(rank=2, alpha=4)


def make_checkpoint(directory):
    return resolve_checkpoint(ModelSettings(str(directory)), Store(directory.parent / "store"))


def assert_matches_reference(model, reference_model, directory):
    spans = np.array([[(5, len(row)) for row in ROWS]])
    expected = [
        tiny.compute_reference_hidden_states(reference_model, row)[5:].mean(0) for row in ROWS
    ]
    np.testing.assert_allclose(compute_span_means(model, ROWS, spans)[0], expected, atol=2e-3)

    with attach_new_lora(model, TRAINING_CONFIG) as adapter:
        rng = np.random.default_rng(0)
        adapter.set_weights(
            {k: rng.normal(0, 0.05, w.shape) for k, w in adapter.copy_weights().items()}
        )
        gradients = compute_logprob_gradient(
            model, list(adapter.parameters.values()), EXAMPLES, [1] * len(ROWS)
        )[1]
    save_file(adapter.copy_weights(), directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps(adapter.config))
    reference_model = peft.PeftModel.from_pretrained(
        reference_model, directory, is_trainable=True
    ).eval()
    expected_logprobs = torch.stack(
        [tiny.compute_reference_logprob(reference_model, example) for example in EXAMPLES]
    )
    expected_logprobs.sum().backward()
    expected_gradients = {
        n.replace(".default", ""): p.grad
        for n, p in reference_model.named_parameters()
        if "lora_" in n
    }
    actual_gradients = dict(
        zip(adapter.parameters, (tensor.cpu() for tensor in gradients), strict=True)
    )
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-2, rtol=1e-2)

    with load_adapter(model, directory):
        np.testing.assert_allclose(
            compute_sequence_logprobs(model, EXAMPLES), expected_logprobs.detach(), atol=2e-3
        )
        stop_token_ids = set(range(100))
        expected = [
            tiny.generate_reference_greedy(reference_model, row, 6, stop_token_ids) for row in ROWS
        ]
        assert generate(model, ROWS, 6, stop_token_ids) == expected
        seeds = [[n] for n in range(len(ROWS))]
        assert generate(model, ROWS, 3, [], seeds)[1:2] == generate(model, ROWS[1:2], 3, [], [[1]])


@pytest.mark.parametrize("architecture", tiny.EXTRA_ARCHITECTURES)
def test_architecture_matches_transformers_and_peft(architecture, device, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "mapsim"):
        model = LanguageModel(tiny.build_model(architecture).to(device))
    assert (
        model.is_padded
        == (architecture in PADDED_ARCHITECTURES)
        == caplog.text.count("Using padded rows")
    )
    assert_matches_reference(model, tiny.build_model(architecture), tmp_path)


def test_row_crossing_longrope_threshold_is_prefilled_again():
    model, reference_model = LanguageModel(tiny.build_model("phi3")), tiny.build_model("phi3")
    prompts = [list(range(20, 20 + length)) for length in [4, 10, 12, 13]]
    assert generate(model, prompts, 5, []) == [
        tiny.generate_reference_greedy(reference_model, p, 5, []) for p in prompts
    ]


def test_4bit_model_matches_dequantized_model(tmp_path):
    pytest.importorskip("bitsandbytes")
    directory = tiny.save_4bit(tmp_path / "model")
    model = LanguageModel.load(make_checkpoint(directory), "cpu", "float32")
    assert_matches_reference(model, tiny.load_dequantized_model(directory), tmp_path)
    assert model.blocks[0].mlp.up_proj.weight.dtype == torch.uint8


def test_4bit_model_preserves_small_update_and_gradient_in_bfloat16(tmp_path):
    pytest.importorskip("bitsandbytes")
    model = LanguageModel.load(
        make_checkpoint(tiny.save_4bit(tmp_path / "model")), "cpu", "bfloat16"
    )
    x = torch.randn(10_000, 64).bfloat16().requires_grad_()
    with attach_new_lora(model, TRAINING_CONFIG):
        layer = model.blocks[0].self_attn.o_proj
        before = layer(x)
        actual_gradient, expected_gradient = (
            torch.autograd.grad(y.sum(), x)[0] for y in [before, layer.base_layer(x)]
        )
        assert (actual_gradient - expected_gradient).norm() < 0.01 * expected_gradient.norm()
        layer.lora_B.default.weight.data.normal_(std=2e-4)
        update = 2 * layer.lora_B.default(layer.lora_A.default(x.float()))
        preserved_fraction = ((layer(x).float() - before) * update).sum() / update.square().sum()
        assert preserved_fraction.item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe", "qwen3_5_text"])
def test_new_adapter_excludes_experts_and_trains_in_bfloat16(architecture, device):
    gradients_by_precision = []
    for precision in [torch.float32, torch.bfloat16]:
        # Both experts are always active, so rounding cannot change the routing.
        hf_model = tiny.build_model(architecture, initializer_range=0.05, num_local_experts=2)
        model = LanguageModel(hf_model.to(device, precision))
        with attach_new_lora(model, TRAINING_CONFIG) as adapter:
            assert not any(".experts" in key or ".gate." in key for key in adapter.parameters)
            gradients = compute_logprob_gradient(
                model, list(adapter.get_lora_b_parameters().values()), EXAMPLES, [1] * len(ROWS)
            )[1]
        gradients_by_precision.append(torch.cat([tensor.flatten() for tensor in gradients]))
    assert (
        gradients_by_precision[1] - gradients_by_precision[0]
    ).norm() < 0.1 * gradients_by_precision[0].norm()


@pytest.mark.parametrize(
    ("quantization", "expected_name"),
    [({"quant_method": "awq"}, "awq"), ({"load_in_8bit": True}, "bitsandbytes in 8 bits")],
)
def test_unsupported_quantization_config_raises(quantization, expected_name, tmp_path):
    hf_model = tiny.build_model()
    hf_model.save_pretrained(tmp_path / "model")
    hf_model.config.quantization_config = quantization
    hf_model.config.save_pretrained(tmp_path / "model")
    with pytest.raises(MapsimError, match=f"quantized with {expected_name}"):
        load_config(make_checkpoint(tmp_path / "model"))


def test_multimodal_only_model_matches_reference(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8}
    vision_config = sizes | {"model_type": "pixtral", "num_hidden_layers": 1, "image_size": 28}
    text_config = tiny.build_model("mistral", sliding_window=None).config.to_dict()
    config = transformers.Mistral3Config(text_config=text_config, vision_config=vision_config)
    reference_model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    reference_model.save_pretrained(tmp_path / "model")
    model = LanguageModel.load(make_checkpoint(tmp_path / "model"), "cpu", "float32")
    assert_matches_reference(model, reference_model, tmp_path)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_mxfp4_experts_are_dequantized(precision, tmp_path):
    """The format of gpt-oss checkpoints. Each byte holds two values, and 0x22 encodes (1, 1)."""
    reference_model, directory = (
        tiny.build_model("gpt_oss", initializer_range=0.05),
        tmp_path / "model",
    )
    weights = {}
    for key, weight in reference_model.state_dict().items():
        if ".experts." in key and key.endswith("_proj"):
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            weights[f"{key}_blocks"] = np.full((*shape, 16), 0x22, np.uint8)
            weights[f"{key}_scales"] = np.full(shape, 127 - 6, np.uint8)
            weight.fill_(2**-6)
        else:
            weights[key] = weight.numpy()
    reference_model.config.quantization_config = {"quant_method": "mxfp4"}
    reference_model.config.save_pretrained(directory)
    save_file(weights, directory / "model.safetensors")
    actual = compute_sequence_logprobs(
        LanguageModel.load(make_checkpoint(directory), "cpu", precision), EXAMPLES
    )
    expected = [
        tiny.compute_reference_logprob(reference_model, example).item() for example in EXAMPLES
    ]
    np.testing.assert_allclose(actual, expected, atol=1e-3 if precision == "float32" else 0.1)


def test_fp8_projections_are_dequantized(tmp_path):
    reference_model, directory = tiny.build_model("llama"), tmp_path / "model"
    weights = dict(reference_model.state_dict())
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        quantized = weights[key].to(torch.float8_e4m3fn)
        weights[key].copy_(quantized.float() / 2)
        scales = torch.full([size // 16 for size in quantized.shape], 0.5)
        weights |= {key: quantized, f"{key}_scale_inv": scales}
    config = deepcopy(reference_model.config)
    config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    config.save_pretrained(directory)
    safetensors.torch.save_file(weights, directory / "model.safetensors")
    assert_matches_reference(
        LanguageModel.load(make_checkpoint(directory), "cpu", "float32"), reference_model, tmp_path
    )


def test_mamba_adapter_excludes_projection_unsupported_by_peft():
    model = LanguageModel(tiny.build_model("mamba"))
    with attach_new_lora(model, TRAINING_CONFIG) as adapter:
        assert {key.split(".")[-3] for key in adapter.parameters} == {
            "in_proj",
            "x_proj",
            "dt_proj",
        }
        gradients = compute_logprob_gradient(
            model, list(adapter.get_lora_b_parameters().values()), EXAMPLES, [1] * len(ROWS)
        )[1]
    assert gradients[0].any()


def test_import_bitsandbytes_downloads_no_kernel(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with patch.dict(sys.modules, kernels=(kernels := SimpleNamespace(get_kernel=print))):
        sys.modules.pop("bitsandbytes", None)
        import_bitsandbytes()
        assert sys.modules["bitsandbytes"].get_kernel is None
        assert sys.modules["kernels"] is kernels
