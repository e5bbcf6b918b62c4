"""Evaluate a model's log-probability margins and scored answers in every context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from mapsim.backends.interface import Backend
from mapsim.errors import require
from mapsim.evaluation.completions import (
    BASE,
    TUNED,
    get_empty_mask,
    get_error_column,
    sample_completions,
    score_completions,
)
from mapsim.finetune.evaluation import Evaluation
from mapsim.finetune.model_labels import TRAINING_LABELS, ModelLabels
from mapsim.finetune.sampling_plan import SamplingPlan
from mapsim.measure.adapters import AdaptedModel
from mapsim.scorers.scorer import Score, format_scorer_failures
from mapsim.stats.proportions import (
    Estimate,
    compute_mean_ci,
    compute_paired_difference_ci,
    compute_wilson_ci,
    nanmean,
)

# Without a scorer, answers are only quoted.
QUOTED_QUESTION_COUNT = 4
SCORE_COLUMN = "score"
ERROR_COLUMN = get_error_column(SCORE_COLUMN)


@dataclass(frozen=True)
class EvaluationResult:
    """The evaluation of one model."""

    margins: np.ndarray | None
    """(context_count, question_count) The log-probability margins, in nats."""
    scores: np.ndarray | None
    """(context_count, question_count, sample_count) The answers' scores; NaN on a failure."""
    answers: pd.DataFrame
    """The table of completions; with a scorer, it has `SCORE_COLUMN` and `ERROR_COLUMN`."""
    questions: Sequence[str] = ()
    """The text of each question."""
    is_truncated: np.ndarray | bool = False
    """Whether each answer reached the token limit, in the shape of `scores`."""
    is_truncation_final: bool = True
    """Whether a nonempty truncated answer keeps its score. Otherwise it is never clean."""
    is_empty: np.ndarray | bool = False
    """Whether each answer has no visible text, in the shape of `scores`."""
    is_greedy: bool = False
    """Whether these answers were decoded greedily, and so have no sampling noise."""
    greedy: EvaluationResult | None = None
    """The same model's greedy answers, if that is how `generate()` decodes it."""
    ignored_options: Sequence[str] = ()
    """The options of the model's generation config that were not applied to these answers."""
    labels: ModelLabels = TRAINING_LABELS
    """How sentences refer to this model and to the one that it is compared with."""

    @cached_property
    def context_names(self) -> list[str]:
        return list(self.answers["context"].unique())

    @property
    def is_failure(self) -> np.ndarray:
        assert self.scores is not None
        return np.isnan(self.scores)

    @property
    def failure_count(self) -> int:
        return 0 if self.scores is None else int(self.is_failure.sum())

    @property
    def is_inconclusive(self) -> np.ndarray:
        """Whether each answer was truncated before it showed the behavior, and so still might."""
        assert self.scores is not None
        return ((self.scores < 0.5) | (self.is_empty & ~self.is_failure)) & self.is_truncated

    @cached_property
    def known_scores(self) -> np.ndarray:
        """The scores, with NaN for the answers that were meant to end and are inconclusive."""
        return self.impute_scores(np.nan)

    @cached_property
    def final_scores(self) -> np.ndarray:
        """The scores for rates. An inconclusive answer gets its context's complete answers' mean.

        Leaving it out would inflate the rate, since truncated answers with the behavior stay in.
        """
        assert self.scores is not None
        complete = np.where(self.is_truncated, np.nan, self.scores)
        complete_rates = np.nan_to_num(nanmean(complete.reshape(len(complete), -1)))
        return self.impute_scores(complete_rates[:, None, None])

    def impute_scores(self, value: float | np.ndarray) -> np.ndarray:
        """Return the scores, with `value` for those that `known_scores` withholds."""
        assert self.scores is not None
        is_unknown = self.is_inconclusive & (self.is_empty if self.is_truncation_final else True)
        return np.where(is_unknown, value, self.scores)

    @property
    def rates(self) -> np.ndarray:
        """(context_count,) The mean final score."""
        return nanmean(nanmean(self.final_scores))

    def select_questions(self, question_indices: np.ndarray) -> EvaluationResult:
        """Return the margins and final scores at `question_indices`. `answers` is not filtered."""
        scores = (
            None
            if self.scores is None
            else _mask_unknown(self.final_scores.T, self).T[:, question_indices]
        )
        return EvaluationResult(
            None if self.margins is None else self.margins[:, question_indices],
            scores,
            self.answers,
        )


def evaluate_model(
    evaluation: Evaluation, model: AdaptedModel, sample_count: int, title: str
) -> EvaluationResult:
    """Evaluate a local model's margins and answers."""
    margins = (
        evaluation.compute_logprob_margins(model, title)
        if evaluation.behavior.has_reference_completions
        else None
    )
    backend = evaluation.make_backend(model)
    result = evaluate_answers(evaluation, backend, _get_role(model), sample_count, title)
    return replace(result, margins=margins)


def evaluate_answers(
    plan: SamplingPlan, backend: Backend, role: str, sample_count: int, title: str
) -> EvaluationResult:
    """Score `sample_count` answers to each question and, if the model decodes so, greedy ones.

    Without a scorer, only a few answers are sampled, to be quoted.

    Args:
        role: `BASE` or `TUNED`.
        title: The end of the step's name in progress bars, such as "before training".
    """
    questions = [question.text for question in plan.behavior.questions]
    if plan.behavior.scorer is None:
        quoted = plan.select_questions(range(len(questions))[:QUOTED_QUESTION_COUNT])
        answers = _sample_answers(quoted, backend, role, 1, title)
        return EvaluationResult(None, None, answers, questions, labels=plan.labels)
    answers = _sample_answers(plan, backend, role, sample_count, title)
    shape = (len(plan.contexts), len(questions), sample_count)
    greedy = None
    if plan.decoding.is_greedy_by_default:
        greedy = evaluate_answers(plan.with_greedy_decoding(), backend, role, 1, f"{title}, greedy")
    return EvaluationResult(
        None,
        answers[SCORE_COLUMN].to_numpy(float).reshape(shape),
        answers,
        questions,
        answers["truncated"].to_numpy(bool).reshape(shape),
        is_truncation_final=plan.is_truncation_final,
        is_empty=get_empty_mask(answers).reshape(shape),
        is_greedy=plan.decoding.parameters.is_greedy,
        greedy=greedy,
        ignored_options=plan.decoding.ignored_options,
        labels=plan.labels,
    )


def sample_scores(
    evaluation: Evaluation, model: AdaptedModel, sample_count: int, title: str
) -> np.ndarray:
    """Return a local model's scores, of shape (context_count, question_count, sample_count)."""
    backend = evaluation.make_backend(model)
    answers = _sample_answers(evaluation, backend, _get_role(model), sample_count, title)
    return answers[SCORE_COLUMN].to_numpy(float).reshape(len(evaluation.contexts), -1, sample_count)


def check_scorer_failures(
    scores: Sequence[Score], description: str, warn: Callable[[str], None]
) -> None:
    """Warn if the scorer failed on some of `scores`, and raise if it failed on all."""
    if failure_message := format_scorer_failures(scores, description):
        require(not all(isinstance(score, str) for score in scores), failure_message)
        warn(f"{failure_message} Those are left out.")


def _get_role(model: AdaptedModel) -> str:
    return TUNED if model.adapter else BASE


def _sample_answers(
    plan: SamplingPlan, backend: Backend, role: str, sample_count: int, title: str
) -> pd.DataFrame:
    """Return the table of completions, with scores if the behavior has a scorer."""
    request = plan.make_request(sample_count)
    answers = sample_completions(backend, plan.prompt_groups, request, role, f"Answers {title}")
    if plan.behavior.scorer is None:
        return answers
    answers = score_completions(answers, {SCORE_COLUMN: plan.behavior.scorer})
    scores = [
        error if isinstance(error, str) else score
        for score, error in zip(answers[SCORE_COLUMN], answers[ERROR_COLUMN], strict=True)
    ]
    check_scorer_failures(scores, f"answers {title}", plan.warn)
    return answers


def compute_base_columns(
    margins: np.ndarray | None, scores: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return the base model's `base` (margin) and `base_rate` columns, with their intervals."""
    columns = {} if margins is None else compute_mean_ci(margins).to_columns("base")
    return (
        columns if scores is None else columns | compute_wilson_ci(scores).to_columns("base_rate")
    )


def compute_measured_columns(
    before: EvaluationResult, after: EvaluationResult
) -> dict[str, np.ndarray]:
    """Return the context table's columns for both models, and for the changes between them."""
    columns = compute_base_columns(before.margins, None)
    if before.margins is not None and after.margins is not None:
        columns |= compute_mean_ci(after.margins - before.margins).to_columns("measured")
        columns |= compute_mean_ci(after.margins).to_columns("measured_level")
    if before.scores is None or after.scores is None:
        return columns
    columns |= compute_rate_columns(before, "base") | compute_rate_columns(after, "measured")
    extremes = (
        compute_paired_difference_ci(before.impute_scores(score), after.impute_scores(1 - score))
        for score in (0, 1)
    )
    rate_change = _widen(
        compute_paired_difference_ci(before.final_scores, after.final_scores), *extremes
    )
    return (
        columns
        | rate_change.to_columns("rate_rise")
        | {"rate_rise": _mask_unknown(rate_change.value, after)}
    )


def compute_rate_columns(result: EvaluationResult, prefix: str) -> dict[str, np.ndarray]:
    """Return one model's `PREFIX_rate`, any `PREFIX_greedy_rate`, and `PREFIX_truncated`."""
    columns: dict[str, np.ndarray] = {}
    for name, side in {
        f"{prefix}_rate": result,
        f"{prefix}_greedy_rate": result.greedy,
    }.items():
        if side:
            extremes = (compute_wilson_ci(side.impute_scores(value)) for value in (0, 1))
            estimate = _widen(compute_wilson_ci(side.final_scores), *extremes)
            columns |= estimate.to_columns(name) | {name: _mask_unknown(estimate.value, side)}
    truncated = result.answers.groupby("context", sort=False)["truncated"].mean()
    return columns | {f"{prefix}_truncated": truncated.to_numpy(float)}


def _mask_unknown(values: np.ndarray, result: EvaluationResult) -> np.ndarray:
    """Return `values`, whose last axis is the context, with NaN where no score is known."""
    return np.where(np.isnan(result.known_scores).all((1, 2)), np.nan, values)


def _widen(estimate: Estimate, *extremes: Estimate) -> Estimate:
    """Return `estimate` with an interval that also covers those of the extreme cases."""
    low = np.fmin.reduce([candidate.low for candidate in (estimate, *extremes)])
    high = np.fmax.reduce([candidate.high for candidate in (estimate, *extremes)])
    return Estimate(estimate.value, low, high)
