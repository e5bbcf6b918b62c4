"""Full disks and corrupt cache entries."""

import os
import random
import shutil
from collections import Counter
from itertools import cycle

import pandas as pd
import pytest

from tests.command import read_results, run_command
from tests.faults.invariants import has_clear_error, read_entry_hashes, read_job_outputs
from tests.faults.process import JOB_DIRECTORY, STORE_DIRECTORY, Fault, run_job

PAGE_BYTES, LARGE_DISK_BYTES = 4096, 100_000_000
RESUME_HINT = "the same command"


def measure_disk_usage(*paths):
    """Return the number of bytes that the files under `paths` occupy on a tmpfs."""
    file_paths = [file for path in paths for file in [path, *path.rglob("*")] if file.is_file()]
    return sum(-(-file.stat().st_size // PAGE_BYTES) * PAGE_BYTES for file in file_paths)


@pytest.mark.slow
def test_full_store_disk_fails_cleanly_and_resumes(checker, small_disk):
    resize = small_disk(checker.working_directory / STORE_DIRECTORY)
    required_bytes = measure_disk_usage(checker.reference_run.working_directory / STORE_DIRECTORY)
    for percentage in sorted(random.Random(0).sample(range(10, 90), 3)):
        resize(required_bytes * percentage // 100)
        assert has_clear_error(checker.run(), "Could not store", "No space left", RESUME_HINT)
    assert checker.manifest_mtimes
    resize(LARGE_DISK_BYTES)
    checker.assert_recovers()


@pytest.mark.slow
def test_full_job_disk_fails_cleanly_and_resumes(checker, small_disk):
    resize = small_disk(checker.working_directory / JOB_DIRECTORY)
    reference_directory = checker.reference_run.working_directory / JOB_DIRECTORY
    # A job saves its config and its manifest before it begins.
    startup_bytes = (
        measure_disk_usage(reference_directory / ".hydra", reference_directory / "mapsim.log")
        + 3 * PAGE_BYTES
    )
    for percentage in [0, random.Random(0).randrange(10, 90)]:
        resize(
            startup_bytes
            + (measure_disk_usage(reference_directory) - startup_bytes) * percentage // 100
        )
        assert has_clear_error(checker.run(), "Could not write", "No space left", RESUME_HINT)
        assert read_entry_hashes(checker.working_directory) == checker.reference_run.entry_hashes
    resize(LARGE_DISK_BYTES)
    checker.assert_recovers()


@pytest.mark.slow
def test_full_disk_at_startup_fails_without_traceback(tmp_path, small_disk):
    small_disk(tmp_path / "full")(PAGE_BYTES)
    (tmp_path / "full" / "other").write_bytes(bytes(PAGE_BYTES))
    error = run_command(tmp_path, "study=deposon", "hydra.run.dir=full/job", ok=False).err
    assert error.startswith("Error: Could not write into")
    assert "No space left" in error
    assert "Traceback" not in error


def test_partial_write_fails_cleanly_and_resumes(checker):
    """Simulate a full disk without a mount. report.html is the largest file."""
    size = (checker.reference_run.working_directory / JOB_DIRECTORY / "report.html").stat().st_size
    assert has_clear_error(
        checker.run(Fault(max_file_bytes=size // 2)), "File too large", RESUME_HINT
    )
    checker.assert_recovers()


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_bit(path):
    """Flip one bit and preserve the size and the modification time, as a failing disk would."""
    before, content = path.stat(), bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CORRUPTIONS = [
    lambda data, manifest: truncate_file(data),
    lambda data, manifest: truncate_file(manifest),
    lambda data, manifest: flip_bit(data),
    lambda data, manifest: manifest.write_text('{"format": 1}'),
    lambda data, manifest: data.unlink(),
]


def run_with_corrupt_entries(working_directory, reference_run, kinds):
    """Corrupt entries and rerun. Return the corrupted and the rebuilt counts by kind."""
    shutil.copytree(
        reference_run.working_directory / STORE_DIRECTORY, working_directory / STORE_DIRECTORY
    )
    rng, corruptions, corrupted = random.Random(0), cycle(CORRUPTIONS), Counter()
    for kind, key in rng.sample(
        sorted(reference_run.entry_hashes), len(reference_run.entry_hashes)
    ):
        if kind in kinds and corrupted[kind] < len(CORRUPTIONS):
            entry_directory = working_directory / STORE_DIRECTORY / kind / key
            name = rng.choice(list(reference_run.entry_hashes[kind, key]))
            next(corruptions)(entry_directory / name, entry_directory / "unit.json")
            corrupted[kind] += 1
    completed_job = run_job(working_directory, reference_run.arguments)
    assert completed_job.err.count("was corrupt") == corrupted.total(), completed_job.err
    return corrupted, Counter(read_results(working_directory / JOB_DIRECTORY)["store"]["built"])


@pytest.mark.slow
def test_corrupt_entries_except_captures_are_rebuilt_bitwise(tmp_path, reference_run):
    kinds = {kind for kind, _ in reference_run.entry_hashes} - {"captures"}
    corrupted, built = run_with_corrupt_entries(tmp_path, reference_run, kinds)
    assert built == corrupted
    assert (read_entry_hashes(tmp_path), read_job_outputs(tmp_path)) == (
        reference_run.entry_hashes,
        reference_run.outputs,
    )


@pytest.mark.slow
def test_corrupt_captures_are_rebuilt_within_tolerance(tmp_path, get_reference_run):
    """Captures come from decoding at first, and from a forward pass when they are rebuilt."""
    reference_run = get_reference_run("battery")
    corrupted, built = run_with_corrupt_entries(tmp_path, reference_run, {"captures"})
    assert built["captures"] == corrupted["captures"] > 0
    assert built.keys() <= {"captures", "skill", "similarity", "halves"}
    actual, expected = (
        pd.read_csv(working_directory / JOB_DIRECTORY / "cells.csv")
        for working_directory in (tmp_path, reference_run.working_directory)
    )
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-3)
