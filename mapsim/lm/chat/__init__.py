"""Render chat templates, and tokenize prompts and training conversations."""
