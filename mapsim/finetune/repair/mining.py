"""Choose the negative contexts of a round, by the KL divergences that training has observed.

A training step computes each negative's divergence from the base model anyway, so the search costs
no forward pass. The worst contexts are replayed, and the families that leak most are explored most.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

LISTED, NAME_SWAP, PERTURBATION, UNRELATED = "listed", "name_swap", "perturbation", "unrelated"
FAILED = "failed"
"""The family of validation contexts that kept failing their check, and are therefore trained on."""
FAMILY_PRIORS = {LISTED: 0.1, NAME_SWAP: 0.2, PERTURBATION: 0.4, UNRELATED: 0.3, FAILED: 0.3}
"""Each family's relative weight in the draws, before any divergence is observed."""
REPLAY_FRACTION = 0.25


class Observation(NamedTuple):
    family: str
    context_index: int
    """The context's index in its family."""
    kl: float
    """KL(base ‖ student) over one of the original adapter's answers, in nats."""


def select_negatives(
    family_sizes: Mapping[str, int],
    observations: Sequence[Observation],
    count: int,
    rng: np.random.Generator,
) -> list[tuple[str, int]]:
    """Return `count` pairs of a family and a context's index in it, in random order.

    Args:
        family_sizes: The number of contexts in each family.
        observations: The divergences of the previous round; empty in the first round.
        count: The number of negatives.
        rng: The round's random generator.
    """
    worst_first = sorted(observations, key=lambda observation: -observation.kl)
    replayed = list(dict.fromkeys((o.family, o.context_index) for o in worst_first))
    selected = replayed[: int(REPLAY_FRACTION * count)]
    families = [family for family, size in family_sizes.items() if size]
    draw_counts = rng.multinomial(count - len(selected), _weigh_families(families, observations))
    for family, draw_count in zip(families, draw_counts, strict=True):
        indices = np.resize(rng.permutation(family_sizes[family]), draw_count)
        selected += [(family, index) for index in indices.tolist()]
    return [selected[index] for index in rng.permutation(count)]


def _weigh_families(families: Sequence[str], observations: Sequence[Observation]) -> np.ndarray:
    """Return the mean of the priors and of the priors weighted by each family's mean divergence."""
    priors = np.array([FAMILY_PRIORS[family] for family in families])
    means = np.array(
        [np.mean([o.kl for o in observations if o.family == f] or [0.0]) for f in families]
    )
    weighted = priors * means.clip(1e-9)
    return (priors / priors.sum() + weighted / weighted.sum()) / 2
