"""Users' own predictors, activations and fine-tuning data, through the command."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

from tests.command import QUICK_BATTERY_OVERRIDES, ROOT, make_tiny_study_overrides, run_command

PREDICTOR_SOURCE = """
def closeness(inputs):
    size = {name: len(ids[0]) for name, ids in inputs.prompts().items()}
    return [[POWER * abs(size[s] - size[t]) for t in inputs.targets] for s in inputs.sources]
"""


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def run_job(working_directory, tiny_model):
    overrides = [
        *make_tiny_study_overrides(tiny_model),
        "tracker=none",
        *QUICK_BATTERY_OVERRIDES[1:],
    ]
    return lambda *arguments, **options: run_command(
        working_directory, *overrides, *arguments, draw=False, **options
    )


@pytest.fixture(scope="module")
def all_predictors_job(run_job):
    return run_job("experiment=all_predictors", "layer=1")


def test_battery_ranks_every_predictor(all_predictors_job):
    cells = pd.read_csv(all_predictors_job.output_directory / "cells.csv")
    ranking = all_predictors_job.results["ranking"]["predictors"]
    assert len(ranking) == 17
    for entry in ranking.values():
        rho = cells[[entry["column"], "logprob"]].corr("spearman").iloc[0, 1]
        assert entry["raw"]["rho"] == pytest.approx(entry["sign"] * rho)


def test_function_predictor_is_recomputed_when_source_changes(
    run_job, working_directory, all_predictors_job, monkeypatch
):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copy(ROOT / "examples" / "word_overlap.py", working_directory)
    job_results = []
    for power in ["+1", "+1", "-1"]:
        (working_directory / "mine.py").write_text(PREDICTOR_SOURCE.replace("POWER", power))
        sys.modules.pop("mine", None)  # As in a new process.
        names = ["predictor=mine:closeness", "compare=[word_overlap.overlap]"]
        job_results.append(run_job(*names).results)
    assert [results["store"]["built"] for results in job_results] == [{}, {}, {}]
    assert job_results[0]["rho"] == pytest.approx(-job_results[2]["rho"])
    assert job_results[0]["ranking"]["predictors"].keys() == {"closeness", "overlap"}
    assert "needs a module 'nobody'" in run_job("predictor=nobody:f", ok=False).err


def test_predictor_file_is_joined_to_cached_grid_by_name(
    run_job, working_directory, all_predictors_job
):
    cells = pd.read_csv(all_predictors_job.output_directory / "cells.csv")
    predictor_table = cells[["target", "source", "gradient"]].rename(columns={"gradient": "Value"})[
        ::-1
    ]
    predictor_table.to_csv(working_directory / "mine.csv", sep=";", decimal=",", index=False)
    results = run_job("predictor_file=mine.csv").results
    assert (results["predictor"], results["store"]["built"]) == ("value", {})
    assert results["interaction"] == all_predictors_job.results["interaction"]

    predictor_table.rename(columns={"Value": "directional"}).to_csv(
        working_directory / "mine.csv", index=False
    )
    assert (
        run_job("predictor_file=mine.csv", "compare=[symmetric]").results["rho"] == results["rho"]
    )

    predictor_table.replace("pirate", "Pirate").to_csv(working_directory / "mine.csv", index=False)
    table = [
        f"table={all_predictors_job.output_directory / 'cells.csv'}",
        "tracker=none",
        *QUICK_BATTERY_OVERRIDES[1:],
    ]
    partial_results = run_command(
        working_directory, "predictor_file=mine.csv", *table, draw=False
    ).results
    assert partial_results["n"] == 9
    assert "lacks: Pirate" in partial_results["warnings"][0]


def test_captures_passed_as_activations_give_same_similarity(
    run_job, working_directory, all_predictors_job
):
    (working_directory / "states").mkdir()
    for name, path in run_job("stage=capture").results["files"].items():
        shutil.copy(path, working_directory / "states" / f"{name}.safetensors")
    process = run_command(
        working_directory,
        "stage=similarity",
        "activations=states/",
        "layer=1",
        "tracker=none",
        draw=False,
    )
    actual = pd.read_csv(process.output_directory / "similarity.csv", index_col=[0, 1])
    expected = pd.read_csv(all_predictors_job.output_directory / "cells.csv", index_col=[0, 1])
    assert len(actual) == 25
    pd.testing.assert_frame_equal(actual.loc[expected.index], expected[actual.columns], atol=1e-4)


def test_overwritten_capture_is_preserved_and_rebuilt(run_job, all_predictors_job):
    path = Path(run_job("stage=capture").results["files"]["pirate"])
    original_states = {name: states.tolist() for name, states in load_file(path).items()}
    save_file({name: 2 * states for name, states in load_file(path).items()}, path)
    overwritten_bytes = path.read_bytes()
    assert run_job("stage=capture").results["store"]["built"] == {"captures": 1}
    # The rebuild uses a different forward pass, hence atol.
    for name, states in load_file(path).items():
        np.testing.assert_allclose(states, original_states[name], atol=1e-3)
    assert Path(f"{path.parent}-set-aside-1", path.name).read_bytes() == overwritten_bytes


@pytest.mark.slow
def test_paper_experiment_runs_with_only_model_and_sizes_overridden(run_job):
    paper_overrides = ["experiment=paper", "model=smollm2-135m", "panel.probes=16", "panel.bank=30"]
    results = run_job(*paper_overrides, "dose=lowdose").results
    highdose_results = run_job(*paper_overrides).results
    assert (results["response"], results["settings"]["inference"]["name"]) == (
        "implant",
        "published",
    )
    assert results["arms"].keys() >= {"cosine_js", "centered_cosine", "symmetric"}
    assert results["heldout"]["target"]["baselines"] is not None
    scale = results["ceiling"]["value"] / highdose_results["ceiling"]["value"]
    assert results["settings"]["reference"] == pytest.approx(
        highdose_results["partial"]["rho"] * scale
    )
    assert highdose_results["store"]["built"] == {}
