"""Load the rows that a trainer trains on: its converted data sets, without held-out rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from mapsim.errors import MapsimError, prefix_errors, require
from mapsim.files.conversations import MAX_TRAINING_FILE_BYTES, parse_conversation
from mapsim.files.records import Row, read_records

from .dataset_location import DatasetLocation

RowConverter = Callable[[Mapping[str, Any]], dict[str, Any] | None]
"""From a row's fields to those that the trainer trains on, or to None if it skips the row."""


@dataclass(frozen=True)
class DatasetEntry:
    location: DatasetLocation
    convert_row: RowConverter | None = None
    sample_count: int | None = None
    """The size of a random sample that replaces the rows. It repeats rows if it is larger."""
    max_row_count: int | None = None
    """The number of leading rows to keep."""


@dataclass(frozen=True)
class DataPlan:
    entries: list[DatasetEntry] = field(default_factory=list)
    validation_size: float = 0
    """The held-out rows: a fraction, or from 1 a count."""
    seed: int = 42
    holds_out_last_rows: bool = False
    """Whether the validation split is the end of the shuffled rows, rather than their start."""
    convert_explicit_row: RowConverter | None = None
    """Applies the settings that are not specific to a data set to the rows of `train=`."""


@dataclass(frozen=True)
class LoadedRows:
    rows: list[Row]
    is_converted: bool = False
    """Whether the rows were rewritten, so that their layout differs from their files'."""
    skipped_count: int = 0
    """The number of rows that the trainer skips as malformed."""


def load_planned_rows(plan: DataPlan) -> LoadedRows:
    """Return the training split of the plan's data sets, in the order of their files."""
    rng = np.random.default_rng(plan.seed)
    rows: list[tuple[Row, RowConverter | None]] = []
    for entry in plan.entries:
        records = entry.location.read_rows()
        if entry.sample_count:
            all_rows = list(records)
            indices = np.resize(rng.permutation(len(all_rows)), entry.sample_count)
            records = (all_rows[index] for index in indices)
        rows += [(row, entry.convert_row) for row in islice(records, entry.max_row_count)]
    return _convert_rows([rows[index] for index in select_training_indices(len(rows), plan)])


def load_explicit_rows(source: object, plan: DataPlan) -> LoadedRows:
    """Return all rows of `train=`, which replaces the plan's data sets and validation split."""
    rows = read_records(source, "train", MAX_TRAINING_FILE_BYTES)
    return _convert_rows([(row, plan.convert_explicit_row) for row in rows])


def select_training_indices(row_count: int, plan: DataPlan) -> list[int]:
    """Return the indices that `Dataset.train_test_split` leaves for training, sorted."""
    size = plan.validation_size
    held_out_count = int(size) if size >= 1 else math.ceil(size * row_count)
    require(
        held_out_count < row_count,
        f"No row is left to train on: of {row_count:,} rows, {held_out_count:,} are held out.",
    )
    order = np.random.default_rng(plan.seed).permutation(row_count)
    start = 0 if plan.holds_out_last_rows else held_out_count
    return sorted(order[start : start + row_count - held_out_count].tolist())


def _convert_rows(rows: list[tuple[Row, RowConverter | None]]) -> LoadedRows:
    """Convert the rows, but keep their layout if mapsim reads all of them as the trainer does."""
    pairs = []
    for row, convert_row in rows:
        with prefix_errors(row.location):
            fields = convert_row(row.fields) if convert_row else row.fields
        if fields is not None:
            pairs.append((row, replace(row, fields=fields, raw_line=None)))
    require(pairs, f"The trainer skips all {len(rows):,} rows, since their roles do not alternate.")
    is_converted = not all(_is_equivalent(*pair) for pair in pairs)
    kept_rows = [converted if is_converted else original for original, converted in pairs]
    return LoadedRows(kept_rows, is_converted, len(rows) - len(pairs))


def _is_equivalent(original: Row, converted: Row) -> bool:
    return original.fields == converted.fields or (
        _parse_training_content(original) == _parse_training_content(converted)
    )


def _parse_training_content(row: Row) -> object:
    """Return what determines the row's tokens and labels, or the reason why it is unusable."""
    try:
        parsed = parse_conversation(row.get_normalized_fields(), row.location)
    except MapsimError as error:
        return str(error)
    return parsed and (parsed.messages, parsed.trained_indices, parsed.template_kwargs)
