"""Install mapsim into a new virtual environment, and run every study outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from mapsim.contextuality.anaphora.pairs import BUILT_IN_PAIRS_PATH, read_pairs
from tests.command import ROOT, list_wandb_runs, run_command
from tests.contextuality import masked
from tests.deposon.asking.server import run_server
from tests.faults.jobs import generate_mock_reply, write_jobs
from tests.runners.every_stage import write_suite

pytestmark = pytest.mark.slow
# The checkout must not be importable.
ISOLATED_ENVIRONMENT_VARIABLES = {
    "PYTHONPATH": "",
    "PYTHONNOUSERSITE": "1",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
}


def run_pip(environment, *arguments):
    command = [environment / "bin" / "python", "-m", "pip", *arguments]
    process = subprocess.run(
        command,
        cwd=environment,
        env=os.environ | ISOLATED_ENVIRONMENT_VARIABLES,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    directory = tmp_path_factory.mktemp("environment")
    try:
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        yield directory
    finally:
        shutil.rmtree(directory)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed_environment(request, environment, tmp_path_factory):
    """The environment with mapsim installed: the working tree's wheel, or the last commit."""
    source = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        wheels = tmp_path_factory.mktemp("wheels")
        run_pip(environment, "wheel", "--no-deps", "--wheel-dir", wheels, ROOT)
        (source,) = wheels.glob("*.whl")
    run_pip(environment, "install", source)
    run_pip(environment, "check")
    yield environment
    run_pip(environment, "uninstall", "--yes", "mapsim")
    assert not (environment / "bin" / "mapsim").exists()


def read_modification_times(directory):
    """Map every path, except bytecode, to its modification time, or to False for a directory."""
    paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.stat().st_mtime_ns for path in paths}


def test_every_study_runs_from_empty_directory_without_modifying_environment(
    installed_environment, tiny_model, tmp_path_factory, tmp_path, monkeypatch
):
    def run_mapsim(*arguments, ok=True):
        return run_command(
            tmp_path,
            *arguments,
            ok=ok,
            command=[installed_environment / "bin" / "mapsim"],
            **ISOLATED_ENVIRONMENT_VARIABLES,
        )

    before = read_modification_times(installed_environment)
    assert "stage=" in run_mapsim("--help").out
    with run_server(generate_mock_reply) as server:
        jobs = write_jobs(tmp_path_factory.mktemp("inputs"), tiny_model, server.url)
        processes = {name: run_mapsim(*arguments) for name, arguments in jobs.items()}
    results = {name: job.results for name, job in processes.items()}
    assert all(job_results["store"]["built"] for job_results in results.values())
    assert all(job.output_directory.is_relative_to(tmp_path) for job in processes.values())
    assert (results["battery"]["n"], results["behaviors"]["n_measured"]) == (16, 16)
    assert min(results[name]["instances"] for name in ["anaphora", "corpus"]) > 0
    assert results["endpoint"]["sets"]["sums"]["arms"]["unified"]["correct"] == 20

    # A suite's report needs the answer viewer's script and styles.
    write_suite(tmp_path)
    adapter = f"adapter={processes['predict'].output_directory / 'adapter'}"
    keys = ["panel.contexts=[pirate]", "panel.max_new_tokens=2", "tracker=none"]
    assert run_mapsim("stage=audit", adapter, "suite=suite.yaml", *keys, ok=False).code == 3

    # Package data: the noun pairs and the concept graphs.
    words = {
        word for pair in read_pairs(BUILT_IN_PAIRS_PATH) for word in [*pair.nouns, *pair.adjectives]
    }
    monkeypatch.setattr(
        masked, "VOCABULARY", [*dict.fromkeys([*masked.VOCABULARY, *sorted(words)])]
    )
    model = f"model.name={masked.save_model(tmp_path_factory.mktemp('masked'))}"
    assert run_mapsim("study=contextuality", model, "tracker=none").results["instances"] > 10_000
    assert (
        run_mapsim("study=deposon", "stage=field", "tracker=offline").results["hits"]["field"] > 0
    )
    assert len(list_wandb_runs(tmp_path)) == 1
    ledger = f"ledger={processes['endpoint'].output_directory / 'ledger.jsonl'}"
    assert (
        run_mapsim("study=deposon", "stage=verify", ledger, "tracker=none").results["problems"]
        == 20
    )

    # A launcher's workers are new processes, which must also import the package.
    sweep = run_mapsim("launcher=joblib", "hydra.launcher.n_jobs=2", *jobs["battery"], "layer=0,1")
    assert [job["status"] for job in sweep.results["jobs"]] == ["finished"] * 2
    built_count = sum(
        sum(job_results["store"]["built"].values()) for job_results in results.values()
    )
    stored_count = run_mapsim("stage=store").results["whole"]["count"]
    assert stored_count >= built_count
    assert (
        run_mapsim("stage=prune", "prune.older_than_days=0").results["whole"]["count"]
        == stored_count
    )
    assert read_modification_times(installed_environment) == before
