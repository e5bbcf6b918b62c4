import json
import os

import pytest

from mapsim.store import CacheKey
from mapsim.store.migrations import (
    LegacyJob,
    read_legacy_job,
    resolve_fingerprint_hashes,
    resolve_training_cache_key,
)


@pytest.mark.parametrize(
    ("is_stored", "expected_engine"), [(True, "vllm"), (False, "transformers")]
)
def test_training_key_includes_engine_only_if_already_stored(is_stored, expected_engine):
    cache_key = CacheKey("finetunes", "label", {"engine": "vllm", "rows": "abc"})
    expected = CacheKey("finetunes", "label", {"engine": expected_engine, "rows": "abc"})
    assert resolve_training_cache_key(cache_key, lambda _: is_stored).key == expected.key


def test_newest_fingerprint_that_adds_only_ignored_files_is_reused():
    def is_ignored(name):
        return name == "notes.txt"

    current = {"config.json": "a"}
    older, newer = current | {"notes.txt": "b"}, current | {"notes.txt": "c"}
    unrelated = [(3, current), (4, {"config.json": "z", "notes.txt": "b"})]
    assert resolve_fingerprint_hashes(current, unrelated, is_ignored) == current
    stored_fingerprints = [(2, newer), (1, older), *unrelated]
    assert resolve_fingerprint_hashes(current, stored_fingerprints, is_ignored) == newer


def test_legacy_job_excludes_edited_and_unlinked_files(tmp_path):
    contents = {
        "results.json": json.dumps({"format": 1, "stage": "dry_run", "store": {}, "versions": {}}),
        "a b.csv": "",
        "unlinked.csv": "",
        "report.html": '<a href="a%20b.csv">CSV</a><a href="edited.csv">CSV</a>',
        "edited.csv": "",
    }
    for modified_at, (name, text) in enumerate(contents.items()):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (modified_at, modified_at))
    assert read_legacy_job(tmp_path).file_names == []

    (tmp_path / ".hydra").mkdir()
    (tmp_path / ".hydra" / "hydra.yaml").write_text("hydra:\n  job:\n    name: mapsim\n")
    expected_names = [".hydra/hydra.yaml", "results.json", "report.html", "a b.csv"]
    assert read_legacy_job(tmp_path) == LegacyJob(expected_names, is_dry_run=True)
