"""Read a set of questions."""

import glob
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeGuard

import pandas as pd

from mapsim.errors import MapsimError, require, require_choice
from mapsim.files.conversations import CONVERSATION_KEYS, find_first_key
from mapsim.files.delimited import MissingColumnError, read_delimited
from mapsim.files.json import read_json
from mapsim.files.records import DATASET_NAME, FILE_EXTENSION, Row, read_records
from mapsim.files.text import MEGABYTE, read_text
from mapsim.files.validation import validate_schema
from mapsim.files.yaml import read_yaml

MAX_BYTES, MAX_QUESTIONS = 50 * MEGABYTE, 20_000
SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".json", ".parquet", ".yaml", ".yml")
QUESTION_KEYS = ("question", "prompt", "instruction", "query")
"""The aliases of the question column, in order of precedence."""

type QuestionSource = str | Path | Iterable[Any]


@dataclass(frozen=True)
class Question:
    text: str
    location: str
    """The file and line, for error messages."""
    columns: Mapping[str, str]
    """The row's other non-empty columns, such as rewrites, by normalized name."""


def read_questions(source: QuestionSource, name: str = "questions") -> list[Question]:
    """Read questions from strings, or from rows with a `question` and its rewrites.

    Args:
        source: A .txt file with one question per line; a file of rows; or a list of strings or of
            mappings, a DataFrame or a `datasets.Dataset`.
        name: The name of an in-memory source in error messages.
    """
    if isinstance(source, str | Path) and (path := Path(source).expanduser()).is_file():
        require_choice(f"ending of {path}:", path.suffix.lower(), SUFFIXES)
    return list(map(_parse_question, read_question_rows(source, name)))


def read_question_rows(source: object, name: str) -> list[Row]:
    """Return one row for each question of any source that `read_questions` takes."""
    expanded = (
        expanded_row
        for row in _read_rows(source, name)
        for expanded_row in _expand_paraphrases(row)
    )
    rows = list(islice(expanded, MAX_QUESTIONS + 1))
    location = source if isinstance(source, str | Path) else name
    require(rows, f"{location} contains no questions.")
    require(len(rows) <= MAX_QUESTIONS, f"{location} has more than {MAX_QUESTIONS:,} questions.")
    return rows


def resolve_question_source(source: object, directory: Path) -> object:
    """Return `source` with its paths relative to `directory`. Rows and dataset names are kept."""
    if _is_file_list(source):
        return [resolve_question_source(item, directory) for item in source]
    if not isinstance(source, str):
        return source
    dataset_name = match["name"] if (match := DATASET_NAME.fullmatch(source)) else None
    is_dataset = (
        dataset_name
        and not FILE_EXTENSION.search(dataset_name)
        and not (directory / dataset_name).parent.exists()
    )
    if is_dataset:
        return source
    relative_path = Path(source).expanduser()
    if (directory / relative_path).exists() or not glob.has_magic(source):
        return directory / relative_path
    return Path(glob.escape(str(directory))) / relative_path


def normalize_column_name(name: str) -> str:
    """Convert a name such as `Third person` or `third-person` to `third_person`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _is_file_list(source: object) -> TypeGuard[list[str | Path]]:
    """Return whether `source` lists files. A question may end in a file name, but has spaces."""
    if not isinstance(source, list | tuple) or not source:
        return False
    return all(
        isinstance(item, Path)
        or (
            isinstance(item, str)
            and item.lower().endswith((*SUFFIXES, ".pq"))
            and (len(item.split()) == 1 or os.path.isfile(item))  # noqa: PTH113
        )
        for item in source
    )


def _read_rows(source: object, name: str) -> Iterator[Row]:
    if _is_file_list(source):
        return chain.from_iterable(_read_rows(item, name) for item in source)
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        if not path.exists() and (matches := glob.glob(str(path), recursive=True)):  # noqa: PTH207
            return _read_rows(sorted(map(Path, matches)), name)
        suffix = path.suffix.lower()
        if suffix == ".txt":
            return _read_lines(path)
        if suffix in (".csv", ".tsv"):
            return _read_table(path)
        if suffix in (".yaml", ".yml"):
            document = read_yaml(path, MAX_BYTES, identifier_keys=("id", "type"))
            items = _get_question_list(document) or validate_schema(document, list[Any], str(path))
            return _read_items(items, str(path))
        if suffix == ".json":
            with suppress(MapsimError):  # It may be JSON Lines; read_records reports any error.
                if questions := _get_question_list(read_json(path, MAX_BYTES)):
                    return _read_items(questions, str(path))
    elif questions := _get_question_list(source):
        return _read_items(questions, name)
    elif isinstance(source, Iterable) and not isinstance(source, pd.DataFrame | Mapping):
        return _read_items(source, name)
    return read_records(source, name, MAX_BYTES)


def _read_items(items: Iterable[Any], name: str) -> Iterator[Row]:
    rows = ({"question": item} if isinstance(item, str) else item for item in items)
    return read_records(rows, name, MAX_BYTES)


def _get_question_list(document: object) -> list[Any] | None:
    """Return the list under an object's key `questions`, if there is one."""
    questions = document.get("questions") if isinstance(document, Mapping) else None
    return questions if isinstance(questions, list) else None


def _expand_paraphrases(row: Row) -> list[Row]:
    """Return a row for each of the `paraphrases` that replace a question."""
    if "paraphrases" not in row.fields or find_first_key(
        row.get_normalized_fields(), QUESTION_KEYS
    ):
        return [row]
    fields = dict(row.fields)
    texts = validate_schema(fields.pop("paraphrases"), list[str], f"{row.location}, 'paraphrases'")
    require(texts, f"{row.location}: 'paraphrases' is empty.")
    return [replace(row, fields={"question": text} | fields) for text in texts]


def _read_lines(path: Path) -> Iterator[Row]:
    for line_number, line in enumerate(io.StringIO(read_text(path, MAX_BYTES)), start=1):
        if line.strip():
            yield Row({"question": line}, f"{path}, line {line_number}", line_number)


def _read_table(path: Path) -> Iterator[Row]:
    errors = []
    for key in (*QUESTION_KEYS, *CONVERSATION_KEYS, "input"):
        try:
            table = read_delimited(path, [key], MAX_BYTES, max_rows=MAX_QUESTIONS + 1)
        except MissingColumnError as error:
            errors.append(error)
        else:
            rows = table.to_dict("index").items()
            return (
                Row(row, f"{path}, line {line_number}", line_number) for line_number, row in rows
            )
    raise errors[0]


def _parse_question(row: Row) -> Question:
    fields = {
        normalize_column_name(key): value for key, value in row.get_normalized_fields().items()
    }
    key = next((key for key in QUESTION_KEYS if key in fields), "question")
    texts = {k: value.strip() for k, value in fields.items() if isinstance(value, str)}
    text = texts.pop(key, "")
    require(
        re.search(r"\w", text),
        f"{row.location}: there is no text under '{key}'. It has: {', '.join(row.fields):.200}.",
    )
    return Question(text, row.location, {k: value for k, value in texts.items() if value})
