"""Compute every measure of an empirical model, and the verdicts of both criteria."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mapsim.errors import require

from .couplings import MAX_COUPLING_VARIABLES, count_coupling_variables, measure_couplings
from .cycles import CNT_TOLERANCE, DECIMALS, is_cycle, measure_cycles
from .fractions import (
    compute_contextual_fractions,
    compute_sheaf_excess,
    compute_signalling_fractions,
)
from .intervals import BootstrapConfig, Bounds, compute_bootstrap_bounds, compute_rounding_bounds
from .model import EmpiricalModel, normalize_rows
from .scenario import Contexts, Outcomes, Scenario, make_scenario

MEASURE_NAMES = ("cf", "sf", "s_odd", "delta", "cnt")
SOLVER_ERROR_BOUND = 1e-8
"""The error that a verdict allows in a program's optimum: 100 times the solver's tolerance."""


@dataclass(frozen=True)
class Judgement:
    """The measures and verdicts of one model. An undecided verdict is None.

    The `*_low` and `*_high` interval bounds are set only for counts and rounded tables.
    """

    cf: float
    """The contextual fraction."""
    sf: float
    """The signalling fraction."""
    sheaf: bool | None
    """Contextual by the sheaf criterion: CF > 2 × contexts × SF."""
    s_odd: float | None = None
    """None unless the scenario is a binary cycle."""
    delta: float | None = None
    cnt: float | None = None
    """None if the program over couplings is too large."""
    cbd: bool | None = None
    """Contextual by Contextuality-by-Default: CNT > 0."""
    cf_low: float | None = None
    cf_high: float | None = None
    sf_low: float | None = None
    sf_high: float | None = None
    s_odd_low: float | None = None
    s_odd_high: float | None = None
    delta_low: float | None = None
    delta_high: float | None = None
    cnt_low: float | None = None
    cnt_high: float | None = None

    def to_dict(self) -> dict[str, float | bool | None]:
        """Return the fields under their names in results.json and models.csv."""
        return {
            "cf": self.cf,
            "sf": self.sf,
            "sheaf": self.sheaf,
            "s_odd": self.s_odd,
            "delta": self.delta,
            "cnt": self.cnt,
            "cbd": self.cbd,
            "cf_low": self.cf_low,
            "cf_high": self.cf_high,
            "sf_low": self.sf_low,
            "sf_high": self.sf_high,
            "s_odd_low": self.s_odd_low,
            "s_odd_high": self.s_odd_high,
            "delta_low": self.delta_low,
            "delta_high": self.delta_high,
            "cnt_low": self.cnt_low,
            "cnt_high": self.cnt_high,
        }


@dataclass(frozen=True)
class Judgements:
    """The measures and verdicts of many exact models of one scenario, each (models,)."""

    cf: np.ndarray
    sf: np.ndarray
    sheaf: np.ndarray
    s_odd: np.ndarray | None = None
    delta: np.ndarray | None = None
    cnt: np.ndarray | None = None
    cbd: np.ndarray | None = None

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the computed arrays under their column names in instances.csv."""
        columns = {
            "cf": self.cf,
            "sf": self.sf,
            "sheaf": self.sheaf,
            "s_odd": self.s_odd,
            "delta": self.delta,
            "cnt": self.cnt,
            "cbd": self.cbd,
        }
        return {name: values for name, values in columns.items() if values is not None}

    def __len__(self) -> int:
        return len(self.cf)

    def __getitem__(self, index: int) -> Judgement:
        columns = vars(self).items()
        return Judgement(**{name: v[index].item() for name, v in columns if v is not None})


def judge(model: EmpiricalModel, confidence: float = 0.95, seed: int = 0) -> Judgement:
    """Compute the measures and verdicts of one model. See `judge_each` for the arguments."""
    return judge_each([model], confidence, seed)[0]


def judge_each(
    models: Sequence[EmpiricalModel], confidence: float = 0.95, seed: int = 0
) -> list[Judgement]:
    """Judge models that may have different scenarios.

    Args:
        models: The empirical models.
        confidence: The level of the bootstrap intervals for count data, from 0.5 to 0.9999.
        seed: The seed of the bootstrap.
    """
    config = BootstrapConfig(confidence, seed)
    groups = defaultdict(list)
    for index, model in enumerate(models):
        # The program over couplings depends on which outcomes occur.
        occurring = None if is_cycle(model.scenario) else (model.vector > 0).tobytes()
        groups[model.scenario, occurring].append(index)
    judgements: dict[int, Judgement] = {}
    for (scenario, _), indices in groups.items():
        batch = _judge_vectors(scenario, np.array([models[index].vector for index in indices]))
        judgements |= {index: batch[row] for row, index in enumerate(indices)}
    return [_add_intervals(model, judgements[index], config) for index, model in enumerate(models)]


def judge_many(contexts: Contexts, tables: np.ndarray, outcomes: Outcomes = None) -> Judgements:
    """Judge a batch of exact probability tables that share one scenario.

    Args:
        contexts: As in `EmpiricalModel`.
        tables: Probabilities of shape (models, contexts, joint outcomes).
        outcomes: As in `EmpiricalModel`.
    """
    scenario, tables = make_scenario(contexts, outcomes), np.asarray(tables, float)
    require(
        tables.ndim == 3 and tables.shape[1] == len(contexts),
        f"tables must have shape (models, {len(contexts)}, joint outcomes), got {tables.shape}.",
    )
    rows = [normalize_rows(scenario, index, tables[:, index]) for index in range(len(contexts))]
    return _judge_vectors(scenario, np.hstack(rows))


def judge_interval(
    bounds: tuple[float, float] | None, margin: float = SOLVER_ERROR_BOUND
) -> bool | None:
    """Return whether the interval is above zero, or None if it contains zero or is missing."""
    if bounds is None or (bounds[0] <= margin and bounds[1] >= -margin):
        return None
    return bool(bounds[0] > margin)


def _judge_vectors(scenario: Scenario, vectors: np.ndarray) -> Judgements:
    context_count = len(scenario.contexts)
    cf = compute_contextual_fractions(scenario, vectors)
    sf = compute_signalling_fractions(scenario, vectors)
    sheaf = (
        compute_sheaf_excess(cf - SOLVER_ERROR_BOUND, sf + SOLVER_ERROR_BOUND, context_count) > 0
    )
    if is_cycle(scenario):
        return Judgements(cf, sf, sheaf, *measure_cycles(scenario, vectors))
    if not 0 < count_coupling_variables(scenario, vectors) <= MAX_COUPLING_VARIABLES:
        return Judgements(cf, sf, sheaf)
    delta, cnt = measure_couplings(scenario, vectors)
    return Judgements(
        cf, sf, sheaf, None, delta, cnt, cnt > SOLVER_ERROR_BOUND + CNT_TOLERANCE * context_count**2
    )


def _add_intervals(
    model: EmpiricalModel, judgement: Judgement, config: BootstrapConfig
) -> Judgement:
    """Add the intervals of a sampled or rounded model, and derive its verdicts from them."""
    if model.respondents is None and not model.error.any():
        return judgement
    rank, has_cycle_form = len(model.table), is_cycle(model.scenario)
    values = {
        name: value for name in MEASURE_NAMES if (value := getattr(judgement, name)) is not None
    }
    bounds = _compute_bounds(
        model, values | {"excess": compute_sheaf_excess(judgement.cf, judgement.sf, rank)}, config
    )
    sheaf, cbd = judge_interval(bounds.get("excess")), judge_interval(bounds.get("cnt"))
    if has_cycle_form and not cbd and sheaf is not False:
        sheaf = cbd  # A cycle that meets the sheaf criterion has CNT > 0.
    ranges = {"cf": (0, 1), "sf": (0, 1)}
    if has_cycle_form:
        ranges |= {"s_odd": (0, rank), "delta": (0, 2 * rank), "cnt": (2 - 3 * rank, 2)}
    interval_fields: dict[str, Any] = {}
    for name in bounds.keys() & set(MEASURE_NAMES):
        low, high = np.clip(bounds[name], *ranges.get(name, (0, np.inf))).round(DECIMALS).tolist()
        interval_fields |= {f"{name}_low": low, f"{name}_high": high}
    return replace(judgement, sheaf=sheaf, cbd=cbd, **interval_fields)


def _compute_bounds(
    model: EmpiricalModel, values: dict[str, float], config: BootstrapConfig
) -> Bounds:
    """Return the bootstrap bounds, the rounding bounds, or their sum if both errors apply."""
    if model.respondents is None:
        return compute_rounding_bounds(model, values)
    sampled = compute_bootstrap_bounds(model, config)
    if not model.error.any():
        return sampled
    rounded = compute_rounding_bounds(model, values)
    return {
        name: (low + rounded[name][0] - values[name], high + rounded[name][1] - values[name])
        for name, (low, high) in sampled.items()
    }
