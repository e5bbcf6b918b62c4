"""Regressions in W&B's limits and privacy settings, and in the declared Python version."""

import json
import re
import tomllib

import pandas as pd

from mapsim.report.content import Report, Section, Table
from mapsim.report.html_report import write_report
from mapsim.report.result import Result
from mapsim.runners.config.settings import TrackerSettings
from mapsim.runners.output.sweeps import SWEEP_FILE, make_group_name
from mapsim.runners.tracking.run_names import make_sweep_run_name
from mapsim.runners.tracking.tracker import track_run
from tests.command import ROOT, list_wandb_runs, run_leet


def test_wandb_run_has_complete_tables_valid_names_and_no_system_records(tmp_path):
    frames = {"long": pd.DataFrame({"n": range(10_001)}), "short": pd.DataFrame({"n": [1]})}
    report = Report("", [], [Section("", [Table(n, "", frame) for n, frame in frames.items()])])
    write_report(report, tmp_path)
    (sweep := tmp_path / ("long " * 40)).mkdir()
    (sweep / SWEEP_FILE).touch()
    settings = TrackerSettings("offline", dir=str(tmp_path / "outputs"))
    overrides = {"model.name": "lab/model"} | {f"key_{index}": "1" for index in range(40)}
    name = make_sweep_run_name("audit", overrides, "a/b " * 16, overrides, "100")
    with track_run(settings, {"stage": "audit"}, name, make_group_name(sweep), tmp_path) as tracker:
        tracker.publish(Result({}, report, list(frames), folder=tmp_path))

    (run,) = list_wandb_runs(tmp_path)
    assert len(pd.read_csv(run / "files" / "long.csv")) == 10_001
    assert [path.name[:5] for path in run.glob("files/media/table/tables/*")] == ["short"]
    records = [json.loads(line) for line in run_leet("inspect", "--json", run).split("\n") if line]
    start = next(record["run"] for record in records if "run" in record)
    for label in (start["display_name"], start["run_group"]):
        assert re.fullmatch(r"[^/]{1,128}", label)
    assert not {"stats", "environment", "output_raw"} & {key for r in records for key in r}
    assert "git" not in start
    assert start["host"] == "mapsim"
    assert not [*run.glob("files/wandb-metadata.json"), *run.glob("files/requirements.txt")]


def test_minimum_python_version_is_consistent():
    minimum_version = (ROOT / ".python-version").read_text().strip()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["requires-python"] == f">={minimum_version}"
    for name in ["README.md", "Makefile"]:
        assert f"Python {minimum_version} or" in (ROOT / name).read_text(encoding="utf-8")
