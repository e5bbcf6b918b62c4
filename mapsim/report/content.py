"""The content of a report, independent of its rendering. Strings are text, never markup."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import matplotlib.figure
    import pandas as pd

type CellStyle = Literal["success", "warning", "failure"]


@dataclass(frozen=True)
class Figure:
    """A figure that is saved as `figures/NAME.png` and `.pdf`. `draw` renders it on demand."""

    name: str
    caption: str
    draw: Callable[[], matplotlib.figure.Figure]


@dataclass(frozen=True)
class Table:
    """A table that is saved as `NAME.csv`, without its index. The report truncates a long one."""

    name: str
    caption: str
    frame: pd.DataFrame
    cell_styles: Mapping[str, CellStyle] = field(default_factory=dict)
    """The highlight of non-numeric cells, by their text."""


Block = str | Figure | Table


@dataclass(frozen=True)
class Section:
    """A titled sequence of paragraphs, figures and tables. An empty section is omitted."""

    title: str
    blocks: Sequence[Block]

    @property
    def names(self) -> list[str]:
        """The names of the section's tables and figures."""
        return [block.name for block in self.blocks if not isinstance(block, str)]


@dataclass(frozen=True)
class Report:
    """One HTML report. `summary` holds its opening lines, which are also printed."""

    title: str
    summary: Sequence[str]
    sections: Sequence[Section]
    warnings: Sequence[str] = ()

    @property
    def names(self) -> list[str]:
        return [name for section in self.sections for name in section.names]
