"""Simulate the false positive rate, power and interval coverage of the CbD verdict.

python -m benchmarks.contextual_verdicts [EXPERIMENTS]
"""

import sys
from dataclasses import dataclass

import numpy as np

from mapsim.contextuality.measures import EmpiricalModel, judge
from mapsim.contextuality.measures.intervals import (
    MIN_DRAWS,
    BootstrapConfig,
    compute_cbd_bounds,
    resample_vectors,
)
from mapsim.contextuality.measures.judgement import judge_interval

SAMPLE_SIZES = (50, 200, 1000)


def make_distribution(
    product_mean: float, first_mean: float = 0.0, second_mean: float = 0.0
) -> np.ndarray:
    """Return the joint distribution of two ±1 variables with the given moments."""
    a, b = np.array([1, 1, -1, -1]), np.array([1, -1, 1, -1])
    return (1 + product_mean * a * b + first_mean * a + second_mean * b) / 4


def make_cycle(*rows: np.ndarray) -> EmpiricalModel:
    contexts = [[index, (index + 1) % len(rows)] for index in range(len(rows))]
    return EmpiricalModel(contexts, rows, exact=True)


def make_box_model(rank: int, cnt: float, shift: float = 0.0) -> EmpiricalModel:
    """Return a cycle with equal correlation magnitudes, whose CNT is `cnt`.

    Each observable's mean differs by `shift` between its two contexts.
    """
    product = (cnt + rank * shift + rank - 2) / rank
    same = make_distribution(product, shift / 2, -shift / 2)
    other = make_distribution(-product, shift / 2, -shift / 2)
    return make_cycle(*[same] * (rank - 1), other)


def add_pendant_context(model: EmpiricalModel) -> EmpiricalModel:
    """Add a context outside the cycle, so that CNT requires the coupling program."""
    return EmpiricalModel(
        [*model.scenario.contexts, [0, "pendant"]], [*model.table, make_distribution(0)], exact=True
    )


BOUNDARY_MODELS = {
    "Rank 4, no signalling": make_box_model(4, 0),
    "Rank 4, signalling": make_box_model(4, 0, 0.15),
    "Rank 3, signalling": make_box_model(3, 0, 0.3),
    "Rank 2, no order effect (2 patterns tie)": make_cycle(
        make_distribution(0.3), make_distribution(0.3)
    ),
    "Rank 2, order effect": make_box_model(2, 0, 0.4),
    "Rank 4, 4 patterns tie": make_cycle(*[make_distribution(1)] * 4),
    "Rank 3, 2 patterns tie": make_cycle(
        make_distribution(1), make_distribution(0), make_distribution(0)
    ),
    "Rank 2, rare answers": make_cycle(
        make_distribution(0.9, 0.92, 0.92), make_distribution(0.9, 0.92, 0.92)
    ),
    "Rank 2, a rare answer, signalling": make_cycle(
        make_distribution(0.96), make_distribution(0.16, 0.4, -0.4)
    ),
}
CONTEXTUAL_MODELS = {
    **{f"Rank 4, no signalling, CNT {cnt}": make_box_model(4, cnt) for cnt in (0.4, 0.83, 1.4)},
    **{f"Rank 4, signalling, CNT {cnt}": make_box_model(4, cnt, 0.15) for cnt in (0.4, 0.8)},
    "Rank 2, order effect, CNT 0.4": make_box_model(2, 0.4, 0.3),
}
NON_CYCLE_MODELS = {
    "A triangle with a pendant context, signalling": add_pendant_context(make_box_model(3, 0, 0.3))
}


@dataclass(frozen=True)
class VerdictRates:
    contextual: float
    noncontextual: float
    coverage: float
    """The fraction of CNT intervals that contain the true value."""


def simulate_experiments(
    model: EmpiricalModel, sample_size: int, experiment_count: int, draw_count: int = MIN_DRAWS
) -> VerdictRates:
    """Judge `experiment_count` samples of `model`, each with `sample_size` per context."""
    true_cnt, rng = judge(model).cnt, np.random.default_rng(0)
    counts = rng.multinomial(sample_size, model.table, (experiment_count, len(model.table)))
    intervals = []
    for index, table in enumerate(counts):
        sample, config = EmpiricalModel(model.scenario.contexts, table), BootstrapConfig(seed=index)
        vectors = resample_vectors(sample, config)[: 1 + draw_count]
        intervals.append(
            compute_cbd_bounds(sample.scenario, vectors, config.tail_probability)["cnt"]
        )
    verdicts = list(map(judge_interval, intervals))
    coverage = np.mean([low - 1e-9 <= true_cnt <= high + 1e-9 for low, high in intervals])
    return VerdictRates(
        verdicts.count(True) / experiment_count, verdicts.count(False) / experiment_count, coverage
    )


def main(experiment_count: int = 1000) -> bool:
    """Return whether every boundary model has a false positive rate of at most 5%."""
    print(f"Called contextual / not contextual / CNT covered, in %, at {SAMPLE_SIZES} respondents")
    passed = True
    # Without a closed form, each resample is a linear program.
    sizes = [
        (experiment_count, MIN_DRAWS),
        (experiment_count, MIN_DRAWS),
        (max(1, experiment_count // 10), 400),
    ]
    for systems, (run_count, draw_count) in zip(
        [BOUNDARY_MODELS, CONTEXTUAL_MODELS, NON_CYCLE_MODELS], sizes, strict=True
    ):
        for name, model in systems.items():
            rates = [
                simulate_experiments(model, size, run_count, draw_count) for size in SAMPLE_SIZES
            ]
            cells = [
                " / ".join(f"{100 * fraction:.1f}" for fraction in vars(r).values()) for r in rates
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            passed &= systems is CONTEXTUAL_MODELS or all(rate.contextual <= 0.05 for rate in rates)
    return passed


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else "A false positive rate exceeds 5%.")
