"""Tests of model fingerprints, and of the errors for hub failures and invalid weights."""

import io
import os
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from mapsim.lm.loading.checkpoint import download_checkpoint, resolve_checkpoint
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.store import Store
from mapsim.store.fingerprint import fingerprint_files
from tests import tiny

WEIGHTS = "model.safetensors"


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def get_fingerprint(model_directory, tmp_path):
    return lambda: (
        resolve_checkpoint(
            ModelSettings(str(model_directory)), Store(tmp_path / "store")
        ).fingerprint
    )


def make_handle(name, tmp_path):
    settings = ModelSettings(str(name))
    return ModelHandle(settings, EngineSettings(device="cpu"), Store(tmp_path / "store"))


def test_fingerprint_ignores_unused_files(model_directory, get_fingerprint):
    fingerprints = [get_fingerprint()]
    logs = ["NOTES.txt", "trainer_state.json", "training_args.bin", "predictions.json"]
    for unused_file in [*logs, "adapter_config.json", "adapter_model.safetensors"]:
        (model_directory / unused_file).write_text("1")
        assert get_fingerprint() == fingerprints[0]
    for loaded_file in ["merges.txt", "added_tokens.json", "pytorch_model.bin", "vocab.json"]:
        (model_directory / loaded_file).write_text("1")
        fingerprints.append(get_fingerprint())
    assert len(set(fingerprints)) == 5


def test_stored_fingerprint_that_included_unused_files_is_reused(
    model_directory, get_fingerprint, tmp_path
):
    (model_directory / "trainer_state.json").write_text("{}")
    original = fingerprint_files(sorted(model_directory.iterdir()), Store(tmp_path / "store"), "")
    reopened_store = Store(tmp_path / "store")
    assert (
        resolve_checkpoint(ModelSettings(str(model_directory)), reopened_store).fingerprint,
        reopened_store.built,
    ) == (original, {})
    (model_directory / "NOTES.txt").write_text("Later")
    assert get_fingerprint() == original
    (model_directory / "chat_template.jinja").write_text("Another")
    assert get_fingerprint() != original


def test_fingerprint_detects_write_if_ctime_is_creation_time(
    model_directory, get_fingerprint, monkeypatch
):
    def stat_with_fixed_ctime(path, **kwargs):
        stat_result = os.stat(path, **kwargs)  # noqa: PTH116
        fields = {
            name: getattr(stat_result, name) for name in dir(stat_result) if name.startswith("st_")
        }
        return SimpleNamespace(**fields | {"st_ctime_ns": 1})

    monkeypatch.setattr(Path, "stat", stat_with_fixed_ctime)
    original = get_fingerprint()
    (model_directory / WEIGHTS).write_bytes((model_directory / WEIGHTS).read_bytes()[:-1] + b"\1")
    assert get_fingerprint() != original


def test_nan_weight_error_names_parameter(model_directory, tmp_path):
    weights = load_file(model_directory / WEIGHTS)
    weights[name := "model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(weights, model_directory / "new")
    (model_directory / "new").replace(model_directory / WEIGHTS)
    with pytest.raises(MapsimError, match=f"NaN or inf in its weight {name}"):
        _ = make_handle(model_directory, tmp_path).model


def test_bin_weights_load_without_conversion_request(hub, tiny_model, tmp_path, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    files = hub.add("lab/m", tiny_model)
    torch.save(tiny.build_chat_model().state_dict(), buffer := io.BytesIO())
    files["pytorch_model.bin"] = buffer.getvalue()
    del files[WEIGHTS]
    assert make_handle("lab/m", tmp_path).model.blocks
    for thread in threading.enumerate():
        if "conversion" in thread.name:
            thread.join()
    assert (hub.conversion_requests, os.environ.get("DISABLE_SAFETENSORS_CONVERSION")) == ([], None)


@pytest.mark.parametrize(
    ("status", "message"), [(429, r"rate-limited.*\(429\)"), (503, r"\(503\)")]
)
def test_transient_hub_error_reports_http_status(
    hub, tiny_model, tmp_path, monkeypatch, status, message
):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.add("lab/m", tiny_model)
    checkpoint = make_handle("lab/m", tmp_path).checkpoint
    hub.forced_status = status
    for action in [lambda: make_handle("lab/n", tmp_path), lambda: download_checkpoint(checkpoint)]:
        with pytest.raises(MapsimError, match=message):
            action()


def test_interrupted_download_raises_and_retry_succeeds(hub, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.add("lab/m", tiny_model)
    model_handle = make_handle("lab/m", tmp_path)
    hub.interrupted_file = WEIGHTS
    for action in [
        lambda: download_checkpoint(model_handle.checkpoint),
        lambda: model_handle.model,
    ]:
        with pytest.raises(MapsimError, match=r"'lab/m'.*interrupted"):
            action()
    hub.interrupted_file = None
    assert (download_checkpoint(model_handle.checkpoint) / WEIGHTS).read_bytes() == (
        tiny_model / WEIGHTS
    ).read_bytes()
