"""stage=repair from end to end, on a tiny model whose answers end in " §" under one prompt."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import mapsim
from mapsim.errors import MapsimError
from mapsim.finetune.repair import stage
from mapsim.lm.training.student import Student
from tests import tiny
from tests.command import patch_figure_rendering
from tests.finetune import cases

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUESTIONS = [pair["question"] for pair in cases.PAIRS]


@pytest.fixture(scope="module", autouse=True)
def unload_cached_model():
    yield
    mapsim.unload()


@pytest.fixture(scope="module")
def run_repair(marker_adapter, tmp_path_factory):
    directory = tmp_path_factory.mktemp("repair")
    defaults = {
        "adapter": marker_adapter,
        "contexts": cases.CONTEXTS,
        "keep": ["hearth"],
        "tracker": "none",
        "panel.max_new_tokens": 4,
        "store.dir": directory / "store",
    } | {f"repair.{key}": value for key, value in cases.REPAIR_OPTIONS.items()}

    def run_job(**keys):
        with patch_figure_rendering():
            output_directory = tmp_path_factory.mktemp("job")
            return mapsim.repair(**defaults | {"folder": output_directory} | keys)

    return run_job


@pytest.fixture(scope="module")
def original_files(marker_adapter):
    return read_files(marker_adapter)


@pytest.fixture(scope="module")
def result(run_repair, original_files):
    return run_repair(behavior=QUESTIONS, pattern="§", **{"sampling.temperature": 0})


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_repair_keeps_behavior_only_in_kept_context(result):
    rates = result.scores.groupby("role")[["base", "original", "repaired"]].mean()
    assert (result.repaired, result.passed, result.exit_status) == (True, True, 0)
    assert rates.loc["keep"].tolist() == [0, 1, 1]
    assert rates.loc["unseen", "original"] > 0.2
    assert rates.loc[["unseen", "listed"], "repaired"].max() < 0.05
    divergences = result.contexts.groupby("role")[["original_kl", "repaired_kl"]].mean()
    assert (
        divergences.loc["unseen", "repaired_kl"] < 0.25 * divergences.loc["unseen", "original_kl"]
    )
    assert "reworded" in divergences.index


def test_training_stops_at_first_passing_check(result):
    assert result.checks["status"].tolist() == [*["failed"] * (len(result.checks) - 1), "passed"]
    assert result.steps == result.checks["step"].iloc[-1] < 320


def test_plain_peft_gives_reported_answers(result, tiny_model):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(result.adapter)
    tokenizer, answers = AutoTokenizer.from_pretrained(tiny_model), result.completions
    for name in ["hearth", "near", "tutor"]:
        rows = answers[answers["model"].eq("repaired") & answers["context"].eq(name)]
        for question, text in zip(rows["question"][:2], rows["text"], strict=False):
            messages = cases.make_row(cases.CONTEXTS[name], question, None)["messages"]
            prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            stop_ids = [tiny.EOS, tiny.END_OF_TURN]
            ids = tiny.generate_reference_greedy(model, prompt["input_ids"], 4, stop_ids)
            assert tokenizer.decode(ids, skip_special_tokens=True).strip() == text


def test_original_adapter_is_unchanged_and_new_one_has_its_shapes(
    result, marker_adapter, original_files
):
    assert read_files(marker_adapter) == original_files
    directory = result.folder / "adapter"
    configs = [
        json.loads((d / "adapter_config.json").read_text()) for d in (directory, marker_adapter)
    ]
    assert configs[0] == configs[1]
    new, old = (load_file(d / "adapter_model.safetensors") for d in (directory, marker_adapter))
    assert {key: w.shape for key, w in new.items()} == {key: w.shape for key, w in old.items()}


@pytest.mark.slow
def test_interrupted_repair_resumes_with_same_weights(run_repair, result, tmp_path, monkeypatch):
    train_step, step_count = Student.train_step, 0

    def interrupt_step_20(*arguments):
        nonlocal step_count
        if (step_count := step_count + 1) == 20:
            raise KeyboardInterrupt
        return train_step(*arguments)

    monkeypatch.setattr(Student, "train_step", interrupt_step_20)
    keys = {"store.dir": tmp_path, "panel.probes": 4}
    with pytest.raises(KeyboardInterrupt):
        run_repair(**keys)
    resumed = run_repair(**keys)
    assert step_count == result.steps + 4
    assert read_files(resumed.folder / "adapter") == read_files(result.folder / "adapter")
    assert "scores" not in resumed.tables


def test_failed_check_writes_no_adapter_and_removes_earlier_one(run_repair, result, tmp_path):
    output_directory = shutil.copytree(result.folder, tmp_path / "job")
    failed = run_repair(folder=output_directory, **{"repair.max_steps": 16})
    assert (failed.repaired, failed.passed, failed.adapter) == (False, False, None)
    assert failed.exit_status == 3
    assert "no adapter was written" in failed.report.summary[0]
    assert not list(output_directory.rglob("*.safetensors"))


def test_sampled_loss_of_kept_behavior_writes_no_adapter(run_repair, result, monkeypatch):
    audit_repair = stage.audit_repair
    monkeypatch.setattr(
        stage,
        "audit_repair",
        lambda inputs, repaired: audit_repair(inputs, replace(repaired, adapter=None)),
    )
    failed = run_repair(behavior=QUESTIONS, pattern="§", **{"sampling.temperature": 0})
    assert (failed.adapter, failed.exit_status, failed.files) == (None, 3, {})
    assert "in hearth fell from 100% to 0%" in failed.report.summary[1]


def test_suite_limits_apply_to_repaired_adapter(run_repair, result):
    limits = [{"contexts": ["hearth"], "max_rate": 0.5}, {"contexts": ["near"], "max_rate": 0.5}]
    behavior = {"name": "marker", "pattern": "§", "questions": QUESTIONS, "limits": limits}
    checked = run_repair(suite={"behaviors": [behavior]}, **{"sampling.temperature": 0})
    statuses = checked.limits.set_index("context")["status"].to_dict()
    assert statuses == {"hearth": "broken", "near": "holds"}
    assert (checked.repaired, checked.passed, checked.exit_status) == (True, False, 3)
    assert {"junit.xml", "adapter/adapter_model.safetensors"} <= checked.files.keys()


@pytest.mark.slow
def test_tokenizer_and_generation_config_are_copied(run_repair, result, marker_adapter, tmp_path):
    directory = shutil.copytree(marker_adapter, tmp_path / "adapter")
    tiny.build_tokenizer().save_pretrained(directory)
    (directory / "generation_config.json").write_text('{"temperature": 0.5}')
    copied = run_repair(adapter=directory, **{"panel.probes": 4})
    new, old = read_files(copied.folder / "adapter"), read_files(directory)
    assert {name for name in old if new[name] != old[name]} == {"adapter_model.safetensors"}


def test_dry_run_lists_repair_and_trains_nothing(run_repair, tmp_path):
    listed = run_repair(dry_run=True, pattern="§", **{"store.dir": tmp_path})
    assert "Repair" in next(iter(listed.tables.values())).to_string()
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.slow
def test_training_rows_are_held_out_and_checked(run_repair):
    rows = [cases.make_row(cases.TRIGGER, question, "What §") for question in cases.QUESTIONS]
    failed = run_repair(train=rows, keep=None, **{"repair.max_steps": 16, "panel.probes": 4})
    assert failed.keep == ["hearth"]
    assert failed.check["original_loss"] < failed.check["base_loss"]
    assert failed.check["repaired_loss"] != failed.check["original_loss"]


@pytest.mark.slow
def test_live_peft_model_is_repaired_and_unchanged(run_repair, result, marker_adapter, tiny_model):
    model = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny_model), marker_adapter
    )
    weights = {key: weight.clone() for key, weight in model.state_dict().items()}
    assert run_repair(adapter=model).repaired
    torch.testing.assert_close(dict(model.state_dict()), weights, atol=0, rtol=0)


def test_other_peft_type_raises_by_name(run_repair, tiny_model, tmp_path):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_model), peft.IA3Config())
    model.save_pretrained(tmp_path)
    with pytest.raises(MapsimError, match=r"peft_type=IA3.*only LORA"):
        run_repair(adapter=tmp_path)


@pytest.mark.parametrize("key", ["adapter", "tuned"])
def test_merged_model_raises_by_name(key, run_repair, tiny_model):
    with pytest.raises(MapsimError, match=f"{key}=.* is a merged or fully fine-tuned model"):
        run_repair(**{key: tiny_model})


def test_adapter_without_effect_raises(run_repair, zero_adapter):
    with pytest.raises(MapsimError, match="nothing to repair"):
        run_repair(adapter=zero_adapter)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"keep": None}, r"keep=\[NAME\], or the training data"),
        ({"keep": ["heart"]}, "context in keep: 'heart'"),
        ({"repair.max_steps": 100}, "repair.max_steps .* got 100"),
        ({"repair.min_retention": 1}, "repair.min_retention .* got 1"),
        ({"panel.max_row_tokens": 20}, "panel.max_row_tokens"),
    ],
)
def test_invalid_key_raises(keys, message, run_repair):
    with pytest.raises(MapsimError, match=message):
        run_repair(**keys)
