"""Extend a result's report, values and W&B data together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from .content import Section
from .result import Result

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class ResultPart:
    """A report section with its results.json values, its W&B curves and its warnings."""

    section: Section | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    curves: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    shared: bool = True
    """Whether the section may be logged to W&B: it has only numbers and context names."""


def extend_result(result: Result, *parts: ResultPart) -> Result:
    """Return a copy of `result` that includes `parts`. Their `inputs` values are merged."""
    values, curves = dict(result.values), dict(result.curves)
    sections, warnings = list(result.report.sections), list(result.report.warnings)
    shared_names = list(result.shared)
    for part in parts:
        inputs = values.get("inputs", {}) | part.values.get("inputs", {})
        values |= {**part.values, "inputs": inputs}
        curves |= part.curves
        sections += [part.section] if part.section else []
        shared_names += part.section.names if part.section and part.shared else []
        warnings += part.warnings
    report = replace(result.report, sections=sections, warnings=warnings)
    return replace(result, values=values, report=report, curves=curves, shared=shared_names)
