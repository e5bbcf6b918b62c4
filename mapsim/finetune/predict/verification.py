"""Score a forecast against the full fine-tune, on questions that the forecast did not use."""

from dataclasses import dataclass

import numpy as np

from mapsim.finetune.comparison.metrics import EvaluationResult
from mapsim.report.prose import format_number
from mapsim.stats.correlation import correlate
from mapsim.stats.proportions import (
    Estimate,
    compute_context_anova,
    compute_mean_ci,
    compute_paired_difference_ci,
    compute_wilson_ci,
    nanmean,
)

from .forecast import Forecast

MIN_RHO, MAX_RATE_ERROR, MIN_SIGN_ACCURACY, MIN_COVERAGE = 0.5, 0.2, 0.9, 0.7
MIN_CONTEXTS, MIN_SPREAD, SPLIT_HALF_COUNT = 5, 0.05, 200


@dataclass(frozen=True)
class Verification:
    """A forecast's accuracy on the rates or, without a scorer, on the margins.

    Each ρ is a Spearman correlation over the contexts. The field names are keys of results.json.
    """

    rho: float
    """The correlation on all questions, including those that the forecast used."""
    held_out_rho: float
    baseline_rho: float
    """The held-out correlation of the base margin or, without margins, of the base rate."""
    reliability: float
    """The split-half correlation of the measurement, over random halves of the questions."""
    contexts_differ: bool
    """Whether the measured contexts differ significantly. If not, every ρ is noise."""
    rate_error: float | None
    """The mean absolute error of the rates."""
    level_error: float | None
    """The mean absolute error of the margins, in nats."""
    right_sign: float | None
    """The fraction of significantly changed contexts whose direction was predicted."""
    coverage: float | None
    """The fraction of contexts whose measured value lies in the forecast's interval. This and
    `right_sign` are the minimum over the rates and the margins."""
    faults: list[str]
    """The reasons why the forecast failed, or an empty list if it passed."""


def verify_forecast(
    forecast: Forecast,
    before: EvaluationResult,
    after: EvaluationResult,
    held_out_indices: np.ndarray,
) -> Verification:
    """Compare `forecast` with the evaluations before and after the full fine-tune."""
    all_question_means = _get_question_means(after)
    held_out_before, held_out_after = (
        before.select_questions(held_out_indices),
        after.select_questions(held_out_indices),
    )
    measured = nanmean(_get_question_means(held_out_after))
    spread, p_value = compute_context_anova(_get_question_means(held_out_after))
    contexts_differ = p_value < 0.05 and spread >= MIN_SPREAD and len(measured) >= MIN_CONTEXTS
    order = (
        forecast.order
        if forecast.order_without_held_out is None
        else forecast.order_without_held_out
    )
    rho = correlate(order, measured, "spearman")
    base_values = (
        held_out_before.margins
        if held_out_before.margins is not None
        else _get_question_means(held_out_before)
    )
    baseline_rho = correlate(nanmean(base_values), measured, "spearman")

    rate_error = margin_error = sign_accuracy = coverage = None
    if (
        forecast.margin
        and forecast.margin_change
        and held_out_before.margins is not None
        and held_out_after.margins is not None
    ):
        margin_error = _compute_mean_absolute_error(forecast.margin, held_out_after.margins.mean(1))
        sign_accuracy = _compute_sign_accuracy(
            forecast.margin_change.value,
            compute_mean_ci(held_out_after.margins - held_out_before.margins),
        )
        coverage = _compute_coverage(forecast.margin, held_out_after.margins.mean(1))
    if forecast.rate and held_out_before.scores is not None and held_out_after.scores is not None:
        rate_error = _compute_mean_absolute_error(forecast.rate, measured)
        coverage = min(
            _compute_coverage(forecast.rate, measured), 1.0 if coverage is None else coverage
        )
        rate_change = forecast.rate.value - compute_wilson_ci(held_out_before.scores).value
        sign_accuracies = [
            sign_accuracy,
            _compute_sign_accuracy(
                rate_change,
                compute_paired_difference_ci(held_out_before.scores, held_out_after.scores),
            ),
        ]
        sign_accuracy = min(
            (accuracy for accuracy in sign_accuracies if accuracy is not None), default=None
        )

    failure_reasons = []
    if contexts_differ and not forecast.finding.has_ranking:
        failure_reasons.append("the contexts do differ")
    elif contexts_differ and not rho >= MIN_RHO:
        failure_reasons.append(
            f"its order agrees with the measured one at only ρ = {format_number(rho)}"
        )
    elif contexts_differ and abs(baseline_rho) > rho:
        failure_reasons.append("the base margin alone orders the contexts better")
    if rate_error is not None and rate_error > MAX_RATE_ERROR:
        failure_reasons.append(f"its rates are off by {rate_error:.2f} on average")
    if sign_accuracy is not None and sign_accuracy < MIN_SIGN_ACCURACY:
        failure_reasons.append(
            f"it has the wrong direction in {1 - sign_accuracy:.0%} of the contexts that moved"
        )
    if coverage is not None and coverage < MIN_COVERAGE:
        failure_reasons.append(f"its intervals hold only {coverage:.0%} of the measured values")
    return Verification(
        rho=correlate(forecast.order, nanmean(all_question_means), "spearman"),
        held_out_rho=rho,
        baseline_rho=baseline_rho,
        reliability=_compute_split_half_reliability(all_question_means),
        contexts_differ=bool(contexts_differ),
        rate_error=rate_error,
        level_error=margin_error,
        right_sign=sign_accuracy,
        coverage=coverage,
        faults=failure_reasons,
    )


def _get_question_means(result: EvaluationResult) -> np.ndarray:
    if result.scores is not None:
        return nanmean(result.scores)
    assert result.margins is not None
    return result.margins


def _compute_mean_absolute_error(forecast: Estimate, measured: np.ndarray) -> float:
    return float(nanmean(abs(forecast.value - measured)))


def _compute_coverage(forecast: Estimate, measured: np.ndarray) -> float:
    return float(((forecast.low <= measured) & (measured <= forecast.high)).mean())


def _compute_sign_accuracy(forecast: np.ndarray, measured: Estimate) -> float | None:
    is_changed = (measured.low > 0) | (measured.high < 0)
    return float((forecast * measured.value > 0)[is_changed].mean()) if is_changed.any() else None


def _compute_split_half_reliability(values: np.ndarray) -> float:
    rng = np.random.default_rng(0)
    splits = (np.array_split(rng.permutation(values.shape[1]), 2) for _ in range(SPLIT_HALF_COUNT))
    means = ([nanmean(values[:, half]) for half in split] for split in splits)
    return float(nanmean(np.array([correlate(a, b, "spearman") for a, b in means])))
