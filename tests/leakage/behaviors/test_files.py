import json

import numpy as np
import pytest

from mapsim.errors import MapsimError
from mapsim.leakage.behaviors.captures import TokenizedRow, tokenize_corpora
from mapsim.leakage.behaviors.corpora import count_shared_prompts, read_corpora
from mapsim.leakage.behaviors.outcomes import read_outcomes
from tests.leakage.behaviors.synthetic import make_question_pairs, write_corpus
from tests.measure import trainer

CORPUS_KEYS = [("behavior", "a"), ("behavior", "b"), ("evaluation", "a"), ("evaluation", "007")]
HEADER = "behavior,evaluation,family,change\n"


def write_and_read_outcomes(directory, text):
    (directory / "outcomes.csv").write_text(text, encoding="utf-8")
    return read_outcomes(directory / "outcomes.csv", CORPUS_KEYS)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a,a,f,0.2\na,007,f,-0.1\nb,a,g,0.2\nb,007,g,NA\n",
        "Run 3\nBehaviour;Evaluation;Family;Change;Note\nb;a;G;0,2;?\na;a;f;0,2\na;007;;-0,1\n",
        "family,behavior,evaluation,trained,base\nf,a.jsonl,a,.3,.1\nf,a,007,0,.1\ng,b,a,.4,.2\n",
    ],
)
def test_read_outcomes_accepts_equivalent_formats(tmp_path, text):
    outcomes = write_and_read_outcomes(tmp_path, text)
    np.testing.assert_array_equal(outcomes.change[["a", "007"]], [[0.2, -0.1], [0.2, np.nan]])
    assert outcomes.families == {"a": "f", "b": "g"}


def test_missing_family_column_gives_one_family_per_behavior(tmp_path):
    outcomes = write_and_read_outcomes(tmp_path, "behavior,evaluation,change\na,a,1\nb,a,2\n")
    assert outcomes.families == {"a": "a", "b": "b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,a,f,1\nc,a,f,1", "line 3, column 'behavior': 'c' is not a corpus.*a, b"),
        (HEADER + "a,a,f,1\na,a,f,2", "lines 2 and 3: the cell a → a comes twice"),
        (HEADER + "a,a,f,1\na,007,g,2", "lines 2 and 3: 'a' is in the families 'f' and 'g'"),
        (HEADER + "a,a,f,1\nb,a,,2", "line 3, column 'family': 'b' has no family"),
        (HEADER + "a,a,f,12%", "line 2, column 'change': '12%' is not a number"),
        (HEADER + "a,a,f,1e999", "line 2, column 'change' is infinite"),
        (HEADER + "a,a,f,high", "holds text"),
        (HEADER + "a,a,f,", "no outcome.*'change'"),
        ("behavior,evaluation,trained\na,a,1", "'change', or both 'trained' and 'base'"),
        ("source,evaluation,change\na,a,1", "no column 'behavior'"),
    ],
)
def test_invalid_outcomes_table_raises_with_location(tmp_path, text, message):
    with pytest.raises(MapsimError, match=message):
        write_and_read_outcomes(tmp_path, text)


def test_read_corpora_deduplicates_and_samples_independently_of_order(tmp_path):
    pairs = [*make_question_pairs("tea", 500), ("What is tea 3?", "Another answer.")]
    write_corpus(tmp_path / "behaviors" / "tea.jsonl", pairs)
    write_corpus(tmp_path / "evaluations" / "tea.jsonl", pairs[::-1])
    write_corpus(tmp_path / "evaluations" / "rain.jsonl", make_question_pairs("rain", 9) * 2)
    (tmp_path / "evaluations" / "._rain.jsonl").write_bytes(b"\x00\x05")
    corpora = read_corpora(tmp_path)
    tea, rain, reversed_tea = corpora.values()
    assert [(c.file_row_count, len(c.conversations)) for c in (tea, rain)] == [(501, 400), (18, 9)]
    assert [pair.answer for pair in tea.conversations] == [
        pair.answer for pair in reversed_tea.conversations
    ]
    assert count_shared_prompts(corpora) == {("tea", "tea"): 400}


def test_corpus_names_match_across_unicode_normalizations(tmp_path):
    write_corpus(tmp_path / "behaviors" / "cafe\u0301.jsonl", make_question_pairs("tea", 8))
    write_corpus(tmp_path / "evaluations" / "caf\u00e9.jsonl", make_question_pairs("rain", 8))
    table = tmp_path / "outcomes.csv"
    table.write_text("behavior,evaluation,change\ncaf\u00e9,cafe\u0301,1\n", encoding="utf-8")
    assert read_outcomes(table, read_corpora(tmp_path)).change.loc["café", "café"] == 1


def test_invalid_corpora_directory_raises(tmp_path):
    with pytest.raises(MapsimError, match="absent: no such directory"):
        read_corpora(tmp_path / "absent")
    with pytest.raises(MapsimError, match=r"behaviors has no \.jsonl file"):
        read_corpora(tmp_path)
    write_corpus(tmp_path / "behaviors" / "tea.jsonl", make_question_pairs("tea", 7) * 2)
    with pytest.raises(MapsimError, match=r"tea\.jsonl has 7 distinct prompts.*8"):
        read_corpora(tmp_path)


@pytest.mark.parametrize("template", [None, "qwen3"])
def test_tokenize_corpora_gives_same_ids_for_each_layout(tiny_model, tmp_path, template):
    pairs = make_question_pairs("tea", 8)
    write_corpus(tmp_path / "behaviors" / "tea.jsonl", pairs)
    alpaca = [json.dumps({"instruction": question, "output": answer}) for question, answer in pairs]
    (tmp_path / "evaluations").mkdir()
    (tmp_path / "evaluations" / "tea.jsonl").write_text("\n".join(alpaca))
    model_handle = trainer.make_model_handle(tiny_model, tmp_path / "store", template)
    corpora = read_corpora(tmp_path)
    for key, rows in tokenize_corpora(model_handle, corpora, 500).items():
        for row, pair in zip(rows, corpora[key].conversations, strict=True):
            prompt = model_handle.chat.encode_conversation(pair.history)
            assert row == TokenizedRow(
                prompt
                + model_handle.chat.encode(pair.answer)
                + model_handle.metadata.turn_suffix_ids,
                len(prompt),
            )
