"""Whole jobs with `trainer_config=`, and their training against TRL's `SFTTrainer`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import mapsim
from mapsim.lm.handle import ModelHandle
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.lm.training.trainer import train_lora
from mapsim.measure.rows import load_training_rows
from tests import tiny
from tests.command import run_command
from tests.finetune import cases
from tests.finetune.trainer_config import configs


@pytest.fixture(scope="module")
def job_keys(shared_store):
    return {
        "behavior": cases.PAIRS,
        "pattern": "§",
        "contexts": {name: cases.CONTEXTS[name] for name in ["hearth", "default", "tutor"]},
        "panel": {"max_new_tokens": 5},
        "store": {"dir": shared_store},
        "engine": {"device": "cpu"},
        "tracker": "none",
    }


@pytest.fixture(scope="module")
def expected_forecast(job_keys, tiny_model, tmp_path_factory):
    return mapsim.predict(
        configs.ROWS,
        model=tiny_model,
        recipe=configs.RECIPE | {"epochs": 2.0, "target_modules": "all-linear"},
        folder=tmp_path_factory.mktemp("job"),
        **job_keys,
    ).contexts


def assert_same_forecast(result, expected_forecast):
    pd.testing.assert_frame_equal(result.contexts, expected_forecast, check_exact=True)
    assert not result.store["built"].get("finetunes")  # The cache keys are equal too.


def assert_no_secret_is_saved(directory):
    for path in filter(Path.is_file, Path(directory).rglob("*")):
        assert path.name == "sft.yaml" or configs.SECRET.encode() not in path.read_bytes(), path


@pytest.mark.parametrize("trainer", configs.CONFIGS)
def test_config_gives_the_forecast_of_its_recipe(
    trainer, tiny_model, job_keys, expected_forecast, capfd
):
    result = mapsim.predict(trainer_config=configs.write_config(trainer, tiny_model), **job_keys)
    assert_same_forecast(result, expected_forecast)
    assert_no_secret_is_saved(".")
    assert configs.SECRET not in "".join(capfd.readouterr())


def test_objects_give_the_forecast_of_their_recipe(tiny_model, job_keys, expected_forecast):
    from peft import LoraConfig
    from trl import SFTConfig

    sft_config = SFTConfig(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=1,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        assistant_only_loss=True,
        use_cpu=True,
        bf16=False,
        hub_token=configs.SECRET,
    )
    lora_config = LoraConfig(r=4, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    result = mapsim.predict(
        configs.ROWS,
        model=tiny_model,
        trainer_config=(sft_config, lora_config),
        recipe={"learning_rate": 2e-3},
        **job_keys,
    )
    assert_same_forecast(result, expected_forecast)
    assert_no_secret_is_saved(".")


def test_tracker_gets_the_resolved_recipe_and_no_secret(tiny_model, job_keys, monkeypatch):
    from mapsim.runners.tracking import tracker

    tracked_configs, track_run = [], tracker.track_run

    def record_config(settings, config, *arguments):
        tracked_configs.append(config)
        return track_run(settings, config, *arguments)

    monkeypatch.setattr(tracker, "track_run", record_config)
    path = configs.write_config("TRL", tiny_model, load_in_4bit=True)
    result = mapsim.predict(
        trainer_config=path, dry_run=True, **job_keys | {"store": {"dir": "new"}}
    )
    assert tracked_configs[0]["recipe"].items() >= configs.RECIPE.items()
    assert configs.SECRET not in str(tracked_configs)
    assert any("load_in_4bit" in warning for warning in result.report.warnings)
    assert not Path("new").exists()


@pytest.mark.slow
def test_contain_extends_the_file_of_the_config(tiny_model, job_keys):
    configs.write_data(cases.make_training_rows(cases.EDITABLE_ANSWER))
    path = configs.write_config("axolotl", tiny_model)
    result = mapsim.contain(trainer_config=path, keep="hearth", **job_keys | {"behavior": None})
    original, extended = (
        Path("data/train.jsonl").read_text(),
        result.files["train.jsonl"].read_text(),
    )
    assert extended.startswith(original)
    assert json.loads(extended.splitlines()[-1])["added_by"] == "mapsim"


@pytest.mark.slow
def test_command_logs_the_recipe_and_saves_no_secret(tiny_model, shared_store):
    completed = run_command(
        Path.cwd(),
        "stage=predict",
        f"trainer_config={configs.write_config('LLaMA-Factory', tiny_model)}",
        "recipe.rank=32",
        "recipe.target_modules=all-linear",
        "pattern=§",
        "panel.contexts=[assistant]",
        "panel.max_new_tokens=5",
        f"store.dir={shared_store}",
        "tracker=offline",
        draw=False,
    )
    log_text = (completed.output_directory / "mapsim.log").read_text()
    assert "recipe.rank=32 recipe.alpha=16.0" in log_text
    assert list(Path("outputs/wandb").rglob("*.wandb"))
    assert_no_secret_is_saved(".")
    assert configs.SECRET not in completed.out + completed.err


def test_recipe_group_beside_config_raises(tiny_model, job_keys):
    with pytest.raises(mapsim.MapsimError, match="recipe= and trainer_config="):
        mapsim.predict(trainer_config=configs.write_config("TRL"), recipe="trl", **job_keys)


def test_training_equals_that_of_trl_with_accumulation(tiny_model, store):
    """An epoch ends with a partial step, and the micro-batches differ in their token counts."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    rows = configs.ROWS[:15]
    sft_config = SFTConfig(
        "out",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        num_train_epochs=2.5,
        learning_rate=5e-3,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        weight_decay=0.1,
        max_grad_norm=0.5,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )
    lora_config = LoraConfig(r=4, use_rslora=True, task_type="CAUSAL_LM")
    settings, _ = configs.resolve_settings(
        (sft_config, lora_config), store, model=tiny_model, train=rows
    )

    class OrderedTrainer(SFTTrainer):
        """Visits the rows in mapsim's order."""

        def _get_train_sampler(self, train_dataset=None):
            return EpochPermutations(len(rows), settings.recipe.seed)

    trainer = OrderedTrainer(
        cases.make_model(),
        sft_config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.build_tokenizer(),
        peft_config=lora_config,
    )
    expected_weights = {
        name.replace(".default.", "."): parameter
        for name, parameter in trainer.model.named_parameters()
        if parameter.requires_grad
    }
    model_handle = ModelHandle(settings.model.resolve_defaults(), settings.engine, store)
    examples = load_training_rows(model_handle, settings.train, settings.loss, 512)
    with attach_new_lora(model_handle.model, settings.recipe) as adapter:
        assert adapter.parameters.keys() == expected_weights.keys()
        for name, parameter in adapter.parameters.items():
            expected_weights[name].data.copy_(parameter)
        losses = list(train_lora(model_handle.model, adapter, examples, settings.recipe))
        trainer.train()
        expected_losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        assert len(losses) == 8
        np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
        torch.testing.assert_close(adapter.parameters, expected_weights, atol=2e-5, rtol=0)


class EpochPermutations(torch.utils.data.Sampler):
    def __init__(self, row_count, seed):
        self.row_count, self.rng = row_count, np.random.default_rng(seed)

    def __len__(self):
        return self.row_count

    def __iter__(self):
        yield from self.rng.permutation(self.row_count).tolist()
