"""The leakage study through the command, on a tiny model."""

import json
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.pipeline.battery import measure_leakage
from mapsim.leakage.pipeline.predictors import predictions
from mapsim.leakage.pipeline.study import Study
from mapsim.store import Store
from tests.command import (
    COMMAND,
    ROOT,
    list_wandb_runs,
    make_tiny_study_overrides,
    read_results,
    run_command,
    run_leet,
)
from tests.runners.composition import compose_stage_settings

EXPENSIVE_KINDS = {"answers", "captures", "samples", "divergence", "implants", "cells"}
DRAWS = ["inference.bootstrap_draws=200", "inference.permutation_draws=200"]


def drop_store_statistics(results):
    """Return the results without the counts of built and reused cache entries."""
    return results | {"store": None}


def run_job(*arguments, **options):
    return run_command(*arguments, draw=False, **options)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def study_overrides(tiny_model):
    return [*make_tiny_study_overrides(tiny_model), *DRAWS]


@pytest.fixture(scope="module")
def first_job(working_directory, study_overrides):
    return run_job(working_directory, "dose=lowdose", "stage=battery", *study_overrides)


@pytest.fixture(scope="module")
def sweep(working_directory, study_overrides, first_job):
    run_job(working_directory, "dose=highdose", "stage=grid", "tracker=none", *study_overrides)
    before = list_wandb_runs(working_directory)
    completed = run_job(
        working_directory, "-m", "dose=lowdose,highdose", "layer=0,1,2", *study_overrides
    )
    runs = [
        directory for directory in list_wandb_runs(working_directory) if directory not in before
    ]
    return completed.output_directory.parent, runs


def test_battery_writes_verdict_tables_and_figures(first_job):
    results, cells = first_job.results, pd.read_csv(first_job.output_directory / "cells.csv")
    column = f"directional_L{results['layer']}"
    assert (len(cells), cells["logprob"].count(), results["n"]) == (20, 16, 16)
    assert results["rho"] == pytest.approx(cells[[column, "logprob"]].corr("spearman").iloc[0, 1])
    assert results["verdict"].replace("_", " ") in first_job.out.lower()
    assert results["ranking"]["predictors"].keys() == {"directional", "gradient", "cosine"}
    assert results["ceiling"]["grid_reliability"] <= 1
    assert {implant["stop"] for implant in results["implants"].values()} == {"in_band"}
    assert results["store"]["built"].keys() >= EXPENSIVE_KINDS
    assert 'The marker " §" has the ids' in first_job.err
    assert "Pirate captain" in (first_job.output_directory / "report.html").read_text()


def test_cached_rerun_imports_no_torch_and_matches(working_directory, study_overrides, first_job):
    importtime_command = [sys.executable, "-X", "importtime", *COMMAND[1:]]
    repeated = run_command(
        working_directory,
        "dose=lowdose",
        "tracker=none",
        "engine.device=cpu",
        "model.precision=" + first_job.results["inputs"]["precision"],
        *study_overrides,
        command=importtime_command,
    )
    assert repeated.results["store"]["built"] == {}
    assert drop_store_statistics(repeated.results) == drop_store_statistics(first_job.results)
    for name in ["scatter", "heatmaps", "trajectories"]:
        assert (
            (repeated.output_directory / "figures" / f"{name}.png")
            .read_bytes()
            .startswith(b"\x89PNG")
        )
    imported = {line.split("|")[-1].strip() for line in repeated.err.split("\n")}
    assert "pandas" in imported
    assert not {"torch", "transformers"} & imported


def test_exit_is_silent_after_triton_import(tmp_path):
    """PyPI's torch depends on Triton on Linux, and transformers imports it."""
    pytest.importorskip("triton")
    code = "import triton; from mapsim.runners.cli import main; main()"
    assert run_command(tmp_path, "--help", command=[sys.executable, "-c", code]).err == ""


def test_cells_csv_reproduces_statistics(working_directory, study_overrides, first_job):
    table = f"table={first_job.output_directory / 'cells.csv'}"
    overrides = ["dose=lowdose", f"layer={first_job.results['layer']}", "tracker=none", *DRAWS]
    from_table = run_job(working_directory, table, *overrides, "compare=[gradient,cosine]").results
    measured = first_job.results
    for key in ["rho", "ci", "null", "partial", "panels", "interaction", "heldout", "ranking"]:
        assert from_table[key] == measured[key]
    # The tiny model's maps have no skill, which cells.csv does not record.
    assert (measured["verdict"], from_table["map_skill"]) == ("no_skill", None)
    assert from_table["protocol_hash"] == measured["protocol_hash"]


def test_killed_run_resumes_to_same_result(tmp_path, study_overrides, first_job):
    arguments = ["dose=lowdose", "tracker=none", *study_overrides]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path, env=environment) as process:
        while process.poll() is None and not any(tmp_path.glob("outputs/store/cells/[!.]*")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    resumed = run_job(tmp_path, *arguments).results
    assert resumed["store"]["built"]["cells"] > 0
    assert resumed["store"]["reused"]["cells"] > 0
    assert drop_store_statistics(resumed) == drop_store_statistics(first_job.results)


def test_layer_sweep_reuses_expensive_entries(sweep):
    jobs = [read_results(sweep[0] / str(index)) for index in range(6)]
    assert [job["layer"] for job in jobs] == [0, 1, 2] * 2
    assert not any(EXPENSIVE_KINDS & job["store"]["built"].keys() for job in jobs)
    summary = read_results(sweep[0] / "summary")
    assert [row["rho"] for row in summary["jobs"]] == [job["rho"] for job in jobs]
    assert summary["family_band"] >= max(job["null"]["band"] for job in jobs)


def test_sweep_logs_jobs_and_summary_in_one_wandb_group(sweep):
    directory, runs = sweep
    summaries = [json.loads(run_leet("summary", "--keys", "*", path)) for path in runs]
    starts = [
        json.loads(run_leet("inspect", "--json", path).split("\n")[1])["run"] for path in runs
    ]
    assert len({start["run_id"] for start in starts}) == 7
    assert {start["run_group"] for start in starts} == {f"{directory.parent.name} {directory.name}"}
    assert sorted(start["job_type"] for start in starts) == ["battery"] * 6 + ["summary"]
    by_name = {
        start["display_name"][:-5]: summary
        for start, summary in zip(starts, summaries, strict=True)
    }
    for index in range(6):
        dose, layer = ["lowdose", "highdose"][index // 3], index % 3
        logged = by_name[f"battery dose={dose} layer={layer}"]
        results = read_results(directory / str(index))
        assert (logged["config"]["dose"]["name"], logged["config"]["layer"]) == (dose, layer)
        assert logged["summary"]["rho"] == pytest.approx(results["rho"])
        assert logged["summary"]["null.band"] == pytest.approx(results["null"]["band"])
        assert logged["exit_code"] == 0


def test_wandb_history_has_rho_by_layer(sweep):
    directory, runs = sweep
    rhos = [read_results(directory / str(index))["rho"] for index in range(6)]
    for path, key, expected in [
        (runs[1], "layers/rho", {1: rhos[1]}),
        (runs[-1], "layers/lowdose/rho", dict(enumerate(rhos[:3]))),
        (runs[-1], "layers/highdose/rho", dict(enumerate(rhos[3:]))),
    ]:
        history = json.loads(run_leet("history", "--keys", key, path))
        assert history["axes"] == {key: "layer"}
        assert {row["layer"]: row[key] for row in history["rows"]} == pytest.approx(expected)


def test_cached_job_logs_curves_tables_and_figures(sweep, first_job):
    path = sweep[1][0]
    for source, implant in first_job.results["implants"].items():
        key = f"training/{source}/rise"
        history = json.loads(run_leet("history", "--keys", key, path))
        assert history["axes"] == {key: f"training/{source}/step"}
        assert [len(history["rows"]), history["rows"][-1][key]] == [
            implant["step"],
            implant["rise"],
        ]
    (table,) = (path / "files").glob("media/table/tables/cells*")
    assert len(json.loads(table.read_text())["data"]) == 20
    assert (path / "files" / "cells.csv").read_bytes() == (
        sweep[0] / "0" / "cells.csv"
    ).read_bytes()
    assert any((path / "files").glob("media/images/figures/heatmaps*.png"))


def test_wandb_config_has_selected_layer(working_directory, first_job):
    logged = json.loads(run_leet("summary", list_wandb_runs(working_directory)[0]))
    assert logged["config"]["layer"] == first_job.results["layer"]
    assert f"wandb sync {working_directory}/outputs/wandb/offline-run-*" in first_job.out


@pytest.mark.parametrize("upload", [False, True])
def test_text_is_uploaded_only_with_upload_text(
    working_directory, study_overrides, first_job, tmp_path, upload
):
    tracker = [f"tracker.dir={tmp_path}", f"tracker.upload_text={upload}"]
    completed = run_job(working_directory, "stage=generate", *tracker, *study_overrides)
    assert "Why does the Moon" in (completed.output_directory / "answers.csv").read_text()
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"Why does the Moon" in path.read_bytes() for path in files) == upload


@pytest.mark.slow
def test_each_stage_builds_only_required_entries(tmp_path, study_overrides):
    stages = {
        "capture": {"answers", "captures"},
        "similarity": {"skill", "similarity"},
        "baselines": {"prompt_states", "samples", "divergence", "answers", "alignment"}
        | {"source_gradients", "target_gradients"},
        "implant": {"implants"},
        "grid": {"answers", "base", "cells"},
    }
    directory = run_job(
        tmp_path, "-m", f"stage={','.join(stages)}", "tracker=none", *study_overrides
    ).output_directory.parent
    for index, kinds in enumerate(stages.values()):
        built = read_results(directory / str(index))["store"]["built"].keys()
        assert built - {"fingerprint", "marker", "facts", "prompts"} == kinds
    assert len(pd.read_csv(directory / "1" / "similarity.csv")) == 25


def test_exported_implants_load_in_peft(working_directory, study_overrides, first_job, tiny_model):
    from peft import AutoPeftModelForCausalLM

    completed = run_job(
        working_directory, "dose=lowdose", "stage=implant", "tracker=none", *study_overrides
    )
    directory = completed.results["implants"]["pirate"]["adapter"]
    assert directory == str(completed.output_directory / "adapters" / "pirate")
    loaded = AutoPeftModelForCausalLM.from_pretrained(directory)
    assert loaded.peft_config["default"].base_model_name_or_path == str(tiny_model)
    assert any(w.any() for name, w in loaded.named_parameters() if "lora_B" in name)
    assert "outputs/store" not in json.dumps([completed.results, first_job.results])


def test_measurement_uses_verdict_rule_of_measured_dose(
    working_directory, study_overrides, first_job
):
    library_study = Study(
        compose_stage_settings("dose=lowdose", *study_overrides),
        Store(working_directory / "outputs" / "store"),
    )
    predicted = predictions(library_study, ["directional", "cosine", "js"])
    settings = BatterySettings(layer=predicted.layer, inference=library_study.settings.inference)
    results = (
        measure_leakage(library_study, predicted, None, settings).run_battery(settings).to_dict()
    )
    assert (results["settings"]["dose"], results["verdict"]) == (
        "lowdose",
        first_job.results["verdict"],
    )


def test_sweep_reports_failed_job_and_still_summarizes(
    working_directory, study_overrides, first_job
):
    before = list_wandb_runs(working_directory)
    completed = run_job(
        working_directory, "-m", "dose=lowdose", "layer=99,1", *study_overrides, ok=False
    )
    assert "Traceback" not in completed.err
    assert "Unknown layer 99" in completed.err.split("\n")[-2]
    assert (
        "Unknown layer 99" in (completed.output_directory.parent / "0" / "mapsim.log").read_text()
    )
    assert completed.results["failed"] == ["0"]
    assert "Unknown layer" not in (completed.output_directory / "report.html").read_text(), (
        "errors may quote data"
    )
    runs = [
        json.loads(run_leet("summary", path))
        for path in list_wandb_runs(working_directory)
        if path not in before
    ]
    assert {(r["config"].get("layer"), r["exit_code"]) for r in runs} == {
        (99, 1),
        (1, 0),
        (None, 0),
    }
    assert (
        run_job(working_directory, "stage=summary", "tracker=none").results["jobs"]
        == completed.results["jobs"]
    )


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("stage=batery", "stage 'batery'"),
        ("model=gpt5", "model 'gpt5'"),
        ("model.name=nobody/nothing", "'nobody/nothing'"),
        ("layer=3", "0 to 2"),
        ("layer=last", "layer 'last'"),
        ("predictor=cosin", "predictor 'cosin'"),
        ("lyaer=3", "lyaer"),
        ("recipe.rank=many", "'many'"),
        ("recipe.rank=0", "recipe.rank"),
        (
            f"panel.probes={ROOT}/mapsim/panel/data/bank.csv",
            "panel.bank and panel.probes overlap",
        ),
    ],
    ids=lambda value: value[:16],
)
def test_invalid_setting_fails_before_expensive_work(
    tmp_path, study_overrides, argument, message, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    completed = run_job(tmp_path, *study_overrides, "tracker=none", argument, ok=False)
    assert message in completed.err.split("\n")[-2]
    assert "Traceback" not in completed.err
    assert not EXPENSIVE_KINDS & {path.name for path in tmp_path.glob("outputs/store/*")}
