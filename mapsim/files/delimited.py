"""Read CSV and TSV as Excel and R save them, and write CSV with formulas escaped."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import pandas as pd

from mapsim.errors import MapsimError, require
from mapsim.files.text import DEFAULT_MAX_BYTES, read_text

SEPARATORS = ",;\t|"
MAX_HEADER_SEARCH_LINES = 50  # lines

_NO_SEPARATOR = "\x1f"
# A spreadsheet evaluates a matching cell unless it starts with an apostrophe. A match with leading
# apostrophes gets one more, so that removing one always restores the text.
_FORMULA = re.compile(r"['\s]*[=+\-@]")

RowsByLine = dict[int, list[str]]  # cells by line number


class MissingColumnError(MapsimError):
    """A table lacks a required column. A caller may catch this to try another layout."""


def read_delimited(
    path: Path | str,
    required_columns: Sequence[str],
    max_bytes: int = DEFAULT_MAX_BYTES,
    max_rows: int | None = None,
    distinct: bool = True,
) -> pd.DataFrame:
    """Return a table of stripped strings with lower-case column names, indexed by line number.

    Lines above the header, empty rows and row names are dropped. `attrs["separator"]` is the
    detected separator.

    Args:
        path: A UTF-8 CSV or TSV file.
        required_columns: The header is the first line that contains all of these names.
        max_bytes: The maximum file size.
        max_rows: Parsing stops after this many rows.
        distinct: If False, columns that are not required may share a name.
    """
    lines = io.StringIO(read_text(path, max_bytes)).readlines()
    start, separator = _find_header(path, lines[:MAX_HEADER_SEARCH_LINES], required_columns)
    header = _parse_header_names(lines[start], separator)
    if len(header) == 1:
        separator = _detect_single_column_separator(lines[start + 1 :][:max_rows])
    validate_columns(path, [name for name in header if name], required_columns, distinct)
    rows = _read_rows(path, lines, start + 1, separator, max_rows)
    if _has_row_names(list(rows.values()), len(header)):
        header = ["", *header]
    frame = _build_frame(path, rows, header)
    frame.attrs["separator"] = separator
    return frame


def read_rows(path: Path | str, max_bytes: int = DEFAULT_MAX_BYTES) -> tuple[RowsByLine, str]:
    """Return the rows and the separator of a file with an unknown header, or without one.

    The separator is the one that splits the most lines. Title lines above the table are dropped.
    """
    lines = io.StringIO(read_text(path, max_bytes)).readlines()
    require(any(map(str.strip, lines)), f"{path} is empty.")
    # The comma comes last, since it is also a decimal mark and a part of names.
    cell_counts = {
        separator: [
            sum(map(bool, _parse_header_names(line, separator)))
            for line in lines[:MAX_HEADER_SEARCH_LINES]
        ]
        for separator in reversed(SEPARATORS)
    }
    separator = max(
        cell_counts,
        key=lambda candidate: sum(cell_count > 1 for cell_count in cell_counts[candidate]),
    )
    median_count = median(
        [cell_count for cell_count in cell_counts[separator] if cell_count > 1] or [1]
    )
    min_count = max(2, median_count - 1)  # The corner of a matrix may be empty.
    start = next(
        (
            index
            for index, cell_count in enumerate(cell_counts[separator])
            if cell_count >= min_count
        ),
        0,
    )
    rows = _read_rows(path, lines, start, separator, None)
    require(rows, f"{path} is empty.")
    return rows, separator


def validate_columns(
    path: Path | str, names: Sequence[str], required_columns: Sequence[str], distinct: bool = True
) -> None:
    """Raise if a required column is missing or duplicated; with `distinct`, on any duplicate."""
    counts = Counter(names)
    if missing := [name for name in required_columns if name not in counts]:
        header_text = ", ".join(names)
        raise MissingColumnError(
            f"{path} has no column {' or '.join(map(repr, missing))}. "
            f"Its header reads: {header_text[:200]}{'…' if len(header_text) > 200 else ''}"
        )
    if duplicate_names := [
        name for name in (names if distinct else required_columns) if counts[name] > 1
    ]:
        raise MapsimError(
            f"{path} has more than one column {duplicate_names[0]!r}. Rename or remove one."
        )


def write_csv(frame: pd.DataFrame, path: Path | str) -> None:
    """Write `frame` without its index. Formulas are escaped, and floats round-trip exactly."""
    # A float32's shortest representation would parse to a different float64.
    escaped = frame.astype(dict.fromkeys(frame.select_dtypes("float32").columns, "float64"))
    for name in escaped.select_dtypes(exclude=["number", "bool"]).columns:
        escaped[name] = escaped[name].astype(object).map(_escape_formula)
    text = escaped.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")
    # Excel needs the byte-order mark to show anything beyond ASCII; other tools prefer none.
    Path(path).write_text(text, encoding="utf-8" if text.isascii() else "utf-8-sig", newline="")


def _escape_formula(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _clean_cell(cell: str) -> str:
    cell = cell.strip()
    return cell[1:].lstrip() if cell.startswith("'") and _FORMULA.match(cell) else cell


def _split_line(line: str, separator: str) -> list[str]:
    """Split a line without strict quoting, since it may be a title or use another separator."""
    line = line[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _parse_header_names(line: str, separator: str) -> list[str]:
    return [_clean_cell(cell).lower() for cell in _split_line(line, separator)]


def _find_header(
    path: Path | str, lines: list[str], required_columns: Sequence[str]
) -> tuple[int, str]:
    """Return the index and separator of the line that contains the most required columns."""
    candidates = [
        (index, separator, _parse_header_names(line, separator))
        for index, line in enumerate(lines)
        if line.strip()
        for separator in SEPARATORS
    ]
    if not candidates:
        raise MapsimError(
            f"{path} is empty. It needs a header with: {', '.join(required_columns)}."
        )

    def score_header(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
        names = candidate[2]
        return len(set(required_columns) & set(names)), sum(map(bool, names)) > 1

    index, separator, _ = max(candidates, key=score_header)
    return index, separator


def _detect_single_column_separator(lines: list[str]) -> str:
    """Return `_NO_SEPARATOR`, so that commas stay in the text, unless R wrote row names."""
    for separator in SEPARATORS:
        if _has_row_names([_split_line(line, separator) for line in lines if line.strip()], 1):
            return separator
    return _NO_SEPARATOR


def _has_row_names(rows: list[list[str]], cell_count: int) -> bool:
    """Detect R's `write.table` format, whose column of row numbers has no header cell."""
    return (
        all(len(row) == cell_count + 1 and row[0].isdigit() for row in rows)
        and len({row[0] for row in rows}) == len(rows)
        and any(row[-1] for row in rows)
    )


def _read_rows(
    path: Path | str, lines: list[str], start: int, separator: str, max_rows: int | None
) -> RowsByLine:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows, line_number = {}, start + 1
    try:
        for cells in reader:
            if any(row := [_clean_cell(cell) for cell in cells]):
                rows[line_number] = row
            if len(rows) == max_rows:
                break
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise MapsimError(
            f"{path}, line {line_number}: cannot be split into cells ({error}). A cell that starts "
            "with "
            'a quotation mark must end with one, and any inside it are doubled ("").'
        ) from None
    return rows


def _build_frame(path: Path | str, rows: RowsByLine, header: list[str]) -> pd.DataFrame:
    """Return the named columns. Leading unnamed ones are row names; others must be empty."""
    if not rows:
        raise MapsimError(f"{path} has a header but no rows.")
    named_indices = [index for index, name in enumerate(header) if name]
    unnamed_indices = [index for index in range(named_indices[0], len(header)) if not header[index]]
    for line_number, row in rows.items():
        row += [""] * (len(header) - len(row))
        for index in [*unnamed_indices, *range(len(header), len(row))]:
            if row[index]:
                raise MapsimError(
                    f"{path}, line {line_number}: {row[index][:40]!r} is in column {index + 1}, "
                    "which has no header. Name the column, or quote cells that contain the "
                    "separator."
                )
    cells = [[row[index] for index in named_indices] for row in rows.values()]
    return pd.DataFrame(
        cells, pd.Index(list(rows), name="line"), [header[index] for index in named_indices]
    )
