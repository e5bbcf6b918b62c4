"""Every stage reuses the store that release 0.3.0 wrote, and gives that release's numbers."""

import json
import shutil
from pathlib import Path

import pytest

from mapsim.store.prune import Choice, prune
from tests.command import run_command
from tests.store.test_format_1 import flatten_json

ARCHIVE = Path(__file__).with_name("release_0_3_0") / "jobs.tar.xz"
JOB_NAMES = [
    *("battery", "generate", "capture", "similarity", "baselines", "implant", "grid", "behaviors"),
    *("predict", "predict_verified", "audit", "anaphora", "corpus", "measures"),
    *("paths", "verify", "field", "deposon_audit"),
]
METADATA_KINDS = {"fingerprint", "answer_format"}
"""Neither needs the model. The first depends on file times, and 0.3.0 did not have the second."""
UPGRADE_KEYS = ["sampling.temperature=1"]
"""The changelog's keys for sampling as 0.3.0 did."""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, unpacked := tmp_path_factory.mktemp("release"))
    return unpacked


def list_cache_entries(directory):
    entries = (directory / "outputs" / "store").glob("*/*/unit.json")
    return {path.parent for path in entries if path.parts[-3] not in METADATA_KINDS}


def test_every_cache_entry_is_intact(directory):
    survey, _ = prune(directory / "outputs" / "store", Choice(), verify=True)
    intact = {item.path for item in survey.items if item.state == "whole"}
    assert len(list_cache_entries(directory)) > 100
    assert list_cache_entries(directory) <= intact


@pytest.mark.parametrize("name", JOB_NAMES)
def test_stage_builds_nothing_and_gives_recorded_values(directory, name):
    job = json.loads((directory / "jobs.json").read_text())[name]
    is_finetune = "model.name=learner" in job["arguments"]
    arguments = [*job["arguments"], *(UPGRADE_KEYS if is_finetune else [])]
    entries = list_cache_entries(directory)
    actual = flatten_json(
        run_command(directory, *arguments, f"hydra.run.dir=new/{name}", draw=False).results
    )
    assert list_cache_entries(directory) == entries
    differences = {}
    for key, expected in flatten_json(job["results"]).items():
        if isinstance(expected, float):
            expected = pytest.approx(expected, abs=1e-6, rel=1e-5)
        if is_comparable(key, expected) and actual.get(key, "missing") != expected:
            differences[key] = (expected, actual.get(key, "missing"))
    assert differences == {}


def is_comparable(key, expected):
    """Text, paths, versions and cache counts may differ, as may a hash of computed floats."""
    is_text_or_path = isinstance(expected, str) and (
        " " in expected or expected.startswith(("out/", "outputs/"))
    )
    return not (
        is_text_or_path or key.startswith((".versions", ".store.")) or key.endswith(".cells_hash")
    )
