"""Forecast log-probability margins from a few questions in each context.

The variance between questions is much larger than their interaction with contexts, so the base
model is evaluated on all questions in one context only. The cost then depends little on the number
of questions.
"""

from dataclasses import replace

import numpy as np

from mapsim.finetune.evaluation import Evaluation
from mapsim.measure.adapters import AdaptedModel
from mapsim.stats.proportions import Estimate, compute_mean_ci

MAX_EXACT_PROMPT_COUNT = 160
"""Up to this many contexts × questions, the base model is evaluated on all of them."""
ABSOLUTE_ERROR, RELATIVE_ERROR = 1.0, 0.25
"""The method's error in a margin: a constant in nats, plus a fraction of the margin's change."""
MIN_LR_SUM_RATIO, MAX_UNDERTRAINING_ERROR = 0.7, 13.0
"""Below this learning-rate sum ratio, a proxy run has learned the behavior but not its trigger.
The full run then separates the contexts further, by up to this many nats."""


def estimate_base_margins(
    evaluation: Evaluation, question_indices: np.ndarray
) -> tuple[np.ndarray, Estimate]:
    """Return the base model's margins on `question_indices`, and its means over all questions.

    Returns:
        An array of shape (context_count, len(question_indices)), and an estimate per context.
    """
    base_model, title = AdaptedModel(evaluation.model_handle), "before training"
    if len(evaluation.contexts) * len(evaluation.behavior.questions) <= MAX_EXACT_PROMPT_COUNT:
        margins = evaluation.compute_logprob_margins(base_model, title)
        return margins[:, question_indices], compute_mean_ci(margins)
    margins = evaluation.select_questions(question_indices).compute_logprob_margins(
        base_model, title
    )
    first_context = replace(evaluation, contexts=dict([next(iter(evaluation.contexts.items()))]))
    return margins, estimate_mean_margins(
        margins, first_context.compute_logprob_margins(base_model, f"{title}, on all questions")[0]
    )


def estimate_mean_margins(margins: np.ndarray, first_context_margins: np.ndarray) -> Estimate:
    """Estimate each context's mean margin as the first context's plus their paired difference.

    Args:
        margins: (context_count, subset_size) The margins on a subset of the questions.
        first_context_margins: (question_count,) The first context's margins on all questions.
    """
    first_context_mean, difference = (
        compute_mean_ci(first_context_margins[None]),
        compute_mean_ci(margins - margins[0]),
    )
    half_width = np.hypot(
        first_context_mean.high - first_context_mean.value, difference.high - difference.value
    )
    return _make_symmetric_estimate(first_context_mean.value + difference.value, half_width)


def predict_margins(
    base_margin: Estimate,
    base_margins: np.ndarray,
    proxy_margins: np.ndarray,
    learning_rate_sum_ratio: float,
) -> tuple[Estimate, Estimate]:
    """Return each context's predicted change of the margin, and its predicted margin, in nats.

    Training may keep or erase a question's base margin. The slope of the proxy run's margins on the
    base margins estimates the fraction that is kept.

    Args:
        base_margin: The base model's mean margin over all questions.
        base_margins: (context_count, subset_size) Its margins on a subset of the questions.
        proxy_margins: The margins after the proxy run, on the same subset.
        learning_rate_sum_ratio: The proxy run's sum of learning rates over the full run's.
    """
    x, y = (margins - margins.mean(1, keepdims=True) for margins in (base_margins, proxy_margins))
    slope = np.clip((x * y).sum() / (np.square(x).sum() or 1), 0, 1)
    intercept = compute_mean_ci(proxy_margins - slope * base_margins)
    margin = intercept.value + slope * base_margin.value
    change, base_error = margin - base_margin.value, base_margin.high - base_margin.value
    method_error = np.hypot(
        intercept.high - intercept.value, ABSOLUTE_ERROR + RELATIVE_ERROR * abs(change)
    )
    method_error = np.hypot(
        method_error,
        MAX_UNDERTRAINING_ERROR * max(0, 1 - learning_rate_sum_ratio / MIN_LR_SUM_RATIO),
    )
    return (
        _make_symmetric_estimate(change, np.hypot(method_error, (1 - slope) * base_error)),
        _make_symmetric_estimate(margin, np.hypot(method_error, slope * base_error)),
    )


def _make_symmetric_estimate(value: np.ndarray, half_width: np.ndarray) -> Estimate:
    return Estimate(value, value - half_width, value + half_width)
