"""Compare the field with its baselines across graphs. `hits` has one row per graph."""

import numpy as np
import pandas as pd

from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.evidence import Evidence, require_inputs
from mapsim.deposon.field.hits import TIE_TOLERANCE
from mapsim.report.prose import format_estimate, format_p_value
from mapsim.stats.paired import sign_test

# With fewer graphs, even winning on all of them is not significant under Holm's correction.
MIN_GRAPH_COUNT = 8


def compute_hit_differences(hits: pd.DataFrame, baseline: str) -> pd.Series:
    """Return the field's hit rate minus the baseline's, per graph, with rounding error set to 0."""
    difference = hits["field"] - hits[baseline]
    return difference.where(difference.abs() > TIE_TOLERANCE, 0.0)


def run_sign_test(hits: pd.DataFrame, baseline: str) -> Evidence:
    """H-A1 and H-A2: run a sign test of the field against `baseline`, "random" or "degree"."""
    _require_min_graph_count(hits)
    differences = {arm: compute_hit_differences(hits, arm) for arm in ("random", "degree")}
    counts = {
        arm: [int((values > 0).sum()), int((values < 0).sum())]
        for arm, values in differences.items()
    }
    wins, losses = counts[baseline]
    ties, p = len(hits) - wins - losses, sign_test(wins, losses)
    statistics = {"wins": wins, "losses": losses, "ties": ties, "p": p}
    return Evidence(
        f"Won {wins}, lost {losses}, tied {ties}; {format_p_value(p)}", counts, statistics
    )


def run_wilcoxon_test(hits: pd.DataFrame) -> Evidence:
    """Run a Wilcoxon signed-rank test of the field against random ranking."""
    from scipy.stats import wilcoxon

    _require_min_graph_count(hits)
    differences = compute_hit_differences(hits, "random")
    require_inputs(differences.any(), "Requires a graph on which the field and random differ.")
    p = float(wilcoxon(differences, method="approx", correction=False).pvalue)
    return Evidence(
        f"Mean lead {differences.mean():.3f}; {format_p_value(p)}",
        {"effect": differences.mean()},
        {"p": p},
    )


def compute_effect_size(hits: pd.DataFrame) -> Evidence:
    """Return the paired Cohen's d of the field against the in-degree baseline."""
    _require_min_graph_count(hits)
    differences = compute_hit_differences(hits, "degree")
    require_inputs(
        differences.std() > TIE_TOLERANCE, "Requires hit-rate differences that vary between graphs."
    )
    effect_size = differences.mean() / differences.std()
    return Evidence(f"Paired d = {effect_size:.2f}", {"effect": effect_size})


def fit_hub_regression(hits: pd.DataFrame) -> Evidence:
    """Regress the field's hit rate on hub fraction, density and family, unless constant."""
    from statsmodels.regression.linear_model import OLS

    _require_min_graph_count(hits)
    design = hits[["hub", "density"]].assign(concepts=(hits["family"] == "L") * 1.0)
    design = design.loc[:, design.nunique() > 1].assign(intercept=1.0)
    require_inputs(
        "hub" in design
        and hits["field"].std() > TIE_TOLERANCE
        and np.linalg.matrix_rank(design) == design.shape[1],
        "Requires varying hit rates, and hub fractions not collinear with density and family.",
    )
    fit = OLS(hits["field"], design).fit()
    slope, (low, high) = fit.params["hub"], fit.conf_int().loc["hub"]
    return Evidence(
        f"Slope {format_estimate(slope, (low, high))}; R² = {fit.rsquared:.2f}",
        {"effect": slope},
        {"coefficients": fit.params.to_dict(), "r2": fit.rsquared},
    )


def compute_coordination_ratios(hits: pd.DataFrame) -> Evidence:
    """Return the paper's coordination ratios: the field's hit rate over the better baseline's."""
    table = hits[["graph", "family", "field"]].assign(
        baseline=hits[["random", "degree"]].max(axis=1)
    )
    table["ratio"] = table["field"] / table["baseline"]
    finite = table["ratio"][np.isfinite(table["ratio"])]
    require_inputs(len(finite), "Requires a graph on which a baseline has a hit.")
    infinite, undefined = int(np.isinf(table["ratio"]).sum()), int(table["ratio"].isna().sum())
    excluded_note = f"; {infinite} are x/0 and {undefined} are 0/0" if infinite + undefined else ""
    return Evidence(
        f"Median ratio {finite.median():.3f}, of {len(finite)}{excluded_note}",
        {"ratios": finite.tolist()},
        {"median": finite.median(), "infinite": infinite, "undefined": undefined},
        table,
        graphs=len(finite),
    )


def compare_hub_pairs(audit_data: AuditData) -> Evidence:
    """Return the field's advantage over random ranking on each high-hub and low-hub graph."""
    require_inputs(
        len(audit_data.inputs.pairs) >= 2,
        "Requires two pairs of graphs in graph=, with ids such as A_high and A_low.",
    )
    audit_data.require_nontrivial_graphs(
        graph for pair in audit_data.inputs.pairs for graph in pair
    )
    table = pd.DataFrame(
        {"graph": graph.id, "hub": graph.hub}
        | audit_data.make_ranker(graph).compute_named_hit_rates(["field", "random"])
        for pair in audit_data.inputs.pairs
        for graph in pair
    )
    table["lead"] = compute_hit_differences(table, "random")
    high, low = table["lead"][::2].tolist(), table["lead"][1::2].tolist()
    comparison_text = "; ".join(
        f"{high_value:.3f} against {low_value:.3f}"
        for high_value, low_value in zip(high, low, strict=True)
    )
    return Evidence(f"Lead over random {comparison_text}", {"high": high, "low": low}, table=table)


def _require_min_graph_count(hits: pd.DataFrame) -> None:
    require_inputs(
        len(hits) >= MIN_GRAPH_COUNT, f"Requires {MIN_GRAPH_COUNT} graphs, got {len(hits)}."
    )
