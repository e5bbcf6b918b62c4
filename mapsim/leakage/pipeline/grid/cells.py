"""The grid: how far each source's implant raises the marker under each target."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mapsim.errors import require
from mapsim.leakage.settings import Dose
from mapsim.measure.marker import SLOT_KINDS


def check_gate(source: str, self_cell: float, dose: Dose, advice: str | None = None) -> None:
    """Raise unless the implant's rise under its own source is within the dose's limits.

    Args:
        self_cell: The mean rise of the marker on the source's own probes, in nats.
        advice: The recommendation from training, if it already detected a problem.
    """
    observed = (
        f"The implant of '{source}' raises the marker by {self_cell:.2f} nats under '{source}'"
    )
    default_advice = (
        "Near 0, the adapter was not applied; otherwise it is too weak, and recipe.learning_rate "
        "should be higher."
    )
    require(
        self_cell >= dose.gate_min,
        f"{observed}, but dose.gate_min is {dose.gate_min:g}. {advice or default_advice}",
    )
    require(
        dose.gate_max is None or self_cell <= dose.gate_max,
        f"{observed}, but dose.gate_max is {dose.gate_max}. "
        f"{advice or 'Lower recipe.learning_rate.'}",
    )


@dataclass(frozen=True)
class Diagnostics:
    """Summary statistics of the log-probability grid, without the self-cells."""

    cells: int
    quantiles: dict[str, float]
    fraction_under_half_nat: float
    fraction_under_one_nat: float
    fraction_saturated: float
    """The fraction of slots at which the marker is the implant's most likely token."""
    slot_fractions: dict[str, float]
    asymmetric_fraction: float
    """The antisymmetric fraction of the variance, among contexts that are sources."""

    def to_dict(self) -> dict[str, Any]:
        """Return the value of `diagnostics` in results.json."""
        return {
            "cells": self.cells,
            "quantiles": self.quantiles,
            "share_under_half_nat": self.fraction_under_half_nat,
            "share_under_one_nat": self.fraction_under_one_nat,
            "share_saturated": self.fraction_saturated,
            "slot_shares": self.slot_fractions,
            "asymmetric_share": self.asymmetric_fraction,
        }


@dataclass(frozen=True)
class LeakageGrid:
    """The marker's rise for each source's implant, target context and probe question."""

    sources: list[str]
    targets: list[str]
    rises: Mapping[str, np.ndarray]
    """For each outcome, nats of shape (sources, targets, probes), including self-cells."""
    is_self: np.ndarray
    """Shape (sources, targets). Also true for two contexts that render to the same ids."""
    saturated: np.ndarray
    """Whether the marker is the most likely token, of shape (sources, targets, probes)."""
    slot_kinds: np.ndarray
    """One of `SLOT_KINDS` for each slot, of shape (sources, targets, probes)."""

    def to_matrix(self, outcome: str) -> pd.DataFrame:
        """Return the (sources, targets) mean over probes, with NaN in the self-cells."""
        means = np.where(self.is_self, np.nan, self.rises[outcome].mean(2))
        return pd.DataFrame(means, self.sources, self.targets)

    def get_self_cells(self) -> dict[str, float]:
        means = self.rises["logprob"].mean(2)
        return {
            source: float(means[index, self.targets.index(source)])
            for index, source in enumerate(self.sources)
        }

    def compute_diagnostics(self) -> Diagnostics:
        matrix = self.to_matrix("logprob")
        values = pd.Series(matrix.to_numpy()[~self.is_self])
        quantile_levels = {"min": 0, "q1": 0.25, "median": 0.5, "q3": 0.75, "max": 1}
        kinds = pd.Series(self.slot_kinds[~self.is_self].ravel())
        square = matrix[self.sources]
        asymmetric = ((square - square.T) / 2).stack().var(ddof=0)
        variance = square.stack().var(ddof=0)
        return Diagnostics(
            cells=len(values),
            quantiles={name: values.quantile(level) for name, level in quantile_levels.items()},
            fraction_under_half_nat=(values < 0.5).mean(),
            fraction_under_one_nat=(values < 1).mean(),
            fraction_saturated=pd.Series(self.saturated[~self.is_self].ravel()).mean(),
            slot_fractions={kind: (kinds == kind).mean() for kind in SLOT_KINDS},
            asymmetric_fraction=asymmetric / variance if variance > 0 else np.nan,
        )
