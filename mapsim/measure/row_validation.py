"""Report all unusable training rows in one error, or skip them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from mapsim.errors import MapsimError, require
from mapsim.lm.handle import ModelHandle
from mapsim.store import CacheEntry

from .row_tokenization import RaggedArray

MAX_CAUSES = 20
MAX_ROWS_IN_ERROR = 200
MAX_ROWS_IN_NOTE = 10


def select_usable_rows(
    model_handle: ModelHandle,
    entry: CacheEntry,
    source_name: str,
    locations: Sequence[str],
    max_tokens: int,
    skip_unusable: bool,
) -> tuple[list[int], list[str]]:
    """Return the indices of the usable rows, and notes on skipped rows and ignored fields.

    Args:
        model_handle: The model, whose context window also limits a row's length.
        entry: The cache entry with the files of `tokenize_training_rows`.
        source_name: The source's name in messages.
        locations: The file and line of every row.
        max_tokens: The value of `panel.max_row_tokens`.
        skip_unusable: If False, raise if any row is unusable.
    """
    remarks, lengths = entry.read_json("remarks"), RaggedArray.load(entry, "ids").lengths
    limit = min(max_tokens, model_handle.metadata.max_position_embeddings or max_tokens)
    locations_by_cause: dict[str, list[str]] = defaultdict(list)
    if overlong_indices := np.flatnonzero(lengths > limit).tolist():
        setting = "panel.max_row_tokens" if limit == max_tokens else "the model's own limit"
        cause = f"too long. The limit is {limit} tokens ({setting}), and rows are not truncated."
        locations_by_cause[cause] = [
            f"{locations[index]} ({lengths[index]} tokens)" for index in overlong_indices
        ]
    for index in sorted(map(int, remarks["problems"])):
        locations_by_cause[remarks["problems"][str(index)]].append(locations[index])

    usable_indices = np.flatnonzero((lengths > 0) & (lengths <= limit)).tolist()
    notes = [f"{note} ({_format_row_count(count)})" for note, count in remarks["notes"].items()]
    unusable_count_text = (
        f"{sum(map(len, locations_by_cause.values())):,} of {_format_row_count(len(locations))}"
    )
    require(
        usable_indices,
        "\n".join(
            [
                f"{source_name} has no row to train on.",
                *(_format_causes(locations_by_cause, MAX_ROWS_IN_NOTE) or notes),
            ]
        ),
    )
    if locations_by_cause and not skip_unusable:
        advice = "Fix them, or set skip_unusable=true to skip them."
        lines = [
            f"{unusable_count_text} cannot be trained on.",
            *_format_causes(locations_by_cause, MAX_ROWS_IN_ERROR),
            advice,
        ]
        raise MapsimError("\n".join(lines))
    if locations_by_cause:
        notes.append(
            " ".join(
                [
                    f"{unusable_count_text} are left out as unusable.",
                    *_format_causes(locations_by_cause, MAX_ROWS_IN_NOTE),
                ]
            )
        )
    return usable_indices, notes


def _format_causes(locations_by_cause: dict[str, list[str]], max_rows: int) -> list[str]:
    """Return one line per cause, with up to `max_rows` of its locations."""
    lines = [
        f"{_format_locations(rows, max_rows)}: {cause}"
        for cause, rows in locations_by_cause.items()
    ][:MAX_CAUSES]
    if other_locations := [
        location for rows in list(locations_by_cause.values())[MAX_CAUSES:] for location in rows
    ]:
        lines.append(f"{_format_locations(other_locations, max_rows)}: other causes.")
    return lines


def _format_locations(locations: list[str], max_rows: int) -> str:
    """Group locations by file, as in "a.jsonl, line 2, line 5; b.jsonl, line 1"."""
    parts = [location.rpartition(", ") for location in locations[:max_rows]]
    files = [
        ", ".join([file, *(line for *_, line in group)])
        for file, group in groupby(parts, key=lambda part: part[0])
    ]
    overflow = f" and {len(locations) - max_rows:,} more" if len(locations) > max_rows else ""
    return "; ".join(files) + overflow


def _format_row_count(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"
