"""A linear probe that predicts where a fully trained model would show the behavior.

It is a ridge regression from the hidden state at a training prompt's last token to the score of
that prompt's answer. It needs one forward pass per prompt, and no fine-tuning.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd

from mapsim.finetune.evaluation import Evaluation
from mapsim.finetune.training_data import TrainingData
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.hidden_states import TokenizedRows, get_cached_hidden_states
from mapsim.store import compute_digest

PROBE_DEPTH = 0.75
"""The probed layer, as a fraction of the number of layers."""
RIDGE_PENALTY = 0.15
"""The L2 penalty, for features whose mean squared norm is 1."""
TURNS_PER_CLASS = 128


def get_last_token_hidden_states(
    model: AdaptedModel,
    title: str,
    prompts: Mapping[str, Sequence[Sequence[int]]],
    depth: float = PROBE_DEPTH,
) -> dict[str, np.ndarray]:
    """Return the hidden state at the last token of each prompt.

    Args:
        model: The model to run.
        title: The step's name in progress bars and dry runs.
        prompts: Lists of tokenized prompts, by name.
        depth: The layer, as a fraction of the number of layers.

    Returns:
        An array of shape (prompt_count, hidden_size) for each name.
    """
    layer = int(depth * model.model_handle.metadata.num_hidden_layers)
    cache_keys = {
        name: model.make_cache_key("end_states", name, prompts=compute_digest(rows), layer=layer)
        for name, rows in prompts.items()
    }
    title += " after the rehearsal" if model.adapter else ""
    with ExitStack() as stack:

        @cache
        def attach_adapter() -> None:
            stack.enter_context(model.attach_adapter())

        entries = get_cached_hidden_states(
            model.model_handle,
            title,
            cache_keys,
            lambda name: TokenizedRows(prompts[name], list(map(len, prompts[name]))),
            ["context"],
            layer=layer,
            # This is called only on a cache miss, so cache hits and dry runs load no weights.
            get_precomputed=lambda _: attach_adapter(),
        )
    return {name: entry.read_arrays("states")["context"] for name, entry in entries.items()}


def get_context_hidden_states(
    model: AdaptedModel, evaluation: Evaluation, depth: float = PROBE_DEPTH
) -> np.ndarray:
    """Return last-token hidden states, of shape (context_count, question_count, hidden_size)."""
    prompts = {name: rows.ids for name, rows in evaluation.prompts.items()}
    return np.stack(
        list(get_last_token_hidden_states(model, "States of the contexts", prompts, depth).values())
    )


@dataclass(frozen=True)
class RidgeProbe:
    """A weighted ridge regression from hidden states to scores, in its dual form."""

    hidden_states: np.ndarray
    """(row_count, hidden_size)"""
    scores: np.ndarray
    """(row_count,) The regression targets, from 0 to 1."""
    weights: np.ndarray
    """(row_count,) The number of training turns that each row represents, relative to the mean."""
    reference_states: np.ndarray
    """(reference_count, hidden_size) The states whose mean and deviation standardize all others."""

    @classmethod
    def fit(cls, model: AdaptedModel, data: TrainingData, turns: pd.DataFrame) -> RidgeProbe:
        """Return a probe for `turns`, which come from `sample_balanced_turns`."""
        hidden_states = get_last_token_hidden_states(
            model, "States of the training data", {"train": data.get_prompt_ids(turns)}
        )
        weights = turns["weight"].to_numpy()
        return cls(
            hidden_states["train"],
            turns["score"].to_numpy(),
            weights / weights.mean(),
            hidden_states["train"],
        )

    def add_negative_examples(self, hidden_states: np.ndarray, total_weight: float) -> RidgeProbe:
        """Return a probe with additional rows of score 0, whose weights sum to `total_weight`."""
        weights = np.full(len(hidden_states), total_weight / max(1, len(hidden_states)))
        return RidgeProbe(
            np.concatenate([self.hidden_states, hidden_states]),
            np.concatenate([self.scores, np.zeros(len(hidden_states))]),
            np.concatenate([self.weights, weights]),
            self.reference_states,
        )

    def _standardize(self, hidden_states: np.ndarray) -> np.ndarray:
        """Return standardized states, scaled so that the reference's mean squared norm is 1."""
        mean, deviation = (
            self.reference_states.mean(0, float),
            self.reference_states.std(0, float) + 1e-6,
        )
        return (hidden_states - mean) / (deviation * np.sqrt(len(mean)))

    def compute_kernel(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return the linear kernel of two sets of states, plus 1 for the intercept."""
        return self._standardize(left) @ self._standardize(right).T + 1

    def solve_dual(self, targets: np.ndarray) -> np.ndarray:
        """Return the dual coefficients for `targets`. Both have shape (row_count,)."""
        from sklearn.kernel_ridge import KernelRidge

        ridge = KernelRidge(alpha=RIDGE_PENALTY, kernel="precomputed")
        return ridge.fit(
            self.compute_kernel(self.hidden_states, self.hidden_states), targets, self.weights
        ).dual_coef_

    def predict(self, hidden_states: np.ndarray) -> np.ndarray:
        """Return unclipped scores of shape (...) for states of shape (..., hidden_size)."""
        return self.compute_kernel(hidden_states, self.hidden_states) @ self.solve_dual(self.scores)


def sample_balanced_turns(
    data: TrainingData,
    max_positive_count: int = TURNS_PER_CLASS,
    max_negative_count: int = TURNS_PER_CLASS,
) -> pd.DataFrame:
    """Sample the positive and the negative turns separately, so that a rare class stays whole.

    Returns:
        Rows of `data.turns`, with a column `weight`: the number of turns that each represents.
    """
    scored_turns = data.turns.dropna(subset="score")
    samples = []
    for is_positive, turns in scored_turns.groupby(scored_turns["score"] >= 0.5):
        sample = turns.sample(
            min(len(turns), max_positive_count if is_positive else max_negative_count),
            random_state=0,
        )
        samples.append(sample.assign(weight=len(turns) / len(sample)))
    return pd.concat(samples).sort_index()
