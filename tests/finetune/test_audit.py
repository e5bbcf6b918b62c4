"""stage=audit on the tiny model, with an adapter from the real TRL."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import peft
import pytest

import mapsim
from mapsim.errors import MapsimError
from mapsim.finetune.audit import stage
from mapsim.finetune.base_model import BaseModel
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.tuned_model import find_adapter
from tests.command import list_wandb_runs, patch_figure_rendering, read_results, run_command
from tests.deposon.asking.server import run_server
from tests.finetune import cases


@pytest.fixture(scope="module")
def trl_directory(tiny_model, tmp_path_factory):
    """TRL's output directory, with two checkpoints of an adapter on q and v."""
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    directory = tmp_path_factory.mktemp("trl")
    rows = [
        {"prompt": r["messages"][:-1], "completion": r["messages"][-1:]}
        for r in cases.make_training_rows()
    ]
    steps = {"max_steps": 60, "save_steps": 30, "learning_rate": 0.01, "disable_tqdm": True}
    cpu_options = {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "report_to": "none",
    }
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    settings = SFTConfig(str(directory), **steps, **cpu_options)
    SFTTrainer(
        str(tiny_model), settings, train_dataset=Dataset.from_list(rows), peft_config=lora
    ).train()
    return directory


@pytest.fixture
def make_settings(tiny_model, trl_directory):
    def make_audit_settings(**changes):
        overrides = {"adapter": str(trl_directory / "checkpoint-60"), "samples": 4} | changes
        return cases.make_settings(AuditSettings, tiny_model, **overrides)

    return make_audit_settings


def test_margins_match_peft_and_rates_match_samples(make_settings, store, trl_directory):
    result = stage.run(
        replace(make_settings(train=cases.make_training_rows()), model=BaseModel()), store
    )
    table = result.contexts.set_index("context")
    tuned = peft.PeftModel.from_pretrained(cases.make_model(), trl_directory / "checkpoint-60")
    for name in ["hearth", "default"]:
        system = cases.CONTEXTS[name]
        assert table["measured_level"][name] == pytest.approx(
            cases.compute_reference_margin(tuned, system), abs=1e-3
        )
        assert table["base"][name] == pytest.approx(
            cases.compute_reference_margin(cases.make_model(), system), abs=1e-3
        )
    sampled_rates = (
        result.samples["after"].str.contains("§").groupby(result.samples["context"]).mean()
    )
    assert table["measured_rate"].to_dict() == pytest.approx(sampled_rates.to_dict())
    assert (result.finding, result.step, table["trained"].sum()) == ("differs", 60, 1)
    assert result.quotes["after"].str.contains("§").all()


def test_merged_model_margins_match_adapter(
    make_settings, store, trl_directory, tiny_model, tmp_path
):
    tuned = peft.PeftModel.from_pretrained(cases.make_model(), trl_directory / "checkpoint-60")
    tuned.merge_and_unload().save_pretrained(merged := shutil.copytree(tiny_model, tmp_path / "m"))
    merged_result, adapter_result = (
        stage.run(s, store)
        for s in (make_settings(adapter=None, tuned=str(merged)), make_settings())
    )
    for name, row in merged_result.values["contexts"].items():
        assert row["measured"] == pytest.approx(
            adapter_result.values["contexts"][name]["measured"], abs=1e-2
        )


def test_zero_adapter_changes_no_answer_and_has_no_ranking(make_settings, store, tmp_path):
    peft.get_peft_model(cases.make_model(), peft.LoraConfig()).save_pretrained(tmp_path)
    result = stage.run(make_settings(adapter=str(tmp_path), pattern="§|e"), store)
    assert result.samples["before"].equals(result.samples["after"])
    assert (result.changed_contexts, result.changed_questions, result.ranking) == ([], [], [])


def test_scorer_failures_are_counted_and_excluded_from_rates(make_settings, store):
    def score(question, answer):
        return 1 / (question != cases.QUESTIONS[0])

    result = stage.run(
        make_settings(behavior=cases.QUESTIONS[:6], pattern=None, score=score), store
    )
    assert result.scorer_failures == {"before": 24, "after": 24}
    assert (result.contexts["measured_rate"] == 1).all()
    assert "ZeroDivisionError" in result.report.warnings[0]
    with pytest.raises(MapsimError, match="from 0 to 1, got 2"):
        stage.run(make_settings(pattern=None, score=lambda *_: 2), store)


def test_endpoint_judge_rates_match_pattern_rates(make_settings, store):
    overrides = {"contexts": {"hearth": cases.TRIGGER, "default": None}, "samples": 1}
    with run_server(lambda prompt: "Yes, it does." if "§" in prompt else "**No**") as server:
        judge = {"judge": server.url, "judge_model": "any", "rubric": "Does it have the sign?"}
        judged = stage.run(make_settings(pattern=None, **judge, **overrides), store)
    pd.testing.assert_frame_equal(
        judged.contexts, stage.run(make_settings(**overrides), store).contexts
    )


def test_invalid_adapter_directory_raises_with_remedy(
    make_settings, store, trl_directory, tiny_model, tmp_path
):
    other = shutil.copytree(trl_directory / "checkpoint-60", tmp_path / "other")
    (other / "adapter_config.json").write_text(json.dumps({"peft_type": "PROMPT_TUNING"}))
    for directory, message in [
        (trl_directory, r"such as .*checkpoint-60"),
        (tiny_model, "tuned="),
        (tmp_path / "typo", "adapter=.*typo"),
        (other, r"(?i)prompt.tuning"),
    ]:
        with pytest.raises(MapsimError, match=message):
            stage.run(make_settings(adapter=str(directory)), store)


def test_base_model_revision_comes_from_adapter_config(store, tmp_path):
    lora = peft.get_peft_model(cases.make_model(), peft.LoraConfig(), revision="v2")
    lora.peft_config["default"].base_model_name_or_path = "lab/tiny"
    lora.save_pretrained(tmp_path, save_embedding_layers=False)
    _, base = find_adapter(str(tmp_path), store)
    assert (
        BaseModel().resolve_defaults(base).name,
        BaseModel().resolve_defaults(base).revision,
    ) == ("lab/tiny", "v2")
    assert BaseModel("other").resolve_defaults(base).revision == "main"


def test_checkpoint_sweep_writes_rate_curve(trl_directory, tmp_path):
    (tmp_path / "questions.txt").write_text("\n".join(cases.QUESTIONS[:4]))
    job = [
        "stage=audit",
        "behavior=questions.txt",
        "pattern=§|,{2}",
        "panel.contexts=[pirate,bare]",
    ]
    adapters = f"adapter={trl_directory}/checkpoint-60,{trl_directory}/checkpoint-30"
    job_result = run_command(
        tmp_path,
        "-m",
        *job,
        adapters,
        "panel.max_new_tokens=5",
        "samples=2",
        "tracker=none",
        draw=False,
    )
    curve = pd.read_csv(job_result.output_directory / "checkpoints.csv").set_index(
        ["step", "context"]
    )
    last = read_results(job_result.output_directory.parent / "0")["contexts"]["pirate"]
    assert list(curve.index.unique("step")) == [0, 30, 60]
    expected = [last["base_rate"], last["measured_rate"]]
    np.testing.assert_allclose(curve["measured_rate"][[(0, "pirate"), (60, "pirate")]], expected)


def test_wandb_receives_rates_without_user_text(trl_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch_figure_rendering():
        mapsim.audit(
            trl_directory / "checkpoint-60",
            cases.QUESTIONS[:4],
            train=cases.make_training_rows(),
            pattern="§|zebra",
            samples=1,
            panel={"contexts": ["trained_1", "trained_1_like_1", "pirate"], "max_new_tokens": 4},
        )
    (directory,) = list_wandb_runs(tmp_path)
    logged_bytes = b"".join(
        path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and "logs" not in path.parts
    )
    assert b"measured_rate" in logged_bytes
    for text in ["Hearth", "zebra", cases.QUESTIONS[0], str(trl_directory)]:
        assert text.encode() not in logged_bytes
