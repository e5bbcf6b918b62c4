# @package _global_
defaults:
  - /leakage_schema
  - /model: smollm2-135m
  - /panel: small
  - /dose: highdose
  - /covariates: cosine_js
  - /statistic: spearman
  - /inference: default
  - /engine: auto
  - /tracker: wandb
  - /launcher: null
  - /experiment: null
  - _self_
