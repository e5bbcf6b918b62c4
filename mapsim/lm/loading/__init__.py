"""Resolve, download, validate and load a model's config, tokenizer and weights."""
