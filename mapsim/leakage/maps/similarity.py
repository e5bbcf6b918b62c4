"""Map similarity: how well one context's map predicts another context's answer states."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mapsim.lm.inference.matmul import batch_matmul
from mapsim.progress import create_progress_bar

from . import MAP_PREDICTORS
from .ridge import RidgeMaps, center_rows, fit_maps, make_chunk_slices

TILE_WIDTH = 256


@dataclass(frozen=True)
class HiddenStates:
    """The hidden states of every context at one layer, aligned by question."""

    x: Tensor
    """The state at the last prompt token, with shape (contexts, questions, hidden_size)."""
    y: Tensor
    """The mean state over the answer, with the same shape."""
    valid: Tensor
    """The mask of usable rows, with shape (contexts, questions)."""

    def select_questions(self, question_indices: np.ndarray) -> HiddenStates:
        index = torch.as_tensor(question_indices, device=self.x.device)
        return HiddenStates(*(field.index_select(1, index) for field in vars(self).values()))

    def fit(self, gcv_counts_intercept: bool) -> RidgeMaps:
        return fit_maps(self.x, self.y, self.valid, gcv_counts_intercept)


@dataclass(frozen=True)
class MapSimilarity:
    matrices: dict[str, np.ndarray]
    """Each predictor's mean over the folds, with shape (source contexts, target contexts)."""
    penalty: np.ndarray
    """The selected ridge penalties, with shape (folds, contexts)."""
    dof: np.ndarray
    """The effective degrees of freedom, with shape (folds, contexts)."""


def make_validation_folds(question_count: int, fold_count: int) -> list[np.ndarray]:
    """Return the held-out indices of `KFold(fold_count, shuffle=True, random_state=0)`."""
    order = np.random.RandomState(0).permutation(question_count)
    return [np.sort(fold) for fold in np.array_split(order, fold_count)]


def split_halves(states: HiddenStates) -> tuple[HiddenStates, HiddenStates]:
    """Split the questions into two random halves, with a fixed seed."""
    first, second = np.array_split(np.random.default_rng(0).permutation(states.x.shape[1]), 2)
    return states.select_questions(first), states.select_questions(second)


def compute_map_similarity(
    states: HiddenStates, folds: int = 5, gcv_counts_intercept: bool = True
) -> MapSimilarity:
    """Compute each of `MAP_PREDICTORS` by `folds`-fold cross-validation over questions."""
    all_indices = np.arange(states.x.shape[1])
    scores, penalties, dofs = [], [], []
    with create_progress_bar("Fitting maps", folds, "fold") as bar:
        for held_out in make_validation_folds(len(all_indices), folds):
            train = torch.as_tensor(np.setdiff1d(all_indices, held_out), device=states.x.device)
            maps = fit_maps(states.x, states.y, states.valid, gcv_counts_intercept, train)
            scores.append(_compute_predictors(maps, states.select_questions(held_out)))
            penalties.append(maps.penalty)
            dofs.append(maps.dof)
            bar.update()
    means = torch.stack(scores).nanmean(0).cpu().numpy()
    penalty, dof = (torch.stack(values).cpu().numpy() for values in (penalties, dofs))
    return MapSimilarity(dict(zip(MAP_PREDICTORS, means, strict=True)), penalty, dof)


def compute_split_half_similarities(
    states: HiddenStates, gcv_counts_intercept: bool = True
) -> dict[str, np.ndarray]:
    """Fit on each half and score on the other, giving (2, sources, targets) per predictor."""
    first, second = split_halves(states)
    scores = [
        _compute_predictors(train.fit(gcv_counts_intercept), test)
        for train, test in [(first, second), (second, first)]
    ]
    return dict(zip(MAP_PREDICTORS, torch.stack(scores, dim=1).cpu().numpy(), strict=True))


def compute_split_half_r2(states: HiddenStates, gcv_counts_intercept: bool = True) -> float:
    """Return the split-half R² of each context's own map, averaged over contexts and halves."""
    first, second = split_halves(states)
    scores = []
    for train, test in [(first, second), (second, first)]:
        errors = (test.y - train.fit(gcv_counts_intercept).predict(test.x))[test.valid]
        squared_errors = errors.new_zeros(test.valid.shape).masked_scatter(
            test.valid, _sum_squares(errors, 1)
        )
        scores.append(
            _compute_r2(
                squared_errors.sum(1), _sum_squares(center_rows(test.y, test.valid)[0], (1, 2))
            )
        )
    return float(torch.stack(scores).nanmean())


def _compute_predictors(maps: RidgeMaps, test: HiddenStates) -> Tensor:
    """Return every predictor on held-out rows, with shape (predictors, sources, targets).

    A prediction is split into the map's output at the pooled mean input, in float64, and a
    deviation from it. The deviations sum to 0 and have no large offset, so float32 suffices.
    """
    context_count, pooled_row_count = len(test.x), int(test.valid.sum())
    x_mean = test.x[test.valid].mean(0, keepdim=True, dtype=torch.float64)
    mean_predictions = maps.predict(x_mean)
    gram, residual, baseline_residual, total = x_mean.new_zeros(4, context_count, context_count)
    row_count, hidden_size = test.x.shape[1:]
    # Tile over targets and output dimensions, so that the predictions are never materialized.
    for targets in make_chunk_slices(
        context_count, row_count * context_count * TILE_WIDTH, test.x.device
    ):
        valid = test.valid[targets]
        y, y_mean = center_rows(test.y[targets], valid)
        total[:, targets] = _sum_squares(y, (1, 2))
        offsets = _sum_squares(y_mean[:, 0] - maps.y_mean, 2)
        baseline_residual[:, targets] = total[:, targets] + valid.sum(1) * offsets

        centered_x = (test.x[targets] - x_mean).masked_fill_(~valid[..., None], 0)
        codes = maps.encode(centered_x.flatten(0, 1))
        y, shifts = y.float(), (mean_predictions[:, None] - y_mean).float()
        for tile in make_chunk_slices(hidden_size, context_count * valid.numel(), test.x.device):
            deviations = batch_matmul(codes, maps.decoder[..., tile])
            by_row = deviations.transpose(0, 1)
            gram += (by_row @ by_row.mT).sum(0, dtype=torch.float64)
            errors = deviations.unflatten(1, valid.shape).sub_(y[..., tile]).add_(shifts[..., tile])
            residual[:, targets] += (_sum_squares(errors, 3) * valid).sum(2)

    directional, mean_target = _compute_r2(residual, total), _compute_r2(baseline_residual, total)
    deviation_squares = gram.diagonal()
    mean_distances = torch.cdist(
        mean_predictions[:, 0], mean_predictions[:, 0], compute_mode="donot_use_mm_for_euclid_dist"
    )
    displacement = _compute_r2(
        deviation_squares[:, None]
        + deviation_squares
        - 2 * gram
        + pooled_row_count * mean_distances.square(),
        deviation_squares,
    )
    scores = {
        "directional": directional,
        "symmetric": (directional + directional.T) / 2,
        "mean_target": mean_target,
        "excess": directional - mean_target,
        "agreement": (displacement + displacement.T) / 2,
        "displacement": displacement,
    }
    return torch.stack([scores[name] for name in MAP_PREDICTORS])


def _sum_squares(values: Tensor, dims: int | tuple[int, ...]) -> Tensor:
    return torch.linalg.vector_norm(values, dim=dims).double().square()


def _compute_r2(residual: Tensor, total: Tensor) -> Tensor:
    """Return R², or NaN for constant targets, as in a fold with fewer than two valid rows."""
    return torch.where(total > 0, 1 - residual / total, torch.nan)
