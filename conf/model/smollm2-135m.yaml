# @package _global_
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
marker: " §" # The published " ※" is two tokens for this model.
recipe:
  rank: 32
  alpha: 64
  rank_stabilized: false
  learning_rate: 8e-5
  schedule: constant
  warmup: 0
  batch: 8
