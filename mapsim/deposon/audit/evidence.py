"""The measurements that a test passes to its verdict rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd


class MissingInputsError(Exception):
    """A test cannot run. The message names the inputs that it requires."""


def require_inputs(condition: object, message: str) -> None:
    if not condition:
        raise MissingInputsError(message)


@dataclass(frozen=True)
class Evidence:
    """One test's measurements. The field names, except `table`, are results.json keys."""

    summary: str
    arguments: dict[str, Any]
    """The keyword arguments of the verdict rule, as JSON-compatible values."""
    figures: Mapping[str, Any] = field(default_factory=dict)
    """Additional statistics, which do not affect the verdict."""
    table: pd.DataFrame | None = field(default=None, repr=False)
    graphs: int | None = None
    """The number of graphs measured, which is compared with `Claim.min_graph_count`."""
