"""One fine-tune, written as a config of each trainer and as mapsim's own keys."""

import json
from pathlib import Path

import yaml

from mapsim.finetune.base_model import BaseModel
from mapsim.finetune.settings import FinetuneRecipe, PredictSettings
from mapsim.finetune.trainer_config.resolution import apply_trainer_config
from mapsim.lm.settings import EngineSettings
from tests.finetune import cases

SECRET = "hf_0123456789secret"
ROWS = [*cases.make_training_rows()[:8], *cases.make_training_rows()[-8:]]
RECIPE = {
    "rank": 4,
    "alpha": 16,
    "learning_rate": 2e-3,
    "schedule": "cosine",
    "warmup": 2,
    "epochs": 2,
    "batch": 4,
    "loss": "assistant",
}
TRL_CONFIG = f"""
model_name_or_path: MODEL
datasets:
  - path: json
    data_files: data/train.jsonl
use_peft: true
lora_r: 4  #16
lora_alpha: 16
lora_dropout: 0
lora_target_modules: all-linear
assistant_only_loss: true
learning_rate: 2e-3 # YAML 1.1 parses this as a string
lr_scheduler_type: cosine
warmup_steps: 2
num_train_epochs: 2.0
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
bf16: true
hub_token: {SECRET}
env:
  WANDB_API_KEY: {SECRET}
"""
AXOLOTL_CONFIG = f"""
base_model: MODEL
load_in_8bit: false
datasets:
  - path: data/train.jsonl
    type: chat_template
val_set_size: 0
adapter: lora
lora_model_dir:
lora_r: 4
lora_alpha: 16
lora_target_linear: true
micro_batch_size: 1
gradient_accumulation_steps: 4
num_epochs: 2
learning_rate: 0.002
warmup_ratio: 0.3
special_tokens:
  pad_token: <|eos|>
wandb_project:
comet_api_key: {SECRET}
"""
LLAMA_FACTORY_CONFIG = f"""
### model
model_name_or_path: MODEL
trust_remote_code: true
hf_hub_token: {SECRET}
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_alpha: 16
dataset: chats
max_samples: 1000
per_device_train_batch_size: 4
learning_rate: 2.0e-3
num_train_epochs: 2.0
lr_scheduler_type: cosine
warmup_steps: 2
resume_from_checkpoint: null
"""
CONFIGS = {"TRL": TRL_CONFIG, "axolotl": AXOLOTL_CONFIG, "LLaMA-Factory": LLAMA_FACTORY_CONFIG}
MESSAGES_DESCRIPTION = {
    "file_name": "train.jsonl",
    "formatting": "sharegpt",
    "columns": {"messages": "messages"},
    "tags": {
        "role_tag": "role",
        "content_tag": "content",
        **{f"{role}_tag": role for role in ["user", "assistant", "system"]},
    },
}


def write_data(rows=ROWS, description=MESSAGES_DESCRIPTION):
    """Write data/train.jsonl and its dataset_info.json in the working directory."""
    Path("data").mkdir(exist_ok=True)
    Path("data/train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path("data/dataset_info.json").write_text(json.dumps({"chats": description}))


def write_config(trainer, model="org/model", **changes):
    """Write sft.yaml in the working directory. The value `...` removes a key."""
    text = CONFIGS[trainer].replace("MODEL", str(model))
    if changes:
        values = yaml.safe_load(text) | changes
        text = yaml.safe_dump({key: value for key, value in values.items() if value is not ...})
    Path("sft.yaml").write_text(text)
    return "sft.yaml"


def resolve_settings(source, store, recipe=None, model=None, **keys):
    """Return the resolved settings and the notes. The keys that are passed count as explicit."""
    explicit_keys = [*keys, *(f"recipe.{name}" for name in recipe or {})]
    settings = PredictSettings(
        trainer_config=source,
        recipe=FinetuneRecipe(**recipe or {}),
        model=BaseModel(str(model)) if model else BaseModel(),
        engine=EngineSettings(device="cpu"),
        **keys,
    )
    return apply_trainer_config(settings, store, explicit_keys + (["model.name"] if model else []))
