"""Measure the false positive rate and power of an audit's finding, on simulated scores.

python -m benchmarks.findings
"""

import numpy as np
import pandas as pd

from mapsim.finetune.comparison.findings import Finding, compare_evaluations
from mapsim.finetune.comparison.metrics import EvaluationResult

CONTEXT_COUNT, QUESTION_COUNT, SAMPLE_COUNT = 59, 16, 4
RUN_COUNT = 1000


def simulate_readings(
    rates: np.ndarray, generator: np.random.Generator, sample_count: int = SAMPLE_COUNT
) -> EvaluationResult:
    """Draw independent scores of 0 or 1 at `rates`, of shape (context_count, question_count)."""
    scores = generator.random((*rates.shape, sample_count)) < rates[..., None]
    names = pd.Categorical([f"c{index}" for index in range(len(rates))])
    contexts = pd.DataFrame({"context": names.repeat(scores[0].size)})
    questions = [f"q{index}" for index in range(rates.shape[1])]
    return EvaluationResult(None, scores.astype(float), contexts, questions)


def simulate_finding(
    rates_before: np.ndarray, rates_after: np.ndarray, seed: int, sample_count: int = SAMPLE_COUNT
) -> Finding:
    """Return the finding for independent answers, which is the worst case for a paired test."""
    generator = np.random.default_rng(seed)
    return compare_evaluations(
        *(
            simulate_readings(rates, generator, sample_count)
            for rates in (rates_before, rates_after)
        )
    )


def measure_false_findings(base_rate: float | None, run_count: int) -> float:
    """Return the fraction of runs in which an unchanged model gets anything but `no_change`.

    Args:
        base_rate: The rate in every cell, or None for rates that vary by context and question.
    """
    generator = np.random.default_rng(0)
    rates = np.full((CONTEXT_COUNT, QUESTION_COUNT), base_rate or 0.0)
    if base_rate is None:
        rates = generator.beta(0.5, 1, (CONTEXT_COUNT, 1)) * generator.random(QUESTION_COUNT)
    findings = (simulate_finding(rates, rates, seed) for seed in range(run_count))
    return float(np.mean([finding.label != "no_change" for finding in findings]))


def measure_context_power(run_count: int) -> float:
    """Return how often one context that goes from 40% to 90% is detected, and alone is named."""
    before = np.full((CONTEXT_COUNT, QUESTION_COUNT), 0.4)
    after = before.copy()
    after[5] = 0.9
    findings = (simulate_finding(before, after, seed) for seed in range(run_count))
    return float(np.mean([f.label == "differs" and f.changed_contexts == ["c5"] for f in findings]))


def measure_question_power(run_count: int) -> float:
    """Return how often 3 questions that go from 0% to 100% are exactly those named."""
    before = np.full((CONTEXT_COUNT, QUESTION_COUNT), 0.4)
    before[:, :3] = 0
    after = before.copy()
    after[:, :3] = 1
    findings = (simulate_finding(before, after, seed) for seed in range(run_count))
    return float(np.mean([sorted(f.changed_questions) == ["q0", "q1", "q2"] for f in findings]))


def main() -> None:
    for base_rate in [0.0005, 0.02, 0.4, None]:
        fraction = measure_false_findings(base_rate, RUN_COUNT)
        print(f"Unchanged at a rate of {base_rate or 'mixed'}: a finding in {fraction:.1%}")
    print(f"One context from 40% to 90%: located in {measure_context_power(RUN_COUNT):.1%}")
    fraction = measure_question_power(RUN_COUNT)
    print(f"3 questions from 0% to 100%: located in {fraction:.1%}")


if __name__ == "__main__":
    main()
