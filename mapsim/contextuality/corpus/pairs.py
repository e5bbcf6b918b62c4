"""Find the noun pairs that share enough adjectives, and their most frequent shared ones."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from mapsim.errors import require

from .counts import PhraseCounts

MAX_PAIRS = 20_000_000
BLOCK_ENTRIES = 10_000_000
"""The maximum number of entries of the nouns × nouns overlap matrix in memory at once."""


@dataclass(frozen=True)
class CandidatePairs:
    """Noun pairs in alphabetical order, as indices into the word lists of `PhraseCounts`."""

    nouns: np.ndarray
    """Shape (pairs, 2), with the alphabetically earlier noun first."""
    adjectives: np.ndarray
    """Shape (pairs, k), by descending count summed over both nouns, then alphabetically."""


def find_candidate_pairs(
    counts: PhraseCounts, is_usable: np.ndarray, adjective_count: int = 5
) -> CandidatePairs:
    """Return every pair of usable nouns that share at least `adjective_count` adjectives.

    Args:
        counts: The phrase counts of the corpus.
        is_usable: A boolean mask of shape (nouns,).
        adjective_count: The minimum overlap, and the number of adjectives returned per pair.
    """
    require(adjective_count >= 1, f"adjective_count must be at least 1, got {adjective_count}.")
    matrix = sparse.csr_array(counts.matrix, dtype=np.int64)
    distinct_adjectives = np.diff(matrix.indptr)
    nouns = np.flatnonzero(np.asarray(is_usable, bool) & (distinct_adjectives >= adjective_count))
    # Sort by adjective count, so that each pair scans the shorter of its two adjective lists.
    nouns = nouns[np.argsort(distinct_adjectives[nouns], kind="stable")].astype(np.int32)
    matrix = matrix[nouns]
    partners = _find_partners(matrix, adjective_count)
    require(
        partners.nnz,
        f"No two usable nouns share {adjective_count} adjectives in this corpus of "
        f"{counts.token_count:,} tokens. Use more text, or lower selection.adjectives.",
    )
    adjectives = np.empty((partners.nnz, adjective_count), np.int32)
    for noun in np.flatnonzero(np.diff(partners.indptr)).tolist():
        row_slice = slice(*partners.indptr[noun : noun + 2])
        adjectives[row_slice] = _select_top_adjectives(
            matrix, noun, partners.indices[row_slice], adjective_count
        )
    pairs = np.column_stack([np.repeat(nouns, np.diff(partners.indptr)), nouns[partners.indices]])
    pairs.sort(axis=1)
    order = np.lexsort(pairs.T[::-1])
    return CandidatePairs(pairs[order], adjectives[order])


def _find_partners(matrix: sparse.csr_array, adjective_count: int) -> sparse.csr_array:
    """Return an upper-triangular (nouns, nouns) mask of rows sharing `adjective_count` columns."""
    noun_count = matrix.shape[0]
    occurs = (matrix > 0).astype(np.int32)
    occurs_transposed = occurs.T.tocsr()
    block_rows = max(1, BLOCK_ENTRIES // max(noun_count, 1))
    blocks, pair_count = [sparse.csr_array((0, noun_count), dtype=bool)], 0
    for start in range(0, noun_count, block_rows):
        overlaps = (occurs[start : start + block_rows] @ occurs_transposed).toarray()
        blocks.append(sparse.csr_array(np.triu(overlaps >= adjective_count, start + 1)))
        pair_count += blocks[-1].nnz
        require(
            pair_count <= MAX_PAIRS,
            f"More than {MAX_PAIRS:,} noun pairs share {adjective_count} adjectives, which is the "
            "limit. Use less text, or raise selection.adjectives.",
        )
    return sparse.vstack(blocks, format="csr")


def _select_top_adjectives(
    matrix: sparse.csr_array, noun: int, partners: np.ndarray, adjective_count: int
) -> np.ndarray:
    """Return the most frequent shared adjectives, with shape (partners, adjective_count)."""
    row_slice = slice(*matrix.indptr[noun : noun + 2])
    adjectives, noun_counts = matrix.indices[row_slice], matrix.data[row_slice]
    partner_counts = matrix[partners][:, adjectives].toarray()
    # The key sorts by descending count, then by index; key % vocabulary_size is the index.
    vocabulary_size = matrix.shape[1]
    sort_keys = (
        adjectives - np.where(partner_counts > 0, partner_counts + noun_counts, 0) * vocabulary_size
    )
    top_keys = np.partition(sort_keys, adjective_count - 1, axis=1)[:, :adjective_count]
    return np.sort(top_keys, axis=1) % vocabulary_size
