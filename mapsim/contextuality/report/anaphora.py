"""The results and report of stage=anaphora."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as MatplotlibFigure

from mapsim.contextuality.anaphora.imposed import CHANCE_RATES, NEAR_TIE_TOLERANCE, ImposedMeasures
from mapsim.contextuality.anaphora.study import Judged
from mapsim.contextuality.resampling import PairBootstrap
from mapsim.report import prose
from mapsim.report.content import Figure, Report, Section, Table

from .density_plots import plot_imposed_density, plot_measured_density
from .rates import (
    CRITERION_LABELS,
    IMPOSED_SCHEMA_SECTION,
    create_rate_panels,
    format_near_ties,
    format_rate,
)

BOOTSTRAP_DRAWS = 2000
MEASURED_SCHEMA_SECTION = Section(
    "What was measured",
    [
        'Each context is the sentence "The [MASK] is X and the [MASK] is Y". The first referent '
        "is scored with both masked, and the second with each noun in the first one's place. No "
        "zero is imposed, so any contextuality comes from the model's own probabilities.",
        "It need not come from the adjectives. A model that only avoids naming one noun twice is "
        "contextual here, because three adjectives cannot all differ between two nouns.",
        "The imposed schema's rates of chance do not apply. The three rotations of a triple are "
        "one model, counted three times. In instances.csv, p2_12 is the probability of noun1 and "
        "then noun2 in the second context.",
    ],
)


def build_anaphora_report(judged: Judged, model_name: str) -> tuple[dict[str, Any], Report]:
    """Return the values of results.json and the report."""
    instances, pairs = judged.instances, judged.pairs
    is_imposed = "cf" not in instances
    counts = {name: int(pairs[name].sum()) for name in CRITERION_LABELS}
    shuffled = pairs.sample(frac=1, random_state=0)
    bootstrap = PairBootstrap(len(pairs), BOOTSTRAP_DRAWS, 0)
    instance_counts = shuffled["instances"].to_numpy()
    rates = {
        name: bootstrap.estimate_rate(shuffled[name].to_numpy(), instance_counts)
        for name in CRITERION_LABELS
    }
    if is_imposed:
        measures = ImposedMeasures(instances["sf"].to_numpy(), instances["delta"].to_numpy())
        near_tie_masks, density_plot = measures.near_ties, plot_imposed_density(measures)
    else:
        near_tie_masks = {
            "sheaf": abs(instances["cf"] - 6 * instances["sf"]) < NEAR_TIE_TOLERANCE,
            "cbd": abs(instances["cnt"]) < NEAR_TIE_TOLERANCE,
        }
        density_plot = plot_measured_density(instances)
    near_tie_counts = {name: int(mask.sum()) for name, mask in near_tie_masks.items()}

    results = {"instances": len(instances), **counts, "pairs": len(pairs), "rates": rates}
    results |= {"chance": CHANCE_RATES if is_imposed else None, "near_ties": near_tie_counts}
    summary = [
        f"{len(instances):,} instances of {prose.format_count(len(pairs), 'noun pair')}, scored by "
        f"{model_name}.",
        *(format_rate(name, counts[name], rates[name], is_imposed) for name in CRITERION_LABELS),
        format_near_ties(near_tie_counts),
    ]
    if not is_imposed:
        results["nouns_differ"] = instances.filter(regex="^p._(12|21)").sum(axis=1).mean() / 3
        summary.append(
            f"The two masks get different nouns {results['nouns_differ']:.0%} of the time."
        )
    tables = [
        Table("pairs", "Counts over both noun orders, and the nouns' embeddings.", pairs),
        Table("instances", "Every instance.", instances),
    ]
    sections = [
        IMPOSED_SCHEMA_SECTION if is_imposed else MEASURED_SCHEMA_SECTION,
        Section("The instances", [density_plot]),
        Section("Pair by pair", [_plot_rates_by_similarity(pairs, is_imposed), *tables]),
    ]
    title = (
        f"Contextuality of anaphora, with {'imposed zeros' if is_imposed else 'measured joints'}"
    )
    return results, Report(title, summary, sections, _collect_warnings(judged))


def _collect_warnings(judged: Judged) -> list[str]:
    warnings, pairs = [], judged.pairs
    if judged.split:
        warnings.append(f"Scored by their first token: {prose.format_list(judged.split)}.")
    largest = pairs.loc[pairs["instances"].idxmax()]
    if len(pairs) > 2 and (fraction := largest.instances / len(judged.instances)) > 0.5:
        warnings.append(
            f"{largest.noun1} and {largest.noun2} make {fraction:.0%} of the instances."
        )
    return warnings


def _plot_rates_by_similarity(pairs: pd.DataFrame, show_chance: bool) -> Figure:
    def draw() -> MatplotlibFigure:
        figure, panels = create_rate_panels("Cosine of the nouns' embeddings", show_chance)
        area = 8 + 70 * np.sqrt(pairs["instances"] / pairs["instances"].max())
        for name, axes in panels.items():
            rates = pairs[name] / pairs["instances"]
            axes.scatter(pairs["similarity"], rates, area, alpha=0.6, linewidths=0, clip_on=False)
            axes.set_ylim(0, 1.1 * max(rates.max(), 0.01) if name == "sheaf" else 1)
        return figure

    caption = "One point for each pair, larger if it has more instances."
    return Figure(
        "similarity", f"{caption} The dashed line is chance." if show_chance else caption, draw
    )
