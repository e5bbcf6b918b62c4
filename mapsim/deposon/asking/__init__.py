"""Prompts for word problems, and parsers for the model's replies."""
