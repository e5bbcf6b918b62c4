"""Overrides that no part of the job reads."""

import pytest

from mapsim.errors import MapsimError
from tests.command import QUICK_BATTERY_OVERRIDES, ROOT, read_results, run_command
from tests.runners.composition import compose_job

BEHAVIORS_OVERRIDES = "stage=behaviors corpora=a outcomes=b"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("stage=grid table=t.csv", "does not read table=. Use stage=battery."),
        ("table=t.csv model=qwen2.5-7b", "does not read model=. With table="),
        ("table=t.csv recipe.rank=4", "does not read recipe.rank=. With table="),
        ("table=t.csv dose.band=[1,2]", "does not read dose.band="),
        ("stage=similarity activations=a panel=full", "does not read panel=. With activations="),
        ("stage=implant recipe.max_steps=2", "An implant trains until it has its dose"),
        ("stage=predict train=t.jsonl adapter=a", "Use stage=audit or contain."),
        ("gate_depth=0.3", "does not read gate_depth=. It is an option of whitened_gate"),
        ("predictor=cosine gradient_batches=2", "does not read gradient_batches="),
        ("predictor=gradient folds=3", "does not read folds="),
        ("covariates=cosine panel.js_samples=2", "does not read panel.js_samples="),
        ("covariates=none seed=1", "does not read seed=. It is an option of js"),
        ("source_column=from", "does not read source_column="),
        (f"{BEHAVIORS_OVERRIDES} dose=lowdose", "does not read dose="),
        (f"{BEHAVIORS_OVERRIDES} panel.bank=9", "does not read panel.bank="),
        (f"{BEHAVIORS_OVERRIDES} experiment=all_predictors", "does not read experiment="),
        ("sweep=multirun", "Use stage=summary."),
        ("study=deposon stage=field variant=v1_blocking", "Use stage=paths."),
        ("study=deposon stage=field model.name=a/b", "only with prior=model"),
        ("study=deposon stage=audit fusion=[1]", "Use stage=field."),
        ("study=contextuality stage=measures models=m model.name=a/b", "does not read model.name="),
    ],
)
def test_unused_override_is_rejected(overrides, message):
    with pytest.raises(MapsimError, match=message):
        compose_job(*overrides.split())


@pytest.mark.parametrize(
    ("overrides", "ignored_keys"),
    [
        ("stage=capture experiment=paper dose=lowdose compare=[js]", "dose=, compare="),
        ("stage=fetch experiment=paper panel.bank=9", "panel.bank="),
        ("stage=baselines gate_depth=0.3 gradient_batches=2", "gate_depth="),
        ("stage=baselines predictor=cosine dose=lowdose", "dose="),
        ("stage=grid panel.js_samples=2 panel.probes=4", "panel.js_samples="),
        ("compare=[Whitened_Gate_low_L3] gate_depth=0.3 folds=3 seed=1", None),
        ("baselines=[whitened_gate] gate_depth=0.3 gradient_questions=9", None),
        ("table=t.csv engine.device=cpu", "engine.device="),
        ("table=t.csv dose=lowdose experiment=all_predictors contexts=c.yaml", None),
    ],
)
def test_tolerated_override_gives_warning(overrides, ignored_keys):
    job = compose_job(*overrides.split())
    assert job.warnings == (
        [f"stage={job.job_settings.stage} did not read {ignored_keys}."] if ignored_keys else []
    )


@pytest.mark.parametrize("overrides", ["folds=3", "gradient_batches=2", "seed=1"])
def test_predictor_options_are_rejected_with_predictor_file(tmp_path, overrides):
    (file := tmp_path / "p.csv").write_text("source,target,directional,js\na,b,1,2\n")
    with pytest.raises(MapsimError, match="which this job does not compute"):
        compose_job(f"predictor_file={file}", overrides)
    assert not compose_job(
        f"predictor_file={file}", "compare=[gradient]", "gradient_batches=2"
    ).warnings


def test_stage_sweep_accepts_key_that_one_stage_reads(tmp_path):
    overrides = ["-m", "study=deposon", "stage=paths,verify", "limit=1", "tracker=none"]
    overrides += ["hydra.sweep.dir=s", "ledger=s/0/ledger.jsonl"]
    run_command(tmp_path, *overrides, draw=False)
    assert "stage=paths did not read ledger=." in read_results(tmp_path / "s/0")["warnings"]
    assert "stage=verify did not read limit=." in read_results(tmp_path / "s/1")["warnings"]


def test_layer_is_rejected_for_table_without_layers(table_directory):
    process = run_command(
        table_directory,
        "table=t.csv",
        *QUICK_BATTERY_OVERRIDES,
        "layer=27",
        "tracker=none",
        ok=False,
    )
    assert "The table has no layers" in process.err


@pytest.mark.parametrize("overrides", ["outcome=nonsense", "compare=[js]", "dose=lowdose"])
def test_predict_rejects_leakage_study_keys(tmp_path, tiny_model, overrides):
    files = [f"{name}={ROOT}/examples/{name}.jsonl" for name in ["train", "behavior"]]
    job_overrides = ["stage=predict", f"model.name={tiny_model}", *files, "dry_run=true"]
    key, error = (
        overrides.partition("=")[0],
        run_command(tmp_path, *job_overrides, overrides, ok=False).err,
    )
    assert f"does not read {key}=" in error or f"has no group '{key}'" in error
