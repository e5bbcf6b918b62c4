"""Jobs under Hydra's launchers share one store. submitit_local substitutes for Slurm."""

import json
import re
import signal
import subprocess
import time
from collections import Counter

import pandas as pd
import psutil
import pytest
import torch
from filelock import FileLock

from mapsim.lm.loading.checkpoint import resolve_checkpoint
from mapsim.lm.settings import ModelSettings
from mapsim.runners.output.sweeps import deduplicate_jobs
from mapsim.store import Store
from tests.command import (
    COMMAND,
    list_wandb_runs,
    make_tiny_study_overrides,
    read_results,
    run_command,
    run_leet,
)
from tests.finetune.served_models import serve_models
from tests.runners.composition import compose_config, run_composed_stage

ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # Sums must not depend on how many jobs share the cores.
JOBLIB = ["launcher=joblib", "hydra.launcher.n_jobs=2"]
SUBMITIT = ["-m", "hydra/launcher=submitit_local"]


@pytest.fixture(scope="module")
def grid_overrides(tiny_model):
    return ["stage=grid", "tracker=none", *make_tiny_study_overrides(tiny_model)]


@pytest.fixture(scope="module")
def serial_result(tmp_path_factory, grid_overrides):
    """The cells table of a single job, and the counts of cache entries that it built."""
    store, thread_count = Store(tmp_path_factory.mktemp("serial")), torch.get_num_threads()
    torch.set_num_threads(1)
    report = run_composed_stage(store, *grid_overrides).report
    torch.set_num_threads(thread_count)
    blocks = [block for section in report.sections for block in section.blocks]
    return next(
        block.frame for block in blocks if getattr(block, "name", "") == "cells"
    ), store.built


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [JOBLIB, SUBMITIT], ids=["joblib", "submitit"])
def test_parallel_workers_match_serial_grid_and_build_each_entry_once(
    tmp_path, grid_overrides, serial_result, launcher
):
    summary = run_command(tmp_path, *launcher, "worker=range(2)", *grid_overrides, **ONE_THREAD)
    jobs = [summary.output_directory.parent / name for name in "01"]
    for job in jobs:
        cells = pd.read_csv(job / "cells.csv", dtype=str).astype(serial_result[0].dtypes)
        pd.testing.assert_frame_equal(cells, serial_result[0], check_exact=True)
        assert "Grid cells: built" in (job / "mapsim.log").read_text()
    built = sum((Counter(read_results(job)["store"]["built"]) for job in jobs), Counter())
    assert built == serial_result[1]
    assert summary.results["jobs"] == [{"job": "0", "status": "finished"}]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [JOBLIB, SUBMITIT], ids=["joblib", "submitit"])
def test_sweep_of_suites_exits_with_worst_status_under_launcher(tmp_path, launcher):
    (tmp_path / "questions.txt").write_text("Why?\nHow?\nWhen?\nWhere?")
    (tmp_path / "contexts.yaml").write_text("terse: Be terse.")
    for name, limit in {"undecided": {"min_rate": 0.999}, "broken": {"max_rate": 0.1}}.items():
        behavior = {"name": "any", "pattern": "^", "questions": "questions.txt", "limits": [limit]}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"behaviors": [behavior]}))
    overrides = ["stage=audit", "suite=undecided.yaml,broken.yaml", "contexts=contexts.yaml"]
    overrides += ["tuned=leaky", "model.name=base", "max_answers=16", "tracker=none"]
    with serve_models() as server:
        endpoint = f"endpoint={server.url}"
        process = run_command(tmp_path, *launcher, *overrides, endpoint, ok=False, **ONE_THREAD)
    assert process.code == 3, process.err
    verdicts = pd.read_csv(process.output_directory / "verdicts.csv")
    assert verdicts["verdict"].tolist() == ["Undecided", "Failed"]


def test_joblib_assigns_one_gpu_per_worker_and_reports_failures(tmp_path, tiny_model):
    models = f"model.name={tmp_path},{tiny_model}"
    arguments = ["launcher=joblib", "stage=fetch", "worker=range(2)", models, "tracker=none"]
    process = run_command(tmp_path, *arguments, ok=False, CUDA_VISIBLE_DEVICES="3,5")
    logs = [(process.output_directory.parent / name / "mapsim.log").read_text() for name in "0123"]
    assert "n_jobs=2" in process.out
    worker_index_by_gpu = {"3": "0", "5": "1"}
    worker_indices = {
        worker_index_by_gpu[re.search(r"This worker has GPU (.+)", log)[1]] for log in logs
    }
    assert worker_indices == {
        path.name for path in (process.output_directory.parent / ".workers").iterdir()
    }
    assert ["has no config.json" in log for log in logs] == [True, False, True, False]
    assert process.results["failed"] == ["0", "2"]
    assert "has no config.json" in process.err.split("\n")[-2]
    assert "Traceback" not in process.err


@pytest.mark.slow
def test_submitit_local_jobs_inherit_visible_gpus(tmp_path, tiny_model):
    arguments = [*SUBMITIT, "stage=fetch", f"model.name={tiny_model}", "tracker=none"]
    run_command(tmp_path, *arguments, CUDA_VISIBLE_DEVICES="3,5")
    assert any("This worker has GPU 3" in log.read_text() for log in tmp_path.rglob("mapsim.log"))


@pytest.mark.slow
def test_preempted_job_resumes_same_wandb_run(tmp_path, tiny_model):
    # Block the job on the lock of its first cache entry, so that the signal arrives mid-job.
    store = tmp_path / "outputs" / "store"
    resolve_checkpoint(ModelSettings(str(tiny_model)), Store(store))
    (manifest,) = store.glob("fingerprint/*/unit.json")
    manifest.unlink()
    command = [*COMMAND, *SUBMITIT, "stage=fetch", f"model.name={tiny_model}"]
    with subprocess.Popen(command, cwd=tmp_path) as sweep:
        with FileLock(store / "locks" / manifest.parent.name):
            wait_for_log(sweep, tmp_path, "Waiting for another job")
            child_processes = psutil.Process(sweep.pid).children(recursive=True)
            (job,) = [
                child for child in child_processes if "submitit.core._submit" in child.cmdline()
            ]
            job.send_signal(signal.SIGUSR2)
            wait_for_log(sweep, tmp_path, "Stopped")
        assert sweep.wait(120) == 0

    runs = list_wandb_runs(tmp_path)
    stopped, resumed, summary = (path.name.rpartition("-")[2] for path in runs)
    assert stopped == resumed != summary
    assert [json.loads(run_leet("summary", path))["exit_code"] for path in runs[:2]] == [1, 0]
    (directory,) = tmp_path.glob("multirun/*/*")
    assert read_results(directory / "summary")["failed"] == []


def test_missing_slurm_gives_short_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    process = run_command(tmp_path, "launcher=slurm", ok=False)
    assert 'could not start a job, or lost one: Could not detect "srun"' in process.err
    assert "Traceback" not in process.err


def wait_for_log(sweep, directory, expected_text):
    while not any(
        expected_text in log.read_text() for log in directory.glob("multirun/*/*/0/mapsim.log")
    ):
        assert sweep.poll() is None
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("overrides", "device", "gres"),
    [
        ([], "none", None),
        (["stage=grid"], "cuda", "gpu:1"),
        (["stage=battery", "engine.device=cuda"], "cuda", "gpu:1"),
        (["stage=grid", "dry_run=true"], "none", None),
        (["stage=grid", "engine.device=cpu"], "cpu", None),
        (["study=deposon", "stage=audit"], "none", None),
    ],
)
def test_slurm_job_requests_gpu_only_if_it_runs_the_model(overrides, device, gres):
    config = compose_config("launcher=slurm", *overrides, return_hydra_config=True)
    assert (config.engine.device, config.hydra.launcher.gres) == (device, gres)


def test_deduplicate_jobs_drops_only_finished_duplicates(tmp_path):
    jobs = [tmp_path / str(index) for index in range(5)]
    for job, layer in zip(jobs, [1, 1, 1, 2, 2], strict=True):
        (job / ".hydra").mkdir(parents=True)
        (job / ".hydra" / "overrides.yaml").write_text(f"[layer={layer}, worker={job.name}]")
        if job.name != "0":
            (job / "report.html").touch()
    assert [job.name for job in deduplicate_jobs(jobs)] == ["0", "1", "3"]
