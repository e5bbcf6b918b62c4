"""Language models: loading, chat templates, inference and LoRA training.

`settings`, `handle` and `masked_handle` import torch and transformers only when a model is used.
"""
