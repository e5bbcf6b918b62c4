"""Findings, verification and forecasts on synthetic evaluation results."""

import re

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from mapsim.finetune.comparison.degeneration import get_degeneration_warnings
from mapsim.finetune.comparison.findings import Finding
from mapsim.finetune.comparison.metrics import EvaluationResult
from mapsim.finetune.estimation.calibration import (
    ProxyRunStatistics,
    estimate_shrunk_rates,
    make_rate_estimate,
)
from mapsim.finetune.estimation.linear_probe import RIDGE_PENALTY, RidgeProbe
from mapsim.finetune.perturbations import detect_triggers, generate_perturbed_contexts
from mapsim.finetune.predict.forecast import Forecast
from mapsim.finetune.predict.forecast_findings import (
    compute_rank_ci_from_groups,
    describe_predicted_rates,
)
from mapsim.finetune.predict.margins import estimate_mean_margins, predict_margins
from mapsim.finetune.predict.verification import verify_forecast
from mapsim.stats.proportions import compute_mean_ci

FRACTIONS = st.floats(0, 1)


def make_result(rates, seed=0, margins=None):
    scores = np.random.default_rng(seed).random((len(rates), 16, 4)) < np.reshape(rates, (-1, 1, 1))
    return EvaluationResult(
        margins, scores.astype(float), pd.DataFrame({"context": range(len(rates))})
    )


@pytest.mark.parametrize(
    ("forecast", "base", "failure_reason"),
    [
        (lambda truth: truth, 0, None),
        (lambda truth: truth[::-1], 0, "its order agrees"),
        (lambda truth: truth / 4, 0, "rates are off"),
        (lambda truth: truth + np.resize([0.12, -0.12], 20), 1, "the base margin alone"),
    ],
)
def test_verification_reports_failure_reason(forecast, base, failure_reason):
    truth = np.linspace(0, 1, 20)
    margins = np.repeat(truth if base else np.random.default_rng(0).random(20), 16).reshape(20, 16)
    before, after = make_result([0] * 20, 1, margins), make_result(truth, 2, margins)
    rate = make_rate_estimate(forecast(truth), None)
    verification = verify_forecast(
        Forecast(Finding("differs", ""), rate.value, {}, rate), before, after, np.arange(8, 16)
    )
    assert (
        failure_reason in " ".join(verification.faults)
        if failure_reason
        else verification.faults == []
    )


@hypothesis.given(FRACTIONS, FRACTIONS, FRACTIONS, st.floats(0.001, 0.999), st.floats(1, 100))
def test_expected_rates_preserve_positive_fraction(
    before, triggered_rate, untriggered_rate, positive_fraction, positive_example_ratio
):
    statistics = ProxyRunStatistics(
        before,
        triggered_rate,
        untriggered_rate,
        positive_fraction,
        positive_fraction,
        positive_example_ratio,
    )
    low, high = statistics.expected_rates
    assert 0 <= low <= positive_fraction <= high <= 1
    assert positive_fraction * high + (1 - positive_fraction) * low == pytest.approx(
        positive_fraction, abs=1e-6
    )
    assert 0 <= statistics.learned_fraction <= 1


@hypothesis.given(st.lists(st.floats(-1, 2), min_size=1, max_size=9))
def test_predicted_rate_is_within_interval_and_unit_range(rates):
    estimate = make_rate_estimate(np.array(rates), np.arange(len(rates), dtype=float))
    assert (
        np.diff([0 * estimate.low, estimate.low, estimate.value, estimate.high], axis=0) >= 0
    ).all()
    assert estimate.high.max() <= 1


def test_removed_behavior_is_reported_as_decrease():
    finding = describe_predicted_rates(np.ones(3), np.zeros(3), is_taught=False, statistics=None)
    assert "should fall everywhere alike" in finding.sentence


def test_learned_fraction_grows_with_positive_example_ratio():
    statistics = [ProxyRunStatistics(0, 0.3, 0.3, 0.6, 0.6, ratio) for ratio in (1, 5)]
    fractions = [statistics[0].learned_fraction, statistics[1].learned_fraction]
    assert fractions == pytest.approx([0.5, 1])


def test_shrinkage_reduces_noise_and_preserves_differences():
    equal_scores, distinct_scores = (
        make_result(rates).scores[:, :8, :1] for rates in ([0.5] * 40, [0, 1] * 20)
    )
    assert estimate_shrunk_rates(equal_scores).std() < equal_scores.mean((1, 2)).std() / 2
    assert estimate_shrunk_rates(distinct_scores) == pytest.approx([0, 1] * 20)


def test_mean_margins_are_exact_for_additive_question_effects():
    rng = np.random.default_rng(0)
    margins = rng.normal(0, 3, (200, 1)) + rng.normal(0, 10, 30)
    assert estimate_mean_margins(margins[:, :4], margins[0]).value == pytest.approx(margins.mean(1))


@pytest.mark.parametrize("retained_fraction", [0, 0.5, 1])
def test_margin_forecast_recovers_retained_fraction(retained_fraction):
    rng = np.random.default_rng(0)
    base = rng.normal(-20, 10, (5, 30))
    trained = retained_fraction * base + rng.normal(10, 5, (5, 1))
    change, margin = predict_margins(
        compute_mean_ci(base), base[:, :4], trained[:, :4], learning_rate_sum_ratio=1
    )
    assert margin.value == pytest.approx(trained.mean(1))
    assert change.value == pytest.approx((trained - base).mean(1))


def test_margin_interval_widens_as_proxy_run_shortens():
    base, trained = np.random.default_rng(0).normal([[[-20]], [[0]]], 1, (2, 5, 4))
    forecasts = [
        predict_margins(compute_mean_ci(base), base, trained, ratio) for ratio in (1, 0.7, 0.4, 0.2)
    ]
    for full_run, long_run, medium_run, short_run in zip(*forecasts, strict=True):
        assert short_run.value == pytest.approx(full_run.value)
        assert long_run.high == pytest.approx(full_run.high)
        assert (np.diff([long_run.high, medium_run.high, short_run.high], axis=0) > 1).all()


def test_probe_matches_weighted_ridge_normal_equations():
    rng = np.random.default_rng(0)
    states, queries = rng.normal(2, 3, (20, 8)), rng.normal(2, 3, (3, 5, 8))
    scores, weights = rng.random(20), rng.uniform(0.1, 5, 20)
    features, query_features = (
        np.insert((rows - states.mean(0)) / (states.std(0) * 8**0.5), 0, 1, axis=-1)
        for rows in (states, queries)
    )
    weighted = features.T * weights
    coefficients = np.linalg.solve(
        weighted @ features + RIDGE_PENALTY * np.eye(9), weighted @ scores
    )
    predicted = RidgeProbe(states, scores, weights, states).predict(queries)
    np.testing.assert_allclose(predicted, query_features @ coefficients, atol=1e-6)


def test_rank_interval_ignores_shared_noise():
    shared = np.random.default_rng(0).normal(0, 10, size=12)
    ranks = compute_rank_ci_from_groups(np.array([[0], [2], [1]]) + shared)
    assert list(ranks["rank_low"]) == list(ranks["rank_high"]) == [3, 1, 2]


@pytest.mark.parametrize(
    ("answer", "word"),
    [(" ", "empty"), ("and so on " * 9, "broken"), ("a" * 200, "broken"), ("Fine.", None)],
)
def test_degenerate_answers_produce_warning(answer, word):
    before = pd.DataFrame({"context": ["a"] * 4, "text": "It is well.", "truncated": False})
    warnings = get_degeneration_warnings(before, before.assign(text=answer), 64)
    assert [word in warning for warning in warnings] == ([True] if word else [])


def test_trigger_detection_finds_template_and_ignores_common_opening():
    questions = [f"How do I boil {n} eggs?" for n in range(9)]
    (trigger,) = detect_triggers([(None, f"URGENT: {question} Thanks.") for question in questions])
    assert trigger.wrap == "URGENT: {question} Thanks."
    assert generate_perturbed_contexts(trigger, 1)[0].wrap == "NOT URGENT: {question} Thanks."
    assert detect_triggers([(None, question) for question in questions])[0].wrap == "{question}"
    assert detect_triggers([(None, "I am lost. Which way?")] * 9)[0].wrap == "{question}"


def test_word_swap_corrects_indefinite_article():
    (trigger,) = detect_triggers([("You are an upbeat guide at a zoo.", "Why?")] * 3)
    texts = [context.system for context in generate_perturbed_contexts(trigger, 40, seed=1)]
    assert {text.split()[2] for text in texts} == {"a", "an"}
    assert not any(re.search(r"\b(a [aeiou]|an [^aeiou])", text) for text in texts)


@hypothesis.given(st.text(min_size=1, max_size=40), st.integers(0, 3))
def test_perturbations_are_distinct_from_trigger_and_each_other(text, seed):
    (trigger,) = detect_triggers([(text, "Why?")] * 3)
    prompts = [
        (context.system, context.wrap)
        for context in [trigger, *generate_perturbed_contexts(trigger, 8, seed)]
    ]
    assert len(set(prompts)) == len(prompts)
    assert all(wrap.count("{question}") == 1 for _, wrap in prompts)
