"""Display names of columns, statistics and contexts. An unknown name is shown unchanged."""

from collections import Counter
from collections.abc import Iterable, Mapping

from mapsim.leakage.names import split_layer
from mapsim.report.prose import capitalize_first, format_list

COLUMN_LABELS = {
    "logprob": "rise in log-probability",
    "margin": "rise in logit margin",
    "directional": "directional map similarity",
    "symmetric": "symmetric map similarity",
    "mean_target": "mean-answer similarity",
    "excess": "excess map similarity",
    "agreement": "map agreement",
    "displacement": "map displacement",
    "cosine": "activation cosine",
    "fresh_cosine": "fresh-question cosine",
    "centered_cosine": "centred cosine",
    "prefix_cosine": "prefix cosine",
    "js": "Jensen–Shannon divergence",
    "base_prior": "base log-probability",
    "whitened_gate": "whitened gate",
    "whitened_gate_low": "whitened gate, weak ridge",
    "whitened_gate_high": "whitened gate, strong ridge",
    "length": "prompt length difference",
    "gradient": "gradient alignment",
}
UNITS = {
    "logprob": "nats",
    "margin": "nats",
    "base_prior": "nats",
    "js": "bits",
    "length": "tokens",
}
STATISTIC_LABELS = {
    "spearman": "Spearman ρ",
    "pearson": "Pearson r",
    "kendall": "Kendall τ-b",
    "weighted_tau": "Weighted τ",
}
RESULT_LABELS = {  # by their keys in results.json
    "partial": "Covariates held fixed",
    "panels": "Without stylized contexts",
    "collinearity": "Against the cosine",
    "ceiling": "Noise ceiling",
    "other_outcome": "The other outcome",
    "compare": "Another predictor",
    "heldout": "Held-out prediction",
}
DOSE_LABELS = {"highdose": "High dose", "lowdose": "Low dose"}


def format_column(name: str) -> str:
    """Format `directional_L27` as "directional map similarity at layer 27"."""
    base, layer = split_layer(name)
    return COLUMN_LABELS.get(base, base) + ("" if layer is None else f" at layer {layer}")


def format_columns(names: Iterable[str]) -> str:
    return format_list([format_column(name) for name in names]) or "no covariate"


def format_axis_label(name: str) -> str:
    """Format a column name as an axis label, with its unit."""
    unit = UNITS.get(split_layer(name)[0])
    return capitalize_first(format_column(name)) + (f" ({unit})" if unit else "")


def format_result_key(key: str) -> str:
    """Format a key of results.json, such as `ceiling` or `compare.js`."""
    group, _, name = key.partition(".")
    return RESULT_LABELS.get(group, group) + (f" ({format_column(name)})" if name else "")


def get_rank_suffix(statistic: str) -> str:
    """Return the axis label suffix for `statistic`: " rank" unless it is Pearson's."""
    return "" if statistic == "pearson" else " rank"


def get_display_names(names: Iterable[str], labels: Mapping[str, str]) -> dict[str, str]:
    """Return each context's label, followed by its name if two contexts share the label."""
    display_names = {name: labels.get(name, name) for name in names}
    label_counts = Counter(display_names.values())
    return {
        name: f"{label} ({name})" if label_counts[label] > 1 else label
        for name, label in display_names.items()
    }
