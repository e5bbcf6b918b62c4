"""Predictors that were computed elsewhere, as a table to join to a grid by name."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mapsim.errors import MapsimError, require
from mapsim.files.frames import TableSource, get_table_name
from mapsim.leakage.names import normalize_column_name, normalize_unicode, split_layer
from mapsim.leakage.settings import OUTCOMES
from mapsim.leakage.table import KEYS, format_table_warnings, read_table


@dataclass(frozen=True)
class PredictorFile:
    """The table that `predictor_file=` names."""

    path: Path
    values: pd.DataFrame
    """The numeric columns, indexed by source and target."""

    @classmethod
    def read(cls, table: TableSource, outcome: str = "logprob", **layout: str) -> PredictorFile:
        """Read a table of predictors, and drop its outcome columns.

        Args:
            table: Anything that `read_table` accepts.
            outcome: The outcome column, which is dropped along with the built-in outcomes.
            layout: Further keyword arguments of `read_table`.
        """
        values = read_table(table, **layout).set_index(KEYS)
        values = values.drop(columns=[*OUTCOMES, normalize_column_name(outcome)], errors="ignore")
        column_errors = " ".join(values.attrs["unread"].values())
        name = get_table_name(table)
        require(
            len(values.columns),
            f"{name} needs a column of numbers besides the outcome, {outcome}. "
            f"{column_errors}".strip(),
        )
        return cls(Path(name), values)

    def has_predictor(self, name: str) -> bool:
        """Return whether the file has the column `name`, or that predictor at any layer.

        Raises:
            MapsimError: If a matching column could not be parsed as numbers.
        """

        def is_match(column: str) -> bool:
            return normalize_column_name(name) in (column, split_layer(column)[0])

        for column in filter(is_match, self.values.attrs["unread"]):
            raise MapsimError(self.values.attrs["unread"][column])
        return any(map(is_match, self.values.columns))

    def get_default_predictor(self) -> str:
        """Return the file's only predictor, or `directional` if it is one of several."""
        families = {split_layer(column)[0] for column in self.values.columns}
        require(
            self.has_predictor("directional") or len(families) == 1,
            f"{self.path} has the columns {', '.join(self.values)}. Choose one with predictor=.",
        )
        return families.pop() if len(families) == 1 else "directional"

    def validate_coverage(self, sources: Collection[str], targets: Collection[str]) -> list[str]:
        """Return warnings about cells and contexts that the file and the grid do not share.

        Raises:
            MapsimError: If the file covers no cell of the grid.
        """
        sources, targets = (
            list(map(normalize_unicode, sources)),
            list(map(normalize_unicode, targets)),
        )
        cells = {(source, target) for source in sources for target in targets if source != target}
        covered = cells & set(self.values.dropna(how="all").index)
        file_contexts = {name for cell in self.values.index for name in cell}
        unknown_contexts = ", ".join(sorted(file_contexts - {*sources, *targets})[:9])
        require(
            covered,
            f"No row of {self.path} is a cell of the grid, whose sources are {', '.join(sources)} "
            f"and whose targets are {', '.join(targets)}. Names must match exactly.",
        )
        notes = format_table_warnings(self.values, "predictor_file")
        if unknown_contexts:
            notes.append(
                f"{self.path.name} names contexts that the grid lacks: {unknown_contexts}."
            )
        if covered != cells:
            notes.append(f"{self.path.name} covers {len(covered)} of the {len(cells)} cells.")
        return notes

    def join_to(self, table: pd.DataFrame) -> pd.DataFrame:
        """Left-join the file's predictors, replacing columns of the same name at any layer."""
        families = {split_layer(column)[0] for column in self.values.columns}
        replaced = [column for column in table.columns if split_layer(column)[0] in families]
        cells = pd.MultiIndex.from_frame(table[KEYS].map(normalize_unicode))
        merged = table.drop(columns=replaced).join(self.values.reindex(cells).set_axis(table.index))
        merged.attrs["unread"] = table.attrs.get("unread", {}) | self.values.attrs["unread"]
        return merged
