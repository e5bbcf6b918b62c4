# @package _global_
defaults:
  - /deposon_schema
  - /inference: default
  - /engine: auto
  - /tracker: wandb
  - /launcher: null
  - _self_
