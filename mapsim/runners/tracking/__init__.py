"""Logging to Weights & Biases, without users' text or paths."""
