"""Compare oneDNN matmuls with PyTorch's, and mixed precision with float32."""

import os
import re
import subprocess
import sys

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.lm.example import Example
from mapsim.lm.inference import matmul
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.sampling import sample_tokens
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION
from mapsim.lm.settings import ModelSettings, TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.lm.training.trainer import compute_loss_and_gradients
from tests import tiny
from tests.command import ROOT

needs_bfloat16 = pytest.mark.skipif(not matmul.has_bfloat16(), reason="no bfloat16 instructions")
EXAMPLES = [
    Example.from_prompt_completion(row, [7, tiny.END_OF_TURN, 9])
    for row in tiny.make_random_sequences(6)
]
LAYOUTS = [lambda m: m, lambda m: m.T.contiguous().T, lambda m: m.repeat(1, 2)[:, : m.shape[1]]]


def force_onednn(patch):
    """Select oneDNN regardless of the matrix size and the CPU vendor."""
    patch.setattr(matmul, "MIN_ONEDNN_MULTIPLICATIONS", 1)
    patch.setattr(matmul, "_is_amd", matmul.has_onednn)


def compute_gradients(model):
    with attach_new_lora(model, TrainingConfig(rank=4, alpha=8)) as adapter:
        rng = np.random.default_rng(0)
        adapter.set_weights(
            {k: rng.normal(0, 0.05, w.shape) for k, w in adapter.copy_weights().items()}
        )
        return compute_loss_and_gradients(
            model, list(adapter.parameters.values()), EXAMPLES, np.inf
        )[1]


@settings(max_examples=40, deadline=None)
@hypothesis.given(st.tuples(*[st.integers(1, 40)] * 3), st.tuples(*[st.sampled_from(LAYOUTS)] * 3))
def test_matmul_matches_torch_for_any_strides(sizes, layouts):
    rows, inner, columns = sizes
    torch.manual_seed(0)
    shapes = [(rows, inner), (inner, columns), (rows, columns)]
    left, right, addend = (
        apply_layout(torch.randn(s)) for apply_layout, s in zip(layouts, shapes, strict=True)
    )
    with pytest.MonkeyPatch.context() as patch:
        force_onednn(patch)
        torch.testing.assert_close(matmul.matmul(left, right), left @ right)
        torch.testing.assert_close(matmul.matmul(left, right, addend), left @ right + addend)


def test_gradients_match_between_backends(monkeypatch):
    expected = compute_gradients(LanguageModel(tiny.build_model()))
    force_onednn(monkeypatch)
    monkeypatch.setattr("mapsim.lm.inference.projections.MAX_PREPACKED_PARAMETER_COUNT", 0)
    actual = compute_gradients(LanguageModel(tiny.build_model()))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@needs_bfloat16
def test_mixed_precision_gradient_approximates_float32():
    exact, rounded = (
        compute_gradients(
            LanguageModel(
                tiny.build_model(initializer_range=0.05), use_mixed_precision=use_mixed_precision
            )
        )
        for use_mixed_precision in [False, True]
    )
    assert all(0 < (a - b).norm() < 0.05 * a.norm() for a, b in zip(exact, rounded, strict=True))


@needs_bfloat16
def test_mixed_precision_preserves_small_update_and_logits():
    model, x = LanguageModel(tiny.build_model(), use_mixed_precision=True), torch.randn(50, 32)
    torch.testing.assert_close(model.compute_logits(x), x @ model.hf_model.lm_head.weight.T)
    with attach_new_lora(model, TrainingConfig(rank=4, alpha=4)), torch.no_grad():
        layer = model.blocks[0].self_attn.o_proj
        before = layer(x)
        layer.lora_B.default.weight.normal_(std=2e-4)
        update = layer.lora_B.default(layer.lora_A.default(x))
        assert (layer(x) - before - update).norm() < 0.01 * update.norm()


def test_mixed_precision_on_gpu_raises():
    with pytest.raises(MapsimError, match="On a GPU, use bfloat16"):
        ModelSettings(precision="mixed").resolve_precision("cuda")


@pytest.mark.parametrize("vocab_size", [5, 256, 700])
def test_sample_tokens_inverts_the_cdf(vocab_size):
    torch.manual_seed(0)
    logits, uniforms = 4 * torch.randn(300, vocab_size), torch.rand(300, dtype=torch.float64)
    logits[:, ::3] = -torch.inf
    expected = (logits.double().softmax(1).cumsum(1) < uniforms[:, None]).sum(1)
    assert torch.equal(sample_tokens(logits, uniforms, FULL_DISTRIBUTION), expected)


@pytest.mark.skipif(not matmul.has_onednn(), reason="no oneDNN")
@pytest.mark.parametrize(
    ("other_shape_count", "expected_miss_count"), [(10, 1), (matmul.PRIMITIVE_CACHE_CAPACITY, 2)]
)
def test_onednn_primitive_cache_evicts_old_shapes(other_shape_count, expected_miss_count):
    """Count primitive creations for 99 rows in oneDNN's log, with other shapes between two uses."""
    weight_class = matmul.PrepackedWeight
    program = (
        f"import torch, {weight_class.__module__} as module\n"
        f"weight = module.{weight_class.__name__}(torch.ones(8, 8), torch.float32, True)\n"
        f"for rows in [99, *range(1, {other_shape_count} + 1), 99]:\n"
        "    weight.forward(torch.ones(rows, 8))"
    )
    environment = {key: value for key, value in os.environ.items() if "CACHE_CAPACITY" not in key}
    environment["ONEDNN_VERBOSE"] = "profile_create"
    log = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert len(re.findall(r"cache_miss,.*,(?:mb99ic8oc8|99x8:8x8),", log)) == expected_miss_count


@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP only on Linux")
@pytest.mark.parametrize(
    ("environment", "spin_count"), [({}, 3000), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_openmp_spin_count_is_low_unless_user_sets_wait_policy(environment, spin_count):
    command = [sys.executable, "-c", "import mapsim, torch"]
    variables = {"OMP_DISPLAY_ENV": "verbose"} | environment
    process = subprocess.run(
        command, cwd=ROOT, env=variables, capture_output=True, text=True, check=True
    )
    assert f"GOMP_SPINCOUNT = '{spin_count}'" in process.stderr
