"""The return type of every stage."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path, PurePath, PurePosixPath
from typing import TYPE_CHECKING, Any

from .content import Report, Table

if TYPE_CHECKING:
    import pandas as pd

REPORT_FILE_NAME = "report.html"
"""The report's file name. In `Result.shared`, it allows the report's text to go to W&B."""


class FileName(PurePosixPath):
    """A value that names one of `Result.files`, relative to the job directory in results.json."""


@dataclass(frozen=True, repr=False)
class Result:
    """A stage's values, tables and HTML report.

    `result.NAME` returns the table NAME.csv as a DataFrame or, if there is no such table, that key
    of results.json. Printing a result shows its summary, and a notebook displays its report.
    """

    values: Mapping[str, Any]
    """The stage's keys of results.json: numbers, strings, and lists, dicts and dataclasses of them.
    `inputs` holds hashes of the stage's inputs. A relative `PurePath` names one of `files`, or a
    directory of them, and is written as an absolute path.
    """
    report: Report
    shared: Sequence[str] = ()
    """The names of the tables and figures without user text or paths. Only these go to W&B. Names
    of contexts and columns do not count as user text.
    """
    curves: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """DataFrames by name, each with a `step` or `layer` column and then a column per metric."""
    files: Mapping[str, bytes | Path] = field(default_factory=dict)
    """Other files, such as adapters, by their path in the job directory. A stage returns the
    content or a file to copy. A finished job returns each file's path.
    """
    folder: Path | None = None
    """The job directory, or None if the result has not been written."""
    exit_status: int = 0
    """The command's exit status: 3 if a limit of a suite is broken or a repair has failed, and 4
    if a limit is undecided."""

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table of the report as a DataFrame, by name."""
        blocks = (block for section in self.report.sections for block in section.blocks)
        return {block.name: block.frame for block in blocks if isinstance(block, Table)}

    def to_dict(self) -> dict[str, Any]:
        """Return the values as built-in types. For a finished job, this equals results.json."""
        from mapsim.files.serialization import to_json_compatible

        return json.loads(
            json.dumps(to_json_compatible(dict(self.values)), default=PurePath.as_posix)
        )

    def __repr__(self) -> str:
        notes = [f"Note: {warning}" for warning in self.report.warnings]
        return "\n  ".join([self.report.title, *self.report.summary, *notes])

    def _repr_html_(self) -> str | None:
        """Return the report in an iframe, whose CSS and scripts cannot reach the notebook."""
        if self.folder is None or not (self.folder / REPORT_FILE_NAME).is_file():
            return None
        html = (self.folder / REPORT_FILE_NAME).read_text("utf-8")
        # Without a base URL, a link to a section would load the notebook's page in the iframe.
        html = escape(html.replace("<head>", '<head><base href="about:srcdoc">', 1))
        style = "width:100%;height:720px;border:0"
        return f'<iframe srcdoc="{html}" sandbox="allow-scripts" style="{style}"></iframe>'

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in ("values", "report"):
            for mapping in (self.tables, self.values):
                if name in mapping:
                    return mapping[name]
        raise AttributeError(f"The result has no table or value '{name}'.")
