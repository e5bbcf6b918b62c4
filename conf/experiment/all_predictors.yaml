# @package _global_
# Every built-in predictor, ranked against the gradient.
predictor: gradient
compare:
  - directional
  - symmetric
  - mean_target
  - excess
  - agreement
  - displacement
  - cosine
  - fresh_cosine
  - centered_cosine
  - prefix_cosine
  - js
  - base_prior
  - whitened_gate
  - whitened_gate_low
  - whitened_gate_high
  - length
