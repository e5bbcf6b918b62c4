# @package _global_
defaults:
  - /finetune_schema
  - /model: null
  - /recipe: null
  - /engine: auto
  - /tracker: wandb
  - /launcher: null
  - _self_
