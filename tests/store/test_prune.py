"""Listing and pruning, and the files that pruning must never remove."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

from mapsim.errors import MapsimError
from mapsim.store import CacheKey, Store, locks
from mapsim.store.fingerprint import fingerprint_files
from mapsim.store.prune import SECONDS_PER_DAY, Choice, prune
from mapsim.store.survey import survey

HEX_KEY = "0123456789abcdef" * 2
SELECT_ALL = Choice(older_than_days=0)
REQUEST_INPUTS = {"endpoint": "http://localhost/v1", "body": {"model": "lab/a"}}
CACHE_KEYS = {
    "a1": CacheKey("answers", "a1", {"model": "lab/a@1"}),
    "a2": CacheKey("answers", "a2", {"model": "lab/a@2"}),
    "ab": CacheKey("answers", "ab", {"model": "lab/ab@1"}),
    "old": CacheKey("cells", "old", {"model": "lab/a@1"}),
    "derived": CacheKey("skill", "derived", {}),
    "asked": CacheKey("reply", "asked", REQUEST_INPUTS),
}


@pytest.fixture
def store_directory(tmp_path):
    Store(tmp_path / "store").fetch_each("", CACHE_KEYS, lambda name: {"x.json": name})
    for file in get_entry_directory(tmp_path / "store", "old").iterdir():
        os.utime(file, (time.time() - 10 * SECONDS_PER_DAY,) * 2)
    return tmp_path / "store"


def get_entry_directory(store_directory, name):
    return store_directory / CACHE_KEYS[name].kind / CACHE_KEYS[name].key


def list_remaining_entries(store_directory):
    return {name for name in CACHE_KEYS if get_entry_directory(store_directory, name).exists()}


def read_tree(store_directory):
    return {path: path.is_file() and path.read_bytes() for path in store_directory.rglob("*")}


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(
    ("choice", "removed_labels"),
    [
        (Choice(), set()),
        (Choice(kinds=["cells", "skill"]), {"old", "derived"}),
        (Choice(kinds=[]), set()),
        (Choice(models=["lab/a"]), {"a1", "a2", "old", "asked"}),
        (Choice(models=["lab/a@2", "lab/ab"]), {"a2", "ab"}),
        (Choice(older_than_days=9), {"old"}),
        (Choice(older_than_days=11), set()),
        (Choice(["answers"], ["lab/a@1"]), {"a1"}),
        (Choice(["answers"], older_than_days=9), set()),
        (SELECT_ALL, set(CACHE_KEYS)),
    ],
)
def test_prune_removes_selected_entries_and_dry_run_lists_them(
    store_directory, choice, removed_labels
):
    before = read_tree(store_directory)
    planned = prune(store_directory, choice, dry_run=True)[1]
    assert read_tree(store_directory) == before
    assert prune(store_directory, choice)[1] == planned
    assert (
        {item.label for item in planned}
        == removed_labels
        == set(CACHE_KEYS) - list_remaining_entries(store_directory)
    )


def test_local_model_is_listed_and_selected_by_path(store_directory, tmp_path, monkeypatch):
    write_file(config := tmp_path / "my model" / "config.json")
    model_fingerprint = fingerprint_files([config], Store(store_directory), "")
    Store(store_directory).get_or_build(
        CacheKey("answers", "mine", {"model": model_fingerprint}), lambda: {"x.json": 1}
    )
    monkeypatch.chdir(tmp_path)
    (removed_item,) = prune(store_directory, Choice(models=["./my model/"]))[1]
    assert (removed_item.label, removed_item.model) == (
        "mine",
        f"{config.parent}@{model_fingerprint}",
    )


@pytest.mark.parametrize("choice", [Choice(["cells", "cell"]), Choice(models=["lab/a", "lab"])])
def test_unknown_filter_value_raises_and_removes_nothing(store_directory, choice):
    with pytest.raises(MapsimError, match=r"Unknown prune\..* Choose one of: (answers|lab/a@1),"):
        prune(store_directory, choice)
    assert list_remaining_entries(store_directory) == set(CACHE_KEYS)


def test_empty_choice_removes_only_corrupt_and_stale_items(store_directory):
    write_file(get_entry_directory(store_directory, "a1") / "x.json", '"a')
    (get_entry_directory(store_directory, "a2") / "unit.json").unlink()
    os.truncate(get_entry_directory(store_directory, "old") / "unit.json", 50)
    Store(store_directory).get_or_build(CacheKey("cells", "neighbour", {}), lambda: {"x.json": 1})
    write_file(store_directory / "skill" / f".{HEX_KEY}.{HEX_KEY}" / "x.json", "[1,")
    write_file(store_directory / "locks" / HEX_KEY)
    states = sorted((item.state, item.kind) for item in prune(store_directory, Choice())[1])
    corrupt_states = [("damaged", kind) for kind in ["answers", "answers", "cells"]]
    assert states == [*corrupt_states, ("debris", "locks"), ("debris", "skill")]
    assert list_remaining_entries(store_directory) == {"ab", "derived", "asked"}
    assert {item.state for item in survey(store_directory).items} == {"whole"}


def write_user_files(store_directory):
    write_file(store_directory / "thesis.tex", "Mine")
    write_file(store_directory / "cache" / HEX_KEY / "weights.safetensors", "Mine")
    write_file(store_directory / "game" / HEX_KEY / "unit.json", '{"format": 1, "kind": "archer"}')
    (store_directory / "empty" / HEX_KEY).mkdir(parents=True)
    write_file(store_directory / "answers" / "notes" / "x.json", "Mine")
    write_file(store_directory / "answers" / ".git" / "HEAD", "Mine")
    write_file(store_directory / "answers" / HEX_KEY / "photo.jpg", "Mine")
    write_file(store_directory / "locks" / "door")
    write_file(store_directory / "locks" / HEX_KEY, "Mine")


def test_prune_rejects_non_store_directory_without_writing(tmp_path):
    write_user_files(tmp_path)
    before = read_tree(tmp_path)
    for invalid_path in [tmp_path, tmp_path / "absent", tmp_path / "thesis.tex"]:
        with pytest.raises(MapsimError, match="There is no mapsim store in"):
            prune(invalid_path, SELECT_ALL)
    assert read_tree(tmp_path) == before


def test_prune_preserves_user_files(store_directory, tmp_path):
    write_user_files(store_directory)
    shutil.copytree(
        get_entry_directory(store_directory, "a1"), store_directory / "keep" / CACHE_KEYS["a1"].key
    )
    shutil.copytree(
        get_entry_directory(store_directory, "a1"), store_directory / "answers" / "my best"
    )
    write_file(get_entry_directory(store_directory, "a2") / "README.md", "Mine")
    for linked in [store_directory / "cells", get_entry_directory(store_directory, "ab")]:
        linked.symlink_to(linked.rename(tmp_path / linked.name))
    before = read_tree(tmp_path)
    prune(store_directory, SELECT_ALL)
    pruned_directories = [
        get_entry_directory(store_directory, name) for name in ["a1", "derived", "asked"]
    ]
    assert read_tree(tmp_path) == {
        path: data
        for path, data in before.items()
        if not {path, path.parent} & set(pruned_directories)
    }


def test_newer_format_entry_is_listed_and_blocks_pruning(store_directory):
    write_file(
        get_entry_directory(store_directory, "derived") / "unit.json", json.dumps({"format": 2})
    )
    assert [item.kind for item in survey(store_directory).items if item.state == "newer"] == [
        "skill"
    ]
    with pytest.raises(MapsimError, match="newer mapsim"):
        prune(store_directory, SELECT_ALL)
    assert list_remaining_entries(store_directory) == set(CACHE_KEYS)


def test_unreadable_entry_is_not_removed(store_directory, monkeypatch):
    def raise_permission_error(path):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "read_bytes", raise_permission_error)
    inventory, removed_items = prune(store_directory, SELECT_ALL)
    assert (removed_items, len(inventory.unrecognized_paths)) == ([], len(CACHE_KEYS))


def test_prune_fails_while_job_reads_store(store_directory):
    job = Store(store_directory)
    assert job.contains(CACHE_KEYS["a1"])
    with pytest.raises(MapsimError, match=f"in use by process {os.getpid()} on"):
        prune(store_directory, SELECT_ALL)
    assert (
        len(prune(store_directory, SELECT_ALL, dry_run=True)[1])
        == len(list_remaining_entries(store_directory))
        == len(CACHE_KEYS)
    )
    job.close()
    prune(store_directory, SELECT_ALL)
    assert not job.contains(CACHE_KEYS["a1"])


def test_locked_temporary_directory_is_not_stale(store_directory):
    write_file(store_directory / "skill" / f".{HEX_KEY}.{HEX_KEY}" / "x.json")
    with FileLock(store_directory / "locks" / HEX_KEY):
        assert {item.state for item in survey(store_directory).items} == {"whole"}
        with pytest.raises(MapsimError, match="in use by another job"):
            prune(store_directory, Choice())


def test_new_job_waits_for_pruning(store_directory, caplog):
    caplog.set_level("INFO")
    store_lock = locks.acquire_store_lock(store_directory)
    with ThreadPoolExecutor() as pool:
        job = pool.submit(Store(store_directory).contains, CACHE_KEYS["a1"])
        while "Waiting for" not in caplog.text and not job.done():
            time.sleep(0.01)
        shutil.rmtree(get_entry_directory(store_directory, "a1"))
        store_lock.release()
    assert not job.result()


@pytest.mark.parametrize("removed_count", [0, 1])
def test_interrupted_prune_can_be_resumed(store_directory, monkeypatch, removed_count):
    unlink, calls = Path.unlink, []

    def unlink_or_interrupt(path):
        if len(calls) == removed_count:
            raise KeyboardInterrupt
        calls.append(unlink(path))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", unlink_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            prune(store_directory, Choice(["skill"]))
    prune(store_directory, Choice(["skill"]))
    assert list_remaining_entries(store_directory) == set(CACHE_KEYS) - {"derived"}
