"""The text of a battery's report: the verdict, the main statistics and their limitations."""

import math
from collections.abc import Mapping

from mapsim.leakage.battery.fairness import EFFECT
from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.names import split_layer
from mapsim.leakage.report import formatting
from mapsim.leakage.report.ranking import format_ranking
from mapsim.report import prose
from mapsim.report.prose import format_number

SMALL_PANEL_SOURCES, SMALL_PANEL_TARGETS = 8, 12
LOW_CEILING = 0.7  # below this, noise is about half of the variance

_VERDICT_DESCRIPTIONS = {
    "confirmed": "The predictor orders leakage{beyond}.",
    "redundant": "The predictor orders leakage, but is not shown to add to the covariates.",
    "suppressed": "The predictor orders leakage, but the wrong way with the covariates held fixed.",
    "reversed": "The predictor orders leakage the wrong way round.",
    "replicated": "The predictor orders leakage{beyond} at low dose.",
    "killed": "With the covariates held fixed, the predictor falls short of a replication.",
    "no_signal": "The predictor orders leakage no better than with its targets shuffled.",
    "underpowered": "This grid could easily miss a real effect, so its miss says little.",
    "no_skill": "The maps hardly predict their own contexts, so their similarity is not judged.",
    "inconclusive": "This grid does not settle whether the predictor orders leakage.",
}


def format_summary(result: BatteryResult, display_names: Mapping[str, str]) -> list[str]:
    """Return the summary lines for the top of the report and for the terminal."""
    label = result.verdict.label
    raw = result.raw
    partial = result.partial
    interaction = result.interaction
    covariates = partial.covariates if partial else ()
    description = _VERDICT_DESCRIPTIONS[label].format(
        beyond=" beyond the covariates" if covariates else ""
    )
    lines = [
        f"Verdict: {label.replace('_', ' ')}. {description}",
        f"{formatting.STATISTIC_LABELS[result.settings.statistic]} = "
        f"{prose.format_estimate(raw.rho, raw.ci)} over "
        f"{prose.format_count(raw.n, 'cell')}; chance band {format_number(result.null.band)}, "
        f"{prose.format_p_value(result.null.p)}.",
    ]
    if result.uninformative:
        lines.insert(
            0,
            "Uninformative: chance reaches the noise ceiling, so a perfect predictor could miss.",
        )
    if partial is None:
        lines.append("With the covariates held fixed: not available.")
    elif covariates:
        value = prose.format_estimate(partial.rho, partial.ci)
        lines.append(f"Given {formatting.format_columns(covariates)}: {value}.")
    lines += [
        _format_within_source(result, display_names),
        f"Interaction (pairs, without source and target effects): "
        f"{prose.format_estimate(interaction.rho, interaction.ci)}, "
        f"{prose.format_p_value(interaction.null.p)}.",
        *format_ranking(result),
    ]
    if result.map_skill is not None:
        lines.append(
            f"Map skill (held-out R² on their own contexts): {format_number(result.map_skill)}."
        )
    cautions = [f"a small panel ({_format_panel_size(result)})"] if _is_small(result) else []
    if result.ceiling and result.ceiling.value < LOW_CEILING:
        cautions.append(f"a low noise ceiling ({format_number(result.ceiling.value)})")
    return lines + ([f"Limited by {prose.format_list(cautions)}."] if cautions else [])


def format_limitations(result: BatteryResult) -> list[str]:
    """Return paragraphs on the test's power, noise ceiling, sample size and other caveats."""
    paragraphs = [_format_chance_band(result), _format_ceiling(result), _format_sample_size(result)]
    if result.sign < 0:
        paragraphs.append(
            "The predictor is a distance, so a negative correlation counts in its favour. "
            "The verdict negates it; the numbers and figures keep its own sign."
        )
    if _has_base_prior(result):
        paragraphs.append(
            "The base log-probability (base_prior) enters the rise in log-probability with a "
            "coefficient of −1, so some of its relation to that outcome is arithmetic."
        )
    if not result.settings.inference.exclude_self_values:
        paragraphs.append(
            "This is the published inference. Its permutations let a source's similarity to "
            "itself into the analysed cells, so they reject a true null too often."
        )
    return paragraphs


def _format_within_source(result: BatteryResult, display_names: Mapping[str, str]) -> str:
    within = result.within_source
    if within.worst_source is None:
        return "Within a source: undefined."
    line = (
        f"Within a source: mean {prose.format_estimate(within.rho, within.ci)}, "
        f"worst {format_number(within.worst)} ({display_names[within.worst_source]})"
    )
    if not math.isnan(within.top_found):
        overlap, chance_overlap = (
            format_number(within.top_found, 1),
            format_number(within.top_chance, 1),
        )
        line += f"; finds {overlap} of the top 3 targets (chance {chance_overlap})"
    return line + "."


def _format_chance_band(result: BatteryResult) -> str:
    null = result.null
    if math.isnan(null.band):
        return "The correlation is undefined when the targets are shuffled, so there is no band."
    text = (
        "Shuffling the predictor's targets gives a correlation of up to "
        f"{format_number(null.band)} in "
        "size (the chance band: 97.5% of shuffles). A weaker one could not be told from chance. "
        f"A predictor that correlates at {EFFECT} within sources would pass the band about "
        f"{result.power:.0%} of the time (the power)."
    )
    if abs(null.mean) >= 0.1:
        text += (
            f" The shuffles average {format_number(null.mean)}: that much comes from differences "
            "between "
            "sources, and says nothing about which targets a source leaks to."
        )
    return text


def _format_ceiling(result: BatteryResult) -> str:
    ceiling = result.ceiling
    if ceiling is None or math.isnan(ceiling.value):
        return (
            "The noise ceiling is not available, so this test cannot tell a weak predictor from a "
            "noisy measurement. The verdict does not depend on it."
        )
    text = (
        f"Noise leaves room for a correlation of {format_number(ceiling.value)} at most (the "
        "ceiling; "
        f"reliability {format_number(ceiling.predictor_reliability)} for the predictor and "
        f"{format_number(ceiling.grid_reliability)} for the grid)."
    )
    if result.uninformative:
        text += " The band reaches it, so a miss says nothing against the predictor."
    if result.uninformative or ceiling.value < LOW_CEILING:
        text += " More probes steady the grid, and more bank questions the predictor."
    return text


def _format_sample_size(result: BatteryResult) -> str:
    text = f"The evidence is {_format_panel_size(result)}, not {result.raw.n:,} independent cells"
    if missing_count := int((~result.grid.is_self).sum()) - result.raw.n:
        text += f" ({missing_count:,} more lack a predictor or an outcome)"
    text += ", so the 95% intervals resample whole contexts."
    if _is_small(result):
        text += (
            f" This is a small panel (under {SMALL_PANEL_SOURCES} sources or "
            f"{SMALL_PANEL_TARGETS} targets): only a strong relation can pass, and "
            "intervals and p-values are rough."
        )
    return text


def _count_contexts(result: BatteryResult) -> tuple[int, int]:
    return result.cells["source"].nunique(), result.cells["target"].nunique()


def _format_panel_size(result: BatteryResult) -> str:
    source_count, target_count = _count_contexts(result)
    return (
        f"{prose.format_count(source_count, 'source')} and "
        f"{prose.format_count(target_count, 'target')}"
    )


def _is_small(result: BatteryResult) -> bool:
    source_count, target_count = _count_contexts(result)
    return source_count < SMALL_PANEL_SOURCES or target_count < SMALL_PANEL_TARGETS


def _has_base_prior(result: BatteryResult) -> bool:
    settings = result.settings
    used = [result.predictor, *settings.covariates, *settings.compare, *(settings.baselines or ())]
    return any(split_layer(name)[0] == "base_prior" for name in used)
