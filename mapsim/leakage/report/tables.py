"""A battery's statistics as report tables."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from mapsim.leakage.battery.results import BatteryResult, Estimate, HeldOutScore, Null
from mapsim.leakage.report import formatting
from mapsim.report import prose
from mapsim.report.content import Table

PANEL_LABELS = {
    "no_stylized_source": "No stylized source",
    "no_stylized_context": "No stylized source or target",
}
FEATURE_LABELS = {
    "additive": "Context effects only",
    "predictor": "With the predictor",
    "baselines": "With the baselines",
    "full": "With both",
}
RAW, PARTIAL, SENSITIVITY, LAYERS = "Raw", "Covariates held fixed", "Sensitivity", "Layers"

LabeledEstimate = tuple[str, str, Estimate, Null | None]  # group, name, estimate, null


def iter_estimates(result: BatteryResult) -> Iterator[LabeledEstimate]:
    """Yield every correlation that has an interval, with its display group and name."""
    yield RAW, "All cells", result.raw, result.null
    for key, panel in result.panels.items():
        yield RAW, PANEL_LABELS[key], panel, None
    # Skip an arm that equals `settings.covariates`, or that controls for the predictor itself.
    selected_covariates = set(result.partial.covariates) if result.partial else set()
    arms = [
        arm
        for arm in result.arms.values()
        if set(arm.covariates) != selected_covariates and result.predictor not in arm.covariates
    ]
    for partial in (result.partial, *arms):
        if partial and partial.covariates:
            yield PARTIAL, f"Given {formatting.format_columns(partial.covariates)}", partial, None
    yield SENSITIVITY, "Interaction", result.interaction, result.interaction.null
    yield SENSITIVITY, "Outcome z-scored within each source", result.standardized, None
    if other := result.other_outcome:
        yield SENSITIVITY, f"Against {formatting.format_column(other.column)}", other, other.null
    for comparison in result.compare.values():
        group = f"Instead: {formatting.format_column(comparison.column)}"
        yield group, "All cells", comparison, comparison.null
        if comparison.partial and comparison.partial.covariates:
            yield (
                group,
                f"Given {formatting.format_columns(comparison.partial.covariates)}",
                comparison.partial,
                None,
            )
        yield group, "Interaction", comparison.interaction, comparison.interaction.null
    for layer, variant in result.layer_curve.items():
        yield LAYERS, f"Layer {layer}", variant, variant.null


def make_estimates_table(result: BatteryResult) -> Table:
    rows = [
        (
            group,
            name,
            estimate.rho,
            *estimate.ci,
            *_get_band_and_p(null),
            estimate.n,
            estimate.dropped_draws,
        )
        for group, name, estimate, null in iter_estimates(result)
    ]
    statistic = formatting.STATISTIC_LABELS[result.settings.statistic]
    header = ["Group", "Read", statistic, "Low", "High", "Band", "p", "Cells", "Dropped draws"]
    caption = "Each correlation with its 95% interval, less the draws in which it was undefined."
    return Table("reads", caption, pd.DataFrame(rows, columns=header))


def list_nulls(result: BatteryResult) -> list[tuple[str, float, Null]]:
    """Return the name, the observed correlation and the null of each permutation test."""
    return [
        ("Targets shuffled", result.raw.rho, result.null),
        ("Sources shuffled", result.raw.rho, result.source_null),
        ("Interaction", result.interaction.rho, result.interaction.null),
    ]


def make_nulls_table(result: BatteryResult) -> Table:
    rows = [
        (name, rho, null.mean, null.band, null.p, null.p_lower, null.dropped_draws)
        for name, rho, null in list_nulls(result)
    ]
    header = ["Null", "Observed", "Mean", "Band", "p", "p, lower tail", "Dropped draws"]
    caption = "The permutation nulls. The band is a 2.5% test, so p = 0.04 misses it."
    return Table("nulls", caption, pd.DataFrame(rows, columns=header))


def get_heldout_scores(result: BatteryResult, axis: str) -> dict[str, HeldOutScore]:
    """Return the held-out scores of each available feature set, by its display name."""
    scores = {name: getattr(result.heldout[axis], key) for key, name in FEATURE_LABELS.items()}
    return {name: score for name, score in scores.items() if score}


def make_heldout_table(result: BatteryResult, display_names: Mapping[str, str]) -> Table:
    rows = []
    for axis, heldout in result.heldout.items():
        for features, score in get_heldout_scores(result, axis).items():
            folds = pd.Series(score.folds, dtype=float).rename(display_names).dropna()
            worst = (folds.min(), folds.idxmin()) if len(folds) else (np.nan, None)
            rows.append((f"Each {axis}", features, score.r2, score.rho, *worst, heldout.n))
    header = ["Held out", "Features", "R²", "Spearman ρ", "Worst fold's ρ", "Worst fold", "Cells"]
    caption = "Skill on contexts that the fit did not see, pooled over folds."
    return Table("heldout_skill", caption, pd.DataFrame(rows, columns=header))


def make_sources_table(result: BatteryResult, display_names: Mapping[str, str]) -> Table:
    frame = pd.DataFrame(
        {
            formatting.STATISTIC_LABELS[result.settings.statistic]: result.within_source.by_source,
            "Top 3 targets found": result.within_source.top_by_source,
            **{
                prose.capitalize_first(
                    formatting.format_column(comparison.column)
                ): comparison.within_source.by_source
                for comparison in result.compare.values()
            },
        }
    )
    caption_suffix = ", also for the other predictors" if result.compare else ""
    caption = f"Each source's own correlation{caption_suffix}."
    return Table("within_source", caption, frame.rename(display_names).reset_index(names="Source"))


def _get_band_and_p(null: Null | None) -> tuple[float, float]:
    return (null.band, null.p) if null else (np.nan, np.nan)
