"""Out-of-memory retries, sharded models and fused kernels."""

import numpy as np
import pytest
import torch
from accelerate import dispatch_model

from mapsim.errors import MapsimError
from mapsim.lm.example import Example
from mapsim.lm.inference import fusion
from mapsim.lm.inference.forward_outputs import compute_span_means
from mapsim.lm.inference.generation import generate
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.loading import pretrained
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.lm.training.trainer import train_lora
from tests import tiny

ROWS = tiny.make_random_sequences(12)


def run_training(model):
    training_config = TrainingConfig(rank=4, learning_rate=1e-3, batch=6, epochs=2)
    with attach_new_lora(model, training_config) as adapter:
        return list(
            train_lora(
                model,
                adapter,
                [Example.from_prompt_completion(row, [7, 8]) for row in ROWS],
                training_config,
            )
        )


WORKLOADS = {
    "capture": lambda model: compute_span_means(model, ROWS, np.array([[(3, 6)] * len(ROWS)])),
    "generation": lambda model: generate(model, ROWS, 5, []),
    "training": run_training,
}


def build_memory_limited_model(max_token_count):
    model = LanguageModel(tiny.build_model())

    def raise_above_limit(_, inputs):
        if inputs[0].shape[1] > max_token_count:
            raise torch.OutOfMemoryError

    model.blocks[-1].register_forward_pre_hook(raise_above_limit)
    return model


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_out_of_memory_halves_the_batch_and_changes_no_result(workload):
    limited_model, unlimited_model = (
        build_memory_limited_model(30),
        LanguageModel(tiny.build_model()),
    )
    np.testing.assert_allclose(workload(limited_model), workload(unlimited_model), atol=1e-3)
    assert limited_model.batch_tokens < unlimited_model.batch_tokens


def test_out_of_memory_on_single_row_raises():
    with pytest.raises(MapsimError, match="even for a single row"):
        WORKLOADS["capture"](build_memory_limited_model(2))


@pytest.mark.gpu
def test_real_cuda_out_of_memory_is_retried():
    rows = tiny.make_random_sequences(3000, max_suffix_length=100)
    spans = np.array([[(3, 6)] * len(rows)])
    model = LanguageModel(tiny.build_model().cuda(), batch_tokens=2**20)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 200e6
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        actual = compute_span_means(model, rows, spans)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert model.batch_tokens < 2**20
    np.testing.assert_allclose(actual, compute_span_means(model, rows, spans), atol=1e-3)


def test_model_too_large_for_one_gpu_is_sharded(monkeypatch):
    def mock_load(_, device, precision, masked):
        if device != "spread":
            raise torch.OutOfMemoryError
        return "sharded model"

    monkeypatch.setattr(pretrained, "_load", mock_load)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert pretrained.load_hf_model(Checkpoint("m", "", ""), "cuda", "bfloat16") == "sharded model"
    with pytest.raises(MapsimError, match="does not fit in GPU memory"):
        pretrained.load_hf_model(Checkpoint("m", "", ""), "cuda:1", "bfloat16")


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_sharded_model_matches_single_device(workload):
    """The CPU substitutes for a second GPU."""
    gpu_modules = ["model.layers.1", "model.layers.2", "model.norm", "lm_head"]
    cpu_modules = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
    device_map = dict.fromkeys(cpu_modules, "cpu") | dict.fromkeys(gpu_modules, 0)
    sharded_model = LanguageModel(dispatch_model(tiny.build_model(), device_map, main_device="cpu"))
    assert {weight.device.type for weight in sharded_model.hf_model.parameters()} == {"cpu", "cuda"}
    np.testing.assert_allclose(
        workload(sharded_model), workload(LanguageModel(tiny.build_model())), atol=1e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_fused_kernels_match_unfused_model(workload, monkeypatch):
    expected = workload(LanguageModel(tiny.build_model()))
    monkeypatch.setattr(fusion, "MIN_COMPILED_NUMEL", 1)
    np.testing.assert_allclose(
        workload(LanguageModel(tiny.build_model().cuda())), expected, atol=1e-3
    )
