"""The rows of a W&B run's history. `wandb leet` plots only the history, never the summary."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class History:
    axes: dict[str, str]
    """Maps each metric key to the key of its x axis."""
    rows: list[dict[str, float]]


def build_history(curves: Mapping[str, pd.DataFrame], values: Mapping[str, Any]) -> History:
    """Convert a result's curves to rows for `Run.log`.

    Each curve is logged against its own x axis and against a shared one, so that a dashboard panel
    can plot all curves without knowing their names.

    Args:
        curves: A DataFrame for each curve name. The first column is the x axis (layer or step), and
            the others are metrics.
        values: The redacted content of results.json.
    """
    axes: dict[str, str] = {}
    rows = defaultdict[tuple[str, float], dict[str, float]](dict)
    for name, curve in [*curves.items(), *_build_layer_curves(values)]:
        x_column, *metrics = curve.columns
        section, shared_axis = (
            ("layers", "layer") if x_column == "layer" else ("training", "training/step")
        )
        prefix = "/".join([section, re.sub(r"[^\w-]", "_", name)]) if name else section
        curve_axis = shared_axis if x_column == "layer" else f"{prefix}/step"
        axes |= {f"{prefix}/{metric}": curve_axis for metric in metrics}
        for x_value, point in curve.astype(float).set_index(x_column).iterrows():
            metric_values = {
                f"{prefix}/{metric}": value for metric, value in point.dropna().items()
            }
            rows[shared_axis, x_value] |= {
                shared_axis: int(x_value),
                curve_axis: int(x_value),
                **metric_values,
            }
    points = [rows[key] for key in sorted(rows)]
    if values.get("rho") is not None and values.get("layer") is None:
        # A single point still lets a chart compare the jobs of a sweep.
        points.append({"rho": values["rho"]})
    return History(axes, points)


def _build_layer_curves(values: Mapping[str, Any]) -> list[tuple[str, pd.DataFrame]]:
    """Return a battery's ρ and chance band at its tested layer and at those of `layers=`."""
    if values.get("stage") != "battery":
        return []
    statistics_by_layer = {
        int(layer): statistics for layer, statistics in (values.get("layer_curve") or {}).items()
    }
    if values.get("layer") is not None:
        statistics_by_layer[values["layer"]] = values
    points = [
        (layer, statistics["rho"], statistics["null"]["band"])
        for layer, statistics in statistics_by_layer.items()
    ]
    return [("", pd.DataFrame(points, columns=["layer", "rho", "band"]))] if points else []
