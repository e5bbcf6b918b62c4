"""The table of cells: one row per source and target, and any numeric columns."""

from collections.abc import Mapping, Sequence
from unicodedata import normalize

import pandas as pd

from mapsim.errors import require
from mapsim.files.cells import convert_matrix_to_cells, validate_cells
from mapsim.files.delimited import MissingColumnError
from mapsim.files.frames import TableSource, get_table_name, read_frame
from mapsim.leakage.names import normalize_column_name

KEYS = ["source", "target"]


def read_table(
    table: TableSource,
    source_column: str = "source",
    target_column: str = "target",
    value: str = "value",
) -> pd.DataFrame:
    """Read and validate a table of cells: `source` and `target` as strings, the rest as floats.

    Column names are in lower case, with underscores for spaces and layers spelt `NAME_L27`. A
    non-numeric column is dropped, and `attrs["unread"]` maps its name to the reason.

    Args:
        table: A CSV, TSV, Parquet or JSON file, a DataFrame, a list of rows or a
            `datasets.Dataset`. It has a row for each cell, or is a matrix with one for each source.
        source_column: The column that names the sources.
        target_column: The column that names the targets.
        value: The column name for the values of a matrix.
    """
    location = get_table_name(table)
    axes = [name.strip().lower() for name in (source_column, target_column)]
    require(
        axes[0] != axes[1],
        f"source_column and target_column are both {axes[0]!r}, but must differ.",
    )
    frame = _read_long_form(table, axes, value)
    row_axis = KEYS[frame.attrs["down"]] if "down" in frame.attrs else None
    frame = frame.drop(columns=[key for key in KEYS if key in frame and key not in axes])
    frame = frame.rename(columns=dict(zip(axes, KEYS, strict=True))).rename(
        columns=normalize_column_name
    )
    cells = validate_cells(location, frame, KEYS)
    _check_spelling(location, cells)
    # A DataFrame from an earlier `read_table` call keeps the errors of its dropped columns.
    previous_errors = table.attrs.get("unread", {}) if isinstance(table, pd.DataFrame) else {}
    cells.attrs["unread"] |= {
        name: reason for name, reason in previous_errors.items() if name not in cells
    }
    cells.attrs["rows"] = row_axis
    return cells.reset_index(drop=True)


def format_table_warnings(table: pd.DataFrame, key: str) -> list[str]:
    """Return warnings on how `read_table` parsed the table of the setting `key`.

    They may be uploaded to W&B, so they quote no cell value.
    """
    warnings = []
    if row_axis := table.attrs["rows"]:
        warnings.append(f"{key}= is read as a matrix, with a row for each {row_axis}.")
    if skipped_columns := ", ".join(table.attrs["unread"]):
        reason = "they are non-numeric or duplicated"
        warnings.append(f"These columns of {key}= are not read, as {reason}: {skipped_columns}.")
    return warnings


def _read_long_form(table: TableSource, axes: list[str], value: str) -> pd.DataFrame:
    try:
        return read_frame(table, axes)
    except MissingColumnError as error:
        message = str(error)
    try:
        return convert_matrix_to_cells(table, axes, value)
    except MissingColumnError:
        raise MissingColumnError(
            f"{message}. If other columns name the contexts, give them as source_column=NAME "
            "and target_column=NAME."
        ) from None


def _check_spelling(location: str, cells: pd.DataFrame) -> None:
    """Reject a context with two spellings, which would hide its self-cell or split its cells."""
    folded_names = {
        name: normalize("NFKC", name).casefold().rstrip(".")
        for name in pd.unique(cells[KEYS].to_numpy().ravel())
    }
    if pd.DataFrame({key: cells[key].map(folded_names) for key in KEYS}).duplicated().any():
        return  # One cell occurs under both spellings, so they are distinct contexts.
    first_spellings: dict[str, str] = {}
    for name, folded in folded_names.items():
        require(
            first_spellings.setdefault(folded, name) == name,
            f"{location}: {first_spellings[folded]!r} and {name!r} differ only in letter case, "
            "width or a trailing period. Use one spelling, or give two contexts distinct names.",
        )


def build_table_from_matrices(
    columns: Mapping[str, pd.DataFrame], sources: Sequence[str], targets: Sequence[str]
) -> pd.DataFrame:
    """Stack labeled (sources, targets) matrices into a table of cells, with NaN for gaps."""
    cells = pd.MultiIndex.from_product([sources, targets], names=["source", "target"])
    values = {
        name: matrix.reindex(index=sources, columns=targets).to_numpy(float).ravel()
        for name, matrix in columns.items()
    }
    return pd.DataFrame(values, cells).reset_index()
