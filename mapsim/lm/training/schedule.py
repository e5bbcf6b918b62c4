"""Optimizer step counts and learning rate schedules. This module needs no torch."""

import math

import numpy as np

from mapsim.lm.settings import TrainingConfig


def count_steps_per_epoch(example_count: int, recipe: TrainingConfig) -> int:
    return math.ceil(example_count / recipe.batch)


def count_total_steps(example_count: int, recipe: TrainingConfig) -> int:
    steps_per_epoch = count_steps_per_epoch(example_count, recipe)
    return recipe.max_steps or math.ceil(recipe.epochs * steps_per_epoch)


def compute_learning_rates(example_count: int, recipe: TrainingConfig) -> np.ndarray:
    """Return each step's learning rate, shape (step_count,), as transformers' schedulers set it."""
    step_count = count_total_steps(example_count, recipe)
    steps = np.arange(step_count)
    warmup_steps = math.ceil(recipe.warmup * (step_count if recipe.warmup < 1 else 1))
    progress = (steps - warmup_steps) / max(1, step_count - warmup_steps)
    decay_factors = {
        "constant": np.ones(step_count),
        "linear": 1 - progress,
        "cosine": (1 + np.cos(np.pi * progress)) / 2,
    }[recipe.schedule]
    warmup_factors = steps / max(1, warmup_steps)
    return recipe.learning_rate * np.where(steps < warmup_steps, warmup_factors, decay_factors)
