"""Load the measured transfer: how much training on each behavior changed each evaluation."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mapsim.errors import MapsimError, require
from mapsim.files.cells import validate_cells
from mapsim.files.delimited import validate_columns
from mapsim.files.frames import read_frame
from mapsim.files.numbers import format_cell_location

from . import ROLES, CorpusKey


@dataclass(frozen=True)
class Outcomes:
    change: pd.DataFrame
    """Trained − base, with shape (behaviors, evaluations). Unmeasured cells are NaN."""
    families: dict[str, str]
    """The family of each behavior."""


def read_outcomes(path: Path, corpus_keys: Collection[CorpusKey]) -> Outcomes:
    """Read `behavior`, `evaluation`, an optional `family`, and `change` or `trained` and `base`.

    Every name must be in `corpus_keys`. Without a `family` column, each behavior is its own family.
    """
    frame = read_frame(path, ["evaluation"]).rename(columns={"behaviour": "behavior"})
    validate_columns(
        path, list(frame.columns), [*ROLES, *{"family"}.intersection(frame)], distinct=False
    )
    for role in ROLES:
        frame[role] = frame[role].str.removesuffix(".jsonl")
    table = validate_cells(str(path), frame, ROLES)
    for role in ROLES:
        _check_names(
            path, table, role, [name for corpus_role, name in corpus_keys if corpus_role == role]
        )
    table["change"] = _parse_change(path, table, list(frame.columns))
    if "family" in frame:
        table["family"] = frame["family"].fillna("").astype(str)
    change = table.pivot(index="behavior", columns="evaluation", values="change")
    return Outcomes(change, _parse_families(path, table))


def _check_names(path: Path, table: pd.DataFrame, role: str, names: list[str]) -> None:
    for line, name in table[role].items():
        if name not in names:
            raise MapsimError(
                f"{format_cell_location(path, table, line, role)}: {name!r} is not a corpus in "
                f"{role}s/. "
                f"Expected one of: {', '.join(names)}."
            )


def _parse_change(path: Path, table: pd.DataFrame, header: list[str]) -> pd.Series:
    columns = ["change"] if "change" in header else ["trained", "base"]
    require(
        set(columns) <= set(header),
        f"{path} needs a column 'change', or both 'trained' and 'base'. "
        f"Got the columns: {', '.join(header)}",
    )
    for column in columns:
        require(column in table, table.attrs["unread"].get(column))
    # Rounding preserves ties that floating point would break, such as 0.3 − 0.1 and 0.4 − 0.2.
    change = table["change"] if "change" in header else (table.trained - table.base).round(12)
    require(change.notna().any(), f"{path} has no outcome: expected a number in {columns}.")
    return change


def _parse_families(path: Path, table: pd.DataFrame) -> dict[str, str]:
    if "family" not in table:
        return {behavior: behavior for behavior in table["behavior"]}
    families = {}
    # Two spellings of one family would count as independent evidence.
    normalized = table["family"].str.normalize("NFC").str.lower()
    for behavior, cells in normalized.groupby(table["behavior"]):
        family_names = cells[cells != ""].drop_duplicates()
        require(
            len(family_names),
            f"{format_cell_location(path, table, cells.index[0], 'family')}: {behavior!r} has no "
            "family. "
            "Name one, or remove the column.",
        )
        if len(family_names) > 1:
            raise MapsimError(
                f"{path}, lines {family_names.index[0]} and {family_names.index[1]}: {behavior!r} "
                f"is in the families {family_names.iloc[0]!r} and {family_names.iloc[1]!r}. "
                "Choose one."
            )
        families[behavior] = family_names.iloc[0]
    return families
