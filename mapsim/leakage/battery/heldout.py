"""Leave-one-context-out regression: whether the predictor generalizes to an unseen context."""

from collections.abc import Sequence

import numpy as np

from mapsim.leakage.battery.inference import CorrelationEstimator
from mapsim.leakage.battery.results import HeldOut, HeldOutScore
from mapsim.stats.correlation import correlate
from mapsim.stats.cross_validation import compute_r_squared, predict_leave_one_group_out
from mapsim.stats.ranks import merge_ties
from mapsim.stats.regression import encode_one_hot, standardize


def evaluate_held_out(
    estimator: CorrelationEstimator,
    axis: str,
    x: np.ndarray,
    y: np.ndarray,
    baselines: Sequence[np.ndarray] | None,
) -> HeldOut:
    """Cross-validate a least-squares fit of y for each feature set.

    All sets are scored on the cells that have every feature, so their scores are comparable.

    Args:
        axis: "source" or "target": each context on this axis is one fold.
        x: The predictor, of shape (sources, targets). `y` and each baseline have that shape too.
    """
    matrices = estimator.mask_unshared_cells(y, x, *baselines or ())
    mask = ~np.isnan(matrices[0])
    axis_index = 0 if axis == "source" else 1
    is_identified = estimator.inference.identified_heldout
    if is_identified:
        # A context's fixed effect cannot be fitted once its only cell is held out.
        mask &= mask.sum(axis=axis_index, keepdims=True) > 1
    cell_indices = np.nonzero(mask)
    folds = cell_indices[axis_index]
    contexts = (estimator.grid.sources, estimator.grid.targets)[axis_index]
    outcome, *columns = (matrix[mask] for matrix in matrices)

    def score_features(features: list[np.ndarray]) -> HeldOutScore:
        if len(np.unique(folds)) < 2:
            return HeldOutScore(np.nan, np.nan, {})
        if is_identified:
            design = [encode_one_hot(cell_indices[1 - axis_index]), *map(standardize, features)]
        else:
            design = [np.ones(len(folds)), *map(encode_one_hot, cell_indices), *features]
        # The fixed effects span the intercept, so centering only reduces rounding error.
        offset = outcome.mean() if is_identified else 0
        predicted = merge_ties(
            predict_leave_one_group_out(np.column_stack(design), outcome - offset, folds)
        )
        return HeldOutScore(
            r2=compute_r_squared(outcome, predicted + offset),
            rho=correlate(predicted, outcome),
            folds={
                contexts[fold]: correlate(predicted[folds == fold], outcome[folds == fold])
                for fold in np.unique(folds)
            },
        )

    return HeldOut(
        n=len(outcome),
        additive=score_features([]),
        predictor=score_features(columns[:1]),
        baselines=None if baselines is None else score_features(columns[1:]),
        full=None if baselines is None else score_features(columns),
    )
