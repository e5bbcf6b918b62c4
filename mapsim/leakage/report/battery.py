"""The report of one battery."""

from collections.abc import Mapping, Sequence

from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.report import formatting, summary, tables
from mapsim.leakage.report.by_context import make_heldout_figure, make_pairs_figure
from mapsim.leakage.report.forest import make_forest_figure
from mapsim.leakage.report.layers import make_layer_figure
from mapsim.leakage.report.matrices import make_heatmaps_figure, make_matrix_tables
from mapsim.leakage.report.nulls import make_null_figure
from mapsim.leakage.report.ranking import build_ranking_blocks
from mapsim.leakage.report.scatters import make_cosine_figure, make_scatter_figure
from mapsim.report import prose
from mapsim.report.content import Block, Report, Section


def build_battery_report(
    result: BatteryResult,
    *,
    labels: Mapping[str, str] = {},
    warnings: Sequence[str] = (),
    extra: Sequence[Section] = (),
) -> Report:
    """Build the report: the verdict, its limitations, and every statistic.

    Args:
        result: The battery's result.
        labels: The display name of each context.
        warnings: Shown under the verdict.
        extra: Sections to append.
    """
    display_names = formatting.get_display_names(
        [*result.grid.sources, *result.grid.targets], labels
    )
    sections: dict[str, Sequence[Block]] = {
        "The grid": [make_heatmaps_figure(result, display_names)],
        "Predictors side by side": build_ranking_blocks(result),
        "What this test could show": summary.format_limitations(result),
        "The evidence": [
            result.verdict.reason,
            make_forest_figure(result),
            make_scatter_figure(result, display_names),
        ],
        "Beyond source effects": [make_pairs_figure(result, display_names)],
        "Against chance": [make_null_figure(result), tables.make_nulls_table(result)],
        "Against the cosine": _build_collinearity_blocks(result),
        "Unseen contexts": _build_heldout_blocks(result, display_names),
        "Layers": [make_layer_figure(result)] if len(result.layer_curve) > 1 else [],
        "Cell by cell": make_matrix_tables(result, display_names),
        "Every read": [
            tables.make_estimates_table(result),
            tables.make_sources_table(result, display_names),
            _format_protocol(result),
        ],
        "Not available": [
            f"{formatting.format_result_key(key)}: {reason}"
            for key, reason in result.unavailable.items()
        ],
    }
    return Report(
        title=f"Does {formatting.format_column(result.predictor)} predict leakage?",
        summary=summary.format_summary(result, display_names),
        sections=[*(Section(title, blocks) for title, blocks in sections.items()), *extra],
        warnings=warnings,
    )


def _build_collinearity_blocks(result: BatteryResult) -> list[Block]:
    collinearity = result.collinearity
    if collinearity is None or result.cells["predictor"].equals(result.cells["cosine"]):
        return []
    blocks: list[Block] = [make_cosine_figure(result, collinearity.pearson)]
    if collinearity.terciles is not None and collinearity.residual_rho is not None:
        terciles = prose.format_list([prose.format_number(rho) for rho in collinearity.terciles])
        blocks.insert(
            0,
            "The predictor follows the activation cosine closely. Among cells of low, middle and "
            f"high cosine, its correlation with the outcome is {terciles}. After regressing both "
            "on the cosine and its square, it is "
            f"{prose.format_number(collinearity.residual_rho)}.",
        )
    return blocks


def _build_heldout_blocks(result: BatteryResult, display_names: Mapping[str, str]) -> list[Block]:
    if not result.heldout:
        return []
    settings = result.settings
    baselines = settings.covariates if settings.baselines is None else settings.baselines
    text = (
        "A least-squares fit predicts the leakage of one context at a time, from the others. The "
        f"baselines are: {formatting.format_columns(baselines)}."
    )
    if not settings.inference.identified_heldout:
        text += " In the published design, used here, R² changes if a feature is shifted."
    return [
        text,
        make_heldout_figure(result, display_names),
        tables.make_heldout_table(result, display_names),
    ]


def _format_protocol(result: BatteryResult) -> str:
    settings, inference = result.settings, result.settings.inference
    return (
        f"Outcome: {formatting.format_column(result.outcome)}. "
        f"{formatting.DOSE_LABELS[settings.dose]} verdict rule and "
        f"{inference.name} inference, with {inference.bootstrap_draws:,} bootstrap draws and "
        f"{inference.permutation_draws:,} permutations. Protocol {result.protocol_hash[:12]}, "
        f"cells {result.cells_hash[:12]}."
    )
