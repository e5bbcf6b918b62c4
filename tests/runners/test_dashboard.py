"""stage=dashboard, against a mock server. test_every_stage.py checks the panels' keys."""

import json

import pytest

from mapsim.runners.config.studies import STUDIES
from tests.command import list_wandb_runs, run_command
from tests.runners.wandb_server import API_KEY, serve_mock_wandb


@pytest.fixture
def server():
    with serve_mock_wandb() as server:
        yield server


def test_dashboard_saves_one_filtered_view_per_study_and_keeps_existing_views(server, tmp_path):
    process = run_command(tmp_path, "stage=dashboard")
    views = server.projects["lab", "mapsim"]
    assert [view["displayName"] for view in views] == [f"mapsim {study}" for study in STUDIES]
    for study, view in zip(STUDIES, views, strict=True):
        (run_set,) = json.loads(view["spec"])["section"]["runSets"]
        (study_filter,) = run_set["filters"]["filters"]
        assert (study_filter["key"]["section"], study_filter["op"], study_filter["value"]) == (
            "config",
            "=",
            study,
        )
        assert study_filter["key"]["name"].removesuffix(".value") == "study"
        assert process.results["saved"][study].endswith(f"/lab/mapsim?nw={view['name'][3:-2]}")
        assert process.results["saved"][study] in process.out
    assert not list_wandb_runs(tmp_path)

    existing_views = views[1:]
    del views[0]
    second_process = run_command(tmp_path, "stage=dashboard")
    assert (list(second_process.results["saved"]), views[:-1]) == (["finetune"], existing_views)
    assert "mapsim leakage: already exists" in second_process.out

    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(
        API_KEY.encode() in text for text in [*files, (process.out + process.err).encode()]
    )
    assert not any(str(tmp_path).encode() in body for body in server.request_bodies)


def test_permission_error_names_project_and_cause(server, tmp_path):
    server.writable = False
    overrides = ["stage=dashboard", "tracker.entity=team", "tracker.project=leaks"]
    error = run_command(tmp_path, *overrides, ok=False).err
    assert "did not save the views in leaks" in error
    assert "permission denied" in error
    assert server.projects == {("team", "leaks"): []}


def test_no_request_is_sent_in_dry_run_offline_or_without_login(server, tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    assert "ρ against layer" in run_command(tmp_path, "stage=dashboard", "dry_run=true").out
    assert (
        "Use tracker=wandb"
        in run_command(tmp_path, "stage=dashboard", "tracker=offline", ok=False).err
    )
    assert "you are not logged in" in run_command(tmp_path, "stage=dashboard", ok=False).err
    assert server.request_bodies == []
