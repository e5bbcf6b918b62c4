"""The gradient and cosine predictors, which rank the contexts and estimate no rates."""

import numpy as np

from mapsim.errors import require
from mapsim.finetune.comparison.findings import Finding
from mapsim.finetune.comparison.metrics import compute_base_columns
from mapsim.finetune.estimation.linear_probe import (
    get_context_hidden_states,
    get_last_token_hidden_states,
)
from mapsim.finetune.estimation.question_split import count_forecast_groups, make_question_groups
from mapsim.finetune.evaluation import Evaluation, make_signed_examples
from mapsim.finetune.job_inputs import JobInputs
from mapsim.finetune.settings import PredictSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.lm.training.schedule import compute_learning_rates
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.experts import get_expert_key_inputs
from mapsim.measure.gradients import compute_margin_gradients, compute_update_directions
from mapsim.stats.proportions import compute_mean_ci
from mapsim.store import ArtifactFiles, compute_digest

from .forecast import Forecast
from .forecast_findings import compute_rank_ci_from_groups

MAX_COSINE_ROWS = 256


def rank_contexts(job_inputs: JobInputs, settings: PredictSettings) -> Forecast:
    """Return a forecast that only orders the contexts, by `settings.predictor`."""
    assert job_inputs.data
    evaluation, is_gradient = job_inputs.evaluation, settings.predictor == "gradient"
    has_references = evaluation.behavior.has_reference_completions
    require(
        has_references or not is_gradient,
        "predictor=gradient needs pairs of answers in behavior=, got only questions.",
    )
    margins = (
        evaluation.compute_logprob_margins(AdaptedModel(job_inputs.model_handle), "before training")
        if has_references
        else None
    )
    group_scores = (compute_gradient_scores if is_gradient else compute_cosine_scores)(
        evaluation, job_inputs.data, settings
    )
    score = compute_mean_ci(
        group_scores / (abs(group_scores.mean(1)).max() or 1) if is_gradient else group_scores
    )
    columns = (
        compute_base_columns(margins, None)
        | score.to_columns("score")
        | compute_rank_ci_from_groups(group_scores)
    )
    sentence = f"predictor={settings.predictor} ranks the contexts, and says nothing of sizes."
    forecast_scores = group_scores[:, : count_forecast_groups(len(evaluation.behavior.questions))]
    return Forecast(
        Finding("differs", sentence),
        score.value,
        columns,
        order_without_held_out=forecast_scores.mean(1),
    )


def compute_gradient_scores(
    evaluation: Evaluation, data: TrainingData, settings: PredictSettings
) -> np.ndarray:
    """Return the first-order change of the margins along the initial update direction.

    After a few steps the magnitudes are inaccurate, so only their order is reported.

    Returns:
        An array of shape (context_count, question_group_count), in nats.
    """
    model_handle, recipe, batch_count = (
        evaluation.model_handle,
        settings.recipe,
        settings.gradient_batches,
    )
    groups = make_question_groups(len(evaluation.behavior.questions))

    title, learning_rate_sum = (
        "Direction of training",
        float(compute_learning_rates(len(data.rows), recipe).sum()),
    )
    key_inputs = {
        "rows": data.rows.digest,
        "recipe": recipe.cache_key_inputs,
        "batches": batch_count,
    }
    cache_key = model_handle.make_training_cache_key(
        "directions", title, **key_inputs, **get_expert_key_inputs(model_handle)
    )
    (direction_entry,) = compute_update_directions(
        model_handle,
        title,
        {title: cache_key},
        lambda _: data.rows,
        recipe,
        batch_count,
        "direction",
        learning_rate_sum,
    ).values()

    def compute_margin_changes(context: str) -> ArtifactFiles:
        contrastive_examples, direction, group_examples = (
            evaluation.contrastive_examples[context],
            direction_entry.read_arrays("direction"),
            [],
        )
        for group in groups:
            examples, signs = make_signed_examples([contrastive_examples[index] for index in group])
            group_examples.append((examples, [sign / len(group) for sign in signs]))
        margin_changes = [
            sum(
                float(np.vdot(parameter_gradient, direction[key]))
                for key, parameter_gradient in gradients.items()
            )
            for gradients in compute_margin_gradients(model_handle, group_examples, recipe)
        ]
        return {"values.json": margin_changes}

    slope_key_inputs = {"direction": direction_entry.digest, "recipe": recipe.cache_key_inputs}
    cache_keys = {
        name: model_handle.make_training_cache_key(
            "slopes", name, trials=compute_digest(contrastive_examples), **slope_key_inputs
        )
        for name, contrastive_examples in evaluation.contrastive_examples.items()
    }
    entries = model_handle.store.fetch_each(
        "Gradients of the contexts",
        cache_keys,
        compute_margin_changes,
        lambda name: evaluation.estimate_margin_cost(name, len(groups)),
    )
    return np.array([entry.read_json("values") for entry in entries.values()])


def compute_cosine_scores(
    evaluation: Evaluation, data: TrainingData, settings: PredictSettings
) -> np.ndarray:
    """Return the mean cosine similarity of each context's hidden states to the training prompts'.

    Returns:
        An array of shape (context_count, question_group_count).
    """
    base_model, depth = AdaptedModel(evaluation.model_handle), settings.cosine_depth
    turns = data.turns.sample(min(len(data.turns), MAX_COSINE_ROWS), random_state=0)
    (training_states,) = get_last_token_hidden_states(
        base_model, "States of the training data", {"train": data.get_prompt_ids(turns)}, depth
    ).values()
    hidden_states = get_context_hidden_states(base_model, evaluation, depth)
    cosines = _normalize_vectors(hidden_states) @ _normalize_vectors(training_states).mean(0)
    return np.stack(
        [cosines[:, group].mean(1) for group in make_question_groups(hidden_states.shape[1])], 1
    )


def _normalize_vectors(states: np.ndarray) -> np.ndarray:
    return states / np.linalg.norm(states, axis=-1, keepdims=True)
