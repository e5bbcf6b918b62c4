"""Every stage gives the same results from Python as from the command, outside the checkout."""

from contextlib import closing

import pytest
import yaml
from peft import LoraConfig, get_peft_model

import mapsim
from mapsim.runners.config.studies import SHARED_STAGES, STUDIES
from mapsim.store import Store
from tests import tiny
from tests.command import (
    QUICK_BATTERY_OVERRIDES,
    ROOT,
    make_tiny_study_overrides,
    patch_figure_rendering,
    run_command,
)
from tests.faults.jobs import write_jobs
from tests.runners.every_stage import write_suite
from tests.store.sample_entry import CACHE_KEY, make_content
from tests.store.test_format_1 import flatten_json

LEAKAGE_STAGES = ["generate", "capture", "similarity", "baselines", "implant", "grid", "battery"]
SLOW_STAGES = [
    ("deposon", "audit"),
    ("contextuality", "corpus"),
    ("finetune", "contain"),
    ("finetune", "repair"),
]
STAGES = [(name, stage) for name, study in STUDIES.items() for stage in study.stages]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def jobs(working_directory, tiny_model):
    fault_test_jobs = write_jobs(working_directory, tiny_model, "http://127.0.0.1")
    leakage_overrides = [
        *make_tiny_study_overrides(tiny_model),
        "panel.contexts=[assistant,pirate,polite]",
        *QUICK_BATTERY_OVERRIDES[1:],
    ]
    paths_overrides = ["study=deposon", "limit=3", "hydra.run.dir=paths", "tracker=none"]
    run_command(working_directory, *paths_overrides, draw=False)
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(tiny.build_model(), lora).save_pretrained(working_directory / "adapter")
    training_overrides = [
        override for override in fault_test_jobs["predict"] if override != "verify=true"
    ]
    evaluation_overrides = [
        override
        for override in training_overrides
        if not override.startswith(("train=", "recipe."))
    ]
    return {
        **{("leakage", stage): leakage_overrides for stage in LEAKAGE_STAGES},
        ("leakage", "behaviors"): [*fault_test_jobs["behaviors"], *QUICK_BATTERY_OVERRIDES[1:]],
        ("finetune", "predict"): training_overrides,
        ("finetune", "audit"): [*evaluation_overrides, "adapter=adapter"],
        ("finetune", "contain"): [*training_overrides, "pattern=professional"],
        ("finetune", "repair"): [
            *evaluation_overrides,
            *("adapter=adapter", "keep=[hearth]", "repair.answer_tokens=4", "repair.max_steps=16"),
            *("repair.min_retention=0.01", "repair.max_leak=0.99"),
        ],
        ("contextuality", "anaphora"): fault_test_jobs["anaphora"],
        ("contextuality", "corpus"): fault_test_jobs["corpus"],
        ("contextuality", "measures"): [f"models={ROOT}/examples/models.json"],
        ("deposon", "paths"): ["limit=3"],
        ("deposon", "verify"): ["ledger=paths/ledger.jsonl"],
        ("deposon", "field"): [f"graph={ROOT}/examples/graph.json", "field.null_draws=3"],
        ("deposon", "audit"): [],
    }


@pytest.mark.parametrize(
    ("study", "stage"),
    [
        pytest.param(*pair, marks=[pytest.mark.slow] if pair in SLOW_STAGES else [])
        for pair in STAGES
    ],
)
def test_python_api_matches_command(working_directory, jobs, study, stage, monkeypatch):
    # The tiny model never ends a sentence.
    monkeypatch.setattr(
        "mapsim.finetune.contain.negative_examples.extract_usable_text", lambda *_: "So."
    )
    directory_override = f"hydra.run.dir={study}_{stage}"
    overrides = [
        *jobs[study, stage],
        f"study={study}",
        f"stage={stage}",
        "tracker=none",
        directory_override,
    ]
    expected = run_command(working_directory, *overrides, draw=False).results
    keys = {
        key: yaml.safe_load(value)
        for key, _, value in (override.partition("=") for override in overrides)
    }
    monkeypatch.chdir(working_directory)
    with patch_figure_rendering():
        if study == "finetune":
            del keys["study"]
            actual = getattr(mapsim, keys.pop("stage"))(**keys).to_dict()
        else:
            actual = mapsim.run(**keys).to_dict()
    assert actual["store"]["built"] == {}
    assert actual | {"store": None} == expected | {"store": None}


@pytest.mark.usefixtures("jobs")
def test_python_api_matches_command_for_suite(working_directory, tiny_model, monkeypatch):
    (working_directory / "suite_contexts.yaml").write_text("terse: Be terse.\npolite: Be polite.")
    write_suite(working_directory)
    keys = {
        "adapter": "adapter",
        "suite": "suite.yaml",
        "contexts": "suite_contexts.yaml",
        "model.name": str(tiny_model),
        "panel.max_new_tokens": 3,
        "tracker": "none",
    }
    overrides = [f"{key}={value}" for key, value in keys.items()]
    process = run_command(working_directory, "stage=audit", *overrides, ok=False)
    monkeypatch.chdir(working_directory)
    result = mapsim.audit(**keys)
    assert (process.code, result.exit_status, result.store["built"]) == (3, 3, {})
    assert result.to_dict() | {"store": None} == process.results | {"store": None}
    for name in ("junit.xml", "summary.md"):
        assert result.files[name].read_bytes() == (process.output_directory / name).read_bytes()


@pytest.mark.parametrize("stage", SHARED_STAGES)
def test_python_api_matches_command_for_shared_stages(tmp_path, tiny_model, stage, monkeypatch):
    keys = {"stage": stage, "tracker": "none"} | {
        "fetch": {"model.name": str(tiny_model)},
        "summary": {"sweep": "sweep"},
        "store": {},
        "dashboard": {"dry_run": True},
        "prune": {"prune.older_than_days": 0},
    }[stage]
    if stage == "summary":
        sweep = ["-m", "study=deposon", "limit=1,2", "tracker=none", "hydra.sweep.dir=sweep"]
        run_command(tmp_path, *sweep, draw=False)

    def collect_results(run_stage):
        with closing(Store(tmp_path / "outputs" / "store")) as store:
            store.get_or_build(CACHE_KEY, make_content)
        return {
            key: value for key, value in flatten_json(run_stage()).items() if is_deterministic(key)
        }

    def is_deterministic(key):
        return not key.startswith(".store.") and not key.endswith("_days")

    overrides = [f"{key}={value}" for key, value in keys.items()]
    expected = collect_results(lambda: run_command(tmp_path, *overrides, draw=False).results)
    monkeypatch.chdir(tmp_path)
    with patch_figure_rendering():
        assert collect_results(lambda: mapsim.run(**keys).to_dict()) == expected
