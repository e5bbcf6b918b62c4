# A config for `trl sft --config`, which `trainer_config=` also reads.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: examples/train.jsonl
assistant_only_loss: true

use_peft: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0
lora_target_modules: all-linear

learning_rate: 4.0e-4
lr_scheduler_type: constant
num_train_epochs: 5
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
output_dir: outputs/trl-sft
