"""Stream rows from files, from a Hugging Face dataset, or from memory."""

import csv
import glob
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from mapsim.errors import MapsimError, require
from mapsim.files.delimited import MAX_HEADER_SEARCH_LINES, SEPARATORS, validate_columns
from mapsim.files.json import parse_json, read_json
from mapsim.files.text import DEFAULT_MAX_BYTES, read_text, validate_file

from .validation import LowercaseKeyDict, validate_schema

# OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT.
DATASET_NAME = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<config>[\w.-]+)(?=:))?(:(?P<split>\w.*))?"
)
FILE_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,7}$")
HEADER_NAMES = {"messages", "conversations", "conversation", "chosen"}
"""Every row layout has one of these columns, which distinguishes a header from a title line."""
HEADER_NAMES |= {"prompt", "instruction", "question", "query", "input"}
"""Every layout of rows has one of these columns, which tells a header from a title above it."""


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    """The row's non-null fields, with their original keys."""
    location: str
    """The location for error messages: "train.jsonl, line 3", or "train, row 3"."""
    line_number: int
    """The line in a text file, or else the 1-based row number."""
    raw_line: str | None = None
    """For JSON Lines, the raw line including its line ending."""
    is_delimited: bool = False
    """Whether it comes from a CSV or TSV file, so that every field is a string."""

    def get_normalized_fields(self) -> dict[str, Any]:
        """Return the fields with lower-case keys."""
        return validate_schema(self.fields, LowercaseKeyDict, self.location)


def read_records(source: object, name: str, max_bytes: int = DEFAULT_MAX_BYTES) -> Iterator[Row]:
    """Yield the rows of `source`, and raise if it has none.

    Args:
        source: A JSON Lines, JSON, Parquet, CSV or TSV file; a glob or a list of such files; a
            dataset's name or saved directory; or a list of mappings, a DataFrame or a Dataset.
        name: The name of an in-memory source in error messages.
        max_bytes: The maximum size of each file.
    """
    for part in source if _is_list_of_paths(source) else [source]:  # type: ignore[attr-defined]
        row_count = 0
        for row in (
            _read_path_or_dataset(part, max_bytes)
            if isinstance(part, str | Path)
            else _read_in_memory(part, name)
        ):
            row_count += 1
            yield row
        require(row_count, f"{describe_source(part, name)} contains no rows.")


def describe_source(source: object, name: str) -> str:
    """Return the source's name for messages: its paths, or `name` if it is in memory."""
    if _is_list_of_paths(source):
        return ", ".join(map(str, source))  # type: ignore[call-overload]
    return str(source) if isinstance(source, str | Path) else name


def _is_list_of_paths(source: object) -> bool:
    if not isinstance(source, Sequence) or isinstance(source, str) or not source:
        return False
    return all(isinstance(item, str | Path) for item in source)


def _read_path_or_dataset(source: str | Path, max_bytes: int) -> Iterator[Row]:
    path = Path(source).expanduser()
    if not path.exists() and (matches := sorted(glob.glob(str(path), recursive=True))):  # noqa: PTH207
        for matched_path in matches:
            yield from _read_file(Path(matched_path), max_bytes)
    elif (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        from datasets import load_from_disk

        yield from _read_in_memory(load_from_disk(str(path)), str(path))
    elif dataset_match := parse_dataset_name(source):
        yield from _read_in_memory(_download_dataset(dataset_match), dataset_match[0])
    else:
        yield from _read_file(path, max_bytes)


def parse_dataset_name(source: str | Path) -> re.Match[str] | None:
    """Match a Hub dataset name. A possibly mistyped path never matches, so it is not sent there."""
    match = DATASET_NAME.fullmatch(source) if isinstance(source, str) else None
    if not match or FILE_EXTENSION.search(match["name"]) or Path(match["name"]).parent.exists():
        return None
    return match


def _download_dataset(match: re.Match[str]) -> object:
    from datasets import load_dataset

    try:
        return load_dataset(match["name"], match["config"], split=match["split"])
    except Exception as error:  # The Hub, the network and each format raise different types.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise MapsimError(
            f"{match[0]}: no such file, and no dataset of that name could be loaded ({cause}). "
            "A dataset is named OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT."
        ) from error


def _read_in_memory(source: object, name: str) -> Iterator[Row]:
    if isinstance(source, Mapping):  # A DatasetDict.
        require(
            "train" in source or len(source) == 1,
            f"{name} has the splits {', '.join(map(str, source))}. Give one, as a list of rows.",
        )
        source = source.get("train", next(iter(source.values())))
    if isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    if not isinstance(source, Iterable):
        raise MapsimError(f"{name}: expected a file or a list of rows, not {source!r:.60}.")
    return _number_rows(map(_convert_numpy_values, source), name)


def _number_rows(values: Iterable[Any], name: str) -> Iterator[Row]:
    for number, value in enumerate(values, start=1):
        is_row = isinstance(value, Row)  # It keeps the location in its file.
        yield value if is_row else _make_row(value, f"{name}, row {number}", number)


def _convert_numpy_values(value: Any) -> Any:
    """Convert pandas' arrays to lists, its NaN to None, and NumPy scalars to Python's."""
    if isinstance(value, str | Row):
        return value
    if isinstance(value, Mapping):
        return {key: _convert_numpy_values(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | list | tuple):
        return [_convert_numpy_values(item) for item in value]
    if pd.isna(value) is True:
        return None
    return value.item() if isinstance(value, np.generic) else value


def _make_row(value: object, location: str, number: int, text: str | None = None) -> Row:
    fields = validate_schema(value, dict[Any, Any], location)
    non_null_fields = {str(key): item for key, item in fields.items() if item is not None}
    return Row(non_null_fields, location, number, text)


def _read_file(path: Path, max_bytes: int) -> Iterator[Row]:
    validate_file(path, max_bytes)
    if path.suffix.lower() in {".parquet", ".pq"}:
        return _number_rows(_read_parquet_rows(path), str(path))
    if path.suffix.lower() in {".csv", ".tsv"}:
        return _read_delimited_rows(path, max_bytes)
    return _read_json_rows(path, max_bytes)


def _read_json_rows(path: Path, max_bytes: int) -> Iterator[Row]:
    """Read JSON Lines or an array, by content: `Dataset.to_json` writes lines to .json files."""
    has_rows = False
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            for line_number, line in enumerate(file, start=1):
                if not has_rows and line.lstrip().startswith("["):
                    yield from _number_rows(read_json(path, max_bytes), str(path))
                    return
                if line.strip():
                    has_rows = True
                    yield _make_row(
                        parse_json(line, path, line_number),
                        f"{path}, line {line_number}",
                        line_number,
                        line,
                    )
    except UnicodeDecodeError:
        read_text(path, max_bytes)  # Raises an error with the line number.
        raise


def _read_parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with pq.ParquetFile(path) as file:
            rows = (row for batch in file.iter_batches(1000) for row in batch.to_pylist())
            # `datasets` stores objects of mixed schemas as this extension type.
            if "arrow.json" in str(file.schema_arrow):
                from datasets import Features

                rows = map(Features.from_arrow_schema(file.schema_arrow).decode_example, rows)  # type: ignore[assignment]
            yield from rows
    except (pa.ArrowException, OSError) as error:
        raise MapsimError(f"{path} cannot be read as Parquet: {error}") from None


def _read_delimited_rows(path: Path, max_bytes: int) -> Iterator[Row]:
    """Read CSV or TSV. Cells are not stripped, since their whitespace is training text."""
    lines = io.StringIO(read_text(path, max_bytes)).readlines()
    start = next(
        (index for index, text in enumerate(lines[:MAX_HEADER_SEARCH_LINES]) if _is_header(text)), 0
    )
    header_line = next(filter(str.strip, lines[start:]), "").lstrip()
    separator = max(SEPARATORS, key=header_line.count)
    has_space_after_separator = f"{separator} " in header_line  # Fields are separated as in "a, b".
    reader = csv.reader(
        lines[start:], delimiter=separator, skipinitialspace=has_space_after_separator, strict=True
    )
    header: list[str] = []
    line_number = start + 1
    try:
        for cells in reader:
            is_non_empty = any(map(str.strip, cells))
            if header and is_non_empty:
                require(
                    not any(map(str.strip, cells[len(header) :])),
                    f"{path}, line {line_number}: more cells than the header has names. "
                    f"Put quotation marks around a cell that contains {separator!r}.",
                )
                fields = {
                    key: cell for key, cell in zip(header, cells, strict=False) if key and cell
                }
                yield Row(fields, f"{path}, line {line_number}", line_number, is_delimited=True)
            elif is_non_empty:
                header = [cell.strip() for cell in cells]
                # An empty last name would hide the overflow of an unquoted cell.
                while not header[-1]:
                    header.pop()
                validate_columns(path, [key for key in header if key], [])
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise MapsimError(
            f"{path}, line {line_number}: cannot be split into cells ({error})."
        ) from None


def _is_header(line: str) -> bool:
    cells = re.split(f"[{SEPARATORS}]", line.lower())
    return any(cell.strip().strip('"') in HEADER_NAMES for cell in cells)
