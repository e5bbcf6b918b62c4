"""Several jobs on one store: concurrently, during pruning, and in a sweep."""

import signal
import threading
from collections import Counter

import pytest

from tests.command import read_results
from tests.faults.invariants import (
    InvariantChecker,
    has_clear_error,
    read_entry_hashes,
    read_job_outputs,
)
from tests.faults.jobs import generate_mock_reply
from tests.faults.process import (
    JOB_DIRECTORY,
    STORE_DIRECTORY,
    Fault,
    JobProcess,
    get_kind,
    run_job,
)

pytestmark = pytest.mark.slow


def test_concurrent_jobs_build_each_entry_once_and_match_reference(tmp_path, reference_run):
    jobs = {
        name: JobProcess(tmp_path, reference_run.arguments, name=name) for name in ["one", "two"]
    }
    assert [job.wait().code for job in jobs.values()] == [0, 0]
    built = [Counter(read_results(tmp_path / name)["store"]["built"]) for name in jobs]
    assert sum(built, Counter()) == Counter(kind for kind, _ in reference_run.entry_hashes)
    assert [read_job_outputs(tmp_path, name) for name in jobs] == [reference_run.outputs] * 2
    assert read_entry_hashes(tmp_path) == reference_run.entry_hashes
    assert [path.name for path in (tmp_path / STORE_DIRECTORY / "locks").iterdir()] == ["mapsim"]


def test_waiting_job_takes_over_from_killed_job(tmp_path, get_reference_run, endpoint):
    reference_run = get_reference_run("endpoint")
    blocker = ResponseBlocker(endpoint, only_first=True)
    serial_arguments = [*reference_run.arguments, "asking.concurrency=1"]
    killed_job = JobProcess(
        tmp_path, serial_arguments, Fault(kill_at_step=("reply", 3)), name="killed"
    )
    assert blocker.request_received.wait(60)
    waiting_job = JobProcess(tmp_path, reference_run.arguments)
    log = tmp_path / JOB_DIRECTORY / "mapsim.log"
    while not (log.exists() and "Waiting for another job to build" in log.read_text()):
        waiting_job.process.join(0.05)
        assert waiting_job.process.is_alive()
    blocker.release()
    assert (killed_job.wait().code, waiting_job.wait().code) == (-signal.SIGKILL, 0)
    assert (read_entry_hashes(tmp_path), read_job_outputs(tmp_path)) == (
        reference_run.entry_hashes,
        reference_run.outputs,
    )
    assert not any((tmp_path / STORE_DIRECTORY).glob("*/.*"))


def test_prune_fails_while_job_runs_and_succeeds_after_kill(tmp_path, get_reference_run, endpoint):
    checker = InvariantChecker(tmp_path, get_reference_run("endpoint"))
    checker.run(Fault(kill_at_step=("reply", 100)))
    blocker, job = ResponseBlocker(endpoint), JobProcess(tmp_path, checker.reference_run.arguments)
    assert blocker.request_received.wait(60)
    prune_result = JobProcess(
        tmp_path, ["stage=prune", "prune.older_than_days=0"], name="prune"
    ).wait()
    assert has_clear_error(
        prune_result, f"in use by process {job.process.pid}", "Nothing was removed"
    )
    job.process.kill()
    job.wait()
    blocker.release()
    assert JobProcess(tmp_path, ["stage=prune"], name="prune").wait().results["debris"]["count"] > 1
    assert [path.name for path in (tmp_path / STORE_DIRECTORY / "locks").iterdir()] == ["mapsim"]
    checker.assert_recovers()


def test_sweep_resumes_only_the_failed_job(tmp_path, reference_run):
    # Block the first job with a file at the path of its last kind's directory.
    kind = list(
        dict.fromkeys(
            get_kind(target) for target, _ in reference_run.steps if target != JOB_DIRECTORY
        )
    )[-1]
    (tmp_path / STORE_DIRECTORY).mkdir()
    (blocking_file := tmp_path / STORE_DIRECTORY / kind).touch()
    sweep = ["-m", *reference_run.arguments, f"store.dir={STORE_DIRECTORY},other"]
    assert has_clear_error(run_job(tmp_path, sweep), "Cannot use store.dir", kind)
    assert read_results(tmp_path / JOB_DIRECTORY / "summary")["failed"] == ["0"]
    assert read_results(tmp_path / JOB_DIRECTORY / "1")["store"]["built"][kind]

    blocking_file.unlink()
    missing = Counter(
        kind for kind, _ in reference_run.entry_hashes.keys() - read_entry_hashes(tmp_path).keys()
    )
    assert run_job(tmp_path, sweep).results["failed"] == []
    built = [read_results(tmp_path / JOB_DIRECTORY / name)["store"]["built"] for name in "01"]
    assert built == [missing, {}]
    assert (read_entry_hashes(tmp_path), read_job_outputs(tmp_path, f"{JOB_DIRECTORY}/0")) == (
        reference_run.entry_hashes,
        reference_run.outputs,
    )


class ResponseBlocker:
    """Blocks the mock endpoint's responses until `release` is called."""

    def __init__(self, endpoint, only_first=False):
        self.request_received, released = threading.Event(), threading.Event()
        self.release = released.set

        def generate_blocked_reply(prompt):
            if not (only_first and self.request_received.is_set()):
                self.request_received.set()
                released.wait(60)
            return generate_mock_reply(prompt)

        endpoint.script = generate_blocked_reply
