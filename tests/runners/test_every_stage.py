"""Properties that must hold for the real output of every stage."""

import json
import re
from collections import defaultdict

import pytest

from mapsim.runners.config.studies import STUDIES
from tests.browser import find_overflowing_elements, needs_chromium
from tests.command import list_wandb_runs, read_results, run_command, run_leet
from tests.runners.every_stage import run_all_stages
from tests.runners.wandb_server import serve_mock_wandb

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    run_all_stages(directory := tmp_path_factory.mktemp("home"))
    return directory


@pytest.fixture(scope="module")
def runs(working_directory):
    """The W&B runs of each study, as `wandb leet` reads them."""
    runs_by_study = defaultdict(list)
    for directory in list_wandb_runs(working_directory):
        summary = json.loads(run_leet("summary", "--keys", "*", directory))
        rows = json.loads(run_leet("history", "--keys", "*", directory))["rows"]
        runs_by_study[summary["config"]["study"]].append(
            summary | {"directory": directory, "rows": rows}
        )
    return runs_by_study


@pytest.fixture(scope="module")
def panels(working_directory):
    """The dashboard panels of each study, as the mock server receives them."""
    with serve_mock_wandb() as server:
        run_command(working_directory, "stage=dashboard")
    specs = [json.loads(view["spec"]) for view in server.projects["lab", "mapsim"]]
    section_lists = [spec["section"]["panelBankConfig"]["sections"] for spec in specs]
    return {
        study: [panel for section in sections for panel in section["panels"]]
        for study, sections in zip(STUDIES, section_lists, strict=True)
    }


def has_file(run, key, kind):
    return any(run["directory"].glob(f"files/media/{kind}/{key}_[0-9]*"))


def has_line(run, config):
    patterns = [config["metricRegex"]] if "metricRegex" in config else config["metrics"]
    rows = [row for row in run["rows"] if config["xAxis"] in row]
    group = run["config"]
    for part in filter(None, config.get("groupBy", "").replace(".value", "").split(".")):
        group = group.get(part, {})
    keys = {key for row in rows for key in row}
    return group and all(any(re.fullmatch(pattern, key) for key in keys) for pattern in patterns)


def has_columns(run, config):
    (query,) = config["userQuery"]["queryFields"]
    key = query["fields"][0]["args"][0]["value"]
    tables = run["directory"].glob(f"files/media/table/{key}_*")
    columns = {name for table in tables for name in json.loads(table.read_text())["columns"]}
    return set(config["fieldSettings"].values()) <= columns


def has_panel_data(run, panel):
    """Return whether `run` logged all the data that `panel` displays."""
    config = panel["config"]
    match panel["viewType"]:
        case "Run History Line Plot":
            return has_line(run, config)
        case "Bar Chart":
            return all(isinstance(run["summary"].get(k), int | float) for k in config["metrics"])
        case "Media Browser":
            return all(has_file(run, key, "images") for key in config["mediaKeys"])
        case "Weave":
            key = config["panel2Config"]["exp"]["fromOp"]["inputs"]["key"]["val"]
            return has_file(run, key, "table")
        case "Vega2":
            return has_columns(run, config)
    raise AssertionError(f"No check for a {panel['viewType']}")


@pytest.mark.parametrize("study", STUDIES)
def test_every_panel_has_data_from_a_job_of_its_study(study, runs, panels):
    assert panels[study]
    assert [
        panel
        for panel in panels[study]
        if not any(has_panel_data(run, panel) for run in runs[study])
    ] == []
    other_study = "deposon" if study == "leakage" else "leakage"
    assert not all(
        any(has_panel_data(run, panel) for run in runs[other_study]) for panel in panels[study]
    )


@needs_chromium
def test_no_table_overflows_report_width(working_directory, tmp_path):
    report_paths = [
        *working_directory.glob("out/*/report.html"),
        *working_directory.glob("out/*/summary/report.html"),
    ]
    stages = {read_results(report_path.parent)["stage"] for report_path in report_paths}
    assert stages >= {stage for study in STUDIES.values() for stage in study.stages}
    assert find_overflowing_elements(report_paths, tmp_path) == []
