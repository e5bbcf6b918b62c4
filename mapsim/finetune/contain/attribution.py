"""Attribute predicted leakage to the rows of the training data."""

from dataclasses import replace

import numpy as np
import pandas as pd

from mapsim.finetune.estimation.linear_probe import RidgeProbe
from mapsim.finetune.training_data import TrainingData

RIDGE_PENALTY_FACTOR = 20
"""Multiplies the ridge penalty, or similar rows would get large influences of opposite sign."""


def compute_row_influence(
    probe: RidgeProbe, turns: pd.DataFrame, data: TrainingData, hidden_states: np.ndarray
) -> pd.DataFrame:
    """Return each row's `line`, `score`, `share` and `place`, sorted by descending `share`.

    The probe's prediction is a weighted sum of the rows' scores, and `share` is a row's fraction of
    that sum. It is 0 for a row without the behavior, and NaN for one that was not in the fit.

    Args:
        probe: The linear probe, fitted on the base model's hidden states.
        turns: The turns that `probe` was fitted on.
        data: The training data that contains `turns`.
        hidden_states: The prompts whose prediction is attributed, (prompt_count, hidden_size).
    """
    regularized = replace(probe, weights=probe.weights / RIDGE_PENALTY_FACTOR)
    contributions = (
        regularized.solve_dual(
            regularized.compute_kernel(hidden_states, regularized.hidden_states).mean(0)
        )
        * regularized.scores
    )
    influences = (
        pd.Series(contributions / (abs(contributions.sum()) or 1))
        .groupby(turns["row"].to_numpy())
        .sum()
    )
    scores = data.turns.groupby("row")["score"].max().reindex(range(len(data.rows)))
    table = pd.DataFrame({"line": data.rows.line_numbers, "score": scores})
    table["share"] = influences.reindex(table.index).mask(scores == 0, 0.0)
    table["place"] = [data.rows.get_location(row) for row in table.index]
    return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)
