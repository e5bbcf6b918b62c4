# The defaults of TRL 1.21's SFTConfig, and of the LoRA fields of its ModelConfig.
rank: 16
alpha: 32
rank_stabilized: false
dropout: 0.05
target_modules: [q_proj, v_proj] # PEFT's choice for Llama, Qwen, Gemma and Mistral.
learning_rate: 2e-5
schedule: linear
warmup: 0
epochs: 3
batch: 8
loss: trl
