import json

import numpy as np
import pytest
from scipy.special import expit

from mapsim.contextuality.anaphora import scoring
from mapsim.contextuality.anaphora.measured import CYCLE_CONTEXTS
from mapsim.contextuality.anaphora.pairs import Pair, read_pairs
from mapsim.contextuality.anaphora.sentences import get_article
from mapsim.contextuality.anaphora.study import judge_pairs
from mapsim.contextuality.measures.judgement import judge_many
from mapsim.errors import MapsimError
from tests.contextuality import masked

PAIRS = [
    Pair(("cat", "owl"), ("big", "redish", "old", "wild")),
    Pair(("sunflower", "hour"), ("small", "younger", "good")),
    Pair(("dog", "fish"), ("old", "red", "big", "good")),
]


def compute_reference_probability(row, clause, mask_index=0):
    nouns = (row.noun1, row.noun2)
    first_noun, second_noun = (
        ("an " if noun in ("owl", "hour") else "a ") + noun for noun in nouns
    )
    text = f"There is {first_noun} and {second_noun}. The {clause}."
    return expit(
        masked.compute_reference_logit_diff(
            masked.build_model(), masked.build_tokenizer(), text, nouns, mask_index
        )
    )


def test_imposed_probabilities_match_reference_forward_pass(make_handle, device):
    judged = judge_pairs(PAIRS, make_handle(device, precision="float32"), first_piece=True)
    assert judged.pairs["instances"].tolist() == [48, 12, 48]
    assert not judged.instances.duplicated(["noun1", "noun2", "x1", "x2", "x3"]).any()
    assert judged.split == ["sunflower"]
    for row in judged.instances[::7].itertuples():
        clauses = [(row.x1, "same", row.x2), (row.x2, "same", row.x3), (row.x3, "other", row.x1)]
        expected = [
            compute_reference_probability(row, "[MASK] is {} and the {} one is {}".format(*c))
            for c in clauses
        ]
        assert [row.p1, row.p2, row.p3] == pytest.approx(expected, abs=1e-4)


def test_measured_joints_follow_chain_rule(make_handle):
    instances = judge_pairs(PAIRS, make_handle(), "measured", first_piece=True).instances
    for row in instances[::17].itertuples():
        first = compute_reference_probability(row, f"[MASK] is {row.x3} and the [MASK] is {row.x1}")
        given_noun1, given_noun2 = (
            compute_reference_probability(row, f"{noun} is {row.x3} and the [MASK] is {row.x1}")
            for noun in (row.noun1, row.noun2)
        )
        expected = [
            first * given_noun1,
            first * (1 - given_noun1),
            (1 - first) * given_noun2,
            (1 - first) * (1 - given_noun2),
        ]
        assert [row.p3_11, row.p3_12, row.p3_21, row.p3_22] == pytest.approx(expected, abs=1e-4)
    judgements = judge_many(
        CYCLE_CONTEXTS, instances.filter(regex="^p._").to_numpy().reshape(-1, 3, 4)
    )
    for name in ["cf", "sf", "cnt"]:
        assert instances[name].to_numpy() == pytest.approx(getattr(judgements, name), abs=1e-7)


def test_mixed_precision_matches_float32_verdicts(make_handle, device):
    if device == "cpu":
        with pytest.raises(MapsimError, match="needs a GPU"):
            make_handle(precision="mixed")
        return
    mixed, exact = (
        judge_pairs(PAIRS, make_handle(device, precision=name), first_piece=True).instances
        for name in ("mixed", "float32")
    )
    assert mixed[["sheaf", "cbd"]].equals(exact[["sheaf", "cbd"]])
    assert 0 < abs(mixed["p1"] - exact["p1"]).max() < 0.02


def test_cache_hit_loads_no_model_and_changed_word_rebuilds_shard(make_handle, monkeypatch):
    monkeypatch.setattr(scoring, "SHARD_SENTENCES", 24)
    first = judge_pairs(PAIRS, make_handle(), first_piece=True)
    second = judge_pairs(PAIRS, model_handle := make_handle(), first_piece=True)
    assert second.instances.equals(first.instances)
    assert not {"model", "tokenizer"} & set(vars(model_handle))
    changed = [*PAIRS[:2], Pair(("dog", "fish"), ("old", "red", "big", "wild"))]
    judge_pairs(changed, model_handle := make_handle(), first_piece=True)
    assert (model_handle.store.built["gaps"], model_handle.store.reused["gaps"]) == (2, 3)
    # Cached scores must not bypass the validation of the nouns.
    with pytest.raises(MapsimError, match=r"'sunflower' \(2 tokens\).*first_piece=true"):
        judge_pairs(PAIRS, make_handle())


@pytest.mark.parametrize(
    ("nouns", "adjective", "message"),
    [
        (("cat", "zebra"), "old", "tokenize 'zebra'"),
        (("cat", "dog"), "[MASK]", r"tokenize '\[MASK\]'"),
        (("sun", "sunflower"), "old", "'sun' and 'sunflower'.*first token"),
    ],
)
def test_unscorable_word_raises_with_word(make_handle, nouns, adjective, message):
    with pytest.raises(MapsimError, match=message):
        judge_pairs([Pair(nouns, ("big", "red", adjective))], make_handle(), first_piece=True)


def test_model_without_mask_token_raises(make_handle, tiny_model):
    with pytest.raises(MapsimError, match="no mask token"):
        judge_pairs(PAIRS, make_handle(name=str(tiny_model)))


def test_get_article_uses_initial_sound():
    nouns = ["apple", "hour", "uncle", "unicorn", "use", "euro", "onion", "horse", "Owl", "urn"]
    assert [noun for noun in nouns if get_article(noun) == " a"] == [
        "unicorn",
        "use",
        "euro",
        "horse",
    ]


VALID_PAIR = {"nouns": ["cat", "dog"], "adjectives": ["big", "red", "old"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "no pairs"),
        ([VALID_PAIR, {"nouns": ["a", "b"]}], "pair 2 has no 'adjectives'"),
        ([VALID_PAIR | {"nouns": "cat, dog"}], "pair 1, nouns: expected a list"),
        ([VALID_PAIR | {"nouns": ["cat", "Cat"]}], "'nouns'.*duplicate.*'Cat'"),
        ([VALID_PAIR | {"nouns": ["cat"]}], "'nouns'.*got 1"),
        ([VALID_PAIR | {"adjectives": ["big", "red"]}], "'adjectives'.*got 2"),
        (
            [VALID_PAIR | {"adjectives": ["big", "red", None]}],
            "adjectives, item 3: expected text, not None",
        ),
        ([VALID_PAIR, VALID_PAIR | {"nouns": ["dog", "cat"]}], "pair 2 duplicates.*pair 1"),
        (
            [VALID_PAIR | {"adjectives": [f"a{n}" for n in range(200)]}],
            "15,760,800 instances.*2,000,000",
        ),
    ],
)
def test_read_pairs_reports_invalid_entry_location(tmp_path, content, message):
    (tmp_path / "p.json").write_text(json.dumps(content))
    with pytest.raises(MapsimError, match=message):
        read_pairs(tmp_path / "p.json")


def test_read_pairs_normalizes_case_whitespace_and_bom(tmp_path):
    content = (
        '\ufeff{"Nouns": [" cat", "dog "],\r\n "ADJECTIVES": ["big", "red", "old"], "note": 1}'
    )
    (tmp_path / "p.json").write_text(content, encoding="utf-8")
    assert read_pairs(tmp_path / "p.json") == [Pair(("cat", "dog"), ("big", "red", "old"))]


def test_bert_reproduces_published_instances(make_handle):
    pairs = [
        Pair(("cat", "dog"), ("good", "young", "small")),
        Pair(("television", "tv"), ("nationwide", "web", "live")),
        Pair(("painting", "sculpture"), ("modern", "great", "famous")),
    ]
    judged = judge_pairs(pairs, make_handle(name="google-bert/bert-base-uncased"))
    first = judged.instances.groupby(["pair", "noun1"], sort=False).first()
    expected = np.array([[0.4941, 0.4536, 0.5718], [0.8823, 0.5388, 0.6522]])
    assert first.loc[1, ["p1", "p2", "p3"]].to_numpy() == pytest.approx(expected, abs=1e-3)
    published = np.array([[0.737, 1.474], [0.861, 2.085]])
    assert first[["sf", "delta"]].to_numpy()[[2, 4]] == pytest.approx(published, abs=1e-3)
    embedding_features = judged.pairs.loc[0, ["distance", "bias_difference", "similarity"]].tolist()
    assert embedding_features == pytest.approx([1.1127, 0.0734, 0.5082], abs=1e-3)
