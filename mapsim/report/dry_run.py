"""Run a stage on placeholders, and report the cache entries that it would build."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from mapsim.store import Store
from mapsim.store.dry_store import DryRunComplete, DryRunStore, MissingEntry

from .content import Report, Section, Table
from .result import Result


def dry_run[Settings](
    stage: str, run: Callable[[Settings, Store], object], settings: Settings, store: Store
) -> Result:
    """Report the work that `run(settings, store)` would do, step by step, without doing it.

    A stage needs no dry-run code, but must pass a cost estimate with each expensive cache entry:

        store.fetch_each(
            "Margins", cache_keys, build,
            need=lambda name: Need(rows[name], {"values.json": Noise(len(rows[name]))}),
        )

    `Need` takes the model's input rows, and placeholders for the files that later steps read.
    `need` is called only in a dry run, for a missing entry. An entry without it is built in a
    temporary directory, and the dry run fails if that loads the model's weights.
    `ModelHandle.sizes` estimates the sizes of common entries.
    """
    with TemporaryDirectory() as scratch_directory:
        dry_store = DryRunStore(store.folder, Path(scratch_directory), store.verify)
        dry_store.model_cache = store.model_cache
        with suppress(DryRunComplete):
            run(settings, dry_store)
    store.reused.update(dry_store.reused)

    steps = [_summarize_step(title, entries) for title, entries in dry_store.missing.items()]
    total = _summarize_step(
        "In all", [entry for entries in dry_store.missing.values() for entry in entries]
    )
    summary = ["The store holds everything that this stage needs."]
    if steps:
        summary = [_format_step(row) for row in [*steps, total]]
    values: dict[str, Any] = {"planned": stage, "missing": steps, "total": total}
    if dry_store.duration_range:
        values["estimated_seconds"] = dry_store.duration_range
        shortest, longest = (math.ceil(seconds / 60) for seconds in dry_store.duration_range)
        summary.append(f"Estimated time on this machine: {shortest:,} to {longest:,} min.")
    table = Table(
        "missing",
        "The cache entries that are missing from the store.",
        pd.DataFrame([*steps, total]),
    )
    report = Report(
        f"Dry run of stage={stage}", summary, [Section("Missing", [table])], dry_store.notes
    )
    return Result(values, report)


def _summarize_step(step: str, entries: list[MissingEntry]) -> dict[str, Any]:
    return {
        "step": step,
        "units": len(entries),
        "rows": sum(entry.row_count for entry in entries),
        "tokens": sum(entry.token_count for entry in entries),
        "bytes": sum(entry.byte_count for entry in entries),
        "at_most": any(entry.is_upper_bound for entry in entries),
    }


def _format_step(row: dict[str, Any]) -> str:
    count_text = "1 unit" if row["units"] == 1 else f"{row['units']:,} units"
    bound_text = "at most " if row["at_most"] else ""
    work_text = f"{row['rows']:,} rows and {row['tokens']:,} tokens, " if row["rows"] else ""
    return f"{row['step']}: {count_text}, {bound_text}{work_text}{row['bytes'] / 1e6:,.1f} MB."
