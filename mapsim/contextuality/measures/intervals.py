"""Intervals of the measures, from sampling error and from the rounding of a table."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from mapsim.errors import require

from .couplings import (
    MAX_COUPLING_VARIABLES,
    count_coupling_variables,
    iter_connections,
    measure_couplings,
)
from .cycles import is_cycle, measure_cycles
from .fractions import (
    compute_contextual_fractions,
    compute_sheaf_excess,
    compute_signalling_fractions,
    count_matrix_entries,
)
from .model import EmpiricalModel
from .scenario import Scenario

MIN_DRAWS, MIN_DRAWS_PER_TAIL = 2_000, 10
MIN_RESPONDENTS = 10
"""The minimum per context. A bootstrap of fewer underrepresents the unobserved outcomes."""
MAX_BOOTSTRAP_ENTRIES, MAX_BOOTSTRAP_VARIABLES = 400_000_000, 10_000_000
"""Limits on draws × program size, which keep a bootstrap to about two minutes."""
BIAS_MULTIPLIER = 5
"""The factor from the bootstrap's bias estimate to the extension of an interval.

At a non-differentiable point, such as |x| at 0, an estimate has some bias b, and its resamples,
with twice the variance, have bias √2 b. Their mean is thus 2 + √2 times as far from the true value
as from the estimate. The remainder covers the noise in that distance, and was set by simulating the
coverage.
"""

Bounds = dict[str, tuple[float, float]]
"""(low, high) by measure name. `excess` is the result of `compute_sheaf_excess`."""


@dataclass(frozen=True)
class BootstrapConfig:
    """The confidence level and seed of the intervals for count data."""

    confidence: float = 0.95
    seed: int = 0

    def __post_init__(self) -> None:
        require(
            0.5 <= self.confidence <= 0.9999,
            f"confidence must be from 0.5 to 0.9999, got {self.confidence}.",
        )
        require(self.seed >= 0, f"seed must be 0 or more, got {self.seed}.")

    @property
    def tail_probability(self) -> float:
        return (1 - self.confidence) / 2

    @property
    def draw_count(self) -> int:
        return max(MIN_DRAWS, round(MIN_DRAWS_PER_TAIL / self.tail_probability))


def compute_bootstrap_bounds(model: EmpiricalModel, config: BootstrapConfig) -> Bounds:
    """Return confidence intervals for the measures whose programs are small enough to resample."""
    assert model.respondents is not None
    if model.respondents.min() < MIN_RESPONDENTS:
        return {}
    vectors = resample_vectors(model, config)
    bounds = compute_cbd_bounds(model.scenario, vectors, config.tail_probability)
    if count_matrix_entries(model.scenario) * config.draw_count <= MAX_BOOTSTRAP_ENTRIES:
        cf = compute_contextual_fractions(model.scenario, vectors)
        sf = compute_signalling_fractions(model.scenario, vectors)
        values = {"cf": cf, "sf": sf, "excess": compute_sheaf_excess(cf, sf, len(model.table))}
        bounds |= {
            name: _compute_interval(draws, config.tail_probability)
            for name, draws in values.items()
        }
    return bounds


def resample_vectors(model: EmpiricalModel, config: BootstrapConfig) -> np.ndarray:
    """Return the model's vector and its multinomial resamples, with shape (1 + draws, entries)."""
    assert model.respondents is not None
    rng = np.random.default_rng(config.seed)
    rows = zip(model.respondents, model.table, strict=True)
    draws = np.hstack([rng.multinomial(size, row, config.draw_count) / size for size, row in rows])
    return np.vstack([model.vector, draws])


def compute_cbd_bounds(scenario: Scenario, vectors: np.ndarray, tail_probability: float) -> Bounds:
    """Return intervals for Δ, CNT and a cycle's s_odd, from the result of `resample_vectors`."""
    if is_cycle(scenario):
        s_odd, delta, cnt = (
            _compute_interval(v, tail_probability) for v in measure_cycles(scenario, vectors)[:3]
        )
        max_cnt = s_odd[1] - (len(scenario.contexts) - 2)
        return {"s_odd": s_odd, "delta": delta, "cnt": (cnt[0], min(cnt[1], max_cnt))}
    max_variables = min(MAX_COUPLING_VARIABLES, MAX_BOOTSTRAP_VARIABLES / len(vectors))
    if count_coupling_variables(scenario, vectors) > max_variables:
        return {}
    deltas, cnts = measure_couplings(scenario, vectors)
    delta = _compute_interval(deltas, tail_probability)
    delta_plus_cnt = _compute_interval(deltas + cnts, tail_probability)
    # This CNT is clipped at 0, which hides its bias, so bound it above by (Δ + CNT) − Δ.
    return {
        "delta": delta,
        "cnt": (_compute_interval(cnts, tail_probability)[0], delta_plus_cnt[1] - max(delta[0], 0)),
    }


def _compute_interval(values: np.ndarray, tail_probability: float) -> tuple[float, float]:
    """Return the percentile interval of `values[1:]`, extended for the bias of `values[0]`."""
    estimate, draws = values[0], values[1:]
    low, high = np.quantile(draws, [tail_probability, 1 - tail_probability])
    shift = BIAS_MULTIPLIER * (estimate - draws.mean())
    return float(min(low + min(shift, 0), estimate)), float(max(high + max(shift, 0), estimate))


def compute_rounding_bounds(model: EmpiricalModel, values: dict[str, float]) -> Bounds:
    """Return worst-case bounds on the measures before rounding, given their computed `values`."""
    scenario = model.scenario
    # Both fractions are non-increasing in every entry of the table.
    extremes = np.maximum([model.vector + model.error, model.vector - model.error], 0)
    cf = compute_contextual_fractions(scenario, extremes)
    sf = compute_signalling_fractions(scenario, extremes)
    excess = compute_sheaf_excess(cf, sf[::-1], len(scenario.contexts))
    bounds = {"cf": tuple(cf), "sf": tuple(sf), "excess": tuple(excess)}

    # The L1 bound on each context's rounding error.
    context_errors = np.add.reduceat(
        model.error, np.cumsum([0, *scenario.joint_outcome_counts[:-1]])
    )
    connection_counts = Counter(
        index for _, context_indices in iter_connections(scenario) for index in context_indices
    )
    delta = sum(count * context_errors[index] for index, count in connection_counts.items())
    max_errors = {
        "s_odd": context_errors.sum(),
        "delta": delta,
        "cnt": delta if is_cycle(scenario) else 2 * delta,
    }
    return bounds | {
        name: (values[name] - max_error, values[name] + max_error)
        for name, max_error in max_errors.items()
        if name in values
    }
