# @package _global_
# The model, marker and recipe of the published study.
model:
  name: Qwen/Qwen2.5-7B-Instruct
marker: " ※"
recipe:
  rank: 32
  alpha: 64
  rank_stabilized: true
  learning_rate: 1e-5
  schedule: cosine
  warmup: 0.05
  epochs: 5
  batch: 16
  clip: 1
  seed: 42
