"""SIGKILL at seeded points: during the write of each kind of entry, and at random times."""

import random
import signal

import pytest

from tests.faults.invariants import InvariantChecker
from tests.faults.process import JOB_DIRECTORY, Fault, get_kind


def test_job_resumes_after_kill_during_each_kind_of_write(checker):
    targets = [target for target, _ in checker.reference_run.steps]
    shuffled = random.Random(0).sample(range(len(targets)), len(targets))
    one_of_each_kind = {get_kind(targets[step]): step for step in shuffled}
    for step in sorted(one_of_each_kind.values()):
        target = targets[step]
        completed_job = checker.run(Fault(kill_at_step=(target, targets[:step].count(target))))
        assert completed_job.code == -signal.SIGKILL, (target, completed_job.err)
    checker.assert_recovers()


@pytest.mark.slow
def test_job_resumes_after_repeated_random_kills(checker):
    rng = random.Random(0)
    last_entry_time = max(
        cpu_time for target, cpu_time in checker.reference_run.steps if target != JOB_DIRECTORY
    )
    codes = [
        checker.run(Fault(kill_after_seconds=rng.uniform(0.1, 0.7) * last_entry_time)).code
        for _ in range(6)
    ]
    assert -signal.SIGKILL in codes
    assert set(codes) <= {-signal.SIGKILL, 0}
    checker.assert_recovers()


@pytest.mark.slow
def test_killed_job_never_publishes_partial_ledger(tmp_path, get_reference_run):
    checker = InvariantChecker(tmp_path, get_reference_run("endpoint"))
    steps = [target for target, _ in checker.reference_run.steps].count(JOB_DIRECTORY)
    # The checker compares any visible ledger with the reference run's.
    for step in range(0, steps, 9):
        checker.run(Fault(kill_at_step=(JOB_DIRECTORY, step)))
    checker.assert_recovers()
