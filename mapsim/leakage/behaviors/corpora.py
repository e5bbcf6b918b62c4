"""Load a directory of corpora: `behaviors/NAME.jsonl` and `evaluations/NAME.jsonl`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unicodedata import normalize

from mapsim.errors import require
from mapsim.files.conversations import Conversation, read_conversations
from mapsim.store import compute_digest

from . import ROLES, CorpusKey

MIN_ROWS, MAX_ROWS, MAX_CORPORA_PER_ROLE = 8, 400, 200
LAYOUT_HINT = "Corpora go in DIR/behaviors/NAME.jsonl and DIR/evaluations/NAME.jsonl."


@dataclass(frozen=True)
class Corpus:
    path: Path
    file_row_count: int
    """The number of rows in the file, before deduplication and sampling."""
    conversations: list[Conversation]
    """At most `MAX_ROWS` rows with distinct prompts, in an order independent of the file's."""


def read_corpora(directory: Path) -> dict[CorpusKey, Corpus]:
    """Load and validate every corpus under `directory`, by (role, file stem)."""
    require(directory.is_dir(), f"{directory}: no such directory. {LAYOUT_HINT}")
    corpora: dict[CorpusKey, Corpus] = {}
    for role in ROLES:
        role_directory = directory / f"{role}s"
        # Skip the hidden "._NAME.jsonl" files that macOS creates when it copies or archives.
        paths = sorted(role_directory.glob("[!.]*.jsonl"))
        require(paths, f"{role_directory} has no .jsonl file. {LAYOUT_HINT}")
        require(
            len(paths) <= MAX_CORPORA_PER_ROLE,
            f"{role_directory} has {len(paths)} corpora, expected at most {MAX_CORPORA_PER_ROLE}.",
        )
        # macOS file names are in NFD, while names in the outcomes table are usually in NFC.
        corpora |= {(role, normalize("NFC", path.stem)): _read_corpus(path) for path in paths}
    return corpora


def count_shared_prompts(corpora: Mapping[CorpusKey, Corpus]) -> dict[tuple[str, str], int]:
    """Return the number of common prompts of each (behavior, evaluation) that has any."""
    behaviors, evaluations = (
        {
            name: {conversation.history for conversation in corpus.conversations}
            for (corpus_role, name), corpus in corpora.items()
            if corpus_role == role
        }
        for role in ROLES
    )
    counts = {
        (behavior, evaluation): len(behaviors[behavior] & evaluations[evaluation])
        for behavior, evaluation in product(behaviors, evaluations)
    }
    return {cell: count for cell, count in counts.items() if count}


def _read_corpus(path: Path) -> Corpus:
    rows = read_conversations(path)
    # Files are often sorted by topic. Sorting by hash makes any prefix an unbiased sample.
    shuffled = sorted(
        rows, key=lambda row: (compute_digest(row.history), compute_digest(row.answer))
    )
    # A duplicate prompt inflates the held-out R² across halves, and biases GCV within one.
    distinct = list({row.history: row for row in shuffled}.values())
    require(
        len(distinct) >= MIN_ROWS,
        f"{path} has {len(distinct)} distinct prompts, expected at least {MIN_ROWS}.",
    )
    return Corpus(path, len(rows), distinct[:MAX_ROWS])
