"""Pivot a table of cells into aligned matrices."""

import numpy as np
import pandas as pd

from mapsim.errors import MapsimError, require_choice
from mapsim.leakage.battery.columns import ResolvedColumns, resolve_columns
from mapsim.leakage.battery.results import Grid
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.names import split_layer
from mapsim.leakage.table import KEYS, read_table

MAX_CONTEXTS = 1_000
MAX_CELLS = 100_000


def align_table(table: pd.DataFrame, settings: BatterySettings) -> tuple[Grid, ResolvedColumns]:
    """Return the columns that `settings` names as (sources, targets) matrices, and their roles.

    A context without an analyzable cell is dropped from its axis, so that all-NaN rows and absent
    rows give the same random draws.
    """
    table = read_table(table)
    columns = _resolve_numeric_columns(table, settings)
    source, target = (table[key].to_numpy(object) for key in KEYS)
    for name in settings.stylized:
        require_choice("stylized context", name, sorted({*source, *target}))
    values = {name: table[name].to_numpy() for name in columns.list_required()}

    is_analyzed = (source != target) & ~np.isnan(
        values[columns.predictor] + values[columns.outcome]
    )
    if not is_analyzed.any():
        raise MapsimError(
            f"No cell has both {columns.predictor} and {columns.outcome}, apart from self-cells."
        )
    sources, targets = (
        _list_axis_contexts(names, is_analyzed, settings.inference.sort_contexts)
        for names in (source, target)
    )
    _check_size(len(sources), len(targets))

    row_indices = pd.Index(sources).get_indexer(source)
    column_indices = pd.Index(targets).get_indexer(target)
    is_in_grid = (row_indices >= 0) & (column_indices >= 0)
    matrices = {name: np.full((len(sources), len(targets)), np.nan) for name in values}
    for name, matrix in matrices.items():
        matrix[row_indices[is_in_grid], column_indices[is_in_grid]] = values[name][is_in_grid]
    return Grid(sources, targets, matrices, np.equal.outer(sources, targets)), columns


def _resolve_numeric_columns(table: pd.DataFrame, settings: BatterySettings) -> ResolvedColumns:
    """Resolve the columns. A non-numeric column is an error only if `settings` names it."""
    requested = {split_layer(name)[0] for name in settings.list_named_columns()}
    column_errors = {
        name: reason
        for name, reason in table.attrs["unread"].items()
        if split_layer(name)[0] in requested
    }
    columns = resolve_columns([*table.columns, *column_errors], settings)
    for name in columns.list_required():
        if name in column_errors:
            raise MapsimError(column_errors[name])
    return columns


def _check_size(source_count: int, target_count: int) -> None:
    if max(source_count, target_count) > MAX_CONTEXTS or source_count * target_count > MAX_CELLS:
        raise MapsimError(
            f"The grid has {source_count:,} sources and {target_count:,} targets. "
            f"The battery takes at most {MAX_CONTEXTS:,} of either, and {MAX_CELLS:,} cells."
        )


def _list_axis_contexts(names: np.ndarray, is_analyzed: np.ndarray, sort: bool) -> tuple[str, ...]:
    active = set(names[is_analyzed])
    return tuple(sorted(active) if sort else filter(active.__contains__, dict.fromkeys(names)))
