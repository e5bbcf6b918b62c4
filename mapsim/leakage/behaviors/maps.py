"""Maps between corpora. These share no questions, so each is split into halves separately."""

from collections.abc import Sequence

import numpy as np
import torch

from mapsim.leakage.maps.ridge import RidgeMaps
from mapsim.leakage.maps.similarity import HiddenStates, split_halves

SHUFFLE_COUNT = 20


def make_corpus_states(x: np.ndarray, y: np.ndarray, device: str = "cpu") -> HiddenStates:
    """Wrap one corpus's inputs and targets at one layer, each (rows, hidden_size), as a batch."""
    fields = x, y, np.ones(len(x), dtype=bool)
    return HiddenStates(*(torch.as_tensor(field, device=device)[None] for field in fields))


def compute_permutation_r2(states: HiddenStates, gcv_counts_intercept: bool = True) -> np.ndarray:
    """Fit on the first half of one corpus, and return the R² on the second half.

    Returns:
        An array of shape (1 + `SHUFFLE_COUNT`,). Entry 0 uses the true prompt-answer pairs, and the
        others shuffle the training answers.
    """
    train, test = split_halves(states)
    rng, row_count = np.random.default_rng(0), train.x.shape[1]
    permutations = np.array(
        [np.arange(row_count), *(rng.permutation(row_count) for _ in range(SHUFFLE_COUNT))]
    )
    shuffled_states = HiddenStates(
        train.x.expand(len(permutations), -1, -1),
        train.y[0, torch.as_tensor(permutations)],
        train.valid.expand(len(permutations), -1),
    )
    return _compute_r2(shuffled_states.fit(gcv_counts_intercept), test)


def compute_similarity_matrix(
    behaviors: Sequence[HiddenStates],
    evaluations: Sequence[HiddenStates],
    gcv_counts_intercept: bool = True,
) -> np.ndarray:
    """Return the symmetric similarities, with shape (behaviors, evaluations).

    Each is the R² of one corpus's first-half map on the other's second half, averaged over the two
    directions.
    """

    def compute_directional_r2(
        sources: Sequence[HiddenStates], targets: Sequence[HiddenStates]
    ) -> np.ndarray:
        test_halves = [split_halves(states)[1] for states in targets]
        maps = (split_halves(states)[0].fit(gcv_counts_intercept) for states in sources)
        return np.array(
            [[_compute_r2(source_map, test).item() for test in test_halves] for source_map in maps]
        )

    return (
        compute_directional_r2(behaviors, evaluations)
        + compute_directional_r2(evaluations, behaviors).T
    ) / 2


def _compute_r2(maps: RidgeMaps, test: HiddenStates) -> np.ndarray:
    """Return each map's R² on one corpus, with shape (maps,). It is NaN for constant targets."""
    y = test.y[0].double()
    residual = (y - maps.predict(test.x[0])).square().sum((1, 2))
    total = (y - y.mean(0)).square().sum()
    return torch.where(total > 0, 1 - residual / total, torch.nan).cpu().numpy()
