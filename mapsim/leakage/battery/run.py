"""Run every test of the battery on a table of cells."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

from mapsim.errors import MapsimError
from mapsim.leakage.battery.band_rule import apply_band_rule, uses_band_rule
from mapsim.leakage.battery.cells import build_cell_frame, build_panel_masks
from mapsim.leakage.battery.collinearity import analyze_collinearity
from mapsim.leakage.battery.columns import ResolvedColumns
from mapsim.leakage.battery.fairness import fair_verdict, power
from mapsim.leakage.battery.fingerprint import hash_cells, hash_protocol
from mapsim.leakage.battery.grid import align_table
from mapsim.leakage.battery.heldout import evaluate_held_out
from mapsim.leakage.battery.inference import ROUNDING, CorrelationEstimator
from mapsim.leakage.battery.pairs import (
    analyze_interaction,
    analyze_within_source,
    estimate_standardized,
)
from mapsim.leakage.battery.ranking import rank_predictors
from mapsim.leakage.battery.results import BatteryResult, Ceiling, Comparison, Variant, Verdict
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.battery.verdict import Evidence, high_dose_verdict, low_dose_verdict
from mapsim.stats.reliability import compute_noise_ceiling


def run_battery(
    table: pd.DataFrame,
    settings: BatterySettings | None = None,
    *,
    predictor_reliability: float | None = None,
    grid_reliability: float | None = None,
    map_skill: float | None = None,
) -> BatteryResult:
    """Test one predictor against a leakage grid. The same input always gives the same result.

    Args:
        table: One row per cell, with `source`, `target` and numeric columns. `NAME_L27` is NAME
            at layer 27. A missing cell is NaN or has no row. Self-cells are never analyzed.
        settings: The columns, statistic and verdict rule; by default `BatterySettings()`.
        predictor_reliability: The predictor's split-half reliability.
        grid_reliability: The outcome's, from `split_half_reliability`. The ceiling needs both.
        map_skill: For a map predictor, the maps' held-out R² on their own contexts.

    Raises:
        MapsimError: If the table is malformed, or lacks something that the settings name.
    """
    settings = settings or BatterySettings()
    # `Inference` is mutable. Copying it validates it again, and isolates the result from later
    # edits.
    settings = replace(settings, inference=replace(settings.inference))
    ceiling = _compute_ceiling(predictor_reliability, grid_reliability)
    grid, columns = align_table(table, settings)
    estimator = CorrelationEstimator(grid, settings.statistic, settings.inference)
    matrices, sign = grid.matrices, columns.sign
    x, y = matrices[columns.predictor], matrices[columns.outcome]

    # Cached, because `settings.covariates` usually equals one of the arms.
    estimate_partial = cache(lambda covariates: estimator.estimate_partial(x, y, covariates))

    raw, null = estimator.estimate(x, y), estimator.compute_target_null(x, y, sign)
    partial = None if columns.covariates is None else estimate_partial(columns.covariates)
    partial_ci = partial.ci if partial else None
    evidence = Evidence(raw.n, len(grid.targets), raw.rho, raw.ci, null.band, partial_ci, sign)
    verdict = _compute_verdict(evidence, settings)
    paired_x, paired_y = estimator.mask_unshared_cells(x, y)
    test_power = power(paired_x, paired_y, null, sign, ceiling.value if ceiling else 1)
    if settings.inference.fair_trial:
        verdict = fair_verdict(verdict, evidence, test_power, map_skill)
    panels = build_panel_masks(grid, settings.stylized) if settings.stylized else {}
    baselines = (
        None if columns.baselines is None else [matrices[column] for column in columns.baselines]
    )
    cosine, other_outcome = columns.cosine, columns.other_outcome
    return BatteryResult(
        settings=settings,
        predictor=columns.predictor,
        outcome=columns.outcome,
        layer=columns.layer,
        sign=sign,
        grid=grid,
        cells=build_cell_frame(estimator, columns, settings.stylized),
        raw=raw,
        panels={
            name: estimator.estimate(x, np.where(mask, y, np.nan)) for name, mask in panels.items()
        },
        null=null,
        source_null=estimator.compute_source_null(x, y, sign),
        partial=partial,
        arms={arm: estimate_partial(covariates) for arm, covariates in columns.arms.items()},
        collinearity=analyze_collinearity(estimator, x, y, matrices[cosine], sign)
        if cosine
        else None,
        ceiling=ceiling,
        heldout={
            axis: evaluate_held_out(estimator, axis, x, y, baselines)
            for axis in ("target", "source")
        },
        within_source=analyze_within_source(estimator, x, y, sign),
        interaction=analyze_interaction(estimator, x, y, sign),
        other_outcome=_analyze_variant(estimator, other_outcome, x, matrices[other_outcome], sign)
        if other_outcome
        else None,
        standardized=estimate_standardized(estimator, x, y),
        compare={
            name: _analyze_comparison(estimator, column, columns)
            for name, column in columns.compare.items()
        },
        ranking=rank_predictors(estimator, columns, settings.predictor),
        layer_curve={
            layer: _analyze_variant(estimator, column, matrices[column], y, sign)
            for layer, column in columns.layers.items()
        },
        verdict=verdict,
        uninformative=ceiling is not None and null.band >= ceiling.value - ROUNDING,
        power=test_power,
        map_skill=map_skill,
        unavailable=_list_unavailable(columns, settings, ceiling),
        protocol_hash=hash_protocol(settings),
        cells_hash=hash_cells(grid),
    )


def _analyze_variant(
    estimator: CorrelationEstimator, column: str, x: np.ndarray, y: np.ndarray, sign: int
) -> Variant:
    estimate = estimator.estimate(x, y)
    return Variant(**vars(estimate), column=column, null=estimator.compute_target_null(x, y, sign))


def _analyze_comparison(
    estimator: CorrelationEstimator, column: str, columns: ResolvedColumns
) -> Comparison:
    x, y = estimator.grid.matrices[column], estimator.grid.matrices[columns.outcome]
    sign = columns.get_sign(column)
    return Comparison(
        **vars(_analyze_variant(estimator, column, x, y, sign)),
        sign=sign,
        partial=None
        if columns.covariates is None
        else estimator.estimate_partial(x, y, columns.covariates),
        within_source=analyze_within_source(estimator, x, y, sign),
        interaction=analyze_interaction(estimator, x, y, sign),
    )


def _compute_ceiling(
    predictor_reliability: float | None, grid_reliability: float | None
) -> Ceiling | None:
    for name, value in (
        ("predictor_reliability", predictor_reliability),
        ("grid_reliability", grid_reliability),
    ):
        if value is not None and value > 1 + ROUNDING:
            raise MapsimError(f"{name} is a correlation and must be at most 1, not {value}.")
    if (
        predictor_reliability is None
        or grid_reliability is None
        or np.isnan([predictor_reliability, grid_reliability]).any()
    ):
        return None
    return Ceiling(
        compute_noise_ceiling(predictor_reliability, grid_reliability),
        float(predictor_reliability),
        float(grid_reliability),
    )


def _compute_verdict(evidence: Evidence, settings: BatterySettings) -> Verdict:
    if settings.dose == "lowdose":
        return low_dose_verdict(evidence, reference=settings.reference)
    verdict = high_dose_verdict(evidence, needs_band=settings.inference.confirm_needs_band)
    return apply_band_rule(verdict, evidence) if uses_band_rule(settings) else verdict


def _list_unavailable(
    columns: ResolvedColumns, settings: BatterySettings, ceiling: Ceiling | None
) -> dict[str, str]:
    reasons = dict(columns.unavailable)
    if not settings.stylized:
        reasons["panels"] = "No context is named as stylized."
    if ceiling is None:
        reasons["ceiling"] = "It needs the reliability of both the predictor and the grid."
    return reasons
