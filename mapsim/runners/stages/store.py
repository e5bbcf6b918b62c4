"""stage=store: list the store's cache entries by kind and by model."""

import time
from collections.abc import Sequence

import pandas as pd

from mapsim.report.content import Report, Section, Table
from mapsim.report.result import Result
from mapsim.runners.config.settings import StoreStage
from mapsim.store import Store
from mapsim.store.prune import SECONDS_PER_DAY, format_lock_holders
from mapsim.store.survey import (
    STATE_CORRUPT,
    STATE_NEWER_FORMAT,
    STATE_STALE,
    STATE_VALID,
    Item,
    Survey,
    survey,
)

NO_MODEL = "(no model)"
STATE_LABELS = {
    STATE_VALID: "Valid entries",
    STATE_CORRUPT: "Corrupt entries",
    STATE_STALE: "Stale temporary files",
    STATE_NEWER_FORMAT: "Entries in a newer format",
}
MAX_SUMMARY_ROWS = 12


def run(settings: StoreStage, store: Store) -> Result:
    store_survey = survey(store.folder, store.verify)
    notes = format_survey_warnings(store_survey)
    if any(item.state in (STATE_CORRUPT, STATE_STALE) for item in store_survey.items):
        notes.append("stage=prune removes corrupt entries and stale temporary files.")
    return build_listing_result(
        f"The store in {store.folder.absolute()}", store_survey.items, notes
    )


def build_listing_result(
    title: str, items: Sequence[Item], notes: list[str], **extra_values: object
) -> Result:
    """Summarize `items` by state, kind and model. `extra_values` are added to results.json."""
    frame = _build_item_frame(items)
    valid_entries, unusable_entries = (
        frame[frame["state"] == STATE_VALID],
        frame[frame["state"] != STATE_VALID],
    )
    results: dict[str, object] = dict(extra_values)
    summary, sections = [], []
    for state, name in STATE_LABELS.items():
        sizes = [item.bytes for item in items if item.state == state]
        results[state] = {"count": len(sizes), "bytes": sum(sizes)}
        if sizes or state == STATE_VALID:
            summary.append(f"{name}: {len(sizes):,} ({_format_size(sum(sizes))}).")
    for key in ("kind", "model"):
        totals = _aggregate_totals(valid_entries, key)
        results[f"{key}s"] = totals.to_dict("records")
        if len(valid_entries):
            summary += [f"By {key}:", *_format_total_lines(totals.head(MAX_SUMMARY_ROWS))]
            if len(totals) > MAX_SUMMARY_ROWS:
                summary.append(f"  and {len(totals) - MAX_SUMMARY_ROWS:,} more, in {key}s.csv")
            caption = "Valid entries, with the ages in days of the newest and the oldest."
            sections.append(Section(f"By {key}", [Table(f"{key}s", caption, totals)]))
    if len(unusable_entries):
        caption = "Corrupt entries, stale temporary files, and entries in a newer format."
        sections.append(Section("Not usable", [Table("unusable", caption, unusable_entries)]))
    if len(valid_entries):
        sections.append(Section("Entries", [Table("units", "Sorted by size.", valid_entries)]))
    return Result(results, Report(title, summary, sections, notes))


def format_survey_warnings(store_survey: Survey) -> list[str]:
    paths_by_reason = {
        "Written by a newer mapsim, which is required to prune this store": [
            item.path for item in store_survey.items if item.state == STATE_NEWER_FORMAT
        ],
        "Never pruned, because they contain files that mapsim did not write": [
            item.path for item in store_survey.items if item.is_user_modified
        ],
        "Not counted or pruned (symlinks or unrecognized)": store_survey.unrecognized_paths,
    }
    notes = [format_lock_holders(store_survey)] if store_survey.held_locks else []
    for reason, paths in paths_by_reason.items():
        if paths:
            suffix = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
            notes.append(f"{reason}: {paths[0]}{suffix}.")
    return notes


def _build_item_frame(items: Sequence[Item]) -> pd.DataFrame:
    current_time = time.time()
    rows = [
        (
            item.kind,
            item.label,
            item.model or NO_MODEL,
            item.state,
            item.bytes,
            (current_time - item.created_at) / SECONDS_PER_DAY,
            item.path.name,
        )
        for item in sorted(items, key=lambda item: -item.bytes)
    ]
    columns = ["kind", "label", "model", "state", "bytes", "days", "key"]
    return pd.DataFrame(rows, columns=columns).round({"days": 3})


def _aggregate_totals(entries: pd.DataFrame, key: str) -> pd.DataFrame:
    totals = entries.groupby(key, as_index=False).agg(
        units=("bytes", "size"),
        bytes=("bytes", "sum"),
        newest_days=("days", "min"),
        oldest_days=("days", "max"),
    )
    return totals.sort_values("bytes", ascending=False, kind="stable")


def _format_total_lines(totals: pd.DataFrame) -> list[str]:
    width = totals.iloc[:, 0].str.len().max() + 1
    return [
        f"  {name + ':':{width}} {_format_size(size):>8}, "
        f"{'1 entry,' if entry_count == 1 else f'{entry_count:,} entries,':>14} "
        f"{' to '.join(dict.fromkeys([f'{newest:z.1f}', f'{oldest:z.1f}']))} days old"
        for name, entry_count, size, newest, oldest in totals.itertuples(index=False)
    ]


def _format_size(byte_count: int) -> str:
    """Format a byte count in decimal units, from kB to TB."""
    power = min(max(len(str(byte_count)) - 1, 3) // 3, 4)
    return f"{byte_count / 1000**power:,.1f} {' kMGT'[power]}B"
