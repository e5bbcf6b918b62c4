import subprocess
from functools import cache

import pytest

from tests.deposon.asking.server import run_server
from tests.faults.invariants import InvariantChecker, ReferenceRun
from tests.faults.jobs import JOBS, generate_mock_reply, write_jobs
from tests.faults.process import FORK_CONTEXT, PRELOADED_MODULES


@pytest.fixture(scope="session")
def endpoint():
    with run_server(generate_mock_reply) as server:
        yield server


@pytest.fixture(scope="session")
def get_reference_run(tmp_path_factory, tiny_model, endpoint):
    FORK_CONTEXT.set_forkserver_preload([*PRELOADED_MODULES, "tests.faults.preload_stages"])
    jobs = write_jobs(tmp_path_factory.mktemp("inputs"), tiny_model, endpoint.url)
    # Shrink this job, because the tests run it about 30 times.
    jobs["battery"] += ["panel.contexts=[assistant,pirate,polite,order_1]", "panel.training=8"]
    jobs["battery"] += ["panel.positives=8", "recipe.learning_rate=0.001"]
    return cache(lambda name: ReferenceRun(tmp_path_factory.mktemp(name), jobs[name]))


@pytest.fixture(params=[pytest.param(job, marks=pytest.mark.slow) for job in JOBS])
def reference_run(request, get_reference_run):
    return get_reference_run(request.param)


@pytest.fixture
def checker(tmp_path, reference_run):
    return InvariantChecker(tmp_path, reference_run)


@pytest.fixture
def small_disk():
    """Return a function that mounts a tmpfs and returns a setter for its size in bytes."""
    mount_points = []

    def mount(directory):
        directory.mkdir()
        try:
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", directory], check=True)
        except OSError, subprocess.CalledProcessError:
            pytest.skip("needs the right to mount a tmpfs")
        mount_points.append(directory)
        return lambda size: subprocess.run(
            ["mount", "-o", f"remount,size={size}", directory], check=True
        )

    yield mount
    for directory in mount_points:
        subprocess.run(["umount", "--lazy", directory], check=True)
