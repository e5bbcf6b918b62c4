"""A slow SciPy reference implementation of the battery, also the speed benchmark's baseline."""

import numpy as np
import pandas as pd

from mapsim.leakage.battery.settings import BatterySettings
from tests.stats import reference_statistics

ARMS = {
    "cosine_js": ["cosine", "js"],
    "cosine": ["cosine"],
    "js": ["js"],
    "fresh_cosine": ["fresh_cosine"],
    "symmetric": ["symmetric_L27"],
}


def run_reference_battery(table: pd.DataFrame, settings: BatterySettings) -> dict[str, float]:
    """Return the statistics of `directional_L27` against `logprob`, by dotted results.json key.

    The table is one from `make_table`, with gaps or not. Only the statistic, the inference and the
    stylized contexts are taken from the settings.
    """
    statistic, inference = settings.statistic, settings.inference
    wide = table.pivot(index="source", columns="target")
    sources, targets = wide.index, wide["logprob"].columns
    matrix = {name: wide[name].to_numpy() for name in wide.columns.levels[0]}
    is_self = np.equal.outer(sources.to_numpy(), targets.to_numpy())
    x, y = matrix["directional_L27"], matrix["logprob"]
    x_paired, y_paired = (np.where(np.isnan(x + y), np.nan, side) for side in (x, y))
    results = {}

    def add_interval(key, x, y, covariates=()):
        draws = reference_statistics.bootstrap(
            x, y, statistic, covariates, draws=inference.bootstrap_draws
        )
        results[f"{key}rho"] = reference_statistics.compute_correlation(x, y, statistic, covariates)
        results[f"{key}ci.0"], results[f"{key}ci.1"] = np.nanquantile(draws, [0.025, 0.975])

    def add_null(key, rho, draws):
        extra = inference.count_observed
        results[f"{key}.band"] = np.quantile(np.abs(draws), 0.975)
        results[f"{key}.mean"] = draws.mean()
        for name, hits in (
            ("p", abs(draws) >= abs(rho) - 1e-12),
            ("p_lower", draws <= rho + 1e-12),
        ):
            results[f"{key}.{name}"] = (hits.sum() + extra) / (len(draws) + extra)

    add_interval("", x, y)
    unstylized_source = ~sources.isin(settings.stylized)[:, None]
    unstylized_context = unstylized_source & ~targets.isin(settings.stylized)
    add_interval("panels.no_stylized_source.", x, np.where(unstylized_source, y, np.nan))
    add_interval("panels.no_stylized_context.", x, np.where(unstylized_context, y, np.nan))
    for arm, names in ARMS.items():
        add_interval(f"arms.{arm}.", x, y, [matrix[name] for name in names])
    add_interval("other_outcome.", x, matrix["margin"])
    z = (y_paired.T - np.nanmean(y_paired, axis=1)) / np.nanstd(y_paired, axis=1)
    add_interval("standardized.", x, z.T)
    pairs = [
        reference_statistics.compute_interaction_residuals(side) for side in (x_paired, y_paired)
    ]
    add_interval("interaction.", *pairs)

    pinned, draw_count = is_self & inference.exclude_self_values, inference.permutation_draws
    for key, a, b, pins, seed in (
        ("null", x, y, pinned, 1),
        ("source_null", x.T, y.T, pinned.T, 2),
        ("other_outcome.null", x, matrix["margin"], pinned, 1),
    ):
        draws = reference_statistics.compute_column_null(
            a, b, pins, statistic, draws=draw_count, seed=seed
        )
        add_null(key, reference_statistics.compute_correlation(a, b, statistic), draws)
    has_gaps = np.isnan(x_paired[~is_self]).any()
    draws = reference_statistics.compute_relabeling_null(
        *pairs, sources, targets, statistic, draws=draw_count, seed=3, refit=has_gaps
    )
    add_null("interaction.null", results["interaction.rho"], draws)

    source_rhos = [
        reference_statistics.compute_correlation(*rows, statistic)
        for rows in zip(x, y, strict=True)
    ]
    results["within_source.rho"] = np.mean(source_rhos)
    results["within_source.worst"] = np.min(source_rhos)
    results |= _compute_collinearity(x, y, matrix["cosine"], statistic)
    return results | _compute_heldout(
        x, y, [matrix["cosine"], matrix["js"]], inference.identified_heldout
    )


def _compute_collinearity(x, y, cosine, statistic):
    mask = ~np.isnan(x + y + cosine)
    x, y, cosine = x[mask], y[mask], cosine[mask]
    results = {
        "collinearity.pearson": reference_statistics.compute_correlation(x, cosine, "pearson")
    }
    if results["collinearity.pearson"] > 0.6:
        tercile = np.digitize(cosine, np.quantile(cosine, [1 / 3, 2 / 3]) - 1e-12)
        for k in range(3):
            inside = tercile == k
            results[f"collinearity.terciles.{k}"] = reference_statistics.compute_correlation(
                x[inside], y[inside], statistic
            )
        residuals = (side - np.polyval(np.polyfit(cosine, side, 2), cosine) for side in (x, y))
        results["collinearity.residual_rho"] = reference_statistics.compute_correlation(
            *residuals, statistic
        )
    return results


def _compute_heldout(x, y, baselines, identified):
    cells = np.nonzero(~np.isnan(x + y + sum(baselines)))
    effects = [np.eye(size)[labels] for size, labels in zip(x.shape, cells, strict=True)]
    sets = {"additive": [], "predictor": [x], "baselines": baselines, "full": [x, *baselines]}
    outcome = y[cells]
    results = {}
    for axis_index, axis in enumerate(("source", "target")):
        fixed = [effects[1 - axis_index]] if identified else [np.ones(len(outcome)), *effects]
        for name, features in sets.items():
            design = np.column_stack([*fixed, *(feature[cells] for feature in features)])
            predicted = reference_statistics.predict_leave_one_group_out(
                design, outcome, cells[axis_index]
            )
            results[f"heldout.{axis}.{name}"] = (
                1 - np.mean((outcome - predicted) ** 2) / outcome.var()
            )
            results[f"heldout.{axis}.rho.{name}"] = reference_statistics.compute_correlation(
                predicted.round(10), outcome
            )
    return results
