# @package _global_
# The study as it was published. The questions are mapsim's own, so the cells differ.
defaults:
  - override /model: qwen2.5-7b
  - override /panel: full
  - override /inference: published

response: implant
final_norm: true
reference: highdose
compare: [symmetric, cosine, js, centered_cosine, whitened_gate]
baselines: [cosine, js, base_prior, whitened_gate]
