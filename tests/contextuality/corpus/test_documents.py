import bz2
import gzip
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mapsim.contextuality.corpus import documents
from mapsim.contextuality.corpus.documents import find_corpus_files, read_documents
from mapsim.errors import MapsimError
from mapsim.store import CacheKey, Store

DOCUMENTS = ["A small café.\nIt is old.", "One\u2028line"]
TEXT_BYTES = "\n\n \n".join(DOCUMENTS).encode()
ROWS = [{"id": 1, "Text": value} for value in [*DOCUMENTS, None, ""]]
JSON_LINES_BYTES = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode()
VALID_FILES = {
    "a.txt": TEXT_BYTES,
    "windows.TXT": b"\xef\xbb\xbf" + TEXT_BYTES.replace(b"\n", b"\r\n"),
    "a.txt.xz": lzma.compress(TEXT_BYTES),
    "a.jsonl": JSON_LINES_BYTES,
    "a.json.gz": gzip.compress(b"\xef\xbb\xbf" + JSON_LINES_BYTES),
    "wiki_00": JSON_LINES_BYTES,
    "wiki_01.bz2": bz2.compress(JSON_LINES_BYTES),
}
INVALID_FILES = {
    "latin.txt": ("fine\ncafé".encode("latin-1"), "line 2: not UTF-8"),
    "wide.txt": ("text".encode("utf-16-le"), "line 1: not UTF-8"),
    "cut.jsonl": (b'{"text": "a"}\n{"text": "b', "line 2, column 10: not valid JSON"),
    "other.jsonl": (b'{"body": "a"}', "line 1.*'text'.*'body'"),
    "list.jsonl": (b'{"text": ["a"]}', r"line 1: 'text'.*string.*\['a'\]"),
    "cut.jsonl.gz": (gzip.compress(JSON_LINES_BYTES)[:-12], "cannot be read"),
    "dump.xml.bz2": (bz2.compress(b"<mediawiki xmlns="), "is XML"),
    "a.parquet": (TEXT_BYTES, "cannot be read as Parquet"),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_text_formats_yield_same_documents(tmp_path, name):
    (tmp_path / name).write_bytes(VALID_FILES[name])
    (file,), _ = find_corpus_files(tmp_path)
    assert list(read_documents(file)) == DOCUMENTS


def test_parquet_requires_string_text_column(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.Table.from_pylist(ROWS), path, row_group_size=1)
    assert list(read_documents(path)) == DOCUMENTS
    for columns, message in [({"body": ["a"]}, "no column 'text'"), ({"text": [1]}, "int64")]:
        pq.write_table(pa.table(columns), path)
        with pytest.raises(MapsimError, match=message):
            list(read_documents(path))


def test_wikiextractor_tags_are_removed(tmp_path):
    pages = '<doc id="1" title="Red fox">\nFox\n\nIt runs.\n</doc>\n<doc id="2">\nOwl\n</doc>\n'
    (tmp_path / "wiki_00").write_text(pages)
    assert list(read_documents(tmp_path / "wiki_00")) == ["Fox", "It runs.", "Owl"]


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_raises_with_location(tmp_path, name):
    content, message = INVALID_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MapsimError, match=f"{name}.*{message}"):
        list(read_documents(tmp_path / name))


def test_find_corpus_files_sorts_and_skips_metadata(tmp_path):
    expected = ["AA/wiki_00", "AB/wiki_00", "z.txt"]
    for name in ["README.md", "LICENSE", "dataset_info.json", ".cache/a.txt", *expected[::-1]]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "linked").symlink_to(tmp_path / "AB")
    files, skipped_files = find_corpus_files(tmp_path)
    assert files == [tmp_path / name for name in expected]
    assert [file.name for file in skipped_files] == ["LICENSE", "README.md", "dataset_info.json"]
    (tmp_path / "dump.jsonl.zst").touch()
    (tmp_path / "empty").mkdir()
    for name, message in [
        ("empty", "empty has no corpus file"),
        ("absent", "no such file"),
        ("dump.jsonl.zst", "unsupported.*zst"),
    ]:
        with pytest.raises(MapsimError, match=message):
            find_corpus_files(tmp_path / name)


def test_find_corpus_files_excludes_mapsim_outputs(tmp_path):
    Store(tmp_path / "outputs/store").get_or_build(
        CacheKey("shards", "A", {}), lambda: {"hashes.json": []}
    )
    job_files = ["outputs/1/report.html", "outputs/1/results.json", "outputs/1/ledger.jsonl"]
    for name in [
        *job_files,
        "outputs/wandb/run-1/files/requirements.txt",
        "outputs/mine.txt",
        "a.txt",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_corpus_files(tmp_path)[0] == [tmp_path / "a.txt", tmp_path / "outputs/mine.txt"]


@pytest.mark.parametrize("separator", [" ", "\n"])
def test_long_paragraph_is_split_between_words(tmp_path, monkeypatch, separator):
    monkeypatch.setattr(documents, "MAX_PARAGRAPH_LENGTH", 50)
    words = [f"word{index}" for index in range(200)]
    (tmp_path / "a.txt").write_text(separator.join(words))
    chunks = list(read_documents(tmp_path / "a.txt"))
    assert max(map(len, chunks)) <= 100
    assert " ".join(chunks).split() == words
