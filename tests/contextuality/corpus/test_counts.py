import shutil
from collections import Counter
from itertools import pairwise

import pytest

from mapsim.contextuality.corpus import counts
from mapsim.contextuality.corpus.counts import count_phrases
from mapsim.contextuality.corpus.tagging import count_tagged_phrases
from mapsim.errors import MapsimError
from mapsim.store import Store

PARAGRAPHS = [
    "A small dog saw a young cat. The small dog was happy.",
    "Nothing is here at all, and so it goes on.",
    "Young people like a large house, a small house and an old car.",
    "There is a beautiful garden behind the old house.",
]


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """Return a corpus of four shards, in two files with the same name."""
    monkeypatch.setattr(counts, "SHARD_CHARACTERS", 30)
    for directory, paragraphs in [("AA", PARAGRAPHS[:2]), ("AB", PARAGRAPHS[2:])]:
        (tmp_path / "corpus" / directory).mkdir(parents=True)
        (tmp_path / "corpus" / directory / "wiki_00").write_text("\n\n".join(paragraphs))
    return tmp_path / "corpus"


def to_phrase_dict(phrase_counts):
    return {
        (phrase_counts.nouns[noun], phrase_counts.adjectives[adjective]): count
        for (noun, adjective), count in phrase_counts.matrix.todok().items()
    }


def test_count_tagged_phrases_keeps_only_adjective_noun_words():
    valid_text = "Beautiful music and a well-known author."
    invalid_texts = [
        "a small x",
        "the 19th century",
        "small dogs",
        "a smaller dog",
        "a small — dog",
    ]
    phrase_counts, _ = count_tagged_phrases(
        [valid_text, *invalid_texts, "It is small\n\ndog", "It is small", "dog"]
    )
    assert phrase_counts == {("music", "beautiful"): 1, ("author", "well-known"): 1}
    punctuated_texts = ["a big cat—a", "a big cat--a", "a big cat…", "a big cat.[1]", "«big cat»"]
    assert count_tagged_phrases(punctuated_texts)[0] == {("cat", "big"): 5}


def test_merged_shards_match_textblob_tags(corpus, tmp_path):
    from textblob.taggers import PatternTagger

    tags = PatternTagger().tag(" ".join(PARAGRAPHS))
    expected = Counter(
        (b.lower(), a.lower()) for (a, x), (b, y) in pairwise(tags) if (x, y) == ("JJ", "NN")
    )
    phrase_counts = count_phrases(corpus, Store(tmp_path / "store"))
    assert to_phrase_dict(phrase_counts) == expected
    assert expected["dog", "small"] == 2
    assert (phrase_counts.token_count, phrase_counts.document_count) == (len(tags), 4)
    assert (phrase_counts.nouns, phrase_counts.adjectives) == (
        sorted(phrase_counts.nouns),
        sorted(phrase_counts.adjectives),
    )


def test_cache_hit_reads_no_documents(corpus, tmp_path, monkeypatch):
    first = count_phrases(corpus, Store(tmp_path / "store"))
    monkeypatch.setattr(counts, "read_documents", None)
    second = count_phrases(corpus, store := Store(tmp_path / "store"))
    assert not store.built
    assert (second.digest, to_phrase_dict(second)) == (first.digest, to_phrase_dict(first))


def test_only_missing_or_changed_shards_are_tagged(corpus, tmp_path):
    first = count_phrases(corpus, Store(tmp_path / "store"))
    shutil.rmtree(next((tmp_path / "store" / "phrases").iterdir()))
    assert count_phrases(corpus, store := Store(tmp_path / "store")).digest == first.digest
    assert store.built == {"phrases": 1}

    file = corpus / "AA" / "wiki_00"
    file.write_text(file.read_text().replace("young cat", "young kitten"))
    changed = count_phrases(corpus, store := Store(tmp_path / "store"))
    assert store.built["phrases"] == 1
    assert set(changed.nouns) - set(first.nouns) == {"kitten"}
    assert changed.digest != first.digest


def test_shard_reader_supports_earlier_index(corpus):
    reader = counts._ShardReader(sorted(corpus.glob("*/*")))
    assert [reader.read(n) for n in [1, 3, 0, 2]] == [[PARAGRAPHS[n]] for n in [1, 3, 0, 2]]


@pytest.mark.parametrize(("text", "message"), [("\n", "no text"), ("It is.", "no adjective")])
def test_corpus_without_phrases_raises(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(MapsimError, match=message):
        count_phrases(tmp_path / "a.txt", Store(tmp_path / "store"))
