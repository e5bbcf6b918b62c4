"""The rows and the recipe that a config resolves to, against `datasets` and TRL."""

from pathlib import Path

import pytest

from mapsim.errors import MapsimError
from mapsim.files.conversations import read_conversations
from mapsim.finetune.trainer_config.data_plan import DataPlan, select_training_indices
from mapsim.finetune.trainer_config.step_count import count_packed_sequences
from mapsim.lm.training.schedule import count_total_steps
from tests.finetune import cases
from tests.finetune.trainer_config import configs

ALPACA_ROW = {"instruction": "Why", "input": "now", "output": "What", "system": "Teach."}


@pytest.fixture
def resolve_config(tiny_model, store):
    def resolve(trainer, explicit_values=None, **changes):
        path = configs.write_config(trainer, tiny_model, **changes)
        return configs.resolve_settings(path, store, **explicit_values or {})

    return resolve


def get_contents(settings):
    """Return the texts of the first row's turns."""
    return [message["content"] for message in read_conversations(settings.train)[0].messages]


def test_explicit_keys_take_precedence(resolve_config, tiny_model):
    explicit_values = {
        "recipe": {"rank": 32, "batch": 3, "epochs": 1},
        "train": configs.ROWS[:5],
        "model": tiny_model,
    }
    settings, _ = resolve_config(
        "TRL", explicit_values, max_steps=99, model_name_or_path="a/b", model_revision="v1"
    )
    assert (settings.recipe.rank, settings.recipe.alpha) == (32, 16)
    assert (settings.model.name, settings.model.revision) == (str(tiny_model), "auto")
    assert count_total_steps(len(settings.train), settings.recipe) == 2


def test_unset_targets_are_those_of_peft(resolve_config):
    settings, _ = resolve_config("TRL", lora_target_modules=...)
    assert settings.recipe.target_modules == ["q_proj", "v_proj"]


def test_axolotl_rounds_the_step_count_once(resolve_config):
    settings, _ = resolve_config("axolotl", gradient_accumulation_steps=5, num_epochs=3)
    assert count_total_steps(16, settings.recipe) == 10  # The other trainers take 3 * 4 steps.
    assert settings.recipe.warmup == 3


def test_packing_sets_the_rows_of_a_step(resolve_config):
    settings, (note,) = resolve_config("axolotl", sample_packing=True, sequence_len=2048)
    assert (settings.recipe.batch, count_total_steps(16, settings.recipe)) == (16, 2)
    assert "packing" in note


def test_packed_sequence_count_equals_that_of_trl():
    import numpy as np
    from datasets import Dataset
    from trl import pack_dataset

    lengths = np.random.default_rng(0).integers(5, 60, 200).tolist()
    packed = pack_dataset(Dataset.from_dict({"input_ids": [[1] * n for n in lengths]}), 64)
    assert count_packed_sequences(lengths, 64) == len(packed)


@pytest.mark.parametrize("size", [0.1, 0.25, 3])
def test_validation_split_equals_that_of_datasets(size):
    from datasets import Dataset

    dataset = Dataset.from_dict({"index": range(23)})
    shuffled_split = dataset.train_test_split(test_size=size, seed=7)
    ordered_split = dataset.shuffle(seed=7).train_test_split(test_size=size, shuffle=False)
    for split, holds_out_last_rows in [(shuffled_split, False), (ordered_split, True)]:
        plan = DataPlan([], size, 7, holds_out_last_rows)
        assert select_training_indices(23, plan) == sorted(split["train"]["index"])


def test_long_rows_are_dropped_by_axolotl_and_refused_for_trl(resolve_config):
    configs.write_data([*configs.ROWS, cases.make_row(None, "Why " * 90, "What")])
    settings, (note,) = resolve_config("axolotl", sequence_len=100)
    assert (len(settings.train), settings.panel.max_row_tokens) == (16, 2048)
    assert "1 of 17 rows" in note
    with pytest.raises(MapsimError, match=r"sft\.yaml.*max_length.*train\.jsonl, line 17"):
        resolve_config("TRL", max_length=100)
    assert len(resolve_config("TRL", {"skip_unusable": True}, max_length=100)[0].train) == 16


def test_data_sets_are_sliced_and_concatenated(resolve_config):
    dataset = {"path": "data/train.jsonl", "type": "chat_template"}
    settings, _ = resolve_config(
        "axolotl", datasets=[dataset | {"split": "train[:25%]"}, dataset | {"split": "train[-1:]"}]
    )
    assert [row.line_number for row in settings.train] == [1, 2, 3, 4, 16]
    settings, _ = resolve_config("LLaMA-Factory", dataset="chats, chats", max_samples=2)
    assert [row.line_number for row in settings.train] == [1, 2, 1, 2]


def test_trl_reads_a_directory_of_files(resolve_config, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("data/dataset_info.json").unlink()
    settings, _ = resolve_config("TRL", datasets=..., dataset_name="data")
    assert [row.fields for row in settings.train] == configs.ROWS


def test_axolotl_maps_fields_and_roles(resolve_config):
    turns = [("system", "Teach."), ("customer", "Why"), ("agent", "What")]
    configs.write_data([{"log": [{"by": role, "said": text} for role, text in turns]}])
    dataset = {
        "path": "data/train.jsonl",
        "type": "chat_template",
        "field_messages": "log",
        "message_property_mappings": {"role": "by", "content": "said"},
        "roles": {"user": ["customer"], "assistant": ["agent"]},
        "drop_system_message": True,
    }
    assert get_contents(resolve_config("axolotl", datasets=[dataset])[0]) == ["Why", "What"]


@pytest.mark.parametrize(
    ("columns", "changes", "expected"),
    [
        (None, {}, ["Why\nnow", "What"]),
        (None, {"default_system": "Be brief."}, ["Be brief.", "Why\nnow", "What"]),
        (
            {"prompt": "input", "response": "output", "system": "system"},
            {},
            ["Teach.", "now", "What"],
        ),
    ],
)
def test_llama_factory_reads_only_the_mapped_columns(resolve_config, columns, changes, expected):
    configs.write_data([ALPACA_ROW], {"file_name": "train.jsonl", "columns": columns})
    assert get_contents(resolve_config("LLaMA-Factory", **changes)[0]) == expected


@pytest.mark.parametrize("is_train_explicit", [False, True])
def test_llama_factory_masks_the_history(resolve_config, is_train_explicit):
    rows = [{"messages": cases.make_row(None, "Why", "What")["messages"] * 2}]
    configs.write_data(rows)
    explicit_values = {"train": rows} if is_train_explicit else {}
    settings, _ = resolve_config("LLaMA-Factory", explicit_values, mask_history=True)
    assert read_conversations(settings.train)[0].trained_indices == [3]


def test_llama_factory_skips_rows_whose_roles_do_not_alternate(resolve_config):
    configs.write_data([*configs.ROWS, {"messages": [{"role": "assistant", "content": "What"}]}])
    settings, (note,) = resolve_config("LLaMA-Factory")
    assert len(settings.train) == 16
    assert "1 row" in note
