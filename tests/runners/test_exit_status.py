"""The exit status, sweep summary and W&B run of suite jobs, whose results are synthetic here."""

import json
from pathlib import PurePath

import pandas as pd
import pytest

import mapsim
from mapsim.errors import require
from tests.command import list_wandb_runs, read_results, run_command, run_leet
from tests.report.synthetic_suite import LIMITS, PRIVATE_WORD, make_result

STATUSES_BY_STEP = {1: ["holds"], 2: ["holds", "undecided"], 3: ["holds", "undecided", "broken"]}
FAILING_STEP = 9
AUDIT_OVERRIDES = ["stage=audit", "behavior=questions.txt"]


@pytest.fixture(autouse=True)
def patch_audit_stage(monkeypatch):
    def run_stage(settings, store):
        step = int(PurePath(settings.adapter).name.removeprefix("checkpoint-"))
        require(step != FAILING_STEP, "adapter is corrupt")
        limits = [row for row in LIMITS if row[-1] in STATUSES_BY_STEP[step]]
        return make_result(limits, values={"step": step})

    monkeypatch.setattr("mapsim.finetune.audit.stage.run", run_stage)


def run_audits(directory, steps, *overrides, exit_status, draw=False):
    adapters = ",".join(f"run/checkpoint-{step}" for step in steps)
    arguments = [*(["-m"] if len(steps) > 1 else []), *AUDIT_OVERRIDES, f"adapter={adapters}"]
    process = run_command(directory, *arguments, *overrides, ok=exit_status == 0, draw=draw)
    assert process.code == exit_status, process.err
    return process


@pytest.mark.parametrize(("step", "exit_status"), [(1, 0), (2, 4), (3, 3)])
def test_command_exits_with_status_after_writing_every_file(tmp_path, step, exit_status):
    process = run_audits(tmp_path, [step], "tracker=none", exit_status=exit_status)
    assert process.results["passed"] is (exit_status == 0)
    file_names = {path.name for path in process.output_directory.iterdir()}
    assert {"junit.xml", "summary.md", "report.html", "completions.csv"} <= file_names
    assert ("error.txt" in file_names, process.err) == (False, "")


def test_dry_run_exits_with_zero_and_python_api_does_not_exit(tmp_path, monkeypatch):
    run_audits(tmp_path, [3], "dry_run=true", exit_status=0)
    run_audits(tmp_path, [2, 3], "dry_run=true", exit_status=0)
    monkeypatch.chdir(tmp_path)
    result = mapsim.audit("run/checkpoint-3", "questions.txt", tracker="none")
    assert (result.passed, result.exit_status, len(result.limits)) == (False, 3, len(LIMITS))


@pytest.mark.parametrize(
    ("steps", "overrides", "exit_status"),
    [
        ([2, 1], [], 4),
        ([3, 1], ["hydra.sweep.subdir=same"], 3),
        ([3, FAILING_STEP], [], 1),
    ],
)
def test_sweep_exits_with_worst_status_of_its_own_jobs(tmp_path, steps, overrides, exit_status):
    overrides = ["tracker=none", "hydra.sweep.dir=sweep", *overrides]
    run_audits(tmp_path, steps, *overrides, exit_status=exit_status)
    assert not list((tmp_path / "sweep").glob(".exit-status*"))
    assert run_audits(tmp_path, [1, 1], *overrides, exit_status=0).results["passed"] is True


def test_sweep_summary_shows_which_checkpoints_passed(tmp_path):
    process = run_audits(tmp_path, [1, 2, 3], "tracker=none", exit_status=3, draw=True)
    assert process.results["passed"] is False
    assert [job["passed"] for job in process.results["jobs"]] == [True, False, False]
    verdicts = pd.read_csv(process.output_directory / "verdicts.csv")
    assert verdicts["verdict"].tolist() == ["Passed", "Undecided", "Failed"]
    assert verdicts["broken"].tolist() == [0, 0, 3]
    assert "broken: job 2 (adapter=run/checkpoint-3)" in process.out
    scores = pd.read_csv(process.output_directory / "scores.csv")
    assert (
        scores.set_index(["step", "behavior", "context"])["tuned"][3, "refusal", "pirate"] == 0.94
    )
    assert len(list(process.output_directory.glob("figures/behavior_*.png"))) == 3


def test_wandb_run_finishes_normally_with_limits_and_without_user_text(tmp_path):
    process = run_audits(tmp_path, [3], "tracker=offline", exit_status=3)
    assert "W&B: offline" in process.out  # A failed run prints no location.
    (run_directory,) = list_wandb_runs(tmp_path)
    summary = json.loads(run_leet("summary", "--keys", "*", run_directory))["summary"]
    assert (summary["passed"], summary["status"], summary["limit_counts.broken"]) == (
        False,
        "broken",
        3,
    )
    expected_limits = [
        {key: value for key, value in limit.items() if key != "reason"}
        for limit in process.results["limits"]
    ]
    assert read_results(run_directory / "files")["limits"] == expected_limits
    (table_path,) = run_directory.glob("files/media/table/tables/behaviors_*")
    expected_table = pd.read_csv(process.output_directory / "behaviors.csv")
    assert json.loads(table_path.read_text())["data"] == expected_table.to_numpy().tolist()
    for path in [*run_directory.glob("*.wandb"), *run_directory.glob("files/**/*.*")]:
        assert PRIVATE_WORD.encode() not in path.read_bytes(), path
        assert path.name not in ("report.html", "summary.md", "junit.xml")
