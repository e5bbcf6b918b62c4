"""Canonical spellings of column names and context names in a table of cells."""

import re
from unicodedata import normalize


def normalize_column_name(name: object) -> str:
    """Return `name` in lower case, with underscores for spaces and a layer suffix as `_L27`."""
    return re.sub(r"_l0*(\d+)$", r"_L\1", "_".join(normalize_unicode(name).lower().split()))


def normalize_unicode(name: object) -> str:
    """Return `name` in Unicode NFC, the form in which tables hold context names."""
    return normalize("NFC", str(name))


def split_layer(column: str) -> tuple[str, int | None]:
    """Split `directional_L27` into ("directional", 27), and `cosine` into ("cosine", None)."""
    match = re.fullmatch(r"(.+)_L(\d+)", column)
    return (match[1], int(match[2])) if match else (column, None)
