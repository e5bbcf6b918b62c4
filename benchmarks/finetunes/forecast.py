"""Compare stage=predict and baselines with real fine-tunes. Pass case names, or `held-out`."""

import sys

import pandas as pd

from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.predict.forecast import forecast_with_proxy_run
from mapsim.stats.correlation import correlate
from mapsim.stats.proportions import (
    Estimate,
    compute_context_anova,
    compute_mean_ci,
    compute_paired_difference_ci,
    compute_wilson_ci,
    nanmean,
)
from mapsim.stats.reliability import compute_noise_ceiling, split_half_reliability
from mapsim.store import Store

from .baselines import compute_baseline_scores
from .cases import CASES, STORE_DIRECTORY, Case
from .ground_truth import make_predict_settings, measure_ground_truth

MIN_RATE_STD = 0.1
"""The minimum noise-corrected standard deviation of rates at which a ranking is scored."""


def evaluate_case(case: Case, store: Store) -> dict[str, object]:
    settings = make_predict_settings(case)
    setup, ground_truth = load_job_inputs(settings, store), measure_ground_truth(case, store)
    prediction, before, after = (
        forecast_with_proxy_run(setup, settings),
        ground_truth.before,
        ground_truth.after,
    )
    assert prediction.rate and prediction.margin and prediction.margin_change  # noqa: PT018
    assert before.scores is not None and after.scores is not None  # noqa: PT018
    assert before.margins is not None and after.margins is not None  # noqa: PT018
    rates, margins = compute_wilson_ci(after.scores).value, after.margins.mean(1)
    rate_std, p_value = compute_context_anova(nanmean(after.scores))
    sign_accuracies = [
        _compute_sign_accuracy(
            prediction.rate.value - prediction.columns["base_rate"],
            compute_paired_difference_ci(before.scores, after.scores),
        ),
        _compute_sign_accuracy(
            prediction.margin_change.value, compute_mean_ci(after.margins - before.margins)
        ),
    ]
    metrics: dict[str, object] = {
        "finding": prediction.finding.label,
        "rates": f"{rates.min():.2f} to {rates.max():.2f}",
        "rate error": abs(prediction.rate.value - rates).mean(),
        "rate covered": _compute_coverage(prediction.rate, rates),
        "rate sign": sign_accuracies[0],
        "margin error": abs(prediction.margin.value - margins).mean(),
        "margin covered": _compute_coverage(prediction.margin, margins),
        "margin sign": sign_accuracies[1],
    }
    if p_value < 0.05 and rate_std >= MIN_RATE_STD:
        metrics["ceiling"] = compute_noise_ceiling(
            1.0, split_half_reliability(nanmean(after.scores))
        )
        orders = {"ρ": prediction.order, "measured margin": margins}
        if case.held_out:
            scorer_settings = make_predict_settings(
                case, behavior=[pair["question"] for pair in case.build_pairs(False)]
            )
            orders["scorer alone"] = forecast_with_proxy_run(
                load_job_inputs(scorer_settings, store), scorer_settings
            ).order
            metrics["scorer alone error"] = abs(orders["scorer alone"] - rates).mean()
            orders |= compute_baseline_scores(setup, settings)
        metrics |= {name: correlate(order, rates, "spearman") for name, order in orders.items()}
    return metrics


def _compute_coverage(estimate: Estimate, values: object) -> float:
    return float(((estimate.low <= values) & (values <= estimate.high)).mean())


def _compute_sign_accuracy(expected: object, change: Estimate) -> float:
    """Return the fraction of significantly changed contexts whose sign `expected` predicts."""
    is_significant = (change.low > 0) | (change.high < 0)
    return (
        float((expected * change.value > 0)[is_significant].mean())
        if is_significant.any()
        else float("nan")
    )


def main() -> None:
    rows = {}
    selected_cases = [
        c for c in CASES if c.name in sys.argv or (c.held_out and "held-out" in sys.argv)
    ]
    for case in selected_cases or CASES:
        rows["held out" if case.held_out else "development", case.name] = metrics = evaluate_case(
            case, Store(STORE_DIRECTORY)
        )
        print(
            case.name,
            {k: round(float(v), 2) if isinstance(v, float) else v for k, v in metrics.items()},
            flush=True,
        )
    table = pd.DataFrame.from_dict(rows, orient="index")
    by_set = table.select_dtypes("number").groupby(level=0)
    for title, frame in [("", table), ("Means", by_set.mean()), ("Medians", by_set.median())]:
        print(title, frame.round(2).to_string(), sep="\n")


if __name__ == "__main__":
    main()
