"""Several jobs on one store."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mapsim.store import CacheKey, Store
from tests.store.sample_entry import CACHE_KEY, make_content


def run_in_processes(*jobs):
    processes = [multiprocessing.get_context("fork").Process(target=job) for job in jobs]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_concurrent_jobs_build_each_entry_once(tmp_path):
    def build(name):
        Path(tmp_path, f"built-{name}-{os.getpid()}").touch()
        time.sleep(0.05)
        return make_content(name)

    def run_job():
        Store(tmp_path).fetch_each("", {n: CacheKey("n", "", {"n": n}) for n in range(5)}, build)

    assert run_in_processes(run_job, run_job) == [0, 0]
    assert sorted(path.name.split("-")[1] for path in tmp_path.glob("built-*")) == list("01234")


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_killed_writer_leaves_no_lock_or_partial_entry(tmp_path):
    def run_job():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        Store(tmp_path).get_or_build(CACHE_KEY, lambda: make_content(2.0))

    assert run_in_processes(run_job) == [-signal.SIGKILL]
    assert Store(tmp_path).get_or_build(CACHE_KEY, make_content).read_json("b") == [1.0]
    assert [path.name for path in (tmp_path / "numbers").iterdir()] == [CACHE_KEY.key]


def test_job_builds_unlocked_groups_before_waiting(tmp_path):
    cache_keys = {n: CacheKey("n", "", {"n": n}) for n in range(6)}
    build_started, other_groups_built = threading.Event(), threading.Event()
    build_calls = []

    def build_slowly():
        build_started.set()
        assert other_groups_built.wait(30)
        return make_content(1)

    def build(names):
        build_calls.append(names)
        yield from map(make_content, names)
        if 5 in names:
            other_groups_built.set()

    with ThreadPoolExecutor() as pool:
        other_job = pool.submit(Store(tmp_path).get_or_build, cache_keys[1], build_slowly)
        assert build_started.wait(30)
        entries = Store(tmp_path).get_or_build_batched("", cache_keys, build, lambda n: n // 2)
    assert build_calls == [[2, 3], [4, 5], [0]]
    assert entries[1] == other_job.result()


def test_large_group_stays_within_macos_open_file_limit(tmp_path):
    def build(names):
        assert sum(path.name in keys for path in (tmp_path / "locks").iterdir()) < 200
        return ({"n.json": name} for name in names)

    cache_keys = {index: CacheKey("numbers", "", {"number": index}) for index in range(260)}
    keys = {cache_key.key for cache_key in cache_keys.values()}
    entries = Store(tmp_path).get_or_build_batched("Numbers", cache_keys, build, lambda _: "one")
    assert [entry.read_json("n") for entry in entries.values()] == list(cache_keys)
