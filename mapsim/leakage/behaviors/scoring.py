"""Test how well the similarity between corpora ranks the measured transfer."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from mapsim.leakage.battery.inference import compute_nanmean, compute_p_value
from mapsim.leakage.battery.results import Verdict
from mapsim.leakage.battery.settings import Inference
from mapsim.stats.bootstrap import compute_percentile_ci
from mapsim.stats.correlation import correlate
from mapsim.stats.regression import standardize_rows

from . import ROLES, CorpusKey
from .families import STATISTIC, Family, bootstrap_mean_tau, compute_null_mean_tau
from .outcomes import Outcomes
from .verdict import judge_transfer


@dataclass(frozen=True)
class FamilyScore:
    tau: float
    """NaN with under 3 cells or a constant variable, which excludes the family from the mean."""
    n: int
    """The number of scored cells."""

    def to_dict(self) -> dict[str, float]:
        """Return the fields under their names in results.json and families.csv."""
        return {"tau": self.tau, "n": self.n}


@dataclass(frozen=True, eq=False)
class Transfer:
    """How well similarity ranks the outcomes. Every τ is SciPy's weighted τ."""

    verdict: Verdict
    n: int
    """The number of scored cells."""
    n_measured: int
    """The number of cells that have an outcome."""
    tau: float
    """The mean over families."""
    ci: tuple[float, float]
    """The 95% bootstrap interval of `tau`."""
    p: float
    """The one-sided permutation p-value of `tau`."""
    pooled_tau: float
    """τ over all scored cells together."""
    families: dict[str, FamilyScore]
    cells: pd.DataFrame = field(repr=False)
    """A row per `behavior` and `evaluation`, with `family`, `similarity`, `change`, and `z`: the
    change as a z-score within its evaluation, NaN unless the cell was scored."""

    def to_dict(self) -> dict[str, Any]:
        """Return the summary statistics under their keys in results.json."""
        return {
            "verdict": self.verdict.label,
            "n": self.n,
            "n_measured": self.n_measured,
            "tau": self.tau,
            "ci": self.ci,
            "p": self.p,
            "pooled_tau": self.pooled_tau,
            "families": {name: score.to_dict() for name, score in self.families.items()},
            "verdict_reason": self.verdict.reason,
        }


def score_transfer(
    similarity: pd.DataFrame,
    outcomes: Outcomes,
    infeasible: Collection[CorpusKey] = (),
    inference: Inference | None = None,
) -> Transfer:
    """Test whether a similarity matrix ranks the measured transfer.

    Args:
        similarity: A DataFrame with behaviors as its index and evaluations as its columns.
        outcomes: The measured changes, and each behavior's family.
        infeasible: The (role, name) of the corpora whose cells are excluded.
        inference: Only its draw counts and `count_observed` are used.
    """
    inference = inference or Inference()
    similarity = similarity.sort_index().sort_index(axis=1)
    change = outcomes.change.reindex_like(similarity).to_numpy(float)
    family_names = np.array([outcomes.families.get(name) for name in similarity.index])
    similarity_matrix = similarity.to_numpy(float)
    is_excluded = np.logical_or.outer(
        *(
            [(role, name) in infeasible for name in axis]
            for role, axis in zip(ROLES, similarity.axes, strict=True)
        )
    )
    z_scores = standardize_rows(
        np.where(is_excluded | np.isnan(similarity_matrix), np.nan, change).T
    ).T
    cells = pd.MultiIndex.from_product(similarity.axes, names=ROLES).to_frame(index=False)
    cells["family"] = np.repeat(family_names, similarity_matrix.shape[1])
    cells = cells.assign(
        similarity=similarity_matrix.ravel(), change=change.ravel(), z=z_scores.ravel()
    )

    # The permutation test exchanges only behaviors that have scored cells.
    is_scored = ~np.isnan(z_scores).all(axis=1)
    similarity_matrix = similarity_matrix[is_scored]
    z_scores = z_scores[is_scored]
    family_names = family_names[is_scored]
    families = {
        name: _make_family(z_scores, family_names == name) for name in sorted(set(family_names))
    }
    scores = {
        name: FamilyScore(family.compute_tau(similarity_matrix), len(family.row_indices))
        for name, family in families.items()
    }
    scored_families = [families[name] for name, score in scores.items() if not np.isnan(score.tau)]

    tau, ci, p = compute_nanmean([score.tau for score in scores.values()]), (np.nan, np.nan), np.nan
    # The interval needs between-family variance, so at least two families.
    if len(scored_families) > 1:
        ci = compute_percentile_ci(
            bootstrap_mean_tau(similarity_matrix, scored_families, inference.bootstrap_draws)
        )
        null_taus = compute_null_mean_tau(
            similarity_matrix, scored_families, inference.permutation_draws
        )
        p = compute_p_value(null_taus[~np.isnan(null_taus)], tau, inference)
    return Transfer(
        verdict=judge_transfer(
            sum(len(family.row_indices) for family in scored_families),
            len(scored_families),
            tau,
            ci[0],
            p,
        ),
        n=int(cells["z"].count()),
        n_measured=int(cells["change"].count()),
        tau=tau,
        ci=ci,
        p=p,
        pooled_tau=correlate(similarity_matrix.ravel(), z_scores.ravel(), STATISTIC),
        families=scores,
        cells=cells,
    )


def _make_family(z_scores: np.ndarray, is_member: np.ndarray) -> Family:
    rows, columns = np.nonzero(~np.isnan(z_scores) & is_member[:, None])
    return Family(rows, columns, z_scores[rows, columns])
