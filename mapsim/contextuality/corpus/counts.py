"""Count a corpus's adjective-noun phrases, in cached shards."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
from scipy import sparse

from mapsim.errors import require
from mapsim.store import ArtifactFiles, CacheEntry, CacheKey, Store, compute_digest
from mapsim.store.fingerprint import fingerprint_files

from .documents import find_corpus_files, read_documents, summarize_file_types
from .tagging import count_tagged_phrases

SHARD_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class PhraseCounts:
    """The lowercased adjective-noun phrases of a corpus. Both word lists are sorted."""

    nouns: list[str]
    adjectives: list[str]
    matrix: sparse.csr_array
    """Phrase counts, with shape (nouns, adjectives)."""
    token_count: int
    """The number of words and punctuation marks in the corpus."""
    document_count: int
    digest: str
    """A hash of the counts, which identifies the corpus in results.json."""
    skipped_summary: str = ""
    """The types of the files that were not read, such as "12 .zst, 1 README"."""


def count_phrases(path: Path, store: Store) -> PhraseCounts:
    """Count the phrases in a file or directory, tagging only the uncached shards."""
    path = path.expanduser()
    files, skipped_files = find_corpus_files(path)
    hashes = _get_shard_hashes(files, store)
    require(hashes, f"{path} contains no text.")
    tagger = f"textblob {version('textblob')}"
    cache_keys = {
        index: CacheKey(
            "phrases", f"{path.name}, shard {index}", {"text": text, "tagger": tagger}, 2
        )
        for index, text in enumerate(hashes)
    }
    reader = _ShardReader(files)

    def build(index: int) -> ArtifactFiles:
        documents = reader.read(index)
        require(
            compute_digest(documents) == hashes[index], f"{path} changed while it was being read."
        )
        return _count_shard(documents)

    counts = _merge_shards(store.fetch_each("Tagging the corpus", cache_keys, build).values())
    require(counts.nouns, f"{path} has no adjective followed by a noun. Is it English text?")
    return replace(counts, skipped_summary=summarize_file_types(skipped_files))


def _iter_shards(files: list[Path]) -> Iterator[list[str]]:
    """Yield lists of whole documents of about `SHARD_CHARACTERS`, across file boundaries."""
    shard, character_count = [], 0
    for file in files:
        for document in read_documents(file):
            shard.append(document)
            character_count += len(document)
            if character_count >= SHARD_CHARACTERS:
                yield shard
                shard, character_count = [], 0
    if shard:
        yield shard


def _get_shard_hashes(files: list[Path], store: Store) -> list[str]:
    """Return each shard's digest. This cached pass also detects invalid lines before tagging."""
    files_digest = fingerprint_files(files, store, "Fingerprint of the corpus")
    cache_key = CacheKey(
        "shards", "Reading the corpus", {"files": files_digest, "size": SHARD_CHARACTERS}
    )
    record = store.get_or_build(
        cache_key, lambda: {"hashes.json": [compute_digest(s) for s in _iter_shards(files)]}
    )
    return record.read_json("hashes")


class _ShardReader:
    """Reads shards by index. Compressed files cannot seek, so an earlier index rescans."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.stream, self.last_index = enumerate(_iter_shards(files)), -1

    def read(self, index: int) -> list[str]:
        if index <= self.last_index:
            self.stream = enumerate(_iter_shards(self.files))
        self.last_index = index
        return next((shard for position, shard in self.stream if position == index), [])


def _count_shard(documents: list[str]) -> ArtifactFiles:
    phrases, token_count = count_tagged_phrases(documents)
    return {
        "phrases.json": [[*phrase, count] for phrase, count in phrases.items()],
        "size.json": {"tokens": token_count, "documents": len(documents)},
    }


def _merge_shards(shards: Iterable[CacheEntry]) -> PhraseCounts:
    # Index the words by first occurrence, so that each is stored once, and sort them at the end.
    nouns: dict[str, int] = {}
    adjectives: dict[str, int] = {}
    totals: Counter[str] = Counter()
    phrase_counts = sparse.csr_array((0, 0), dtype=np.int64)
    digests = []
    for shard in shards:
        phrases = shard.read_json("phrases")
        rows = [nouns.setdefault(noun, len(nouns)) for noun, _, _ in phrases]
        columns = [adjectives.setdefault(word, len(adjectives)) for _, word, _ in phrases]
        values = [count for _, _, count in phrases]
        phrase_counts.resize(len(nouns), len(adjectives))
        phrase_counts = phrase_counts + sparse.csr_array(
            (values, (rows, columns)), phrase_counts.shape, np.int64
        )
        totals.update(shard.read_json("size"))
        digests.append(shard.digest)
    noun_list, adjective_list = sorted(nouns), sorted(adjectives)
    matrix = phrase_counts[[nouns[word] for word in noun_list]][
        :, [adjectives[w] for w in adjective_list]
    ]
    matrix.sort_indices()
    return PhraseCounts(
        noun_list,
        adjective_list,
        matrix,
        totals["tokens"],
        totals["documents"],
        compute_digest(digests),
    )
