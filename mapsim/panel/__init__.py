"""Contexts and questions, their tokenized prompts, and the base model's completions."""
