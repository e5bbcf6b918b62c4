import errno
import json
import os
import threading
import time

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import save_file

from mapsim.errors import MapsimError
from mapsim.store import CacheKey, Store, cache_entry
from mapsim.store.fingerprint import fingerprint_files
from mapsim.store.prune import Choice, prune
from tests.store.sample_entry import CACHE_KEY, make_content


def fail_if_called(*_):
    raise AssertionError("built again")


def test_entry_is_built_once_and_counted(tmp_path, caplog):
    caplog.set_level("INFO")
    first, second = Store(tmp_path), Store(tmp_path)
    assert first.get_or_build(CACHE_KEY, make_content) == second.get_or_build(
        CACHE_KEY, fail_if_called
    )
    assert (first.built, second.built, second.reused) == ({"numbers": 1}, {}, {"numbers": 1})
    assert caplog.messages[1] == "some numbers: built 0, reused 1"


def test_key_depends_on_inputs_and_version_but_not_label():
    assert CACHE_KEY.key == CacheKey("numbers", "other", {"size": [2, 3], "seed": 0}).key
    assert CACHE_KEY.key != CacheKey("numbers", "", {"seed": None, "size": [2, 3]}).key
    assert CACHE_KEY.key != CacheKey("numbers", "", CACHE_KEY.inputs, version=2).key
    assert (
        CACHE_KEY.key == "4df9752ec4ddca74df86c8cd89e851c0"
    )  # Keys must be stable across releases.


def test_values_beyond_float16_range_round_trip(tmp_path):
    entry = Store(tmp_path).get_or_build(CACHE_KEY, lambda: make_content(3e5))
    assert entry.read_arrays("a")["x"].tolist() == [[3e5] * 3] * 2
    assert entry.read_column("a", "x", 2).tolist() == [3e5] * 2


@pytest.mark.parametrize("name", ["a.safetensors", "b.json", "unit.json"])
def test_truncated_file_is_rebuilt(tmp_path, name):
    entry = Store(tmp_path).get_or_build(CACHE_KEY, make_content)
    os.truncate(entry.directory / name, 3)
    store = Store(tmp_path)
    assert store.get_or_build(CACHE_KEY, make_content) == entry
    assert store.built == {"numbers": 1}
    assert entry.read_json("b") == [1.0]


@pytest.mark.parametrize(
    "change",
    [
        *([], None, 1, "format", {}),
        *({name: None} for name in cache_entry.REQUIRED_MANIFEST_FIELDS),
        *(
            {"bytes": invalid_sizes}
            for invalid_sizes in [[], {}, {"b.json": "5"}, {"": 1}, {"../b.json": 5}]
        ),
        {"format": "1"},
        {"digest": "0" * 32},
    ],
    ids=str,
)
def test_malformed_manifest_is_rebuilt(tmp_path, change, caplog):
    manifest = (
        entry := Store(tmp_path).get_or_build(CACHE_KEY, make_content)
    ).directory / "unit.json"
    is_partial_update = change and isinstance(change, dict)
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | change if is_partial_update else change)
    )
    assert Store(tmp_path).get_or_build(CACHE_KEY, make_content) == entry
    assert "(some numbers) was corrupt" in caplog.text


def make_large_content(size=1 + cache_entry.MAX_EAGER_HASH_BYTES):
    return {"a.safetensors": {"x": np.zeros(size, np.uint8)}, "b.json": 1}


def replace_last_byte(path, mtime_offset=-1):
    """Change a file's last byte, and shift its modification time by `mtime_offset` seconds."""
    modified_at = path.stat().st_mtime
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    os.utime(path, (modified_at, modified_at + mtime_offset))


@pytest.mark.parametrize("case", ["small", "touched", "verify", "no hashes"])
def test_same_size_corruption_is_rebuilt_at_lookup(tmp_path, case):
    def build():
        return make_large_content(1) if case == "small" else make_large_content()

    entry_directory = Store(tmp_path).get_or_build(CACHE_KEY, build).directory
    if case == "no hashes":
        manifest = json.loads((entry_directory / "unit.json").read_text())
        del manifest["hashes"]
        (entry_directory / "unit.json").write_text(json.dumps(manifest))
    replace_last_byte(entry_directory / "a.safetensors", 1 if case == "touched" else -1)
    store = Store(tmp_path, verify=case == "verify")
    assert store.get_or_build(CACHE_KEY, build).read_arrays("a")["x"][-1] == 0
    assert store.built.total() == 1


@pytest.mark.parametrize("pruned", [False, True])
def test_dependents_of_corrupt_0_2_0_entry_are_rebuilt(tmp_path, pruned):
    def count_dependent_builds():
        store = Store(tmp_path)
        cache_key = CacheKey(
            "made", "", {"from": store.get_or_build(CACHE_KEY, make_large_content).digest}
        )
        store.get_or_build(cache_key, make_content)
        return store.built["made"]

    manifest = Store(tmp_path).get_or_build(CACHE_KEY, make_large_content).directory / "unit.json"
    manifest_fields = json.loads(manifest.read_text())
    manifest.write_text(
        json.dumps({name: manifest_fields[name] for name in cache_entry.REQUIRED_MANIFEST_FIELDS})
    )
    assert [count_dependent_builds(), count_dependent_builds()] == [1, 0]
    replace_last_byte(manifest.with_name("a.safetensors"))
    if pruned:
        prune(tmp_path, Choice())
    assert [count_dependent_builds(), count_dependent_builds()] == [1, 0]


def test_corrupt_large_file_raises_on_read_and_on_dependent_build(tmp_path):
    replace_last_byte(
        Store(tmp_path).get_or_build(CACHE_KEY, make_large_content).directory / "a.safetensors"
    )
    store = Store(tmp_path)
    entry = store.get_or_build(CACHE_KEY, fail_if_called)
    assert entry.read_json("b") == 1
    dependent_key = CacheKey("made", "", {"from": entry.digest})
    for use in [
        lambda: entry.read_arrays("a"),
        lambda: store.get_or_build(dependent_key, fail_if_called),
    ] * 2:
        with pytest.raises(MapsimError, match=r"a\.safetensors is corrupt.*store\.verify=true"):
            use()


@pytest.mark.parametrize("change", ["added", "saved over", "added, no manifest"])
def test_user_modified_entry_is_renamed_and_never_pruned(tmp_path, change, caplog):
    entry_directory = Store(tmp_path).get_or_build(CACHE_KEY, make_content).directory
    if change == "saved over":
        save_file({"x": np.ones(9)}, entry_directory / "a.safetensors")
        os.utime(entry_directory / "a.safetensors", (time.time() + 1,) * 2)
    else:
        save_file({"x": np.ones(9)}, entry_directory / "merged.safetensors")
        os.truncate(entry_directory / ("b.json" if change == "added" else "unit.json"), 0)
    user_files = {path.name: path.read_bytes() for path in entry_directory.iterdir()}
    assert prune(tmp_path, Choice(older_than_days=0))[1] == []

    assert Store(tmp_path).get_or_build(CACHE_KEY, make_content).read_arrays("a")["x"].shape == (
        2,
        3,
    )
    prune(tmp_path, Choice(older_than_days=0))
    (backup_directory,) = entry_directory.parent.iterdir()
    assert {path.name: path.read_bytes() for path in backup_directory.iterdir()} == user_files
    assert f"are now in {backup_directory}" in caplog.text


def test_build_generator_is_closed_when_write_fails(tmp_path):
    attached = []

    def build(_):
        attached.append(True)
        try:
            yield {"nan.json": float("nan")}
        finally:
            attached.clear()

    with pytest.raises(ValueError, match="JSON") as exception_info:
        Store(tmp_path).get_or_build_batched("", {0: CACHE_KEY}, build, lambda _: "all")
    assert (attached, bool(exception_info.tb)) == ([], True)


def test_workers_build_concurrently_and_stop_after_failure(tmp_path):
    cache_keys, barrier = {n: CacheKey("n", "", {"n": n}) for n in range(6)}, threading.Barrier(3)

    def build(name):
        barrier.wait(30)
        return make_content(name)

    entries = Store(tmp_path).fetch_each("", cache_keys, build, workers=3)
    assert [entry.read_json("b") for entry in entries.values()] == [[n] for n in cache_keys]

    def fail(name):
        build_calls.append(name)
        raise MapsimError("refused")

    build_calls = []
    with pytest.raises(MapsimError, match="refused"):
        Store(tmp_path / "other").fetch_each("", cache_keys, fail, workers=2)
    assert set(build_calls) <= {0, 1}


def test_new_entries_skip_cleanup_scan_and_leave_no_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_entry, "remove_temporary_directories", fail_if_called)
    Store(tmp_path).fetch_each(
        "", {n: CacheKey("n", "", {"n": n}) for n in range(20)}, make_content
    )
    assert [path.name for path in (tmp_path / "locks").iterdir()] == ["mapsim"]


def test_stale_nfs_lock_is_retried(tmp_path, monkeypatch):
    acquire, errors = FileLock.acquire, []

    def acquire_with_one_stale_error(lock, **options):
        if lock.lock_file.endswith(CACHE_KEY.key) and not errors:
            errors.append(OSError(errno.ESTALE, "Stale file handle"))
            raise errors[0]
        return acquire(lock, **options)

    monkeypatch.setattr(FileLock, "acquire", acquire_with_one_stale_error)
    assert (Store(tmp_path).get_or_build(CACHE_KEY, make_content).read_json("b"), len(errors)) == (
        [1.0],
        1,
    )


def test_read_only_store_is_readable(tmp_path, monkeypatch):
    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    entry = Store(tmp_path).get_or_build(CACHE_KEY, make_content)
    monkeypatch.setattr(FileLock, "acquire", raise_read_only_error)
    assert Store(tmp_path).get_or_build(CACHE_KEY, fail_if_called) == entry


def test_fingerprint_distinguishes_files_with_same_name(tmp_path):
    def fingerprint_texts(root_name, *texts):
        files = [tmp_path / root_name / subdirectory / "part" for subdirectory in "ab"]
        for file, text in zip(files, texts, strict=True):
            file.parent.mkdir(parents=True)
            file.write_text(text)
        return fingerprint_files(files, Store(tmp_path / "store"), "")

    assert (
        fingerprint_texts("here", "1", "2")
        == fingerprint_texts("moved", "1", "2")
        != fingerprint_texts("changed", "3", "2")
    )


def test_first_finished_write_wins(tmp_path):
    first = cache_entry.write_entry(tmp_path / "unit", CACHE_KEY, make_content(1.0), {})
    assert cache_entry.write_entry(tmp_path / "unit", CACHE_KEY, make_content(2.0), {}) == first
    assert first.read_json("b") == [1.0]
    assert [path.name for path in tmp_path.iterdir()] == ["unit"]


def test_failed_group_retains_finished_entries(tmp_path):
    cache_keys = {n: CacheKey("numbers", "", {"n": n}) for n in range(4)}
    build_calls = []

    def build(names, fail_at=None):
        build_calls.append(names)
        for name in names:
            if name == fail_at:
                raise KeyboardInterrupt
            yield make_content(name)

    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path).get_or_build_batched(
            "", cache_keys, lambda names: build(names, 2), lambda _: "all"
        )
    entries = Store(tmp_path).get_or_build_batched("", cache_keys, build, lambda _: "all")
    assert build_calls == [[0, 1, 2, 3], [2, 3]]
    assert [entry.read_json("b") for entry in entries.values()] == [[0], [1], [2], [3]]


def test_full_disk_raises_and_leaves_no_partial_entry(tmp_path, monkeypatch):
    def raise_disk_full_error(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full_error)
    with pytest.raises(MapsimError, match=r"some numbers.*No space left"):
        Store(tmp_path).get_or_build(CACHE_KEY, make_content)
    assert not list((tmp_path / "numbers").iterdir())


def test_store_path_that_is_file_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MapsimError, match=r"Cannot use store\.dir"):
        Store(tmp_path / "file").get_or_build(CACHE_KEY, make_content)


def test_newer_format_raises_and_is_preserved(tmp_path):
    manifest = Store(tmp_path).get_or_build(CACHE_KEY, make_content).directory / "unit.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(MapsimError, match="newer mapsim"):
        Store(tmp_path).get_or_build(CACHE_KEY, fail_if_called)
    assert manifest.exists()
