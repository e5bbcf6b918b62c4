"""The results and report of stage=corpus."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as MatplotlibFigure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from mapsim.contextuality.anaphora.imposed import CHANCE_RATES
from mapsim.contextuality.corpus.analysis import SubsetRates
from mapsim.contextuality.corpus.study import CorpusStudy
from mapsim.contextuality.resampling import MIN_PAIRS
from mapsim.files.serialization import flatten_results, to_json_compatible
from mapsim.report import prose
from mapsim.report.content import Figure, Report, Section, Table
from mapsim.report.style import BLUE, GRAY, MARKERS, create_figure

from .density_plots import plot_imposed_density
from .rates import (
    CRITERION_LABELS,
    IMPOSED_SCHEMA_SECTION,
    create_rate_panels,
    format_near_ties,
    format_rate,
)

FEATURE_LABELS = {
    "distance": "Embedding distance",
    "bias_difference": "Bias difference",
    "noun_entropy": "Noun entropy",
    "adjective_entropy": "Adjective entropy",
}
TARGET_LABELS = {"sf": "SF", "delta": "Δ"}
SUBSET_LABELS = {"all": "All pairs", "similar": "Similar nouns"}


def build_corpus_report(study: CorpusStudy, model_name: str) -> tuple[dict[str, Any], Report]:
    """Return the values of results.json and the report."""
    analysis, candidate_count = study.analysis, study.selection.candidate_count
    overall, similar, features = analysis.overall_rates, analysis.similar_rates, analysis.features
    counts = {name: int(analysis.pairs[name].sum()) for name in CRITERION_LABELS}
    near_tie_counts = {name: int(analysis.pairs[f"near_{name}"].sum()) for name in CRITERION_LABELS}
    results = {
        "instances": overall.instances,
        **counts,
        "pairs": overall.pairs,
        "rates": {name: getattr(overall, name) for name in CRITERION_LABELS},
        "chance": CHANCE_RATES,
        "near_ties": near_tie_counts,
        "corpus": {"tokens": study.counts.token_count, "pairs": candidate_count},
        "similar": similar,
        "features": features.to_dict("records"),
    }
    sample_prefix = (
        f"a sample of {overall.pairs:,} from " if overall.pairs < candidate_count else ""
    )
    summary = [
        f"{overall.instances:,} instances of {sample_prefix}the "
        f"{prose.format_count(candidate_count, 'noun pair')} in {study.counts.token_count:,} "
        "tokens, "
        f"scored by {model_name}.",
        *(format_rate(name, counts[name], getattr(overall, name)) for name in CRITERION_LABELS),
        *(
            f"In the {prose.format_count(similar.pairs, 'most similar pair')}, "
            + format_rate(name, round(rate.value * similar.instances), rate)
            for name, rate in [("sheaf", similar.sheaf), ("cbd", similar.cbd)]
        ),
        *_describe_best_feature(features),
        format_near_ties(near_tie_counts),
    ]
    curve = pd.DataFrame(
        [dict(flatten_results(to_json_compatible(rates))) for rates in analysis.rate_curve]
    )
    curve = curve.drop(columns=["sheaf.ci", "cbd.ci"]).apply(pd.to_numeric)
    thresholds = Table("thresholds", "The points of that curve.", curve)
    feature_table = Table("features", "Every statistic, with its 95% interval.", features)
    sections = [
        IMPOSED_SCHEMA_SECTION,
        Section("The instances", [plot_imposed_density(analysis.measures)]),
        Section("Similar nouns", [_plot_threshold_curve(analysis.rate_curve), thresholds]),
        Section("Features", [_plot_feature_statistics(features), feature_table]),
        Section(
            "Pair by pair", [Table("pairs", "The most similar first.", _build_pair_table(study))]
        ),
    ]
    small_subset_warning = (
        f"The similar subset has fewer than {MIN_PAIRS} pairs, too few for intervals."
    )
    warnings = [small_subset_warning] if similar.pairs < MIN_PAIRS else []
    if study.counts.skipped_summary:
        warnings.append(
            f"These files in the directory were not read: {study.counts.skipped_summary}."
        )
    return results, Report("Contextuality in a corpus", summary, sections, warnings)


def _describe_best_feature(features: pd.DataFrame) -> list[str]:
    correlations = features.query("subset == 'all' and statistic == 'spearman'").dropna()
    return [
        f"Strongest of {len(correlations)} relations: {FEATURE_LABELS[best.feature].lower()} with "
        f"{TARGET_LABELS[best.target]}, Spearman ρ = "
        f"{prose.format_estimate(best.value, (best.low, best.high))}."
        for best in correlations.loc[correlations["value"].abs().nlargest(1).index].itertuples()
    ]


def _build_pair_table(study: CorpusStudy) -> pd.DataFrame:
    pairs = study.selection.pairs
    names = ["noun1", "noun2", *(f"x{index + 1}" for index in range(pairs.adjective_count))]
    words = np.array(pairs.words, dtype=object)[np.hstack([pairs.nouns, pairs.adjectives])]
    table = pd.DataFrame(words, columns=names, dtype="category").join(study.analysis.pairs)
    return table.sort_values("similarity", ascending=False, kind="stable")


def _plot_threshold_curve(curve: Sequence[SubsetRates]) -> Figure:
    def draw() -> MatplotlibFigure:
        figure, panels = create_rate_panels("Fraction of pairs kept, the most similar first")
        fractions = [rates.share for rates in curve]
        for name, axes in panels.items():
            rates = [getattr(point, name) for point in curve]
            low, high = np.array([rate.ci for rate in rates]).T
            axes.fill_between(fractions, low, high, color=BLUE, alpha=0.15, linewidth=0)
            axes.plot(fractions, [rate.value for rate in rates], marker="o")
            axes.set_xscale("log")
            axes.invert_xaxis()
            axes.xaxis.set_major_formatter(
                FuncFormatter(lambda fraction, _: f"{100 * fraction:g}%")
            )
            axes.xaxis.set_minor_formatter(NullFormatter())
        return figure

    caption = "The band is a 95% interval from resampling whole pairs. The dashed line is chance."
    return Figure("similarity", caption, draw)


def _plot_feature_statistics(features: pd.DataFrame) -> Figure:
    def draw() -> MatplotlibFigure:
        figure, groups = create_figure(3.6), features.groupby(["subset", "target", "statistic"])
        grid = figure.subplots(2, 2, sharey=True, sharex="col")
        for row, target in zip(grid, TARGET_LABELS, strict=True):
            for axes, statistic in zip(row, ["spearman", "r2_cubic"], strict=True):
                axes.axvline(0, color=GRAY, linewidth=0.6)
                for index, (subset, label) in enumerate(SUBSET_LABELS.items()):
                    rows = groups.get_group((subset, target, statistic))
                    y = np.arange(4) + 0.24 * index - 0.12
                    (line,) = axes.plot(rows["value"], y, MARKERS[index], label=label)
                    axes.hlines(y, rows["low"], rows["high"], color=line.get_color())
                axes.xaxis.set_major_locator(MaxNLocator(5))
            row[0].set_title(f"Spearman ρ with {TARGET_LABELS[target]}")
            row[1].set_title(f"R² of a cubic fit to {TARGET_LABELS[target]}")
        grid[0, 0].set_yticks(range(4), FEATURE_LABELS.values())
        grid[0, 0].set_ylim(3.5, -0.5)
        figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
        return figure

    caption = (
        "With 95% intervals from resampling whole pairs. Noise alone gives an R² above 0, up to "
        "about 3 divided by the number of pairs, so judge a relation by its correlation."
    )
    return Figure("features", caption, draw)
