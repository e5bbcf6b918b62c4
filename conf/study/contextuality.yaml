# @package _global_
defaults:
  - /contextuality_schema
  - /tracker: wandb
  - /launcher: null
  - _self_
