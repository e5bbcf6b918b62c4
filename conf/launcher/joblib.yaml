# @package _global_
# Local execution: one concurrent job for each GPU.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: ${worker_count:}
    batch_size: "1" # Otherwise joblib batches short jobs onto one worker.
