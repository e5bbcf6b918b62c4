"""Benchmarks of the forecast and of containment against real fine-tunes of small models."""
