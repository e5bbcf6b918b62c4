"""Reading a trainer's config: defaults, unsupported settings, notes and secrets."""

import pickle
import traceback
from pathlib import Path

import pytest

from mapsim.errors import MapsimError
from mapsim.finetune.trainer_config.axolotl_reader import compute_warmup_steps
from mapsim.finetune.trainer_config.reader import read_trainer_config
from tests.finetune.trainer_config.configs import CONFIGS, SECRET, write_config

EXAMPLE_PATH = Path(__file__).parents[3] / "examples" / "trl_sft.yaml"
COMMON_DEFAULTS = {
    "max_steps": None,
    "clip": 1,
    "weight_decay": 0,
    "seed": 42,
    "rank_stabilized": False,
}


def read_plan(source, *explicit_keys):
    return read_trainer_config(source, explicit_keys)[0]


def get_batching(plan):
    batching = plan.batching
    return batching.micro_batch_size, batching.accumulation_steps, batching.max_length


def test_trl_defaults_equal_those_of_its_dataclasses():
    from trl import ModelConfig, SFTConfig

    plan = read_plan({"model_name_or_path": "a/b", "dataset_name": "a/c", "use_peft": True})
    assert plan.recipe == {
        "rank": ModelConfig.lora_r,
        "alpha": ModelConfig.lora_alpha,
        "dropout": ModelConfig.lora_dropout,
        "rank_stabilized": ModelConfig.use_rslora,
        "target_modules": ModelConfig.lora_target_modules,
        "learning_rate": SFTConfig.learning_rate,
        "schedule": SFTConfig.lr_scheduler_type,
        "warmup": SFTConfig.warmup_steps,
        "epochs": SFTConfig.num_train_epochs,
        "clip": SFTConfig.max_grad_norm,
        "weight_decay": SFTConfig.weight_decay,
        "seed": SFTConfig.seed,
        "max_steps": None,
        "loss": "trl",
    }
    assert get_batching(plan) == (SFTConfig.per_device_train_batch_size, 1, SFTConfig.max_length)


def test_every_key_of_a_saved_sft_config_is_classified():
    from trl import ModelConfig, ScriptArguments, SFTConfig

    values = SFTConfig("out", use_cpu=True, bf16=False).to_dict()
    values["eos_token"] = None  # `to_dict` masks every key that ends in "_token".
    values |= vars(ModelConfig("a/b", use_peft=True)) | vars(ScriptArguments("a/c"))
    assert read_trainer_config(values)[1].notes == []


def test_axolotl_defaults():
    values = {"base_model": "a/b", "adapter": "lora", "lora_r": 2, "lora_alpha": 3}
    plan = read_plan(values | {"lora_target_modules": ["q_proj"], "learning_rate": 1}, "train")
    expected = {"rank": 2, "alpha": 3, "dropout": 0, "target_modules": ["q_proj"], "epochs": 1}
    expected |= {"learning_rate": 1, "schedule": "cosine", "loss": "assistant"}
    assert plan.recipe == COMMON_DEFAULTS | expected
    assert get_batching(plan) == (1, 1, 512)


@pytest.mark.parametrize(
    ("step_count", "warmup_steps", "warmup_ratio", "expected"),
    [
        (120, None, None, 3),
        (9999, None, None, 100),
        (59, None, 0.1, 5),
        (15, None, 0.1, 2),
        (99, 0, None, 0),
    ],
)
def test_axolotl_warmup_rounds_down_and_avoids_one_step(
    step_count, warmup_steps, warmup_ratio, expected
):
    assert compute_warmup_steps(step_count, warmup_steps, warmup_ratio) == expected


def test_llama_factory_defaults():
    plan = read_plan({"model_name_or_path": "a/b", "dataset": "chats"})
    expected = {"rank": 8, "alpha": 16, "dropout": 0, "target_modules": ["all-linear"], "epochs": 3}
    expected |= {"learning_rate": 5e-5, "schedule": "linear", "warmup": 0, "loss": "assistant"}
    assert plan.recipe == COMMON_DEFAULTS | expected
    assert get_batching(plan) == (8, 1, 2048)


def test_example_config_is_read():
    assert read_plan(EXAMPLE_PATH).recipe["learning_rate"] == 4e-4


@pytest.mark.parametrize(
    ("trainer", "changes", "expected"),
    [
        ("TRL", {"lr_scheduler_type": "constant"}, {"schedule": "constant", "warmup": 0}),
        (
            "TRL",
            {"lr_scheduler_type": "constant_with_warmup"},
            {"schedule": "constant", "warmup": 2},
        ),
        ("TRL", {"warmup_steps": 0.1, "max_steps": 7}, {"warmup": 0.1, "max_steps": 7}),
        ("TRL", {"max_grad_norm": 0, "adam_epsilon": "1e-8"}, {"clip": 1e9}),
        ("TRL", {"assistant_only_loss": ..., "completion_only_loss": False}, {"loss": "all"}),
        ("axolotl", {"train_on_inputs": True, "peft_use_dora": False}, {"loss": "all"}),
        ("axolotl", {"peft_use_rslora": True}, {"rank_stabilized": True}),
        (
            "LLaMA-Factory",
            {"lora_target": "q_proj, v_proj"},
            {"target_modules": ["q_proj", "v_proj"]},
        ),
        (
            "LLaMA-Factory",
            {"lora_alpha": ..., "train_on_prompt": True},
            {"alpha": 8, "loss": "all"},
        ),
    ],
)
def test_setting_is_translated(trainer, changes, expected):
    assert read_plan(write_config(trainer, **changes)).recipe.items() >= expected.items()


@pytest.mark.parametrize(
    ("trainer", "key", "value"),
    [
        ("TRL", "use_peft", False),
        ("TRL", "use_dora", True),
        ("TRL", "neftune_noise_alpha", 5),
        ("TRL", "optim", "adafactor"),
        ("TRL", "adam_beta2", 0.95),
        ("TRL", "loss_type", "dft"),
        ("TRL", "warmup_ratio", 0.1),
        ("TRL", "lora_r", True),
        ("TRL", "lora_r", 2.5),
        ("TRL", "learning_rate", "0,002"),
        ("TRL", "lora_modules_to_save", ["lm_head"]),
        ("TRL", "model_init_kwargs", {"rope_theta": 5}),
        ("TRL", "accelerator_config", {"gradient_accumulation_kwargs": {"num_steps": 4}}),
        ("axolotl", "adapter", None),
        ("axolotl", "rl", "dpo"),
        ("axolotl", "lora_model_dir", "earlier-adapter"),
        ("axolotl", "plugins", ["axolotl.integrations.spectrum.SpectrumPlugin"]),
        ("axolotl", "tokens", ["<new>"]),
        ("axolotl", "chat_template_jinja", "{{ messages }}"),
        ("axolotl", "liger_use_token_scaling", True),
        ("LLaMA-Factory", "stage", "dpo"),
        ("LLaMA-Factory", "finetuning_type", "full"),
        ("LLaMA-Factory", "mix_strategy", "interleave_over"),
        ("LLaMA-Factory", "pissa_init", True),
        ("LLaMA-Factory", "a_future_setting", 3),
    ],
)
def test_unsupported_setting_raises_with_key_and_file(trainer, key, value):
    with pytest.raises(MapsimError, match=rf"(?s)sft\.yaml.*{trainer}.*{key}"):
        read_plan(write_config(trainer, **{key: value}))


def test_one_error_lists_all_problems_and_suggests_a_key():
    with pytest.raises(MapsimError, match=r"(?s)learning_rat .*mean learning_rate.*use_dora"):
        read_plan(write_config("TRL", use_dora=True, learning_rat=1))


@pytest.mark.parametrize(
    ("trainer", "changes", "explicit_key"),
    [
        ("TRL", {"lr_scheduler_type": "polynomial"}, "recipe.schedule"),
        ("TRL", {"model_name_or_path": ...}, "model.name"),
        ("TRL", {"datasets": ...}, "train"),
        ("axolotl", {"lora_target_modules": r".*\.q_proj"}, "recipe.target_modules"),
        ("axolotl", {"learning_rate": ...}, "recipe.learning_rate"),
        ("axolotl", {"datasets": [{"path": "a/b", "type": "completion"}]}, "train"),
        ("LLaMA-Factory", {"dataset": "undefined"}, "train"),
        ("LLaMA-Factory", {"dataset_dir": "missing"}, "train"),
    ],
)
def test_explicit_key_replaces_an_unusable_setting(trainer, changes, explicit_key):
    path = write_config(trainer, **changes)
    with pytest.raises(MapsimError, match=f"set {explicit_key}="):
        read_plan(path)
    read_plan(path, explicit_key)


@pytest.mark.parametrize(
    ("trainer", "key", "value"),
    [
        ("TRL", "load_in_4bit", True),
        ("TRL", "deepspeed", "zero2.json"),
        ("axolotl", "optimizer", "adamw_bnb_8bit"),
        ("axolotl", "chat_template", "llama3"),
        ("LLaMA-Factory", "template", "qwen"),
    ],
)
def test_approximated_setting_gives_a_note_without_its_value(trainer, key, value):
    (note,) = read_trainer_config(write_config(trainer, **{key: value}))[1].notes
    assert key in note
    assert str(value) not in note


@pytest.mark.parametrize(
    "line",
    [
        f"my_token: {SECRET}",
        f"hub_token: '{SECRET}",
        f"hub_token: *{SECRET}",
        f"hub_token: !{SECRET} x",
        f"datasets: {{token: {SECRET}}}",
        f"model_name_or_path: https://me:{SECRET}@localhost/model",
    ],
)
def test_error_does_not_quote_a_secret(line):
    Path("sft.yaml").write_text(f"{CONFIGS['TRL']}{line}\n")
    with pytest.raises(MapsimError, match=r"sft\.yaml") as caught:
        read_plan("sft.yaml")
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_pickle_and_python_tags_are_not_loaded():
    Path("training_args.bin").write_bytes(pickle.dumps({}))
    with pytest.raises(MapsimError, match=r"training_args\.bin is a pickle"):
        read_plan("training_args.bin")
    Path("sft.yaml").write_text("seed: !!python/object/apply:os.mkdir [created]\n")
    with pytest.raises(MapsimError, match=r"line 1.*tag"):
        read_plan("sft.yaml")
    assert not Path("created").exists()


def test_unsupported_objects_raise_with_their_names():
    from peft import IA3Config, LoraConfig
    from trl import SFTConfig

    sft_config = SFTConfig("out", use_cpu=True, bf16=False)
    for source, expected in [
        ((sft_config, LoraConfig(use_dora=True)), r"LoraConfig\.use_dora"),
        ((sft_config, LoraConfig(init_lora_weights=False)), "init_lora_weights"),
        ((sft_config, IA3Config()), "IA3Config"),
        (sft_config, "LoRA"),
        (LoraConfig(), "SFTConfig"),
    ]:
        with pytest.raises(MapsimError, match=expected):
            read_plan(source, "train", "model.name")
