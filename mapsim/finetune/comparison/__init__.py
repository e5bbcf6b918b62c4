"""Evaluate a model before and after fine-tuning, and describe the change."""
