"""Stream the documents of a corpus in plain text, JSON Lines or Parquet."""

import bz2
import glob
import gzip
import lzma
import re
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from mapsim.errors import MapsimError, require
from mapsim.files.json import parse_json
from mapsim.files.text import validate_file
from mapsim.files.validation import LowercaseKeyDict, validate_schema
from mapsim.store.cache_entry import KEY_PATTERN, MANIFEST_NAME

OPENERS: dict[str, Callable[..., IO[str]]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md")
UNSUPPORTED_SUFFIXES = (
    ".zst",
    ".zip",
    ".7z",
    ".tar",
    ".tgz",
    ".gzip",
    ".arrow",
    ".pdf",
    ".docx",
    ".csv",
    ".tsv",
)
SUPPORTED_FORMATS = (
    f"{', '.join([*TEXT_SUFFIXES, *JSON_LINES_SUFFIXES])} (also as .gz, .bz2 or .xz), .parquet, "
    "or wiki_00"
)
# WikiExtractor's files have no suffix. Match them by name, to exclude README and LICENSE.
WIKIEXTRACTOR_FILENAME = re.compile(r"wiki_\d+")
WIKIEXTRACTOR_TAG = re.compile(r"<doc id=.*>$|</doc>$")
# Files that accompany a downloaded dataset, and are not part of its text.
METADATA_FILENAME = re.compile(
    r"(dataset_infos?|dataset_dict|state|metadata|results)\.json|(readme|licen[sc]e)\.\w+"
)
MAX_LINE_LENGTH = 50_000_000
"""The maximum number of characters in one line of JSON Lines."""
MAX_PARAGRAPH_LENGTH = 1_000_000
"""A longer paragraph of plain text is split between words at about this many characters."""


def find_corpus_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the corpus files at or under `path`, and the skipped files that are not hidden."""
    if path.is_dir():
        # Unlike Path.rglob, this follows directory symlinks and omits hidden files. Paths that
        # resolve to the same file are deduplicated.
        names = glob.iglob("**", root_dir=path, recursive=True)  # noqa: PTH207
        candidates = sorted(_exclude_outputs(path, [path / name for name in names]), reverse=True)
        unique_files = sorted(
            {file.resolve(): file for file in candidates if not file.is_dir()}.values()
        )
        files = [f for f in unique_files if _is_corpus_file(f)]
        skipped_files = [f for f in unique_files if not _is_corpus_file(f)]
        skipped_note = f" Found: {summarize_file_types(skipped_files)}." if skipped_files else ""
        require(files, f"{path} has no corpus file, expected {SUPPORTED_FORMATS}.{skipped_note}")
    else:
        files, skipped_files = [path], []
        require(
            _get_format_suffix(path) not in UNSUPPORTED_SUFFIXES,
            f"{path}: unsupported corpus format {_get_format_suffix(path)}, expected "
            f"{SUPPORTED_FORMATS}.",
        )
    for file in files:
        validate_file(file, sys.maxsize)
    return files, skipped_files


def _exclude_outputs(root: Path, files: list[Path]) -> list[Path]:
    """Drop the files of cache entries, jobs and W&B runs, which `corpus=.` would include."""
    file_set = set(files)
    output_directories = {
        file.parent
        for file in files
        if (file.name == MANIFEST_NAME and KEY_PATTERN.fullmatch(file.parent.name))
        or (file.name == "report.html" and file.with_name("results.json") in file_set)
    }
    output_directories |= {file for file in files if file.name == "wandb"}
    output_directories -= {root}
    return [file for file in files if output_directories.isdisjoint(file.parents)]


def summarize_file_types(files: list[Path]) -> str:
    """Return the counts of the five most common file types, such as "12 .zst, 1 README"."""
    type_counts = Counter(file.suffix.lower() or file.name for file in files)
    return ", ".join(f"{count:,} {file_type}" for file_type, count in type_counts.most_common(5))


def read_documents(path: Path) -> Iterator[str]:
    """Yield the non-blank rows of JSON Lines or Parquet, or the paragraphs of plain text."""
    texts = (
        _read_parquet_rows(path)
        if _get_format_suffix(path) == ".parquet"
        else _read_text_file(path)
    )
    return (text for text in texts if text and not text.isspace())


def _strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def _get_format_suffix(path: Path) -> str:
    return _strip_compression_suffix(path).suffix.lower()


def _is_corpus_file(path: Path) -> bool:
    has_suffix = _get_format_suffix(path) in (*TEXT_SUFFIXES, *JSON_LINES_SUFFIXES, ".parquet")
    if has_suffix and not METADATA_FILENAME.fullmatch(path.name.lower()):
        return True
    return bool(WIKIEXTRACTOR_FILENAME.fullmatch(_strip_compression_suffix(path).name))


def _read_text_file(path: Path) -> Iterator[str | None]:
    opener = OPENERS.get(path.suffix.lower(), open)
    try:
        # surrogateescape defers invalid UTF-8 to _read_lines, which reports the line number.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            prefix = file.read(1000).lstrip()
            file.seek(0)
            require(
                not prefix.startswith(("<mediawiki", "<?xml")),
                f"{path} is XML. Extract its text first, as with `wikiextractor --json`.",
            )
            if _get_format_suffix(path) in JSON_LINES_SUFFIXES or re.match(r'\{\s*"', prefix):
                yield from _parse_json_lines(_read_lines(file, path, MAX_LINE_LENGTH), path)
            else:
                yield from _split_paragraphs(_read_lines(file, path, MAX_PARAGRAPH_LENGTH))
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise MapsimError(f"{path} cannot be read: {error}.") from error


def _read_lines(file: IO[str], path: Path, max_length: int) -> Iterator[str]:
    """Yield the lines of `file`, splitting any line longer than `max_length` characters."""
    line_number = 1
    for line in iter(partial(file.readline, max_length), ""):
        if "\0" in line or (not line.isascii() and re.search("[\udc80-\udcff]", line)):
            raise MapsimError(
                f"{path}, line {line_number}: not UTF-8 text. Save the file as UTF-8."
            )
        yield line
        line_number += line.endswith("\n")


def _parse_json_lines(lines: Iterator[str], path: Path) -> Iterator[str | None]:
    for line_number, line in enumerate(lines, start=1):
        location = f"{path}, line {line_number}"
        require(
            len(line) < MAX_LINE_LENGTH,
            f"{location} exceeds the limit of {MAX_LINE_LENGTH:,} characters.",
        )
        if line.strip():
            value = parse_json(line, path, line_number, reject_surrogates=False)
            row = validate_schema(value, LowercaseKeyDict, location)
            require("text" in row, f"{location} has no key 'text', got keys {list(row)}.")
            require(
                isinstance(row["text"], str | None),
                f"{location}: 'text' must be a string, got {row['text']!r:.60}.",
            )
            yield row["text"]


def _split_paragraphs(lines: Iterator[str]) -> Iterator[str]:
    buffer: list[str] = []
    buffer_length = 0
    for line in chain(lines, ["\n"]):
        if WIKIEXTRACTOR_TAG.match(line):
            line = "\n"
        buffer.append(line)
        buffer_length += len(line)
        if line.isspace() or buffer_length >= MAX_PARAGRAPH_LENGTH:
            text = "".join(buffer)
            split_index = len(text) if text[-1].isspace() else text.rfind(" ") + 1 or len(text)
            yield text[:split_index].strip()
            buffer, buffer_length = [text[split_index:]], len(text) - split_index


def _read_parquet_rows(path: Path) -> Iterator[str | None]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from mapsim.files.delimited import validate_columns

    try:
        # Without a buffer size, a whole row group's column is read at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = [name.strip().lower() for name in file.schema_arrow.names]
            validate_columns(path, names, ["text"])
            column = file.schema_arrow.names[names.index("text")]
            for batch in file.iter_batches(batch_size=256, columns=[column]):
                texts = batch.column(0).to_pylist()
                require(
                    all(isinstance(text, str | None) for text in texts),
                    f"{path}: column '{column}' has type {batch.column(0).type}, expected string.",
                )
                yield from texts
    except (pa.ArrowException, OSError) as error:
        raise MapsimError(f"{path} cannot be read as Parquet: {error}") from error
