"""Stores of format 1 remain readable under the same keys. See format_1_jobs.py."""

import json
import shutil
from pathlib import Path

import pytest

from mapsim.leakage.pipeline.panel import load_contexts
from mapsim.leakage.settings import StudySettings
from mapsim.store import CacheKey, Store, cache_entry
from mapsim.store.fingerprint import fingerprint_files
from mapsim.store.prune import Choice, prune
from tests import tiny
from tests.runners.composition import run_composed_stage
from tests.store import format_1_jobs

FIXTURE = Path(__file__).parent / "format_1"


@pytest.fixture
def store_directory(tmp_path):
    shutil.unpack_archive(FIXTURE / "store.zip", tmp_path / "store")
    return tmp_path / "store"


def test_every_entry_opens_under_its_key_and_survives_pruning(store_directory):
    entry_directories = sorted(store_directory.glob("*/*/"))
    inventory, removed_items = prune(store_directory, Choice(), verify=True)
    assert {item.kind for item in removed_items} == {"locks"}
    assert [item.path for item in inventory.items if item.state == "whole"] == entry_directories
    assert {item.model for item in inventory.items} == {
        f"{format_1_jobs.MODEL}@{format_1_jobs.COMMIT}",
        "",
    }
    for entry_directory in entry_directories:
        manifest = cache_entry.read_manifest(entry_directory)
        cache_key = CacheKey(manifest["kind"], "", manifest["inputs"], manifest["version"])
        entry = Store(store_directory, verify=True).get_or_build(cache_key, pytest.fail)
        assert (entry.directory, entry.digest) == (entry_directory, manifest["digest"])
        for name, suffix in (name.split(".") for name in manifest["bytes"]):
            assert (entry.read_json if suffix == "json" else entry.read_arrays)(name)


def test_battery_builds_nothing_and_matches_recorded_result(store_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (format_1_jobs.create_snapshot_directory(tmp_path) / "config.json").touch()
    # The defaults of the release that wrote the fixture.
    old_defaults = ["inference.fair_trial=false", "gradient_batches=8", "gradient_questions=100"]
    overrides = [*format_1_jobs.BATTERY, *old_defaults]
    results = flatten_json(
        run_composed_stage(store := Store(store_directory), *overrides).to_dict()
    )
    recorded = flatten_json(json.loads((FIXTURE / "results.json").read_bytes())["battery"])
    assert (store.built, bool(store.reused)) == ({}, True)
    # This hashes floats, whose last digits depend on the CPU. They are compared below.
    recorded.pop(".cells_hash", None)
    for key, value in recorded.items():
        if key.endswith(".adapter"):  # A path in the store, which results no longer include.
            continue
        assert results[key] == (
            pytest.approx(value, abs=1e-6, rel=1e-6) if isinstance(value, float) else value
        ), key


def test_predict_reuses_gradients_margins_and_adapter(store_directory, tmp_path, monkeypatch):
    """Only scored completions are built, because format 1 has none."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny.save_model(format_1_jobs.create_snapshot_directory(tmp_path))
    recorded = json.loads((FIXTURE / "results.json").read_bytes())["predict"]["contexts"]
    builtin_contexts = load_contexts(StudySettings())
    fields = [
        {"name": n, "system": builtin_contexts[n].system, "wrap": builtin_contexts[n].wrap}
        for n in recorded
    ]
    (tmp_path / "contexts.yaml").write_text(json.dumps(fields))
    files = [f"{name}={FIXTURE / name}.jsonl" for name in ["train", "behavior"]]
    store, contexts = Store(store_directory), f"contexts={tmp_path}/contexts.yaml"
    actual = run_composed_stage(store, *format_1_jobs.PREDICT, *files, contexts).to_dict()[
        "contexts"
    ]
    assert not store.built.keys() & {"directions", "slopes", "levels", "finetunes"}
    for name, row in recorded.items():
        for key in ["base", "measured", "rank"]:
            assert actual[name][key] == pytest.approx(row[key], abs=1e-6)


def flatten_json(value, key=""):
    """Flatten nested dicts and lists into a dict with dotted keys."""
    if not isinstance(value, dict | list):
        return {key: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for name, part in parts for k, v in flatten_json(part, f"{key}.{name}").items()}


def test_model_directory_fingerprint_is_unchanged(tmp_path):
    (tmp_path / "config.json").write_bytes(b"hi\n")
    actual = fingerprint_files([tmp_path / "config.json"], Store(tmp_path / "store"), "")
    assert actual == "f1df9b76d1795cc9c83e74505b945657"
