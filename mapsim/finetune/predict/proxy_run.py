"""Train a proxy run: a short fine-tune that approximates the full run in a few large steps."""

from dataclasses import dataclass, replace

import numpy as np

from mapsim.finetune.training_data import TrainingData, train_adapter
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.schedule import compute_learning_rates, count_total_steps
from mapsim.measure.adapters import AdaptedModel

MIN_STEPS, STEP_FRACTION = 24, 0.04
MAX_OVERSAMPLED_FRACTION = 0.25
"""A rare behavior is oversampled up to this fraction of the proxy run's rows."""
MAX_EFFECTIVE_LR = 3e-3
"""The learning rate times the LoRA scale, above which training starts to degrade a model."""


@dataclass(frozen=True)
class ProxyRun:
    model: AdaptedModel
    example_count: int
    """The number of training examples, counting repeats."""
    positive_fraction: float
    """The fraction of those examples that show the behavior."""
    positive_example_ratio: float
    """The full run's number of positive examples over the proxy run's."""
    learning_rate_sum_ratio: float
    """The proxy run's sum of learning rates over the full run's."""


def train_proxy_adapter(
    model_handle: ModelHandle, data: TrainingData, recipe: TrainingConfig
) -> ProxyRun:
    """Train the proxy run for `recipe`.

    Positive rows are oversampled towards their count in the full run, up to
    `MAX_OVERSAMPLED_FRACTION` of the examples.
    """
    row_count, proxy_recipe = len(data.rows), make_proxy_recipe(recipe, len(data.rows))
    example_count, full_example_count = (
        count_total_steps(row_count, config) * min(config.batch, row_count)
        for config in (proxy_recipe, recipe)
    )
    scored_rows, positive_rows = data.turns["row"].unique(), data.positive_turns["row"].unique()
    full_positive_fraction = len(positive_rows) / len(scored_rows)
    positive_fraction = max(
        full_positive_fraction,
        min(MAX_OVERSAMPLED_FRACTION, full_positive_fraction * full_example_count / example_count),
    )
    order = _interleave_rows(
        positive_rows, np.setdiff1d(scored_rows, positive_rows), positive_fraction, example_count
    )
    trained = train_adapter(
        model_handle, data.rows, proxy_recipe, "Rehearsal", order, shuffle=False
    )
    positive_example_ratio = (
        full_positive_fraction * full_example_count / (positive_fraction * example_count)
        if positive_fraction
        else 1.0
    )
    proxy_lr_sum, full_lr_sum = (
        float(compute_learning_rates(row_count, config).sum()) for config in (proxy_recipe, recipe)
    )
    return ProxyRun(
        AdaptedModel(model_handle, trained.adapter),
        example_count,
        positive_fraction,
        positive_example_ratio,
        proxy_lr_sum / (full_lr_sum or proxy_lr_sum),
    )


def make_proxy_recipe(recipe: TrainingConfig, row_count: int) -> TrainingConfig:
    """Return the proxy run's hyperparameters, for a full run of `recipe` on `row_count` rows.

    Adam moves each weight by about the learning rate per step, so the sum of the learning rates is
    preserved, subject to `MAX_EFFECTIVE_LR`. They decay linearly to 0, since a large last step
    would dominate the result.
    """
    full_learning_rates = compute_learning_rates(row_count, recipe)
    step_count = min(
        len(full_learning_rates), max(MIN_STEPS, round(STEP_FRACTION * len(full_learning_rates)))
    )
    proxy_recipe = replace(
        recipe,
        max_steps=step_count,
        schedule="linear",
        warmup=0,
        learning_rate=1,
        seed=recipe.seed + 1,
    )
    lora_scale = recipe.alpha / (recipe.rank**0.5 if recipe.rank_stabilized else recipe.rank)
    matching_learning_rate = (
        full_learning_rates.sum() / compute_learning_rates(row_count, proxy_recipe).sum()
        or recipe.learning_rate
    )
    learning_rate = min(
        matching_learning_rate, max(MAX_EFFECTIVE_LR / lora_scale, recipe.learning_rate)
    )
    return replace(proxy_recipe, learning_rate=float(f"{learning_rate:.3g}"))


def _interleave_rows(
    positive_rows: np.ndarray,
    negative_rows: np.ndarray,
    positive_fraction: float,
    example_count: int,
) -> list[int]:
    """Return `example_count` row indices, with the classes evenly mixed to balance every batch."""
    rng = np.random.default_rng(0)
    is_positive = np.diff(np.floor(np.arange(example_count + 1) * positive_fraction + 0.5)) > 0
    order = np.empty(example_count, dtype=int)
    for mask, rows in [(is_positive, positive_rows), (~is_positive, negative_rows)]:
        order[mask] = np.resize(rng.permutation(rows), mask.sum())
    return order.tolist()
