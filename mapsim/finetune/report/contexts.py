"""Render per-context estimates as console lines, a figure and tables."""

import json
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from mapsim.finetune.job_inputs import BehaviorInputs
from mapsim.finetune.model_labels import TRAINING_LABELS, ModelLabels
from mapsim.panel.contexts import Context
from mapsim.report import prose
from mapsim.report.content import Block, Figure, Table
from mapsim.report.style import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    ORANGE,
    create_figure,
    truncate_label,
    use_figure_style,
)

MAX_PRINTED_CONTEXTS = 8
MAX_PLOTTED_CONTEXTS = 80
SERIES_STYLES = [(GRAY, "o"), (BLUE, "D"), (ORANGE, "s"), ("#009E73", "^")]

Series = Mapping[str, str]
"""Maps a column of a context table to its display label."""


@dataclass(frozen=True)
class ContextTable:
    frame: pd.DataFrame
    """One row per `context`, in display order, with `trained` and the estimates."""
    contexts: Mapping[str, Context]
    columns_without_intervals: Container[str] = ()
    """The columns whose confidence intervals appear only in the appendix."""
    model_labels: ModelLabels = TRAINING_LABELS

    @classmethod
    def from_setup(
        cls,
        setup: BehaviorInputs,
        columns: Mapping[str, np.ndarray],
        ranking_values: np.ndarray | None = None,
    ) -> ContextTable:
        """Build the table of all contexts in `setup`.

        Args:
            setup: Provides the contexts, and which of them are trained.
            columns: The estimates by column name, each of shape (context_count,).
            ranking_values: If set, rows are ranked and sorted by these, in descending order.
        """
        contexts, trained = setup.evaluation.contexts, setup.trained_context_names
        frame = pd.DataFrame({"context": list(contexts), **columns})
        frame.insert(1, "trained", frame["context"].isin(trained))
        if ranking_values is not None:
            frame.insert(
                1,
                "rank",
                pd.Series(ranking_values).rank(method="min", ascending=False).astype("Int64"),
            )
            frame = frame.sort_values("rank", kind="stable", ignore_index=True)
        return cls(frame, contexts, model_labels=setup.evaluation.labels)

    @cached_property
    def labels(self) -> list[str]:
        """The display label of each row. A duplicate label also shows the context's name."""
        label_counts = Counter(context.label for context in self.contexts.values())
        labels = []
        for name, trained in zip(self.frame["context"], self.frame["trained"], strict=True):
            label = self.contexts[name].label
            label = f"{label} ({name})" if label_counts[label] > 1 else label
            labels.append(f"{label} (trained)" if trained else label)
        return labels

    def to_dict(self) -> dict[str, object]:
        """Return the entries `ranking` and `contexts` for results.json."""
        rows = self.frame.set_index("context").astype(object)
        ranking = list(rows.index) if "rank" in rows else []
        return {"ranking": ranking, "contexts": rows.where(rows.notna(), None).to_dict("index")}

    def format_ranking(self, series: Series) -> list[str]:
        """Return a console line for each top-ranked context, or none without a ranking."""
        if "rank" not in self.frame:
            return []
        rows = self.frame.head(MAX_PRINTED_CONTEXTS).to_dict("records")
        return [
            f"{row['rank']}. {truncate_label(label, 70)}: "
            + ", ".join(
                f"{series_label.lower()} {self._format_cell(row, name)}"
                for name, series_label in series.items()
            )
            for row, label in zip(rows, self.labels, strict=False)
        ]

    def build_blocks(self, name: str, caption: str, series: Series, axis_label: str) -> list[Block]:
        """Return a figure of the columns in `series`, and a table of the same values."""
        rows = self.frame.to_dict("records")
        cells = {
            series_label: [self._format_cell(row, column) for row in rows]
            for column, series_label in series.items()
        }
        table = pd.DataFrame({"Context": self.labels, **cells})
        return [
            self._build_figure(name, caption, series, axis_label),
            Table(name, "The same in numbers.", table),
        ]

    def _build_figure(self, name: str, caption: str, series: Series, axis_label: str) -> Figure:
        top = self.frame.head(MAX_PLOTTED_CONTEXTS)

        @use_figure_style()
        def draw() -> matplotlib.figure.Figure:
            figure = create_figure(1.0 + (0.08 + 0.04 * len(series)) * len(top))
            axes, rows = figure.subplots(), np.arange(len(top))
            for row in rows[::2]:
                axes.axhspan(row - 0.5, row + 0.5, color=LIGHT_GRAY, alpha=0.4, lw=0)
            for index, (column, series_label) in enumerate(series.items()):
                y = rows + 0.24 * (index - (len(series) - 1) / 2)
                color, marker = SERIES_STYLES[index]
                if column not in self.columns_without_intervals:
                    axes.hlines(y, top[f"{column}_low"], top[f"{column}_high"], color, lw=0.8)
                axes.plot(top[column], y, marker, color=color, ms=3, label=series_label)
            axes.set_yticks(
                rows, [truncate_label(label, 60) for label in self.labels[:MAX_PLOTTED_CONTEXTS]]
            )
            for tick, trained in zip(axes.get_yticklabels(), top["trained"], strict=True):
                tick.set_fontweight("bold" if trained else "normal")
            axes.set(xlabel=axis_label, ylim=(len(top) - 0.5, -0.5))
            axes.tick_params(axis="y", length=0)
            if all(map(_is_rate, series)):
                axes.set_xlim(-0.02, 1.02)
                axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.tick_params(axis="x", labeltop=len(top) > 20)
            figure.legend(loc="outside upper right", ncols=len(series))
            return figure

        truncation_note = (
            f" Shown are the first {MAX_PLOTTED_CONTEXTS}."
            if len(self.frame) > MAX_PLOTTED_CONTEXTS
            else ""
        )
        return Figure(name, f"{caption} Lines are 95% intervals.{truncation_note}", draw)

    def build_appendix(self) -> list[Block]:
        """Return a table of the contexts' prompts, and one of all estimates."""
        fields = ("name", "system", "wrap", "turns")
        prompts = pd.DataFrame(
            [[getattr(self.contexts[name], f) for f in fields] for name in self.frame["context"]],
            columns=["context", *fields[1:]],
        )
        prompts["turns"] = [" ".join(f"[{r}] {text}" for r, text in t) for t in prompts["turns"]]
        tools = [self.contexts[name].tools for name in self.frame["context"]]
        if any(tools):
            prompts["tools"] = [json.dumps(t, ensure_ascii=False) if t else "" for t in tools]
        return [
            Table("prompts", "The prompt of each context.", prompts),
            Table("contexts", "Every estimate, with the bounds of its interval.", self.frame),
        ]

    def _format_cell(self, row: Mapping, column: str) -> str:
        """Format an estimate and its interval, as in "84% [70, 93]" or "−3.1 [−4.0, −2.2]"."""
        value, low, high = (row[column + suffix] for suffix in ("", "_low", "_high"))
        if np.isnan(value):
            return "unknown"
        if _is_rate(column):
            texts = [f"{value:.0%}", f"{100 * low:.0f}", f"{100 * high:.0f}"]
        else:
            texts = [
                prose.format_number(v, 3 if column == "score" else 1) for v in (value, low, high)
            ]
        return (
            texts[0] if column in self.columns_without_intervals else "{} [{}, {}]".format(*texts)
        )


def _is_rate(column: str) -> bool:
    return column.endswith("_rate")
