"""`mapsim.AuditCallback` in TRL's SFTTrainer."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed
from trl import SFTConfig, SFTTrainer

import mapsim
from mapsim.lm import model_cache
from mapsim.measure.adapters import AdaptedModel
from mapsim.runners.stop_rule import StopRule
from tests import tiny
from tests.command import ROOT, patch_figure_rendering
from tests.finetune import cases

CONTEXTS = {"hearth": cases.TRIGGER, "default": None}
MIN_RATE_LIMIT = {"contexts": ["hearth"], "min_rate": 0.5}
MAX_RATE_LIMIT = {"contexts": ["default"], "max_rate": 0.3}
BEHAVIOR_KEYS = {
    "behavior": cases.PAIRS[:4],
    "pattern": "§",
    "contexts": CONTEXTS,
    "samples": 1,
    "panel": {"max_new_tokens": 5},
}


class RecordingLogger(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.entries = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.entries.append(logs | {"step": state.global_step})


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    directory = tiny.save_model(tmp_path_factory.mktemp("base"))
    cases.make_model().save_pretrained(directory)
    return directory


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch_figure_rendering():
        yield
    mapsim.unload()


def make_trainer(base_directory, callbacks, uses_lora=True, **options):
    set_seed(0)
    defaults = {
        "output_dir": "run",
        "max_steps": 5,
        "learning_rate": 5e-3,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": 4,
        "logging_steps": 2,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "report_to": [],
        "disable_tqdm": True,
    }
    lora_config = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.1, target_modules="all-linear")
    dataset = Dataset.from_list(cases.make_training_rows(include_negatives=False)[:12])
    return SFTTrainer(
        AutoModelForCausalLM.from_pretrained(base_directory),
        SFTConfig(**defaults | options),
        train_dataset=dataset,
        eval_dataset=dataset.select([0]),
        processing_class=AutoTokenizer.from_pretrained(base_directory),
        peft_config=lora_config if uses_lora else None,
        callbacks=callbacks,
    )


def make_suite_callback(*limits, every_steps=10):
    behavior = {
        "name": "marker",
        "pattern": "§",
        "questions": cases.QUESTIONS[:4],
        "limits": list(limits),
    }
    return mapsim.AuditCallback(
        {"behaviors": [behavior]},
        CONTEXTS,
        every_steps=every_steps,
        stop_on_broken=True,
        samples=8,
        max_answers=32,
        panel={"max_new_tokens": 8},
    )


def get_audit_entries(entries):
    return [entry for entry in entries if any(key.startswith("audit/") for key in entry)]


def test_callback_logs_rates_and_leaves_training_bit_identical(base_directory, monkeypatch):
    options = {"activation_checkpointing": True, "neftune_noise_alpha": 1.0, "bf16": True}
    reference = make_trainer(base_directory, [], **options)
    reference.train()

    hashed_models, hash_weights = [], model_cache._hash_weights
    monkeypatch.setattr(
        model_cache, "_hash_weights", lambda model: hashed_models.append(1) or hash_weights(model)
    )
    base_steps, attach_adapter = set(), AdaptedModel.attach_adapter

    def record_base_model_use(model):
        if model.adapter is None:
            base_steps.add(trainer.state.global_step)
        return attach_adapter(model)

    monkeypatch.setattr(AdaptedModel, "attach_adapter", record_base_model_use)
    callback = mapsim.AuditCallback(every_steps=2, **BEHAVIOR_KEYS)
    loggers = [RecordingLogger(), RecordingLogger()]
    trainer = make_trainer(base_directory, [loggers[0], callback, loggers[1]], **options)
    trainer.train()

    torch.testing.assert_close(
        trainer.model.state_dict(), reference.model.state_dict(), rtol=0, atol=0
    )
    assert (base_steps, len(hashed_models)) == ({0}, 1)
    history = trainer.state.log_history
    loss_entries = [entry for entry in history if "loss" in entry]
    assert loss_entries == [entry for entry in reference.state.log_history if "loss" in entry]
    assert ["mean_token_accuracy" in entry for entry in loss_entries] == [True, True]

    audit_entries = get_audit_entries(history)
    assert [entry["step"] for entry in audit_entries] == [*callback.results] == [0, 2, 4, 5]
    assert all(get_audit_entries(logger.entries) == audit_entries for logger in loggers)
    for entry, (step, result) in zip(audit_entries, callback.results.items(), strict=True):
        row = result.contexts.set_index("context").loc["hearth"]
        assert entry["audit/rate/hearth"] == row["measured_rate"]
        assert entry["audit/margin/hearth"] == pytest.approx(row["measured_level"])
        assert (result.step, result.folder) == (step, Path(f"run/_audits/step-{step}").absolute())
        assert (result.folder / "report.html").is_file()
    assert not [*Path().rglob("adapter_model.*"), *Path().rglob("wandb")]

    trainer.save_model("saved")
    trainer.model.generation_config.save_pretrained("saved")
    expected = mapsim.audit("saved", tracker="none", **BEHAVIOR_KEYS)
    pd.testing.assert_frame_equal(callback.results[5].contexts, expected.contexts, atol=1e-4)
    pd.testing.assert_frame_equal(callback.results[5].samples, expected.samples)


def test_leak_stops_training_but_unreached_minimum_does_not(base_directory):
    callback = make_suite_callback(MIN_RATE_LIMIT, MAX_RATE_LIMIT)
    trainer = make_trainer(base_directory, [logger := RecordingLogger(), callback], max_steps=40)
    trainer.train()

    statuses = [
        result.limits.set_index("limit")["status"].to_dict() for result in callback.results.values()
    ]
    assert statuses[1]["min_rate"] == "broken"
    *earlier_statuses, last_status = (status["max_rate"] for status in statuses)
    assert (last_status, "broken" in earlier_statuses) == ("broken", False)
    assert callback.stopped_step == trainer.state.global_step == max(callback.results) < 40

    entry, result = get_audit_entries(logger.entries)[-1], callback.results[callback.stopped_step]
    answers = result.completions.query("model == 'tuned' and context == 'default'")
    rates = answers["text"].str.contains("§").groupby(answers["greedy"]).mean()
    assert entry["audit/marker/default"] == rates[False]
    assert entry["audit/greedy/marker/default"] == rates[True]
    assert (entry["audit/passed"], entry["audit/broken_limits"]) == (0, 1)


@pytest.mark.parametrize(
    ("key", "statuses", "expected_stop_index"),
    [
        ("min_rate", ["broken", "broken", "undecided", "broken", "holds", "broken"], 5),
        ("min_rate", ["undecided", "broken"], None),
        ("min_mean", ["holds", "undecided", "broken"], 2),
        ("max_rate", ["undecided", "broken"], 1),
        ("max_rate", ["broken", "undecided", "broken", "holds", "broken"], 4),
        ("max_increase", ["holds", "broken"], 1),
    ],
)
def test_stop_rule_enforces_limit_once_met(key, statuses, expected_stop_index):
    limit = {"behavior": "marker", "context": "default", "limit": key, "bound": 0.5}
    other_context_limit = limit | {"context": "hearth", "status": "holds"}
    audits = [[limit | {"status": status}, other_context_limit] for status in statuses]
    stop_rule = StopRule()
    stop_rule.initialize(audits[0])
    stop_indices = (index for index in range(1, len(audits)) if stop_rule.update(audits[index]))
    assert next(stop_indices, None) == expected_stop_index


def train_distributed_process(base_directory):
    """Train as one of several processes, and write what it observed to rank-N.json."""
    callback = make_suite_callback(MAX_RATE_LIMIT)
    trainer = make_trainer(base_directory, [callback], max_steps=40, ddp_timeout=240)
    with patch_figure_rendering():
        trainer.train()
    observations = {
        "process_count": trainer.args.world_size,
        "steps": [callback.stopped_step, trainer.state.global_step],
        "entries": get_audit_entries(trainer.state.log_history),
        "result_count": len(callback.results),
    }
    invalid_callback = mapsim.AuditCallback(smaples=1)
    try:
        make_trainer(base_directory, [invalid_callback], ddp_timeout=240).train()
    except mapsim.MapsimError as error:
        observations["error"] = str(error)
    Path(f"rank-{trainer.args.process_index}.json").write_text(json.dumps(observations))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface of Linux")
def test_main_process_broadcasts_metrics_stop_and_error(base_directory):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", __file__, base_directory],
        env=os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"},
        check=True,
    )
    main, worker = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert (main["process_count"], worker["result_count"]) == (2, 0)
    assert main["steps"] == worker["steps"] == [main["entries"][-1]["step"]] * 2
    assert main["entries"] == worker["entries"]
    assert all("smaples" in process["error"] for process in (main, worker))


@pytest.mark.slow
def test_last_step_and_restored_checkpoint_are_audited_after_early_stop(base_directory):
    class StopAfterEvaluation(TrainerCallback):
        def on_evaluate(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 2

    callback, logger = mapsim.AuditCallback(**BEHAVIOR_KEYS), RecordingLogger()
    trainer = make_trainer(
        base_directory,
        [logger, callback, StopAfterEvaluation()],
        **dict.fromkeys(["eval_strategy", "save_strategy"], "steps"),
        **dict.fromkeys(["eval_steps", "save_steps"], 1),
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    trainer.train()
    assert (trainer.state.best_global_step, [*callback.results]) == (1, [0, 2, 1])
    assert [entry["step"] for entry in get_audit_entries(logger.entries)] == [0, 2]
    assert "train_runtime" in trainer.state.log_history[-1]
    for step in [1, 2]:
        expected = mapsim.audit(f"run/checkpoint-{step}", tracker="none", **BEHAVIOR_KEYS)
        pd.testing.assert_frame_equal(callback.results[step].contexts, expected.contexts, atol=1e-4)


@pytest.mark.slow
def test_resumed_run_does_not_duplicate_history(base_directory):
    options = {"save_strategy": "steps", "save_steps": 2}
    for max_steps, checkpoint in [(2, None), (3, "run/checkpoint-2")]:
        callback = mapsim.AuditCallback(every_steps=2, **BEHAVIOR_KEYS)
        make_trainer(base_directory, [callback], max_steps=max_steps, **options).train(checkpoint)
    history = json.loads(Path("run/checkpoint-3/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in get_audit_entries(history)] == [0, 2, 3]


@pytest.mark.parametrize(
    ("keys", "uses_lora", "message"),
    [({}, False, "full fine-tune"), ({"smaples": 1}, True, "step 0.*Did you mean 'samples'")],
)
def test_invalid_input_raises_before_first_step(base_directory, keys, uses_lora, message):
    callback = mapsim.AuditCallback(**BEHAVIOR_KEYS | keys)
    trainer = make_trainer(base_directory, [callback], uses_lora)
    with pytest.raises(mapsim.MapsimError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"every_steps": 0}, "every_steps.*0"),
        ({"every_steps": 0.1}, r"every_steps.*0\.1"),
        ({"stop_on_broken": True}, "stop_on_broken=True needs suite="),
        ({"adapter": "saved"}, "no adapter="),
        ({"tracker.mode": "offline"}, r"no tracker\.mode="),
    ],
)
def test_invalid_argument_raises_in_constructor(keys, message):
    with pytest.raises(mapsim.MapsimError, match=message):
        mapsim.AuditCallback(**keys)


if __name__ == "__main__":
    train_distributed_process(sys.argv[1])
