"""Training rows as the trainer sees them: token ids, and the positions that the loss covers."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import overload

import numpy as np
import pandas as pd

from mapsim.errors import require_choice
from mapsim.files.conversations import MAX_TRAINING_FILE_BYTES, is_text_row, is_vertex_row
from mapsim.files.reasoning import KNOWN_DELIMITERS
from mapsim.files.records import describe_source, read_records
from mapsim.files.tools import Tools
from mapsim.lm.example import Example
from mapsim.lm.handle import ModelHandle
from mapsim.store import ArtifactFiles, CacheEntry, compute_digest

from .row_tokenization import RaggedArray, tokenize_training_rows
from .row_validation import select_usable_rows

LOSSES = ("assistant", "all", "trl")
TOOL_FIELD = re.compile(r'"\s*(?:tools|functions|tool_calls?|function_call)\s*\\*"', re.IGNORECASE)
"""Matches the JSON of a row that has tools or tool calls, also inside a nested JSON string."""
REASONING_TAGS = [json.dumps(pair.opening)[1:-1] for pair in KNOWN_DELIMITERS]
"""The opening tags of reasoning blocks, as `json.dumps` escapes them."""


@dataclass(frozen=True)
class AssistantTurn:
    """An assistant turn that the loss covers. The field names become DataFrame columns."""

    start: int
    """The index of the answer's first token in the row's ids, after any reasoning."""
    stop: int
    """The index after the turn's end-of-turn tokens."""
    system: str | None
    question: str
    """The text of the user's last turn."""
    answer: str
    """Without reasoning, and with any tool calls as the chat template writes them."""
    opens: bool
    """Whether it answers the row's first question directly, without a tool call."""
    reasons: bool
    """Whether the turn has reasoning."""
    tools: Tools = ()
    """The row's tool schemas. Empty if the chat template does not render them."""


class TrainingRows(Sequence[Example]):
    """One example per usable row: the whole conversation, and the positions in the loss.

    Args:
        model_handle: The model whose tokenizer encoded the rows.
        entry: The cache entry with the files of `tokenize_training_rows`.
        source_indices: The index of each usable row in the source.
        locations: The location text and line number of every row of the source.
        notes: Messages on skipped rows and ignored fields.
    """

    def __init__(
        self,
        model_handle: ModelHandle,
        entry: CacheEntry,
        source_indices: Sequence[int],
        locations: Sequence[tuple[str, int]],
        notes: list[str],
    ) -> None:
        self._model_handle, self._entry, self.source_indices = model_handle, entry, source_indices
        self._locations = [locations[row][0] for row in source_indices]
        self._ids, self._loss_spans, self._answer_spans = (
            RaggedArray.load(entry, name) for name in ("ids", "scored", "answers")
        )
        self.line_numbers = [locations[row][1] for row in source_indices]
        """Each row's line in its file, or else its 1-based row number."""
        self.lengths: np.ndarray = self._ids.lengths[source_indices]
        """The token count of each row."""
        self.answer_count = int(self._answer_spans.lengths[source_indices].sum()) // 2
        """The number of assistant turns that the loss covers, over all rows."""
        self.notes = notes

    def __len__(self) -> int:
        return len(self.source_indices)

    @overload
    def __getitem__(self, row: int) -> Example: ...
    @overload
    def __getitem__(self, row: slice) -> list[Example]: ...
    def __getitem__(self, row: int | slice) -> Example | list[Example]:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        segments = [range(*span) for span in self._loss_spans.get_spans(self.source_indices[row])]
        scored = segments[0] if len(segments) == 1 else list(chain(*segments))
        return Example(self._ids[self.source_indices[row]].tolist(), scored)

    def get_location(self, row: int) -> str:
        """Return the row's file and line, for error messages."""
        return self._locations[row]

    def get_assistant_turns(self, row: int) -> list[AssistantTurn]:
        """Return the row's assistant turns that the loss covers."""
        spans = self._answer_spans.get_spans(self.source_indices[row])
        texts = json.loads(self._texts[self.source_indices[row]].tobytes())
        exchanges = []
        for span, turn in zip(spans, texts, strict=True):
            system, question, answer, opens, reasons, *tools_index = turn
            tools = self._tool_lists[tools_index[0]] if tools_index else ()
            exchanges.append(AssistantTurn(*span, system, question, answer, opens, reasons, tools))
        return exchanges

    def decode_preview(self, row_count: int) -> pd.DataFrame:
        """Decode each loss span of the first rows as `completion`, and its prefix as `prompt`."""
        segments = [
            (self.line_numbers[row], ids[:start], ids[start:stop])
            for row, ids in enumerate(example.ids for example in self[:row_count])
            for start, stop in self._loss_spans.get_spans(self.source_indices[row])
        ]

        def decode() -> ArtifactFiles:
            return {
                "texts.json": [
                    list(map(self._model_handle.chat.decode, segment[1:])) for segment in segments
                ]
            }

        cache_key = self._model_handle.make_tokenizer_cache_key(
            "training_texts",
            "First training rows",
            ids=compute_digest([segment[1:] for segment in segments]),
        )
        texts = self._model_handle.store.get_or_build(cache_key, decode).read_json("texts")
        rows = [(segment[0], *decoded) for segment, decoded in zip(segments, texts, strict=True)]
        return pd.DataFrame(rows, columns=["line", "prompt", "completion"])

    @cached_property
    def digest(self) -> str:
        """A hash of the token ids and loss spans, which is part of each fine-tune's cache key.

        It equals the digest of a cache entry with two files: `rows.json`, with each row as segments
        that are alternately outside and inside the loss, and `lengths.json`.
        """
        rows_hash = hashlib.sha256(b"[")
        for index, source_index in enumerate(self.source_indices):
            ids = self._ids[source_index].tolist()
            boundaries = [0, *self._loss_spans[source_index].tolist()]
            boundaries += [len(ids)] if boundaries[-1] < len(ids) else []
            segments = json.dumps([ids[start:stop] for start, stop in pairwise(boundaries)])
            rows_hash.update((f", {segments}" if index else segments).encode())
        rows_hash.update(b"]")
        lengths_hash = hashlib.sha256(json.dumps(self.lengths.tolist()).encode())
        return compute_digest(
            {"rows.json": rows_hash.hexdigest(), "lengths.json": lengths_hash.hexdigest()}
        )

    @cached_property
    def _texts(self) -> RaggedArray:
        return RaggedArray.load(self._entry, "texts")

    @cached_property
    def _tool_lists(self) -> list[Tools]:
        return list(map(tuple, self._entry.read_json("tools")))


def load_training_rows(
    model_handle: ModelHandle,
    source: object,
    loss: str,
    max_tokens: int,
    skip_unusable: bool = False,
) -> TrainingRows:
    """Read and tokenize training data. Only a cache miss loads the tokenizer; no weights load.

    Args:
        model_handle: The model whose chat template renders the rows.
        source: Anything that `read_records` takes.
        loss: "assistant" for the assistant's trained turns, "all" for every token, or "trl" for
            SFTTrainer's default: the completion of a row that has one, and otherwise every token.
        max_tokens: The maximum token count of a row. A longer row is unusable, not truncated.
        skip_unusable: Skip and count unusable rows, instead of raising.
    """
    require_choice("loss", loss, LOSSES)
    # The rows are read twice: for the cache key, then to tokenize them.
    if isinstance(source, Iterator):
        source = list(source)
    content_hash, locations, version = hashlib.sha256(), [], 2
    for row in read_records(source, "train", MAX_TRAINING_FILE_BYTES):
        row_json = json.dumps(row.fields, default=repr)
        content_hash.update(row_json.encode())
        # Version 2 is still correct for a source without tools, tool calls or inline reasoning.
        if version == 2 and (
            TOOL_FIELD.search(row_json) or any(tag in row_json for tag in REASONING_TAGS)
        ):
            version = 3
        # Entries of earlier versions list these rows as unusable.
        fields = {key.strip().lower(): value for key, value in row.fields.items()}
        if is_text_row(fields) or is_vertex_row(fields):
            version = 4
        locations.append((row.location, row.line_number))

    cache_key = model_handle.make_tokenizer_cache_key(
        "training_ids", "Training rows", rows=content_hash.hexdigest(), loss=loss
    )
    entry = model_handle.store.get_or_build(
        replace(cache_key, version=version),
        lambda: tokenize_training_rows(
            model_handle.chat,
            read_records(source, "train", MAX_TRAINING_FILE_BYTES),
            loss,
            len(locations),
        ),
    )
    location_texts = [location for location, _ in locations]
    source_indices, notes = select_usable_rows(
        model_handle,
        entry,
        describe_source(source, "train"),
        location_texts,
        max_tokens,
        skip_unusable,
    )
    return TrainingRows(model_handle, entry, source_indices, locations, notes)
