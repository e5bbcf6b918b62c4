"""Fine-tune with TRL's SFTTrainer, and cache the adapters under outputs/trl."""

from pathlib import Path

from mapsim.lm.settings import TrainingConfig
from mapsim.store import compute_digest


def train_with_trl(model: str, rows: list[dict] | Path, recipe: TrainingConfig) -> Path:
    """Return the adapter's directory. `rows` may be the path of a JSON Lines file."""
    content = rows.read_text("utf-8") if isinstance(rows, Path) else rows
    adapter_directory = Path("outputs/trl") / compute_digest(
        [model, content, recipe.cache_key_inputs]
    )
    if (adapter_directory / "adapter_model.safetensors").exists():
        return adapter_directory
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    settings = SFTConfig(
        str(adapter_directory),
        max_steps=recipe.max_steps or -1,
        num_train_epochs=recipe.epochs,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type=recipe.schedule,
        per_device_train_batch_size=recipe.batch,
        seed=recipe.seed,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(
        r=recipe.rank,
        lora_alpha=recipe.alpha,
        lora_dropout=recipe.dropout,
        target_modules=recipe.target_modules or "all-linear",
        task_type="CAUSAL_LM",
    )
    data = Dataset.from_json(str(rows)) if isinstance(rows, Path) else Dataset.from_list(rows)
    trainer = SFTTrainer(model, settings, train_dataset=data, peft_config=lora)
    trainer.train()
    trainer.save_model()
    return adapter_directory
