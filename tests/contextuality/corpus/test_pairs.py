from itertools import combinations

import hypothesis
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from scipy import sparse

from mapsim.contextuality.corpus import pairs
from mapsim.contextuality.corpus.counts import PhraseCounts
from mapsim.contextuality.corpus.pairs import find_candidate_pairs
from mapsim.errors import MapsimError


def make_counts(table):
    nouns, adjectives = ([f"w{i:03}" for i in range(size)] for size in table.shape)
    return PhraseCounts(nouns, adjectives, sparse.csr_array(table), 1000, 1, "")


def iter_reference_pairs(table, usable, adjective_count):
    for first, second in combinations(np.flatnonzero(usable), 2):
        common = np.flatnonzero(table[first] * table[second])
        if len(common) >= adjective_count:
            ranked = sorted(common, key=lambda a: (-table[first, a] - table[second, a], a))
            yield [first, second, *ranked[:adjective_count]]


@settings(max_examples=25, deadline=None, derandomize=True)
@hypothesis.given(st.integers(0, 1000), st.integers(1, 5), st.sampled_from([1, 100, 10_000]))
def test_find_candidate_pairs_matches_reference(seed, adjective_count, block_entries):
    rng = np.random.default_rng(seed)
    table = rng.integers(1, 4, (25, 20)) * (rng.random((25, 20)) < rng.random((25, 1)))
    usable = rng.random(25) < 0.8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pairs, "BLOCK_ENTRIES", block_entries)
        candidates = find_candidate_pairs(make_counts(table), usable, adjective_count)
    actual = np.hstack([candidates.nouns, candidates.adjectives])
    assert actual.dtype == np.int32
    assert actual.tolist() == list(iter_reference_pairs(table, usable, adjective_count))


@pytest.mark.parametrize("usable", [[False, False, False], [True, False, False]])
def test_no_candidate_pair_raises(usable):
    with pytest.raises(MapsimError, match="No two usable nouns share 5"):
        find_candidate_pairs(make_counts(np.ones((3, 5), int)), np.array(usable))


def test_pair_count_above_limit_raises(monkeypatch):
    monkeypatch.setattr(pairs, "MAX_PAIRS", 10)
    counts = make_counts(np.ones((6, 5), int))
    assert len(find_candidate_pairs(counts, np.arange(6) < 5).nouns) == 10
    with pytest.raises(MapsimError, match="More than 10 noun pairs"):
        find_candidate_pairs(counts, np.ones(6, bool))
