"""Parse text columns as numbers with a decimal point or comma, and reject ambiguous ones."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from mapsim.errors import MapsimError

MISSING_VALUES = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "-", "–", "—"])

_NUMBER = re.compile(r"[+\-−]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+\-−]?[0-9]+)?")
_FORMATTED_NUMBER = re.compile(r"\W*\d[\d.,'’\s]*\W*")  # 12%, 1 234,5, (0.3)
_AMBIGUOUS_NUMBER = re.compile(r"[+\-−]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_DEFAULT_DECIMAL_MARKS = {",": ".", "\t": ".", ";": ","}  # By the file's separator.


def format_cell_location(
    path: Path | str, frame: pd.DataFrame | pd.Series, row: int, column: str
) -> str:
    """Return a cell's location for error messages. `frame.index` is named "line" or "row"."""
    return f"{path}, {frame.index.name} {row}, column {column!r}"


def parse_numbers(
    path: Path | str, frame: pd.DataFrame, separator: str = ","
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Convert each column of finite numbers to floats, with NaN for missing values.

    Args:
        path: The table's name in error messages.
        frame: Columns of stripped strings or of floats.
        separator: The file's separator, which implies the default decimal mark.

    Returns:
        The numeric columns, and an error message for each other column, by name. The caller raises
        the error only if it uses that column.
    """
    numbers, errors = {}, {}
    for name, column in frame.items():
        try:
            numbers[name] = _require_finite(path, _parse_column(path, column))
        except MapsimError as error:
            errors[name] = str(error)
    text_columns = [frame[name] for name in numbers if frame[name].dtype != float]
    proven_marks = {
        mark for column in text_columns for mark in ".," if _is_proven_decimal_mark(column, mark)
    }
    decimal_mark = (
        proven_marks.pop() if len(proven_marks) == 1 else _DEFAULT_DECIMAL_MARKS.get(separator)
    )
    for column in text_columns:
        if message := _diagnose_decimal_mark(path, column, decimal_mark):
            errors[column.name] = message
            del numbers[column.name]
    return pd.DataFrame(numbers, index=frame.index, dtype=float), errors


def is_text(cells: Iterable[object]) -> bool:
    """Return whether `cells` has a non-missing value, and no value that resembles a number."""
    texts = [text for cell in cells if (text := str(cell).lower()) not in MISSING_VALUES]
    return bool(texts) and not any(
        _NUMBER.fullmatch(text) or _FORMATTED_NUMBER.fullmatch(text) for text in texts
    )


def _parse_column(path: Path | str, column: pd.Series) -> pd.Series:
    if column.dtype == float:
        return column
    if is_text(column.tolist()):
        raise MapsimError(f"{path}, column {column.name!r} holds text, and no number.")
    values = []
    for row, text in zip(column.index.tolist(), column.tolist(), strict=True):
        if _NUMBER.fullmatch(text):
            values.append(float(text.replace(",", ".").replace("−", "-")))
        elif text.lower() in MISSING_VALUES:
            values.append(np.nan)
        else:
            raise MapsimError(
                f"{format_cell_location(path, column, row, column.name)}: {text[:40]!r} is not a "
                "number. Write "
                "numbers without units or thousands separators, and leave a missing one empty."
            )
    return pd.Series(values, column.index, float, column.name)


def _require_finite(path: Path | str, column: pd.Series) -> pd.Series:
    if len(rows := column.index[np.isinf(column)]):
        location = format_cell_location(path, column, rows[0], column.name)
        raise MapsimError(f"{location} is infinite. Give a finite number, or leave it empty.")
    return column


def _select_cells_with_mark(column: pd.Series, mark: str) -> pd.Series:
    return column[column.str.contains(mark, regex=False)]


def _is_proven_decimal_mark(column: pd.Series, mark: str) -> bool:
    """Return whether some cell, such as 0,5, has `mark` where it cannot separate thousands."""
    return not all(map(_AMBIGUOUS_NUMBER.fullmatch, _select_cells_with_mark(column, mark)))


def _diagnose_decimal_mark(
    path: Path | str, column: pd.Series, decimal_mark: str | None
) -> str | None:
    """Return an error message if `column` mixes marks, or its mark may separate thousands."""
    cells_by_mark = {
        mark: cells for mark in ".," if len(cells := _select_cells_with_mark(column, mark))
    }
    if not cells_by_mark:
        return None
    mark, *other_marks = sorted(cells_by_mark, key=lambda mark: len(cells_by_mark[mark]))
    location, text = (
        format_cell_location(path, column, cells_by_mark[mark].index[0], column.name),
        cells_by_mark[mark].iloc[0],
    )
    if other_marks:
        return (
            f"{location}: {text!r} has {mark!r} where other numbers have {other_marks[0]!r}, as in "
            f"{cells_by_mark[other_marks[0]].iloc[0]!r}. Use one decimal mark and no thousands "
            "separators."
        )
    if mark == decimal_mark or _is_proven_decimal_mark(column, mark):
        return None
    return (
        f"{location}: {text!r} could mean {text.replace(mark, '')} or {text.replace(mark, '.')}0. "
        "Remove thousands separators, or show one more decimal."
    )
