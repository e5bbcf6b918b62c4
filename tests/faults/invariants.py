"""Invariants that must hold after any fault, checked on disk without the store's own code."""

import hashlib
import json
from collections import Counter

from tests.command import read_results
from tests.faults.process import JOB_DIRECTORY, STORE_DIRECTORY, JobProcess, run_job


def read_entry_hashes(working_directory):
    """Return the SHA-256 of each file of each published entry, by (kind, key) and file name."""
    entry_hashes = {}
    for entry_directory in (working_directory / STORE_DIRECTORY).glob("*/[!.]*/"):
        names = json.loads((entry_directory / "unit.json").read_bytes())["bytes"]
        hashes = {
            name: hashlib.sha256((entry_directory / name).read_bytes()).hexdigest()
            for name in names
        }
        entry_hashes[entry_directory.parent.name, entry_directory.name] = hashes
    return entry_hashes


def read_job_outputs(working_directory, name=JOB_DIRECTORY):
    """Return a job's results.json and its other files' hashes, ignoring absolute paths."""
    job_directory, outputs = working_directory / name, {}
    for path in [*job_directory.glob("[!.]*.*"), *job_directory.glob("figures/[!.]*")]:
        content = (
            path.read_bytes()
            .replace(bytes(job_directory), b"")
            .replace(bytes(working_directory), b"")
        )
        if path.name == "results.json":
            outputs[path.name] = json.loads(content) | {"store": None}
        elif path.name not in ("mapsim.log", "error.txt"):
            outputs[path.name] = hashlib.sha256(content).hexdigest()
    return outputs


class ReferenceRun:
    """A reference run of a job without any fault."""

    def __init__(self, working_directory, arguments):
        job = JobProcess(working_directory, arguments)
        completed_job = job.wait()
        assert completed_job.code == 0, completed_job.err
        self.working_directory, self.arguments, self.steps = working_directory, arguments, job.steps
        self.entry_hashes = read_entry_hashes(working_directory)
        self.outputs = read_job_outputs(working_directory)
        assert self.entry_hashes
        assert {"results.json", "report.html"} < self.outputs.keys()


class InvariantChecker:
    """Runs one job under faults, and compares its outputs with the reference run's."""

    def __init__(self, working_directory, reference_run):
        self.working_directory = working_directory
        self.reference_run = reference_run
        self.manifest_mtimes = {}

    def run(self, fault=None):
        completed_job = run_job(self.working_directory, self.reference_run.arguments, fault)
        self.assert_invariants()
        return completed_job

    def assert_invariants(self):
        """Assert that no visible file is partial, and that no entry was lost or rebuilt."""
        assert (
            read_entry_hashes(self.working_directory).items()
            <= self.reference_run.entry_hashes.items()
        )
        outputs = read_job_outputs(self.working_directory)
        assert outputs == {name: self.reference_run.outputs[name] for name in outputs}
        assert "report.html" not in outputs or outputs == self.reference_run.outputs
        manifests = (self.working_directory / STORE_DIRECTORY).glob("*/[!.]*/unit.json")
        manifest_mtimes = {path: path.stat().st_mtime_ns for path in manifests}
        assert self.manifest_mtimes.items() <= manifest_mtimes.items()
        self.manifest_mtimes = manifest_mtimes

    def assert_recovers(self):
        """Assert that a rerun builds only the missing entries and matches the reference run."""
        missing_keys = (
            self.reference_run.entry_hashes.keys()
            - read_entry_hashes(self.working_directory).keys()
        )
        missing = Counter(kind for kind, _ in missing_keys)
        completed_job = self.run()
        assert completed_job.code == 0, completed_job.err
        assert read_results(self.working_directory / JOB_DIRECTORY)["store"]["built"] == missing
        assert (
            read_entry_hashes(self.working_directory),
            read_job_outputs(self.working_directory),
        ) == (
            self.reference_run.entry_hashes,
            self.reference_run.outputs,
        )
        assert not [
            *(self.working_directory / STORE_DIRECTORY).glob("*/.*"),
            *(self.working_directory / JOB_DIRECTORY).glob("**/*draft"),
        ]
        assert not (self.working_directory / JOB_DIRECTORY / "last-attempt").exists()


def has_clear_error(completed_job, *fragments):
    """Assert that the job failed without a traceback, with all `fragments` in its last line."""
    assert completed_job.code == 1
    assert "Traceback" not in completed_job.err, completed_job.err
    last_line = completed_job.err.strip().split("\n")[-1]
    assert last_line.startswith("Error: ")
    assert all(fragment in last_line for fragment in fragments), last_line
    return True
