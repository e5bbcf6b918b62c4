"""An output directory holds one job, and mapsim removes or replaces only files that it wrote."""

import errno
import json
import os
import shutil
import subprocess
from pathlib import Path, PurePosixPath

import pytest

from mapsim.errors import MapsimError
from mapsim.report.content import Report
from mapsim.report.result import FileName, Result
from mapsim.runners.output.directory import open_job_directory
from mapsim.runners.output.results import write_result
from mapsim.store import CacheKey, Store
from tests.command import COMMAND, QUICK_BATTERY_OVERRIDES, read_results, run_command

PATHS_OVERRIDES = ["study=deposon", "limit=2", "tracker=none", "hydra.run.dir=job"]
TABLE_OVERRIDES = ["table=t.csv", *QUICK_BATTERY_OVERRIDES, "tracker=none"]


def run_job(working_directory, *arguments, **options):
    return run_command(working_directory, *arguments, draw=False, **options)


def read_files(directory):
    """Return the content of every file outside .mapsim/, by relative path."""
    paths = [
        path for path in directory.rglob("*") if path.is_file() and ".mapsim" not in path.parts
    ]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def convert_to_0_2_0_layout(directory):
    shutil.rmtree(directory / ".mapsim")
    for path in directory.glob("**/hydra.yaml"):
        path.write_text(path.read_text().replace("MAPSIM_COMMAND", "OTHER"))


def test_colliding_input_is_preserved_and_report_links_renamed_table(table_directory):
    user_content = (table_directory / "t.csv").rename(table_directory / "cells.csv").read_bytes()
    for _ in range(2):
        process = run_job(table_directory, *TABLE_OVERRIDES, "table=cells.csv", "hydra.run.dir=.")
        assert (table_directory / "cells.csv").read_bytes() == user_content
        assert process.results["renamed"] == {"cells.csv": "cells-2.csv"}
    assert "cells.csv is a user file" in process.out
    assert 'href="cells-2.csv"' in (table_directory / "report.html").read_text()


def test_earlier_output_is_preserved_if_it_is_an_input(tmp_path):
    run_job(tmp_path, *PATHS_OVERRIDES)
    ledger = (tmp_path / "job" / "ledger.jsonl").read_bytes()
    run_job(
        tmp_path,
        *PATHS_OVERRIDES[:1],
        "stage=verify",
        "ledger=job/ledger.jsonl",
        *PATHS_OVERRIDES[2:],
    )
    remaining_files = read_files(tmp_path / "job")
    assert (remaining_files["ledger.jsonl"], "arms.csv" in remaining_files) == (ledger, False)


def test_failed_job_or_dry_run_preserves_finished_job(table_directory):
    run_job(table_directory, *PATHS_OVERRIDES)
    before = read_files(table_directory / "job")
    for overrides, expected_file in [
        ([*PATHS_OVERRIDES, "problems=typo.jsonl"], "error.txt"),
        ([*PATHS_OVERRIDES, "stage=batery"], "error.txt"),
        ([*TABLE_OVERRIDES, "hydra.run.dir=job", "dry_run=true"], "results.json"),
    ]:
        run_job(table_directory, *overrides, ok=expected_file != "error.txt")
        after = read_files(table_directory / "job")
        assert {
            name: content for name, content in after.items() if not name.startswith("last-attempt/")
        } == before
        assert {"error.txt", "results.json"} & read_files(
            table_directory / "job/last-attempt"
        ).keys() == {expected_file}


@pytest.mark.parametrize("is_legacy", [False, True])
def test_successful_job_replaces_only_managed_files(table_directory, is_legacy):
    directory = table_directory / "job"
    run_job(table_directory, *PATHS_OVERRIDES)
    if is_legacy:
        convert_to_0_2_0_layout(directory)
    user_files = {"notes.txt": b"mine", "arms.csv": b"edited", "figures/scatter.pdf": b"drawn"}
    for name, content in user_files.items():
        (directory / name).write_bytes(content)
        os.utime(directory / name, (2e9, 2e9))
    run_job(table_directory, *PATHS_OVERRIDES, "stage=batery", ok=False)
    run_job(table_directory, *TABLE_OVERRIDES, "hydra.run.dir=job")

    fresh_files = read_files(run_job(table_directory, *TABLE_OVERRIDES).output_directory)
    reused_files = read_files(directory)
    assert reused_files.items() >= user_files.items()
    assert reused_files.keys() - user_files.keys() == {
        name.replace("scatter", "scatter-2") for name in fresh_files
    }
    assert b"table: t.csv" in reused_files[".hydra/config.yaml"]
    assert b"Failed" not in reused_files["mapsim.log"]


@pytest.mark.parametrize("name", ["results.json", "report.html"])
def test_unmanaged_results_file_fails_before_any_work(tmp_path, name):
    (tmp_path / name).write_text('{"accuracy": 1}')
    process = run_job(tmp_path, "hydra.run.dir=.", "model.name=nobody/nothing", ok=False)
    assert f"{name} was not written by mapsim" in process.err
    assert (tmp_path / name).read_text() == '{"accuracy": 1}'


def test_error_file_is_removed_by_next_successful_job(tmp_path):
    run_job(tmp_path, *PATHS_OVERRIDES, "problems=typo.jsonl", ok=False)
    assert "typo.jsonl" in (tmp_path / "job" / "error.txt").read_text()
    run_job(tmp_path, *PATHS_OVERRIDES)
    assert not {"error.txt", "last-attempt"} & {path.name for path in (tmp_path / "job").iterdir()}


def write_adapter_files(directory, **contents):
    """Write a result that has the files adapter/NAME, for each NAME=bytes in `contents`."""
    output_files = {f"adapter/{name}": content for name, content in contents.items()}
    values = (
        {"adapter": PurePosixPath("adapter"), "first": FileName("adapter/a")}
        if output_files
        else {}
    )
    with open_job_directory(directory, {}, []) as job_directory:
        return write_result(
            Result(values, Report("", [], []), files=output_files),
            {},
            job_directory,
            is_dry_run=False,
        )


def test_modified_output_subdirectory_is_preserved_entirely(tmp_path):
    assert write_adapter_files(tmp_path, a=b"1", b=b"1").adapter == str(tmp_path / "adapter")
    (tmp_path / "adapter" / "a").write_bytes(b"saved again")
    second = write_adapter_files(tmp_path, a=b"2", b=b"2")
    assert (second.adapter, second.first) == (str(tmp_path / "adapter-2"), "adapter-2/a")
    write_adapter_files(tmp_path)
    assert read_files(tmp_path / "adapter") == {"a": b"saved again", "b": b"1"}
    assert not (tmp_path / "adapter-2").exists()


def test_interrupted_replacement_never_mixes_jobs_and_is_recovered(tmp_path, monkeypatch):
    for allowed_move_count in range(6):
        write_adapter_files(directory := tmp_path / str(allowed_move_count), a=b"old", b=b"old")
        moves, move = iter(range(allowed_move_count)), Path.replace

        def move_or_interrupt(path, target, moves=moves, move=move):
            if ".mapsim/draft/" not in str(target) and next(moves, None) is None:
                raise KeyboardInterrupt
            return move(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", move_or_interrupt)
            with pytest.raises(KeyboardInterrupt):
                write_adapter_files(directory, a=b"new", c=b"new")
        remaining_files = read_files(directory)
        if "report.html" in remaining_files:
            assert list(read_files(directory / "adapter").values()) in ([b"old"] * 2, [b"new"] * 2)
        assert "renamed" not in write_adapter_files(directory, d=b"last").values
        assert read_files(directory).keys() == {"adapter/d", "results.json", "report.html"}


def test_concurrent_jobs_cannot_share_directory(tmp_path):
    with (
        open_job_directory(tmp_path, {}, []),
        pytest.raises(MapsimError, match="Another job is running"),
    ):
        write_adapter_files(tmp_path)


def test_newer_manifest_format_is_rejected(tmp_path):
    write_adapter_files(tmp_path)
    (tmp_path / ".mapsim" / "manifest.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(MapsimError, match="A newer mapsim"):
        write_adapter_files(tmp_path)


def test_summary_lists_only_jobs_of_latest_sweep(tmp_path):
    def run_sweep(limits, **options):
        return run_job(
            tmp_path, "-m", *PATHS_OVERRIDES[:3], "hydra.sweep.dir=s", f"limit={limits}", **options
        )

    run_sweep("1,2,3")
    for directory in [*tmp_path.glob("s/[0-9]"), tmp_path / "s" / "summary"]:
        convert_to_0_2_0_layout(directory)
    sweep_config = tmp_path / "s" / "multirun.yaml"
    sweep_config.write_text(sweep_config.read_text().replace("MAPSIM_COMMAND", "OTHER"))
    assert "3 of 3 jobs" in run_job(tmp_path, "stage=summary", "sweep=s", "tracker=none").out

    process = run_sweep("0,4", ok=False)
    assert "1 of 2 jobs" in process.out
    assert [row["limit"] for row in process.results["jobs"]] == ["0", "4"]
    assert read_results(tmp_path / "s" / "0")["sets"]["trap"]["arms"]["unified"]["correct"] == 1


def test_read_only_directory_gives_one_line_error(tmp_path, monkeypatch):
    def wrap_with_permission_error(function):  # Mocked, because root ignores file permissions.
        def call_unless_denied(path, *arguments, **options):
            if isinstance(path, str | Path) and tmp_path / "job" in Path(path).absolute().parents:
                raise PermissionError(errno.EACCES, "Permission denied")
            return function(path, *arguments, **options)

        return call_unless_denied

    (tmp_path / "job").mkdir()
    for name, function in {"os.mkdir": os.mkdir, "io.open": open, "builtins.open": open}.items():
        monkeypatch.setattr(name, wrap_with_permission_error(function))
    last_line = run_job(tmp_path, *PATHS_OVERRIDES, ok=False).err.splitlines()[-1]
    assert "Permission denied" in last_line
    assert "hydra.run.dir=" in last_line


def test_uncreatable_directory_gives_hint_and_tilde_is_expanded(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for directory in ["file", "file/job"]:
        assert (
            "hydra.run.dir="
            in run_job(tmp_path, *PATHS_OVERRIDES, f"hydra.run.dir={directory}", ok=False).err
        )
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert (
        run_job(tmp_path, *PATHS_OVERRIDES, "hydra.run.dir=~/x").output_directory
        == tmp_path / "home" / "x"
    )


def test_closed_stdout_pipe_does_not_fail_job(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    Store(tmp_path / "outputs" / "store").get_or_build(
        CacheKey("kind", "", {}), lambda: {"x.json": 1}
    )
    command = [*COMMAND, "stage=store", "hydra.run.dir=job"]
    process = subprocess.run(command, cwd=tmp_path, stdout=write_descriptor, stderr=subprocess.PIPE)
    os.close(write_descriptor)
    assert (process.returncode, process.stderr) == (0, b"")
    assert read_results(tmp_path / "job")["whole"]["count"] == 1
