"""The family-wise chance band of a sweep.

A sweep runs many tests on one grid, so its best job exceeds its own band far more often than 2.5%
of the time. Each draw therefore applies one permutation of the targets to every job and takes the
largest |ρ| (Westfall and Young's max-T). Highly correlated jobs barely widen the band.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mapsim.files.serialization import to_json_compatible
from mapsim.leakage.battery.grid import align_table
from mapsim.leakage.battery.inference import CorrelationEstimator, compute_band, compute_p_value
from mapsim.leakage.battery.settings import BatterySettings, Inference


@dataclass(frozen=True)
class Family:
    """Jobs that share their permutations, and the null of their largest |ρ|."""

    jobs: tuple[int, ...]  # indices into the argument of `family_wise`
    band: float  # 97.5th percentile of the largest |ρ|
    draws: np.ndarray = field(repr=False, compare=False)


@dataclass(frozen=True)
class FamilyWise:
    """A sweep's families, and each job's result within its family, in job order.

    Attributes:
        families: Usually one. Jobs cannot share permutations if they differ in their targets, in
            the null or in the number of draws; nor do different statistics share a scale.
        rho: Each job's raw correlation.
        band: The band of each job's family.
        p: The fraction of draws in which the family's largest |ρ| is at least the job's.
            NaN if the job's correlation is undefined.
        note: A caveat on what the bands do not cover. None with a single family.
    """

    families: tuple[Family, ...]
    rho: tuple[float, ...]
    band: tuple[float, ...]
    p: tuple[float, ...]
    note: str | None

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-compatible values under the stored keys, without the draws."""
        families = [{"jobs": family.jobs, "band": family.band} for family in self.families]
        return to_json_compatible(
            {
                "families": families,
                "rho": self.rho,
                "band": self.band,
                "p": self.p,
                "note": self.note,
            }
        )


def family_wise(jobs: Sequence[tuple[pd.DataFrame, BatterySettings]]) -> FamilyWise:
    """Compute the family-wise band and p-values of jobs, each a (table, settings) pair.

    Jobs of one family may differ in predictor, layer, outcome, dose, sources and missing cells.
    """
    rhos: list[float] = []
    members: dict[tuple, list[int]] = defaultdict(list)
    max_abs_draws: dict[tuple, np.ndarray] = {}
    for index, (table, settings) in enumerate(jobs):
        grid, columns = align_table(table, settings)
        estimator = CorrelationEstimator(grid, settings.statistic, settings.inference)
        x, y = grid.matrices[columns.predictor], grid.matrices[columns.outcome]
        key = (grid.targets, settings.statistic, *_get_null_settings(settings.inference))
        rhos.append(estimator.correlate(x, y))
        members[key].append(index)
        max_abs_draws[key] = np.fmax(
            max_abs_draws.get(key, np.nan), np.abs(estimator.permute_targets(x, y))
        )

    defined = {key: draws[~np.isnan(draws)] for key, draws in max_abs_draws.items()}
    families = [
        Family(tuple(members[key]), compute_band(draws), draws) for key, draws in defined.items()
    ]
    family_by_job = {index: family for family in families for index in family.jobs}
    return FamilyWise(
        families=tuple(families),
        rho=tuple(rhos),
        band=tuple(family_by_job[index].band for index in range(len(jobs))),
        p=tuple(
            compute_p_value(family_by_job[index].draws, abs(rhos[index]), settings.inference)
            for index, (_, settings) in enumerate(jobs)
        ),
        note=_format_note(len(families)),
    )


def _get_null_settings(inference: Inference) -> tuple[bool, int]:
    return inference.exclude_self_values, inference.permutation_draws


def _format_note(family_count: int) -> str | None:
    if family_count < 2:
        return None
    return (
        f"The jobs differ in their targets, statistic or inference, so they form {family_count} "
        "families. Each band and p corrects only for the tests within its own family."
    )
