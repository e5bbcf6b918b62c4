"""Lay out HTML tables so that no column needs horizontal scrolling, without JavaScript.

A table that is wider than the page is split into subtables, which each repeat the key columns. In a
window that is narrower than a subtable, CSS displays each row as a card.
"""

import math
import numbers
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

MAX_ROWS, MAX_COLUMNS, MAX_TRANSPOSED_COLUMNS = 100, 40, 2000
PAGE_WIDTH, CHARACTER_WIDTH, PADDING_WIDTH, SCROLLBAR_WIDTH = 57, 0.52, 1.0, 1.0
"""Widths in rem. A character is a digit of DejaVu Sans, the widest of the common fonts."""
WORD_BREAK_LENGTH, LABEL_WRAP_LENGTH, PROSE_WRAP_LENGTH = 13, 10, 22
"""Lengths in characters after which a word may break, and short or long text may wrap."""
MAX_LABEL_LENGTH = 40


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    numeric: bool

    @property
    def name_segments(self) -> list[str]:
        """The column name, split at the positions where it may wrap."""
        return re.findall(r".+?(?:[_.](?=[a-zA-Z])|$)", self.name, re.DOTALL)

    @cached_property
    def is_prose(self) -> bool:
        return any(len(cell) > MAX_LABEL_LENGTH for cell in self.cells)

    @cached_property
    def width(self) -> float:
        """The column's minimum width, in rem."""
        max_cell_length = max(map(len, self.cells), default=0)
        cell_length = min(
            max_cell_length,
            PROSE_WRAP_LENGTH if self.numeric or self.is_prose else LABEL_WRAP_LENGTH,
        )
        heading_length = (
            _get_max_word_length(self.name_segments) + 1.5
        )  # Bold text is slightly wider.
        return round(
            PADDING_WIDTH
            + CHARACTER_WIDTH * max(cell_length, heading_length, _get_max_word_length(self.cells)),
            2,
        )


@dataclass(frozen=True)
class Subtable:
    columns: Sequence[Column]

    @property
    def width(self) -> int:
        """The subtable's minimum width, in rem."""
        return math.ceil(SCROLLBAR_WIDTH + sum(column.width for column in self.columns))

    @property
    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))


def split_table(frame: pd.DataFrame) -> tuple[list[Subtable], str]:
    """Return the subtables, and a note on any transposition or truncation of `frame`."""
    row_count, column_count = frame.shape
    if column_count > MAX_COLUMNS >= row_count:
        columns = _transpose_columns(frame.iloc[:, :MAX_TRANSPOSED_COLUMNS])
        displayed_shape = (row_count, min(column_count, MAX_TRANSPOSED_COLUMNS))
        notes = ["Each column of the file is a row here."]
    else:
        head = frame.iloc[:MAX_ROWS, :MAX_COLUMNS]
        columns, displayed_shape, notes = _format_columns(head), head.shape, []
    if displayed_shape != frame.shape:
        displayed_rows, displayed_columns = displayed_shape
        notes.append(
            f"Shown: {displayed_rows} of {row_count} rows "
            f"and {displayed_columns} of {column_count} columns."
        )
    return _split_columns(columns), " ".join(notes)


def _format_columns(frame: pd.DataFrame) -> list[Column]:
    return [
        Column(str(name), list(map(_format_cell, values)), pd.api.types.is_numeric_dtype(values))
        for name, values in frame.items()
    ]


def _transpose_columns(frame: pd.DataFrame) -> list[Column]:
    first_column, *other_columns = _format_columns(frame)
    return [
        Column(first_column.name, [column.name for column in other_columns], numeric=False),
        *(
            Column(name, [column.cells[row] for column in other_columns], numeric=True)
            for row, name in enumerate(first_column.cells)
        ),
    ]


def _split_columns(columns: list[Column]) -> list[Subtable]:
    """Split into the fewest subtables that fit the page, with widths as balanced as possible."""
    key_columns = _select_key_columns(columns)
    groups = _group_interval_columns(columns[len(key_columns) :])
    splits = [list(_pack_columns(key_columns, groups, width)) for width in range(PAGE_WIDTH, 0, -1)]
    return next(split for split in reversed(splits) if len(split) == len(splits[0]))


def _select_key_columns(columns: list[Column]) -> list[Column]:
    """Return the columns that identify a row: the first, and any labels among the next two."""
    label_indices = [
        index for index, column in enumerate(columns[:3]) if not (column.numeric or column.is_prose)
    ]
    return columns[: max(label_indices, default=0) + 1]


def _pack_columns(
    key_columns: list[Column], groups: list[list[Column]], max_width: int
) -> Iterator[Subtable]:
    """Pack column groups greedily into subtables of at most `max_width` rem."""
    packed_columns: list[Column] = []
    for group in groups:
        if packed_columns and Subtable([*key_columns, *packed_columns, *group]).width > max_width:
            yield Subtable([*key_columns, *packed_columns])
            packed_columns = []
        packed_columns += group
    yield Subtable([*key_columns, *packed_columns])


def _group_interval_columns(columns: list[Column]) -> list[list[Column]]:
    """Group each estimate with its `low` and `high` columns, so that no split separates them."""
    groups: list[list[Column]] = []
    for column in columns:
        if groups and len(groups[-1]) < 3 and re.search(r"(\b|_)(low|high)$", column.name):
            groups[-1].append(column)
        else:
            groups.append([column])
    return groups


def _get_max_word_length(texts: list[str]) -> int:
    return min(WORD_BREAK_LENGTH, max(map(len, " ".join(texts).split()), default=0))


def _format_cell(value: object) -> str:
    if pd.isna(value) is True:
        return "–"
    if isinstance(value, numbers.Integral) or not isinstance(value, numbers.Real):
        return str(value)
    number = float(value)
    is_fixed_point = number == 0 or 0.00095 <= abs(number) < 1e6
    return format(number, ".3f" if is_fixed_point else ".1e").replace("-", "−")
