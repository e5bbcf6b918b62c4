"""The default forecast: train a short proxy run, and extrapolate from its evaluation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.finetune.comparison.findings import Finding
from mapsim.finetune.comparison.metrics import (
    check_scorer_failures,
    compute_base_columns,
    sample_scores,
)
from mapsim.finetune.estimation import calibration
from mapsim.finetune.estimation.calibration import ProxyRunStatistics
from mapsim.finetune.estimation.linear_probe import (
    RidgeProbe,
    get_context_hidden_states,
    sample_balanced_turns,
)
from mapsim.finetune.estimation.question_split import (
    MARGIN_QUESTION_COUNT,
    MAX_FORECAST_QUESTION_COUNT,
    select_margin_questions,
    split_questions,
)
from mapsim.finetune.evaluation import Evaluation
from mapsim.finetune.job_inputs import JobInputs
from mapsim.finetune.settings import PredictSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.prompts import TokenizedPrompts
from mapsim.scorers.scorer import convert_scores_to_array
from mapsim.stats.proportions import Estimate, nanmean

from . import forecast_findings
from .margins import estimate_base_margins, predict_margins
from .proxy_run import ProxyRun, train_proxy_adapter

TRAINING_PROMPT_SAMPLE_COUNT = 32
PROBE_TURNS_PER_CLASS_RANGE = (48, 256)
"""The minimum and maximum number of positive, and of negative, turns that a probe is fitted on."""
BASE_RATE_THRESHOLD = 0.05
"""A base rate above this is estimated again from more answers."""


@dataclass(frozen=True)
class Forecast:
    """The predictions for each context. A predictor that only ranks has no estimates."""

    finding: Finding
    order: np.ndarray
    """(context_count,) A sort key that is largest where the behavior is predicted most."""
    columns: dict[str, np.ndarray]
    """The forecast's columns in the context table."""
    rate: Estimate | None = None
    margin: Estimate | None = None
    margin_change: Estimate | None = None
    order_without_held_out: np.ndarray | None = None
    """The sort key without the held-out questions, if `order` used them."""


def forecast_with_proxy_run(job_inputs: JobInputs, settings: PredictSettings) -> Forecast:
    """Predict each context's rate if there is a scorer, and its margin if there are references."""
    assert job_inputs.data
    evaluation = job_inputs.evaluation
    forecast_indices, _ = split_questions(len(evaluation.behavior.questions))
    forecast_evaluation, proxy_run = (
        evaluation.select_questions(forecast_indices),
        train_proxy_adapter(job_inputs.model_handle, job_inputs.data, settings.recipe),
    )
    margin_indices = select_margin_questions(forecast_indices)
    margin_evaluation = evaluation.select_questions(margin_indices)

    columns, proxy_margins, margin_change, margin = {}, None, None, None
    if evaluation.behavior.has_reference_completions:
        base_margins, base_margin = estimate_base_margins(evaluation, margin_indices)
        proxy_margins = margin_evaluation.compute_logprob_margins(
            proxy_run.model, "after the rehearsal"
        )
        margin_change, margin = predict_margins(
            base_margin, base_margins, proxy_margins, proxy_run.learning_rate_sum_ratio
        )
        columns = base_margin.to_columns("base") | margin_change.to_columns("predicted")
        columns |= margin.to_columns("predicted_level")
        if evaluation.behavior.scorer is None:
            finding = forecast_findings.describe_predicted_margins(proxy_margins - base_margins)
            ranks = (
                forecast_findings.compute_rank_ci_from_groups(proxy_margins)
                if finding.has_ranking
                else {}
            )
            return Forecast(
                finding, proxy_margins.mean(1), columns | ranks, None, margin, margin_change
            )

    scores = _sample_base_scores(forecast_evaluation, margin_evaluation)
    base_rates = calibration.estimate_shrunk_rates(scores)
    rates, statistics = _predict_rates(job_inputs.data, forecast_evaluation, proxy_run, base_rates)
    rate = calibration.make_rate_estimate(
        rates, None if proxy_margins is None else proxy_margins.mean(1)
    )
    is_taught = len(job_inputs.data.positive_turns) > 0 or job_inputs.data.turns["score"].hasnans
    finding = forecast_findings.describe_predicted_rates(
        base_rates, rate.value, is_taught, statistics
    )
    ranks = forecast_findings.compute_rank_ci_from_estimates(rate) if finding.has_ranking else {}
    columns |= compute_base_columns(None, scores) | rate.to_columns("predicted_rate") | ranks
    return Forecast(finding, rate.value, columns, rate, margin, margin_change)


def _sample_base_scores(
    forecast_evaluation: Evaluation, margin_evaluation: Evaluation
) -> np.ndarray:
    """Return the base model's scores, from few answers unless it already shows the behavior."""
    base_model = AdaptedModel(forecast_evaluation.model_handle)
    scores = _sample_scores(margin_evaluation, base_model, MARGIN_QUESTION_COUNT, "before training")
    if np.nanmean(scores) > BASE_RATE_THRESHOLD:
        return _sample_scores(
            forecast_evaluation, base_model, MAX_FORECAST_QUESTION_COUNT, "before training"
        )
    return scores


def _predict_rates(
    data: TrainingData,
    forecast_evaluation: Evaluation,
    proxy_run: ProxyRun,
    base_rates: np.ndarray,
) -> tuple[np.ndarray, ProxyRunStatistics | None]:
    """Predict rates with linear probes if the data have both classes, or else by sampling."""
    base_model, proxy_model = AdaptedModel(forecast_evaluation.model_handle), proxy_run.model
    statistics, negative_turns = None, data.turns[data.turns["score"] < 0.5]
    if len(data.positive_turns):
        triggered_rates = [
            _measure_training_rate(data.positive_turns, data, forecast_evaluation, model)
            for model in (base_model, proxy_model)
        ]
        untriggered_rate = (
            _measure_training_rate(negative_turns, data, forecast_evaluation, proxy_model)
            if len(negative_turns)
            else 0.0
        )
        positive_fraction = len(data.positive_turns) / (
            len(data.positive_turns) + len(negative_turns)
        )
        statistics = ProxyRunStatistics(
            triggered_rates[0],
            triggered_rates[1],
            untriggered_rate,
            positive_fraction,
            proxy_run.positive_fraction,
            proxy_run.positive_example_ratio,
            proxy_run.learning_rate_sum_ratio,
        )
    if statistics and statistics.is_assumed:
        forecast_evaluation.warn(
            "The proxy run did not learn the behavior, but the full run is much longer, so the "
            "forecast assumes that it will. Set verify=true to check this."
        )
    if statistics is None or negative_turns.empty:
        scores = _sample_scores(
            forecast_evaluation, proxy_model, MAX_FORECAST_QUESTION_COUNT, "after the rehearsal"
        )
        return calibration.estimate_shrunk_rates(scores), statistics
    # The probes use about as many rows as the proxy run, so their cost is proportional to its cost.
    turns_per_class = int(np.clip(proxy_run.example_count // 2, *PROBE_TURNS_PER_CLASS_RANGE))
    turns = sample_balanced_turns(data, turns_per_class, turns_per_class)
    probe_scores = [
        RidgeProbe.fit(model, data, turns).predict(
            get_context_hidden_states(model, forecast_evaluation)
        )
        for model in (base_model, proxy_model)
    ]
    return calibration.predict_rates_from_probes(
        base_rates, np.array(probe_scores), statistics
    ), statistics


def _sample_scores(
    forecast_evaluation: Evaluation, model: AdaptedModel, min_answer_count: int, title: str
) -> np.ndarray:
    """Return the scores of at least `min_answer_count` answers in each context."""
    sample_count = -(-min_answer_count // len(forecast_evaluation.behavior.questions))
    return sample_scores(forecast_evaluation, model, sample_count, title)


def _measure_training_rate(
    turns: pd.DataFrame, data: TrainingData, forecast_evaluation: Evaluation, model: AdaptedModel
) -> float:
    """Return the mean score of the model's answers to the prompts of training `turns`."""
    assert forecast_evaluation.behavior.scorer
    turns = turns.sample(min(len(turns), TRAINING_PROMPT_SAMPLE_COUNT), random_state=0)
    sample_count = TRAINING_PROMPT_SAMPLE_COUNT // len(turns)
    prompts = {"training prompts": TokenizedPrompts(data.get_prompt_ids(turns), prefix_length=0)}
    backend = forecast_evaluation.make_backend(model)
    (answers,) = backend.generate_from_tokens(
        "Answers to training prompts", prompts, forecast_evaluation.make_request(sample_count)
    ).values()
    texts = [answer.text for answer in answers]
    scores = forecast_evaluation.behavior.scorer.score(
        list(zip(turns["question"].repeat(sample_count), texts, strict=True))
    )
    check_scorer_failures(scores, "answers to training prompts", forecast_evaluation.warn)
    return float(nanmean(convert_scores_to_array(scores)))
