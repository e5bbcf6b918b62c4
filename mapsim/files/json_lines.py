"""Write rows as JSON Lines that the `datasets` library can load."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from mapsim.files.records import Row

from .serialization import to_json_compatible

INTEGER = r"-?(0|[1-9][0-9]{0,17})"
"""No leading zero and at most 18 digits, so an identifier such as 007 stays a string."""
CELL_PARSERS: dict[str, Callable[[str], object]] = {
    INTEGER: int,
    rf"{INTEGER}(\.[0-9]+)?([eE][-+]?[0-9]+)?|(?i:nan)": float,
    "(?i:true|false)": lambda cell: cell.strip().lower() == "true",
}
"""By the pattern that every cell of a column must match. The first that does is used."""

type ColumnParsers = dict[str, Callable[[str], object]]


def infer_column_parsers(rows: Iterable[Row], text_columns: Collection[str]) -> ColumnParsers:
    """Return a parser for each CSV or TSV column that contains only numbers or only booleans.

    Args:
        rows: All rows of a source. Those of other formats already have types, and are skipped.
        text_columns: The lower-case names of the columns that always stay strings.
    """
    patterns_by_column = defaultdict[str, list[str]](lambda: list(CELL_PARSERS))
    for row in rows:
        for key, cell in row.fields.items() if row.is_delimited else ():
            if key.lower() not in text_columns:
                patterns = patterns_by_column[key]
                patterns[:] = [
                    pattern for pattern in patterns if re.fullmatch(pattern, cell.strip())
                ]
    return {
        key: CELL_PARSERS[patterns[0]] for key, patterns in patterns_by_column.items() if patterns
    }


def encode_line(fields: Mapping[str, Any]) -> bytes:
    """Return one line of strict JSON, with null for NaN and infinity."""
    # JSON has no type for Parquet's dates and decimals.
    line = json.dumps(to_json_compatible(dict(fields)), ensure_ascii=False, default=str)
    return f"{line}\n".encode()


def join_lines(original_lines: list[bytes], added_lines: list[bytes], schema_bytes: int) -> bytes:
    """Concatenate the lines so that every field first occurs within `schema_bytes`.

    In a larger file, each line that introduces a field too late moves to the start.
    """
    lines = [*original_lines, *added_lines]
    if sum(map(len, lines)) < schema_bytes:
        return b"".join(lines)
    known_paths, offset = set[str](), 0
    moved_lines, other_lines = list[bytes](), list[bytes]()
    for index, line in enumerate(lines):
        if index == len(original_lines):
            # An added row may lack a nested field, or give it another type, so one always moves.
            known_paths.clear()
        paths = set(_list_field_paths(json.loads(line)))
        # The other half is a margin for the lines that move.
        is_late = offset > schema_bytes // 2 or index >= len(original_lines)
        (moved_lines if is_late and not paths <= known_paths else other_lines).append(line)
        known_paths |= paths
        offset += len(line)
    return b"".join([*moved_lines, *other_lines])


def _list_field_paths(value: object, path: str = "") -> Iterator[str]:
    """Yield the path of every scalar in `value` that is not null."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _list_field_paths(item, f"{path}/{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _list_field_paths(item, path)
    elif value is not None:
        yield path
