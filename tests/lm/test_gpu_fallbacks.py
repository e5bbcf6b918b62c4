"""GPU code paths, tested on a CPU with transformers' own planner and with mocks."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.accelerate import _get_device_map

from mapsim.errors import MapsimError
from mapsim.lm import gpus, settings
from mapsim.lm.example import Example
from mapsim.lm.handle import ModelHandle
from mapsim.lm.inference import matmul
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.scoring import compute_sequence_logprobs
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.loading.pretrained import load_hf_model
from mapsim.lm.model_cache import copy_with_shared_weights
from mapsim.lm.settings import EngineSettings, ModelSettings, TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.store import Store
from tests import tiny


@pytest.mark.parametrize(
    ("hidden_size", "intermediate_size", "layer_count", "gpu_gigabytes"),
    [(5120, 13824, 48, 24), (5120, 27648, 64, 48), (8192, 29568, 80, 80)],
    ids=["14B", "32B", "72B"],
)
def test_spread_fits_qwen_on_two_gpus(
    hidden_size, intermediate_size, layer_count, gpu_gigabytes, tiny_model, monkeypatch
):
    config = transformers.Qwen2Config(
        vocab_size=152064,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_hidden_layers=layer_count,
        num_attention_heads=hidden_size // 128,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        large_model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    memory = dict.fromkeys([0, 1], (gpu_gigabytes - 1) * 2**30)
    planned_devices = set()

    def plan_devices(*_, device_map, **__):
        planned_devices.update(_get_device_map(large_model, device_map, memory, None).values())
        return tiny.build_model(), {"missing_keys": [], "mismatched_keys": []}

    monkeypatch.setattr("transformers.integrations.accelerate.get_max_memory", dict)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", plan_devices)
    load_hf_model(Checkpoint(str(tiny_model), "main", ""), "spread", "bfloat16")
    assert planned_devices == {0, 1}


def test_float_product_avoids_out_dtype_before_ampere(monkeypatch):
    class MockCudaTensor(torch.Tensor):
        is_cuda = True

    def reject_product(*_, **__):
        raise RuntimeError("gemm input type at::BFloat16 and output type float is not supported")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    monkeypatch.setattr(torch, "mm", reject_product)
    left, right = torch.randn(3, 5).bfloat16(), torch.randn(5, 4).bfloat16()
    result = matmul.matmul_float32(left.as_subclass(MockCudaTensor), right)
    torch.testing.assert_close(result.as_subclass(torch.Tensor), left.float() @ right.float())


def test_auto_device_is_cpu_if_cuda_cannot_initialize(monkeypatch, caplog):
    monkeypatch.setattr(gpus, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert EngineSettings().find_device() == "cpu"
    assert "driver" in caplog.text
    with pytest.raises(MapsimError, match=r"engine\.device=cuda"):
        EngineSettings(device="cuda").find_device()


def test_out_of_memory_while_merging_experts_is_reported(tmp_path, monkeypatch):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    tiny.build_model("qwen3_moe").save_pretrained(tmp_path)
    monkeypatch.setattr(
        transformers.core_model_loading.MergeModulelist, "convert", raise_out_of_memory
    )
    with pytest.raises(MapsimError, match="does not fit in GPU memory"):
        load_hf_model(Checkpoint(str(tmp_path), "main", ""), "cpu", "float32")


def test_adapter_does_not_copy_weights_of_loaded_bfloat16_model():
    hf_model, examples = (
        tiny.build_model().bfloat16(),
        [Example.from_prompt_completion([5, 6, 7], [8, 9])],
    )
    shared, private = (
        LanguageModel(n)
        for n in (copy_with_shared_weights(hf_model), tiny.build_model().bfloat16())
    )
    results = []
    for model in (shared, private):
        with attach_new_lora(model, TrainingConfig(rank=4)) as adapter:
            for weight in adapter.get_lora_b_parameters().values():
                weight.data.fill_(0.05)
            results.append(compute_sequence_logprobs(model, examples).tolist())
    assert results[0] == results[1] != compute_sequence_logprobs(shared, examples).tolist()
    assert [w.data_ptr() for w in shared.hf_model.parameters()] == [
        w.data_ptr() for w in hf_model.parameters()
    ]


def test_auto_engine_is_transformers_for_4bit_model(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "find_spec", lambda _: True)
    path = shutil.copytree(tiny_model, tmp_path / "4bit") / "config.json"
    quantization = {"quantization_config": {"load_in_4bit": True}}
    path.write_text(json.dumps(json.loads(path.read_text()) | quantization))
    engine, store = EngineSettings(device="none"), Store(tmp_path / "store")
    handles = [ModelHandle(ModelSettings(str(d)), engine, store) for d in (tiny_model, path.parent)]
    assert [handle.engine_name for handle in handles] == ["vllm", "transformers"]


@pytest.mark.parametrize("fault", ["missing", "wrong result"])
def test_product_falls_back_if_onednn_operator_is_broken(fault, monkeypatch):
    def return_zeros(x, weight, *_):
        return torch.zeros(len(x), len(weight))

    operator = None if fault == "missing" else SimpleNamespace(default=return_zeros)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    monkeypatch.setattr(matmul, "has_onednn", matmul.has_onednn.__wrapped__)
    x, weight = torch.randn(8, 16), torch.randn(4, 16)
    result = matmul.PrepackedWeight(weight, torch.float32, prepack=True).forward(x)
    torch.testing.assert_close(result, x @ weight.T)
