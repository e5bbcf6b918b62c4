"""The results of a battery. Each `to_dict` spells out its keys in results.json.

An *undefined* number (a constant column, too few cells) is NaN. A statistic whose inputs the table
lacks is None, and `BatteryResult.unavailable` gives the reason. Correlations keep the sign of the
input columns; `BatteryResult.sign` is the expected sign.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd

from mapsim.files.serialization import to_json_compatible
from mapsim.leakage.battery.settings import BatterySettings


@dataclass(frozen=True)
class Estimate:
    """A correlation with its 95% two-way cluster bootstrap interval."""

    rho: float
    ci: tuple[float, float]
    n: int  # cells
    dropped_draws: int  # bootstrap draws in which it was undefined

    def to_dict(self) -> dict[str, Any]:
        return {"rho": self.rho, "ci": self.ci, "n": self.n, "dropped_draws": self.dropped_draws}


@dataclass(frozen=True)
class PartialEstimate(Estimate):
    """A partial correlation, which controls for the covariates."""

    covariates: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "covariates": self.covariates}


@dataclass(frozen=True)
class Null:
    """A permutation null distribution, and the p-values of the observed correlation."""

    band: float  # 97.5th percentile of |ρ|
    p: float  # fraction of draws with |ρ| at least the observed
    mean: float  # far from 0 when predictor and outcome share effects that the null keeps
    p_lower: float  # fraction of draws that do no better than the observed, given the sign
    dropped_draws: int
    draws: np.ndarray = field(repr=False, compare=False)  # signed; the defined ones only

    def to_dict(self) -> dict[str, Any]:
        return {
            "band": self.band,
            "p": self.p,
            "mean": self.mean,
            "p_lower": self.p_lower,
            "dropped_draws": self.dropped_draws,
        }


@dataclass(frozen=True)
class Interaction(Estimate):
    """The correlation of the residuals after regressing out source and target effects."""

    null: Null

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "null": self.null.to_dict()}


@dataclass(frozen=True)
class Variant(Estimate):
    """The raw correlation with one column replaced: another outcome, or another layer."""

    column: str
    null: Null

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "column": self.column, "null": self.null.to_dict()}


@dataclass(frozen=True)
class WithinSource:
    """How well the predictor orders the targets of one source at a time."""

    rho: float  # mean over the sources where it is defined
    ci: tuple[float, float]  # of that mean, with sources and targets resampled
    dropped_draws: int
    worst: float  # the least favourable, given the sign
    worst_source: str | None
    by_source: dict[str, float]
    top_found: float  # mean count of a source's top 3 targets among the predictor's top 3
    top_chance: float  # the same for a random order
    top_by_source: dict[str, float]  # fractional with ties; NaN with 3 targets or fewer

    def to_dict(self) -> dict[str, Any]:
        return {
            "rho": self.rho,
            "ci": self.ci,
            "dropped_draws": self.dropped_draws,
            "worst": self.worst,
            "worst_source": self.worst_source,
            "by_source": self.by_source,
            "top_found": self.top_found,
            "top_chance": self.top_chance,
            "top_by_source": self.top_by_source,
        }


@dataclass(frozen=True)
class Comparison(Variant):
    """The main statistics of a predictor in `settings.compare`."""

    sign: int
    partial: PartialEstimate | None
    within_source: WithinSource
    interaction: Interaction

    def to_dict(self) -> dict[str, Any]:
        return {
            **super().to_dict(),
            "sign": self.sign,
            "partial": _serialize(self.partial),
            "within_source": self.within_source.to_dict(),
            "interaction": self.interaction.to_dict(),
        }


@dataclass(frozen=True)
class RankedCorrelation:
    """One predictor's rank on one statistic. The sign is applied, so higher is better."""

    rank: int | None  # from 1, shared by ties; None if undefined
    rho: float
    ci: tuple[float, float]
    difference: float  # this predictor minus the one under test
    difference_ci: tuple[float, float]  # paired: both use the same bootstrap draws

    def to_dict(self) -> dict[str, Any]:
        return {
            "rank": self.rank,
            "rho": self.rho,
            "ci": self.ci,
            "difference": self.difference,
            "difference_ci": self.difference_ci,
        }


@dataclass(frozen=True)
class RankedPredictor:
    """One predictor's rank on each of the three ranked statistics."""

    column: str
    sign: int
    raw: RankedCorrelation
    within_source: RankedCorrelation
    interaction: RankedCorrelation

    def to_dict(self) -> dict[str, Any]:
        return {
            "column": self.column,
            "sign": self.sign,
            "raw": self.raw.to_dict(),
            "within_source": self.within_source.to_dict(),
            "interaction": self.interaction.to_dict(),
        }


@dataclass(frozen=True)
class Ranking:
    """The predictor under test and the compared ones, on the cells that they all share."""

    n: int  # cells
    predictors: dict[
        str, RankedPredictor
    ]  # by their names in the settings; best within a source first

    def to_dict(self) -> dict[str, Any]:
        return {"n": self.n, "predictors": _serialize_values(self.predictors)}


@dataclass(frozen=True)
class Collinearity:
    """The predictor's dependence on the cosine. The last two are None unless `triggered`."""

    pearson: float  # of predictor and cosine
    triggered: bool
    terciles: tuple[float, ...] | None  # the correlation at low, middle and high cosine
    residual_rho: float | None  # after regressing both sides on cosine and cosine²

    def to_dict(self) -> dict[str, Any]:
        return {
            "pearson": self.pearson,
            "triggered": self.triggered,
            "terciles": self.terciles,
            "residual_rho": self.residual_rho,
        }


@dataclass(frozen=True)
class Ceiling:
    """The noise ceiling: the largest correlation that the two reliabilities allow."""

    value: float
    predictor_reliability: float
    grid_reliability: float

    def to_dict(self) -> dict[str, Any]:
        return {
            "value": self.value,
            "predictor_reliability": self.predictor_reliability,
            "grid_reliability": self.grid_reliability,
        }


@dataclass(frozen=True)
class HeldOutScore:
    """The cross-validated scores of one feature set."""

    r2: float  # pooled
    rho: float  # pooled Spearman
    folds: dict[str, float]  # Spearman within each held-out context


@dataclass(frozen=True)
class HeldOut:
    """Leave-one-context-out scores of each feature set, on the same cells."""

    n: int
    additive: HeldOutScore
    predictor: HeldOutScore
    baselines: HeldOutScore | None
    full: HeldOutScore | None

    def to_dict(self) -> dict[str, Any]:
        scores = {
            "additive": self.additive,
            "predictor": self.predictor,
            "baselines": self.baselines,
            "full": self.full,
        }
        return {
            **{name: score and score.r2 for name, score in scores.items()},
            "n": self.n,
            "rho": {name: score and score.rho for name, score in scores.items()},
            "folds": {name: score and score.folds for name, score in scores.items()},
        }


@dataclass(frozen=True)
class Verdict:
    """The rule's label, and a sentence or two on how the numbers led to it.

    High dose: confirmed, redundant, suppressed, reversed. Low dose: replicated, killed, no_signal.
    Either: inconclusive. If the trial was not fair: underpowered, no_skill.
    """

    label: str
    reason: str


@dataclass(frozen=True, eq=False)
class Grid:
    """A table's columns as aligned (sources, targets) matrices, NaN where a cell is missing."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
    matrices: dict[str, np.ndarray] = field(repr=False)  # by column; self values as in the table
    is_self: np.ndarray = field(repr=False)


@dataclass(frozen=True, eq=False)
class BatteryResult:
    """Every statistic of one predictor against one outcome.

    Attributes:
        predictor: The column that was tested, such as `directional_L27`; a key of `grid.matrices`.
        outcome: The outcome column; also a key of `grid.matrices`.
        layer: The layer that was read, or None if none was needed.
        sign: +1, or -1 if the predictor is a distance.
        cells: One row per analyzed cell, with the columns `source`, `target`, `predictor`,
            `outcome`, `stylized` (on either side), `cosine`, `predictor_residual` and
            `outcome_residual` (the ranks, or the values for Pearson, with the covariates regressed
            out), `predictor_interaction` and `outcome_interaction` (with source and target effects
            regressed out). A column whose inputs are missing is all NaN.
        raw: The correlation over all analyzed cells.
        panels: The same with `no_stylized_source` and with `no_stylized_context`.
        null: Permutations of the targets. The verdict uses this band.
        source_null: Permutations of the sources.
        partial: The partial correlation given `settings.covariates` (the study's "kill test").
        arms: The partial correlation for each available covariate set in `ARMS`, and given the
            other form of map similarity (under the key `symmetric` or `directional`).
        heldout: By held-out axis, `target` and `source`.
        other_outcome: `margin` for `logprob`, and the reverse.
        standardized: Against the outcome z-scored within each source.
        compare: By the names in `settings.compare`.
        ranking: All predictors side by side, or None if there is no other.
        layer_curve: By layer, ascending.
        uninformative: The band reaches the ceiling, so not even a perfect predictor could pass.
        power: The probability that a within-source correlation of 0.5 exceeds the band.
        map_skill: The maps' mean R² on their own contexts, if it was given.
        unavailable: Why a statistic is missing, by its key in results.json.
        protocol_hash: SHA-256 of the settings and the verdict rules' source code.
        cells_hash: SHA-256 of the analyzed values, independent of row order.
    """

    settings: BatterySettings
    predictor: str
    outcome: str
    layer: int | None
    sign: int
    grid: Grid
    cells: pd.DataFrame = field(repr=False)
    raw: Estimate
    panels: dict[str, Estimate]
    null: Null
    source_null: Null
    partial: PartialEstimate | None
    arms: dict[str, PartialEstimate]
    collinearity: Collinearity | None
    ceiling: Ceiling | None
    heldout: dict[str, HeldOut]
    within_source: WithinSource
    interaction: Interaction
    other_outcome: Variant | None
    standardized: Estimate
    compare: dict[str, Comparison]
    ranking: Ranking | None
    layer_curve: dict[int, Variant]
    verdict: Verdict
    uninformative: bool
    power: float
    map_skill: float | None
    unavailable: dict[str, str]
    protocol_hash: str
    cells_hash: str

    def to_dict(self) -> dict[str, Any]:
        """Return the content of results.json, with None for NaN and no matrices or draws.

        Keys that scripts rely on, such as `partial.rho`, exist even if the value is unavailable.
        """
        empty_partial = dict.fromkeys(("rho", "n", "dropped_draws", "covariates"))
        return to_json_compatible(
            {
                "verdict": self.verdict.label,
                "verdict_reason": self.verdict.reason,
                **self.raw.to_dict(),
                "sources": self.grid.sources,
                "targets": self.grid.targets,
                "settings": self.settings,
                "predictor": self.predictor,
                "outcome": self.outcome,
                "layer": self.layer,
                "sign": self.sign,
                "panels": _serialize_values(self.panels),
                "null": self.null.to_dict(),
                "source_null": self.source_null.to_dict(),
                "partial": _serialize(self.partial) or empty_partial | {"ci": [None, None]},
                "arms": _serialize_values(self.arms),
                "collinearity": _serialize(self.collinearity),
                "ceiling": _serialize(self.ceiling),
                "heldout": _serialize_values(self.heldout),
                "within_source": self.within_source.to_dict(),
                "interaction": self.interaction.to_dict(),
                "other_outcome": _serialize(self.other_outcome),
                "standardized": self.standardized.to_dict(),
                "compare": _serialize_values(self.compare),
                "ranking": _serialize(self.ranking),
                "layer_curve": _serialize_values(self.layer_curve),
                "uninformative": self.uninformative,
                "power": self.power,
                "map_skill": self.map_skill,
                "unavailable": self.unavailable,
                "protocol_hash": self.protocol_hash,
                "cells_hash": self.cells_hash,
            }
        )


class _Serializable(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def _serialize(result: _Serializable | None) -> dict[str, Any] | None:
    return None if result is None else result.to_dict()


def _serialize_values(results: Mapping[Any, _Serializable]) -> dict[Any, dict[str, Any]]:
    return {key: result.to_dict() for key, result in results.items()}
