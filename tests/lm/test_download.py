"""Tests of stage=fetch, which downloads models for offline use."""

from pathlib import Path

from mapsim.finetune.tuned_model import find_adapter
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.store import Store
from tests.command import run_command


def test_fetched_model_loads_offline(hub, tiny_model, tmp_path, monkeypatch):
    skipped_files = {"pytorch_model.bin": b"again", "onnx/config.json": b"{}", "code.py": b""}
    hub.add("lab/tiny", tiny_model).update(skipped_files)
    result = run_command(tmp_path, "stage=fetch", "model.name=lab/tiny", "tracker=none")
    directory = Path(result.results["folders"]["lab/tiny"])
    assert {path.name for path in directory.iterdir()} == {
        path.name for path in tiny_model.iterdir()
    }

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model_handle = ModelHandle(
        ModelSettings("lab/tiny"), EngineSettings(device="cpu"), Store(tmp_path)
    )
    assert model_handle.checkpoint.fingerprint == f"lab/tiny@{hub.commit}"
    assert len(model_handle.model.blocks) == model_handle.metadata.num_hidden_layers


def test_fetch_downloads_finetune_base_and_judge(hub, tiny_model, tmp_path, monkeypatch):
    for name in ["lab/base", "lab/tuned", "lab/judge"]:
        hub.add(name, tiny_model)
    hub.repositories["lab/lora"] = {
        "adapter_config.json": b'{"peft_type": "LORA", "base_model_name_or_path": "lab/base"}',
        "adapter_model.safetensors": b"weights",
    }

    def run_fetch(*overrides):
        result = run_command(tmp_path, "study=finetune", "stage=fetch", "tracker=none", *overrides)
        assert result.results["warnings"] == []
        return result.results["folders"]

    assert run_fetch("adapter=lab/lora", "judge=lab/judge").keys() == {
        "lab/lora",
        "lab/base",
        "lab/judge",
    }
    directories = run_fetch("model.name=lab/base", "tuned=lab/tuned", f"judge={hub.url}")
    assert directories.keys() == {"lab/base", "lab/tuned"}
    assert all(Path(directory, "model.safetensors").is_file() for directory in directories.values())

    served_keys = [f"endpoint={hub.url}/v1", "tuned=served"]
    for overrides, expected in [
        (["tuned=lab/tuned", "baseline=lab/lora"], {"lab/tuned", "lab/lora", "lab/base"}),
        (["tuned=lab/tuned", "baseline=lab/judge"], {"lab/tuned", "lab/judge"}),
        ([*served_keys, "model.name=lab/base"], set()),
        ([*served_keys, "model.name=lab/base", "base_endpoint=local"], {"lab/base"}),
        (
            ["adapter=lab/lora", f"base_endpoint={hub.url}/v1", "baseline=v1"],
            {"lab/lora", "lab/base"},
        ),
    ]:
        assert run_fetch(*overrides).keys() == expected

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert find_adapter("lab/lora", Store(tmp_path / "store"))[1].name == "lab/base"
