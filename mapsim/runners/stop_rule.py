"""Decide which broken limits stop a training run."""

from collections.abc import Mapping, Sequence
from typing import Any

from mapsim.evaluation.results import BROKEN, HOLDS

LimitRow = Mapping[str, Any]
"""A row of `SuiteResult.limits`."""


class StopRule:
    """Stops training at a regression, but not at a target that training has yet to reach.

    A limit is enforced from the start if the initial model meets it, and otherwise from the first
    audit in which it holds.
    """

    def __init__(self) -> None:
        self._enforced_keys: set[tuple[Any, ...]] = set()

    def initialize(self, limits: Sequence[LimitRow]) -> list[LimitRow]:
        """Record the initial model's limits, and return those that are not enforced yet."""
        self._enforced_keys = {_get_key(limit) for limit in limits if _is_initially_met(limit)}
        return [limit for limit in limits if _get_key(limit) not in self._enforced_keys]

    def update(self, limits: Sequence[LimitRow]) -> list[LimitRow]:
        """Record a later audit's limits, and return the enforced ones that are broken."""
        self._enforced_keys |= {_get_key(limit) for limit in limits if limit["status"] == HOLDS}
        return [
            limit
            for limit in limits
            if limit["status"] == BROKEN and _get_key(limit) in self._enforced_keys
        ]


def format_limit(limit: LimitRow) -> str:
    return f"{limit['limit']}={limit['bound']} of {limit['behavior']} in '{limit['context']}'"


def _is_initially_met(limit: LimitRow) -> bool:
    """Return whether to enforce `limit` from the start.

    An undecided maximum is enforced, since a small sample must not exempt a leak. An undecided
    minimum is not: truncated answers leave it undecided even at a rate of 0.
    """
    is_maximum = limit["limit"].startswith("max_")
    return bool(limit["status"] != BROKEN if is_maximum else limit["status"] == HOLDS)


def _get_key(limit: LimitRow) -> tuple[Any, ...]:
    return tuple(limit[column] for column in ("behavior", "context", "limit", "bound"))
