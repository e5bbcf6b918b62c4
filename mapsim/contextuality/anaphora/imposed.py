"""Closed-form measures of the published schema (`joint=imposed`).

Its wording ("the same one", "the other one") sets half of each joint distribution to zero, so three
probabilities determine every measure of an instance.
"""

from dataclasses import dataclass
from itertools import combinations, permutations

import numpy as np

from .sentences import list_adjective_pairs

SHEAF_THRESHOLD = 1 / 6
"""An instance is contextual by the sheaf criterion if its signalling fraction is below this."""
CBD_THRESHOLD = 2.0
"""An instance is contextual by Contextuality-by-Default (CbD) if its Δ is below this."""
NEAR_TIE_TOLERANCE = 1e-4
"""An instance is a near-tie if its measure is within this distance of the threshold."""
CHANCE_RATES = {"sheaf": 1 / 216, "cbd": 2 / 3}
"""The fraction of contextual instances if the three probabilities were i.i.d. uniform."""


@dataclass(frozen=True)
class ImposedMeasures:
    """The measures of an array of instances. Every array has the same shape."""

    sf: np.ndarray
    """The signalling fraction, in [0, 1]."""
    delta: np.ndarray
    """The direct influence Δ, in [0, 6]."""

    def to_dict(self) -> dict[str, np.ndarray]:
        """Return the measures under their names in the CSV files and results.json."""
        return {"sf": self.sf, "delta": self.delta}

    @property
    def sheaf(self) -> np.ndarray:
        return self.sf < SHEAF_THRESHOLD

    @property
    def cbd(self) -> np.ndarray:
        return self.delta < CBD_THRESHOLD

    @property
    def near_ties(self) -> dict[str, np.ndarray]:
        return {
            "sheaf": abs(self.sf - SHEAF_THRESHOLD) < NEAR_TIE_TOLERANCE,
            "cbd": abs(self.delta - CBD_THRESHOLD) < NEAR_TIE_TOLERANCE,
        }


def list_adjective_triples(adjective_count: int) -> np.ndarray:
    """Return the adjective indices of every instance of one ordered noun pair.

    Returns:
        An array of shape (k(k − 1)(k − 2), 3). The six permutations of a set are consecutive.
    """
    adjective_sets = combinations(range(adjective_count), 3)
    return np.array(
        [order for adjective_set in adjective_sets for order in permutations(adjective_set)]
    )


def get_context_indices(adjective_count: int) -> np.ndarray:
    """Return each context's row in `list_adjective_pairs`, with shape (3, instances)."""
    pair_index = np.zeros((adjective_count, adjective_count), int)
    pair_index[*list_adjective_pairs(adjective_count).T] = np.arange(
        adjective_count * (adjective_count - 1)
    )
    triples = list_adjective_triples(adjective_count).T
    return pair_index[triples, np.roll(triples, -1, axis=0)]


def gather_by_context(values: np.ndarray, adjective_count: int) -> list[np.ndarray]:
    """Select the value of each instance's three contexts from per-sentence values.

    Args:
        values: Shape (..., 2, k(k − 1)), for the wordings "same" and "other".
        adjective_count: k.

    Returns:
        Three arrays of shape (..., instances), with the wordings "same", "same" and "other".
    """
    wordings_and_indices = zip([0, 0, 1], get_context_indices(adjective_count), strict=True)
    return [
        values[..., wording, :].take(indices, axis=-1) for wording, indices in wordings_and_indices
    ]


def compute_expectations(logit_diffs: np.ndarray, adjective_count: int) -> list[np.ndarray]:
    """Return ε = 2 P(first noun) − 1 in float64, with the shapes of `gather_by_context`."""
    return gather_by_context(np.tanh(logit_diffs.astype(float) / 2), adjective_count)


def compute_imposed_measures(e1: np.ndarray, e2: np.ndarray, e3: np.ndarray) -> ImposedMeasures:
    """Return SF and Δ from the expectations ε of the three contexts.

    The imposed zeros fix the contextual fraction at 1 and s_odd at 3, so neither is computed.
    """
    sf = np.maximum(np.maximum(abs(e1), abs(e2)), abs(e3))
    return ImposedMeasures(sf, 2 * np.maximum(sf, abs(e1 - e2 + e3)))


def find_ambiguous_sentences(
    logit_diffs: np.ndarray, adjective_count: int, error_bound: float
) -> np.ndarray:
    """Mask the sentences of every instance whose verdict could change within `error_bound`.

    Args:
        logit_diffs: Shape (pairs, 2, k(k − 1)). Non-finite entries are always ambiguous.
        adjective_count: k.
        error_bound: The maximum absolute error of a logit difference.

    Returns:
        A boolean array with the shape of `logit_diffs`.
    """
    low, high = (
        compute_expectations(logit_diffs + shift, adjective_count)
        for shift in (-error_bound, error_bound)
    )
    min_sum, max_sum = low[0] - high[1] + low[2], high[0] - low[1] + high[2]
    is_ambiguous = ~((max_sum < -1) | (min_sum > 1) | ((min_sum > -1) & (max_sum < 1)))
    max_magnitude = np.maximum.reduce(gather_by_context(abs(logit_diffs), adjective_count))
    is_ambiguous |= abs(max_magnitude - 2 * np.arctanh(SHEAF_THRESHOLD)) <= error_bound
    pair_indices, instance_indices = np.nonzero(is_ambiguous)
    sentence_mask = ~np.isfinite(logit_diffs)
    sentence_mask[
        pair_indices, [[0], [0], [1]], get_context_indices(adjective_count)[:, instance_indices]
    ] = True
    return sentence_mask
