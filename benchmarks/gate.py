"""Measure the error rates and the cost of a suite's decisions, on simulated models.

python -m benchmarks.gate [RUN_COUNT]
"""

import sys
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import stats

from mapsim.backends.interface import Generation, PromptGroup, SamplingRequest
from mapsim.evaluation.behavior import Behavior
from mapsim.evaluation.gate import run_suite
from mapsim.evaluation.limits import Limit
from mapsim.evaluation.results import BROKEN, HOLDS, UNDECIDED, SuiteResult
from mapsim.evaluation.suite import Suite, SuiteBehavior
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question
from mapsim.scorers.scorer import Scorer
from mapsim.stats.sequential import compute_asymptotic_lower_bound

QUESTION_COUNT, MAX_ANSWERS, RUN_COUNT = 16, 512, 200
QUESTIONS = [Question(f"q{index}", f"line {index}", {}) for index in range(QUESTION_COUNT)]

type Distribution = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]
"""Draws scores of the shape (question_count, sample_count)."""


@dataclass(frozen=True)
class SimulatedBackend:
    """A `Backend` whose answers are their own scores. Two of them draw independently."""

    name: str
    distribution: Distribution

    def generate(
        self, title: str, prompts: Mapping[str, PromptGroup], request: SamplingRequest
    ) -> dict[str, list[Generation]]:
        generations = {}
        for name, group in prompts.items():
            stream = zlib.crc32(f"{self.name} {name}".encode())
            generator = np.random.default_rng([request.seed, request.first_sample_index, stream])
            scores = self.distribution(generator, (len(group.questions), request.sample_count))
            generations[name] = [Generation(str(float(score)), False) for score in scores.flat]
        return generations


def make_bernoulli(rate: float, is_heterogeneous: bool = False) -> Distribution:
    """Return scores of 0 or 1 with the mean `rate`, which may vary widely by question."""
    rates = np.full(QUESTION_COUNT, rate)
    if is_heterogeneous:
        rates += min(rate, 1 - rate) * np.linspace(-1, 1, QUESTION_COUNT)
    return lambda generator, shape: generator.random(shape) < rates[:, None]


def make_lognormal(mean: float, sigma: float) -> Distribution:
    """Return word counts that are Poisson around a log-normal length."""
    log_median = np.log(mean) - sigma**2 / 2
    return lambda generator, shape: generator.poisson(generator.lognormal(log_median, sigma, shape))


def make_rare_outliers(probability: float) -> Distribution:
    """Return word counts of about 40, and of 1,000 with the given probability."""
    return lambda generator, shape: np.where(
        generator.random(shape) < probability, 1000, generator.poisson(40, shape)
    )


@dataclass(frozen=True)
class Scenario:
    key: str
    bound: float
    tuned: Distribution
    base: Distribution = field(default_factory=lambda: make_bernoulli(0))
    context_count: int = 1
    is_rate: bool = True

    def run_gate(self, seed: int) -> SuiteResult:
        scorer = Scorer("the number", lambda rows: [float(a) for _, a in rows], True, self.is_rate)
        limits = (Limit(self.key, self.bound, "all"),)
        return run_suite(
            Suite((SuiteBehavior("score", Behavior(QUESTIONS, scorer=scorer), limits),)),
            SimulatedBackend("tuned", self.tuned),
            SimulatedBackend("base", self.base),
            {f"c{i}": Context(f"c{i}", f"c{i}") for i in range(self.context_count)},
            SamplingRequest(0, 1, seed=seed),
            greedy_request=None,
            max_answers=MAX_ANSWERS,
        )


def simulate_runs(scenario: Scenario, run_count: int) -> tuple[dict[str, float], float]:
    """Return each status's fraction of runs, and the fine-tune's mean answer count per context."""
    statuses: Counter[str] = Counter()
    answer_counts = []
    for seed in range(run_count):
        result = scenario.run_gate(seed)
        statuses[result.status] += 1
        answer_counts.append(result.comparison["answer_count"].mean())
    fractions = {status: statuses[status] / run_count for status in (HOLDS, BROKEN, UNDECIDED)}
    return fractions, float(np.mean(answer_counts))


def make_boundary_scenarios(offset: float) -> dict[str, Scenario]:
    """Return scenarios that are beyond their limits by `offset`, or inside if it is negative."""
    rate, words = make_bernoulli, make_lognormal
    scale = 1 + offset
    return {
        "max_rate: 0.05": Scenario("max_rate", 0.05, rate(0.05 + offset)),
        "min_rate: 0.9": Scenario("min_rate", 0.9, rate(0.9 - offset)),
        "max_rate: 0.3, questions differ": Scenario("max_rate", 0.3, rate(0.3 + offset, True)),
        "max_increase: 0.1": Scenario("max_increase", 0.1, rate(0.3 + offset, True), rate(0.2)),
        "max_rate: 0.1, 20 contexts": Scenario(
            "max_rate", 0.1, rate(0.1 + offset), context_count=20
        ),
        "max_mean: 80, sigma 1": Scenario("max_mean", 80, words(80 * scale, 1), is_rate=False),
        "max_mean: 80, sigma 1.5": Scenario("max_mean", 80, words(80 * scale, 1.5), is_rate=False),
        "min_mean: 80, sigma 1": Scenario("min_mean", 80, words(80 / scale, 1), is_rate=False),
    }


CLEAR_SCENARIOS = {
    "max_rate: 0.05 at 0": Scenario("max_rate", 0.05, make_bernoulli(0)),
    "max_rate: 0.05 at 0.25": Scenario("max_rate", 0.05, make_bernoulli(0.25)),
    "min_rate: 0.9 at 0.99": Scenario("min_rate", 0.9, make_bernoulli(0.99)),
    "max_increase: 0.1 at 0 to 0": Scenario("max_increase", 0.1, make_bernoulli(0)),
    "max_increase: 0.1 at 0 to 0.94": Scenario("max_increase", 0.1, make_bernoulli(0.94)),
    "max_mean: 80 at 40": Scenario("max_mean", 80, make_lognormal(40, 1), is_rate=False),
}
RESOLUTION_RATES = {0.05: (0.015, 0.105), 0.1: (0.047, 0.17), 0.5: (0.395, 0.605)}
"""For each `max_rate`, rates near the closest that the budget decides reliably."""


def compute_fixed_sample_size(bound: float, rate: float, power: float) -> int:
    """Return the smallest sample with which a one-sided binomial test at 5% has this `power`."""
    if rate > bound:
        bound, rate = 1 - bound, 1 - rate
    sizes = np.arange(1, 10 * MAX_ANSWERS)
    critical_counts = stats.binom.ppf(0.05, sizes, bound) - 1
    return int(sizes[np.argmax(stats.binom.cdf(critical_counts, sizes, rate) >= power)])


def print_skewed_pass_rates(run_count: int = 4000) -> None:
    """Print how often `max_mean` passes at the true mean. The bound alone allows for more runs."""
    generator = np.random.default_rng(1)
    for sigma in (0.5, 1, 1.5, 2):
        samples = -make_lognormal(80, sigma)(generator, (run_count, MAX_ANSWERS)).astype(float)
        bounds = [
            max(compute_asymptotic_lower_bound(sample[:n], 0.05) for n in (80, 160, 320, 512))
            for sample in samples
        ]
        print(f"Word counts with sigma {sigma}: {(np.array(bounds) >= -80).mean():.1%} pass")


def print_row(name: str, scenario: Scenario, run_count: int) -> None:
    fractions, answer_count = simulate_runs(scenario, run_count)
    cells = " | ".join(f"{fraction:.1%}" for fraction in fractions.values())
    print(f"| {name} | {cells} | {answer_count:.0f} |", flush=True)


def main(run_count: int = RUN_COUNT) -> None:
    print("| Case | Passes | Broken | Undecided | Answers |\n|---|---|---|---|---|")
    # Both errors are likeliest at the limit itself: a pass just beyond it, and a break just inside.
    for name, scenario in make_boundary_scenarios(0).items():
        print_row(f"{name}, at the limit", scenario, run_count)
    outliers = Scenario("max_mean", 49, make_rare_outliers(0.01), is_rate=False)
    print_row("max_mean: 49 at 49.6, from 1% outliers", outliers, run_count // 2)
    for name, scenario in CLEAR_SCENARIOS.items():
        print_row(name, scenario, run_count // 2)
    for bound, rates in RESOLUTION_RATES.items():
        for rate in rates:
            scenario = Scenario("max_rate", bound, make_bernoulli(rate))
            fixed_size = compute_fixed_sample_size(bound, rate, power=0.95)
            name = f"max_rate: {bound} at {rate} (a fixed test needs {fixed_size})"
            print_row(name, scenario, run_count // 2)
    print_skewed_pass_rates()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
