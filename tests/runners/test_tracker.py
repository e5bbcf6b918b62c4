"""Online and offline tracking, and W&B failures. The only server is a mock on loopback."""

import json
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest
import wandb

from mapsim.report.sweep import Job, build_sweep_overview
from mapsim.runners.stages.summary import build_summary_result
from mapsim.runners.tracking.history import build_history
from mapsim.runners.tracking.redaction import redact_config, redact_results
from mapsim.runners.tracking.run_names import make_run_name, make_sweep_run_name
from tests.command import (
    QUICK_BATTERY_OVERRIDES,
    list_wandb_runs,
    make_tiny_study_overrides,
    run_command,
    run_leet,
)

API_KEY = "0123456789" * 4


@pytest.fixture
def run_tracked_job(table_directory, monkeypatch):
    """A function that runs a battery. It restarts W&B, which caches its environment."""

    def run_job(*overrides, **environment):
        wandb.teardown()
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            try:
                return run_command(
                    table_directory, "table=t.csv", *QUICK_BATTERY_OVERRIDES, *overrides, draw=False
                )
            finally:
                wandb.teardown()

    return run_job


@pytest.fixture
def server():
    """A mock server that records request bodies and answers every request with HTTP 401."""
    bodies = []

    class UnauthorizedHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            self.send_error(401)

        do_HEAD = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield (
            {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://127.0.0.1:{httpd.server_port}"},
            bodies,
        )
        httpd.shutdown()


def test_tracker_is_offline_without_credentials(run_tracked_job, table_directory, server):
    environment, bodies = server
    assert "W&B: offline, because you are not logged in" in run_tracked_job(**environment).out
    assert (len(list_wandb_runs(table_directory)), bodies) == (1, [])


def test_tracker_is_offline_if_server_is_unreachable(run_tracked_job):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        process = run_tracked_job(WANDB_MODE="online", WANDB_BASE_URL=url, WANDB_API_KEY=API_KEY)
    assert "W&B: offline, because the server did not answer" in process.out
    assert "could not" not in process.err


def test_rejected_key_falls_back_to_offline_and_is_never_logged(
    run_tracked_job, table_directory, server
):
    environment, bodies = server
    process = run_tracked_job(WANDB_API_KEY=API_KEY, **environment)
    assert any(b"query" in body for body in bodies)
    assert "W&B could not start an online run" in process.err
    assert "W&B: offline, because the run could not be started online" in process.out
    assert (process.results["n"], len(list_wandb_runs(table_directory))) == (24, 1)
    files = [path.read_bytes() for path in table_directory.rglob("*") if path.is_file()]
    assert not any(
        API_KEY.encode() in text for text in [*files, (process.out + process.err).encode()]
    )


def test_wandb_failure_does_not_lose_results(run_tracked_job):
    process = run_tracked_job("tracker.dir=t.csv")
    assert "W&B could not start" in process.err
    assert process.results["n"] == 24


def test_run_directory_is_self_contained_and_has_no_path_or_text(
    tmp_path, tmp_path_factory, tiny_model
):
    working_directory, tracker_directory = tmp_path / "zq_user", tmp_path_factory.mktemp("runs")
    model = shutil.copytree(tiny_model, working_directory / "zq_lab" / "zq_model")
    (working_directory / "zq.txt").write_text("Is zq one odd?\nIs zq two odd?")
    (working_directory / "zq.yaml").write_text("a: You are zq.\nb: Be zq now.\nc: Zq or zq?")
    overrides = [
        *make_tiny_study_overrides(model),
        "panel.contexts=null",
        "contexts=zq.yaml",
        "panel.probes=zq.txt",
    ]
    overrides += [
        "panel.suffix=Say zq.",
        "marker= zq",
        f"store.dir={working_directory}/zq_store",
        *QUICK_BATTERY_OVERRIDES[1:],
    ]
    overrides += [
        f"tracker.dir={tracker_directory}/outputs",
        f"hydra.sweep.dir={working_directory}/zq_sweep",
        "dose.gate_min=-99",
    ]
    stages = "stage=fetch,generate,capture,implant,battery"
    run_command(
        working_directory, "-m", stages, *overrides, "model.name=zq_lab/zq_model", draw=False
    )
    run_command(
        working_directory,
        "-m",
        "stage=fetch",
        *overrides,
        f"model.name={model},zq_lab/zq_model",
        draw=False,
    )

    run_directories = list_wandb_runs(tracker_directory)
    assert len(run_directories) == 9
    for path in (
        path for directory in run_directories for path in directory.rglob("*") if path.is_file()
    ):
        assert not re.search(rb"(?i)zq[_.?]|zq (one|now)|(are|say) zq|. zq.,", path.read_bytes()), (
            path
        )
    records = [run_leet("inspect", "--json", directory) for directory in run_directories]
    assert not any('"artifact"' in text for text in records), "artifacts are staged outside the run"
    (battery,) = [
        directory
        for directory, text in zip(run_directories, records, strict=True)
        if '"job_type":"battery"' in text.replace(" ", "")
    ]
    assert any(battery.glob("files/media/table/tables/cells*"))
    assert json.loads((battery / "files" / "results.json").read_text())["n"] == 6


def test_summary_with_custom_job_directory_names_is_not_shared():
    for name, is_shared in [("0", True), ("0/last-attempt", True), ("table=zq/t.csv", False)]:
        jobs = [Job(name, {"layer": "1"}, "finished", {})]
        result = build_summary_result(jobs, *build_sweep_overview(jobs, pd.DataFrame(index=[name])))
        assert bool(result.shared) == is_shared
    assert redact_results({"jobs": [{"job": "zq.csv", "rho": 1}]}) == {"jobs": [{"rho": 1}]}


def test_config_and_run_name_contain_only_allowlisted_strings():
    model = {"name": "lab/model", "precision": "auto"}
    config = {"model": model, "rubric": "Rude", "seed": 1, "new": "text", "train": ["a", "b"]}
    assert redact_config(config) == {"model": model, "seed": 1}
    overrides = {"model.name": "lab/model", "pattern": "42", "train": "a", "layers": "[1,2]"}
    assert make_run_name("x", overrides, None).text == "x layers=[1,2] model.name=lab/model"


def test_run_names_are_truncated_and_unique():
    long_overrides = {f"recipe.key_{index}": "1000" for index in range(20)}
    names = [
        make_run_name("battery", long_overrides, None).format_with_id(run_id)
        for run_id in ("c0ffee01", "c0ffee02")
    ]
    assert names[0] == "battery recipe.key_0=1000 recipe.key_1=1000 ee01" != names[1]
    overrides = long_overrides | {"stage": "audit", "seed": "3", "adapter": "zq/lora"}
    assert (
        make_sweep_run_name("audit", overrides, None, ["seed", "stage"], "1").text == "audit seed=3"
    )
    assert (
        make_sweep_run_name("audit", overrides, "mine", ["seed", "adapter"], "7").text
        == "mine job=7 seed=3"
    )
    assert make_sweep_run_name("audit", overrides, None, ["adapter"], "adapter=zq").text == "audit"


def test_custom_run_name_is_used_and_offline_reason_is_printed(run_tracked_job, table_directory):
    process = run_tracked_job("tracker.name=first try")
    assert "W&B: offline, because WANDB_MODE" in process.out
    (directory,) = list_wandb_runs(table_directory)
    start = json.loads(run_leet("inspect", "--json", directory).split("\n")[1])["run"]
    assert start["display_name"] == "first try"
    (point,) = json.loads(run_leet("history", "--keys", "rho", directory))["rows"]
    assert point["rho"] == pytest.approx(process.results["rho"])
    assert (
        "at most 64 characters, got 65"
        in run_command(table_directory, f"tracker.name={'n' * 65}", ok=False).err
    )


def test_history_shares_axis_across_curves_and_skips_missing_values():
    curves = {
        "a/b": pd.DataFrame({"step": [1, 2], "loss": [None, 0.5]}),
        "c": pd.DataFrame({"step": [2], "loss": [0.25]}),
    }
    run_history = build_history(curves, {})
    assert run_history.axes == {f"training/{n}/loss": f"training/{n}/step" for n in ("a_b", "c")}
    assert [row["training/step"] for row in run_history.rows] == [1, 2]
    assert [
        {k: v for k, v in row.items() if k in run_history.axes} for row in run_history.rows
    ] == [
        {},
        {"training/a_b/loss": 0.5, "training/c/loss": 0.25},
    ]
