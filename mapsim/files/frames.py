"""Read a table from CSV, Parquet, JSON or memory into one normalized DataFrame.

Its columns contain stripped strings or floats. Its index is named "line" or "row", and is 1-based.
"""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from mapsim.errors import MapsimError, require
from mapsim.files.delimited import MissingColumnError, read_delimited, read_rows, validate_columns
from mapsim.files.json import read_json
from mapsim.files.text import validate_file

TableSource = Any
"""A path, a DataFrame, a list of rows as dicts, a dict of columns, or a `datasets.Dataset`."""
MAX_VALUES = 20_000_000  # Parquet is compressed, so the file size does not bound the memory.


def get_table_name(table: TableSource) -> str:
    """Return the table's name for error messages."""
    return str(table) if isinstance(table, str | PathLike) else "The table"


def read_frame(table: TableSource, required_columns: Sequence[str]) -> pd.DataFrame:
    """Read a table with lower-case column names. Each required column occurs once, as text."""
    if _is_delimited(table):
        return read_delimited(table, required_columns, distinct=False)
    frame = _load_frame(table)
    frame = frame.reset_index([name for name in frame.index.names if name not in (None, *frame)])
    frame.columns = [str(name).strip().lower() for name in frame.columns]
    name = get_table_name(table)
    location = f"The JSON table in {name}" if _is_json(table) else name
    validate_columns(location, list(frame.columns), required_columns, distinct=False)
    return _normalize_columns(frame, [name in required_columns for name in frame.columns])


def has_columns(table: TableSource, names: Sequence[str]) -> bool:
    try:
        read_frame(table, [name.strip().lower() for name in names])
    except MissingColumnError:
        return False
    return True


def read_labeled_matrix(table: TableSource) -> pd.DataFrame:
    """Read a matrix: column names keep their case, and the first column has the row names."""
    if not _is_delimited(table):
        frame = _load_frame(table)
        if not (frame.index.equals(pd.RangeIndex(len(frame))) and frame.columns[0] not in (0, "0")):
            frame = frame.reset_index(allow_duplicates=True)
        frame.columns = [str(name).strip() for name in frame.columns]
        return _normalize_columns(frame, [index == 0 for index in range(frame.shape[1])])
    rows, separator = read_rows(table)
    header = rows.pop(min(rows))
    if header[0] and all(len(row) == len(header) + 1 for row in rows.values()):
        header = ["", *header]  # R's write.table omits the corner cell.
    columns = zip_longest(header, *rows.values(), fillvalue="")
    frame = pd.DataFrame(dict(enumerate(columns)), pd.Index([0, *rows], name="line"))
    frame = frame.loc[:, (frame != "").any()]
    frame = frame.iloc[1:].set_axis(frame.iloc[0].tolist(), axis="columns")
    frame.attrs["separator"] = separator
    return frame


def _is_delimited(table: TableSource) -> bool:
    is_path = isinstance(table, str | PathLike)
    return is_path and Path(table).suffix.lower() not in (".parquet", ".pq", ".json")


def _is_json(table: TableSource) -> bool:
    return isinstance(table, str | PathLike) and Path(table).suffix.lower() == ".json"


def _load_frame(table: TableSource) -> pd.DataFrame:
    if _is_json(table):
        frame = _read_json_table(Path(table))
    elif isinstance(table, str | PathLike):
        frame = _read_parquet(Path(table))
    elif hasattr(table, "to_pandas"):
        frame = table.to_pandas()
    else:
        is_rows = isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table)
        require(
            is_rows or isinstance(table, pd.DataFrame | Mapping),
            "A table is a path, a DataFrame, a list of dicts or a Dataset, "
            f"not {type(table).__name__} {table!r:.40}.",
        )
        try:
            frame = pd.DataFrame(table)
        except ValueError as error:
            raise MapsimError(f"The table's columns must be lists of one length: {error}") from None
    require(frame.size, f"{get_table_name(table)} has no rows.")
    return frame


def _read_json_table(path: Path) -> pd.DataFrame:
    """Read a list of rows or an object of columns, which may be one member of an outer object."""
    value = read_json(path)
    members = list(value.values()) if isinstance(value, dict) else []
    tables = [value] if _is_json_table(value) else list(filter(_is_json_table, members))
    require(
        len(tables) == 1,
        f"{path} is JSON with {len(tables)} tables. Expected one list of rows, or one object with "
        "a list of equal length for each column.",
    )
    return pd.DataFrame(tables[0])


def _is_json_table(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(row, dict) for row in value)
    return (
        isinstance(value, dict)
        and all(isinstance(cells, list) and not _is_json_table(cells) for cells in value.values())
        and len(set(map(len, value.values()))) == 1
    )


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow as pa
    import pyarrow.parquet as pq

    validate_file(path)
    try:
        with pq.ParquetFile(path) as file:
            value_count = file.metadata.num_rows * file.metadata.num_columns
            require(
                value_count <= MAX_VALUES,
                f"{path} is too large: {value_count:,} values, and the limit is {MAX_VALUES:,}.",
            )
            return file.read().to_pandas()
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise MapsimError(f"{path} cannot be read as Parquet: {error}") from None


def _normalize_columns(frame: pd.DataFrame, is_text_column: Sequence[bool]) -> pd.DataFrame:
    columns = {}
    for index, (_, column) in enumerate(frame.items()):
        if pd.api.types.is_numeric_dtype(column) and not is_text_column[index]:
            columns[index] = column.to_numpy(float, na_value=float("nan"))
        else:
            cells = zip(column.tolist(), column.isna().tolist(), strict=True)
            columns[index] = ["" if is_missing else str(cell).strip() for cell, is_missing in cells]
    rows = pd.RangeIndex(1, len(frame) + 1, name="row")
    return pd.DataFrame(columns, rows).set_axis(frame.columns, axis="columns")
