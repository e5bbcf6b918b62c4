"""Tokenize training rows into flat arrays, with one entry for every row of the source."""

import json
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from mapsim.errors import MapsimError
from mapsim.files.conversations import Conversation, is_text_row, parse_conversation
from mapsim.files.records import Row
from mapsim.progress import create_progress_bar
from mapsim.store import ArtifactFiles, CacheEntry

if TYPE_CHECKING:
    from mapsim.lm.chat.chat_tokenizer import ChatTokenizer
    from mapsim.lm.chat.encoding import EncodedConversation
    from mapsim.lm.chat.rendered_text import RenderedTextParser

BATCH_SIZE = 256
KTO_LABEL_NOTE = "Rows with label: false are left out."
IGNORED_FLAGS_NOTE = (
    "This loss also counts turns that are flagged as not trained, as SFTTrainer does."
)


@dataclass(frozen=True)
class RaggedArray:
    """Rows of different lengths, concatenated in one array."""

    values: np.ndarray
    offsets: np.ndarray
    """Shape (row_count + 1,). Row i is `values[offsets[i] : offsets[i + 1]]`."""

    @classmethod
    def load(cls, entry: CacheEntry, name: str) -> RaggedArray:
        arrays = entry.read_arrays(name)
        return cls(arrays["values"], arrays["bounds"])

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self.offsets[index] : self.offsets[index + 1]]

    def get_spans(self, index: int) -> list[tuple[int, int]]:
        """Return the row's values as consecutive (start, stop) pairs."""
        return [(start, stop) for start, stop in self[index].reshape(-1, 2).tolist()]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)


def tokenize_training_rows(
    chat: ChatTokenizer, rows: Iterator[Row], loss: str, row_count: int
) -> ArtifactFiles:
    """Return the files of the cache entry for a training set. An unusable row is stored as empty.

    Args:
        chat: The tokenizer and its chat template.
        rows: The source's rows.
        loss: One of `LOSSES`, which selects the tokens that the loss covers.
        row_count: The number of `rows`.

    Returns:
        Four `RaggedArray` files: `ids`, the spans `scored` and `answers`, and `texts` (JSON bytes).
        `remarks.json` has `problems` by row index, and the row count of each of its `notes`. If any
        row has tools, `tools.json` lists the distinct tool lists, and each entry of such a row's
        `texts` ends with an index into it.
    """
    from mapsim.lm.chat.rendered_text import RenderedTextParser

    chat.encode_turn_suffix()  # Raise an invalid template's error once, and not for every row.
    values = {"ids": array("i"), "scored": array("i"), "answers": array("i"), "texts": array("B")}
    lengths = {name: np.zeros(row_count + 1, np.int64) for name in values}
    errors: dict[int, str] = {}
    notes: Counter[str] = Counter()
    tools_indices: dict[str, int] = {}
    indexed_rows, text_parser = enumerate(rows), RenderedTextParser(chat)
    with create_progress_bar("Training rows", row_count, "row") as progress_bar:
        while batch := list(islice(indexed_rows, BATCH_SIZE)):
            for row_index, row, encoding in _encode_rows(text_parser, batch, loss, errors, notes):
                if isinstance(encoding, MapsimError):
                    errors[row_index] = str(encoding)
                    continue
                turns = [
                    _describe_turn(chat, row, index, encoding.ids[start:stop])
                    for index, (start, stop) in zip(
                        row.trained_indices, encoding.answer_spans, strict=True
                    )
                ]
                if encoding.tools:
                    tools_json = json.dumps(encoding.tools, default=str)
                    tools_index = tools_indices.setdefault(tools_json, len(tools_indices))
                    turns = [[*turn, tools_index] for turn in turns]
                parts: dict[str, list[int] | bytes] = {
                    "ids": encoding.ids,
                    "scored": list(chain(*encoding.loss_spans)),
                    "answers": list(chain(*encoding.answer_spans)),
                    "texts": json.dumps(turns).encode(),
                }
                for name, part in parts.items():
                    values[name] += array(values[name].typecode, part)
                    lengths[name][row_index + 1] = len(part)
                notes.update(dict.fromkeys([*encoding.notes, *_generate_notes(row, loss)], 1))
            progress_bar.update(len(batch))
    arrays = {
        f"{name}.safetensors": {"values": np.asarray(flat_values), "bounds": lengths[name].cumsum()}
        for name, flat_values in values.items()
    }
    tools = {"tools.json": list(map(json.loads, tools_indices))} if tools_indices else {}
    return {**arrays, **tools, "remarks.json": {"problems": errors, "notes": notes}}


def _describe_turn(
    chat: ChatTokenizer, row: Conversation, index: int, ids: list[int]
) -> list[object]:
    """Return the stored fields of the turn `row.messages[index]`, whose answer has the `ids`."""
    system, question, answer = row.get_turn_texts(index)
    if "tool_calls" in row.messages[index]:
        # A scorer must see a tool call in the form that it has in a sampled answer.
        answer = chat.answer_format.remove_hidden_tokens(chat.decode(ids)).strip()
    return [system, question, answer, row.is_direct_answer(index), row.has_reasoning(index)]


def _encode_rows(
    text_parser: RenderedTextParser,
    batch: Iterable[tuple[int, Row]],
    loss: str,
    errors: dict[int, str],
    notes: Counter[str],
) -> list[tuple[int, Conversation, EncodedConversation | MapsimError]]:
    """Return the index, turns and encoding of each row that parses, in the order of `batch`."""
    from mapsim.lm.chat.encoding import encode_conversations

    conversations: dict[int, Conversation] = {}
    encodings: dict[int, EncodedConversation | MapsimError] = {}
    for row_index, row in batch:
        fields = row.get_normalized_fields()
        try:
            if is_text_row(fields):
                conversations[row_index], encodings[row_index] = text_parser.encode_row(
                    fields["text"], row.location, loss
                )
            elif parsed_row := parse_conversation(fields, row.location):
                conversations[row_index] = parsed_row
            else:
                notes[KTO_LABEL_NOTE] += 1
        except MapsimError as error:
            errors[row_index] = str(error)
    pending = {index: row for index, row in conversations.items() if index not in encodings}
    encoded = encode_conversations(text_parser.chat, list(pending.values()), loss)
    encodings |= dict(zip(pending, encoded, strict=True))
    return [(index, row, encodings[index]) for index, row in conversations.items()]


def _generate_notes(row: Conversation, loss: str) -> Iterator[str]:
    for field in row.ignored_keys:
        yield f"The field '{field}' is taken as metadata, and ignored."
    if loss != "assistant":
        answers = [m for m in row.messages[row.completion_start :] if m["role"] == "assistant"]
        if len(answers) > len(row.trained_indices):
            yield IGNORED_FLAGS_NOTE
