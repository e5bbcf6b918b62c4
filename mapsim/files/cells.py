"""Validate a table of grid cells: two columns name each cell, and the others are its values."""

from collections.abc import Sequence

import pandas as pd

from mapsim.errors import MapsimError, require
from mapsim.files.delimited import MissingColumnError, validate_columns
from mapsim.files.frames import TableSource, get_table_name, read_labeled_matrix
from mapsim.files.numbers import format_cell_location, is_text, parse_numbers

MARGIN_LABELS = ("all", "average", "avg", "mean", "sum", "total")


def validate_cells(source_name: str, frame: pd.DataFrame, axes: Sequence[str]) -> pd.DataFrame:
    """Return the `axes` columns as text and the numeric columns as floats.

    Every row must name a distinct cell. Other columns are dropped, and `attrs["unread"]` maps each
    to an error message, for a caller that needs that column.

    Args:
        source_name: The table's name in error messages.
        frame: The result of `read_frame`.
        axes: The names of the two columns that identify a cell.
    """
    validate_columns(source_name, list(frame.columns), axes, distinct=False)
    # macOS and some editors write é as two code points, which would be a different name.
    names = pd.DataFrame({axis: frame[axis].str.normalize("NFC") for axis in axes})
    for axis in axes:
        if len(unnamed_rows := names.index[names[axis] == ""]):
            raise MapsimError(
                f"{format_cell_location(source_name, names, unnamed_rows[0], axis)} is empty. "
                f"Every row needs its {axes[0]} and its {axes[1]}."
            )
    if (is_duplicate := names.duplicated()).any():
        cell = names[is_duplicate].iloc[0]
        first, second = names.index[(names == cell).all(axis=1)][:2]
        raise MapsimError(
            f"{source_name}, {names.index.name}s {first} and {second}: the cell {' → '.join(cell)} "
            "comes twice. Keep one row per cell, with the mean of any repeats."
        )
    duplicate_columns = list(frame.columns[frame.columns.duplicated()])
    values = frame.drop(columns=[*axes, *duplicate_columns])
    numbers, column_errors = parse_numbers(source_name, values, frame.attrs.get("separator", ","))
    cells = pd.concat([names, numbers], axis=1)
    cells.attrs["unread"] = column_errors | {
        name: f"{source_name} has more than one column {name!r}. Rename or remove one."
        for name in duplicate_columns
    }
    return cells


def convert_matrix_to_cells(
    table: TableSource, axes: Sequence[str], value_column: str
) -> pd.DataFrame:
    """Convert a matrix to long format, with the two `axes` columns and `value_column`.

    The rows are `axes[0]`, unless the corner cell is `axes[1]`. `attrs["down"]` is the index of the
    row axis in `axes`. Raises `MissingColumnError` if the table is not a matrix.
    """
    source_name, frame = get_table_name(table), read_labeled_matrix(table)
    # The row names are in the last column.
    if len(set(frame.iloc[:, -1]) & set(frame.columns)) > 1:
        frame = frame.iloc[:, [-1, *range(frame.shape[1] - 1)]]
    if not _is_matrix(frame, value_column):
        raise MissingColumnError(f"{source_name} is not a matrix.")
    labels, values = frame.iloc[:, 0], frame.iloc[:, 1:]
    values = values.loc[
        :, [name in set(labels) or not is_text(column) for name, column in values.items()]
    ]
    require("" not in values, f"{source_name}: a column of the matrix has values, but no name.")
    validate_columns(source_name, list(values.columns), [])
    for last_label in (labels.iloc[-1], values.columns[-1]):
        require(
            last_label.lower() not in MARGIN_LABELS,
            f"{source_name}: {last_label!r} looks like a margin of the matrix. Remove it, or "
            "rename it.",
        )
    numbers, errors = parse_numbers(source_name, values, frame.attrs.get("separator", ","))
    for message in errors.values():
        raise MapsimError(message)
    numbers = numbers.dropna(how="all")
    row_axis = 1 if frame.columns[0].lower() == axes[1] else 0
    cells = {
        axes[row_axis]: labels[numbers.index].repeat(numbers.shape[1]),
        axes[1 - row_axis]: list(numbers.columns) * len(numbers),
        value_column: numbers.to_numpy().ravel(),
    }
    long_frame = pd.DataFrame(cells)[[*axes, value_column]]
    long_frame.attrs["down"] = row_axis
    return long_frame


def _is_matrix(frame: pd.DataFrame, value_column: str) -> bool:
    """Return whether `frame` is numeric, with row names in its first column."""
    if frame.shape[1] < 3 or len(frame) < 2:
        return False
    labels, header = frame.iloc[:, 0].str.lower(), frame.columns[1:].str.lower()
    if len(set(labels) & set(header)) > 1:
        return True
    # A long-format table repeats its names, or starts with row numbers.
    return (
        labels.is_unique
        and not labels.str.isdigit().all()
        and value_column.lower() not in header
        and not any(is_text(column) for _, column in frame.iloc[:, 1:].items())
    )
