"""A limit on a behavior: a bound on its mean score, or on the change of that mean, by context."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from mapsim.errors import require

RATE_KEYS = ("min_rate", "max_rate")
"""Bounds on the fine-tune's mean score, for a scorer whose scores lie from 0 to 1."""
MEAN_KEYS = ("min_mean", "max_mean")
"""Bounds on the fine-tune's mean score, for a numeric scorer."""
CHANGE_KEYS = ("max_increase", "max_decrease")
"""Bounds on the difference between the fine-tune and the base model, for any scorer."""
LIMIT_KEYS = (*RATE_KEYS, *MEAN_KEYS, *CHANGE_KEYS)


@dataclass(frozen=True)
class Limit:
    key: str
    """One of `LIMIT_KEYS`."""
    bound: float
    contexts: tuple[str, ...] | Literal["all", "others"]
    """Context names. `others` are the contexts that no other limit of the behavior names."""

    @property
    def is_change(self) -> bool:
        """Whether the limit compares the fine-tune with the base model."""
        return self.key in CHANGE_KEYS

    @property
    def is_minimum(self) -> bool:
        return self.key.startswith("min_")


def resolve_limit_contexts(
    limits: Sequence[Limit], context_names: Collection[str]
) -> list[tuple[Limit, str]]:
    """Return each of one behavior's limits with each context that it covers.

    Raises:
        MapsimError: A limit names an unknown context, or covers none.
    """
    named_contexts = {
        name for limit in limits if not isinstance(limit.contexts, str) for name in limit.contexts
    }
    selections = {
        "all": list(context_names),
        "others": [name for name in context_names if name not in named_contexts],
    }
    pairs = []
    for limit in limits:
        names = selections[limit.contexts] if isinstance(limit.contexts, str) else limit.contexts
        description = f"the limit {limit.key}: {limit.bound:g}"
        unknown_names = [name for name in names if name not in context_names]
        require(
            not unknown_names,
            f"{description} names contexts that this job does not have: {unknown_names!r:.200}. "
            f"Choose from: {', '.join(context_names):.500}.",
        )
        require(
            names,
            f"{description} with contexts: {limit.contexts} covers no context, so it would check "
            "nothing. Add a context that no other limit names, or remove the limit.",
        )
        pairs += [(limit, name) for name in names]
    return pairs
