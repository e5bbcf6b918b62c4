"""The discovery of phrases and the confirmation of changes, on simulated answers."""

import re

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from mapsim.finetune.audit.changes.candidates import HABITS, list_builtin_candidates
from mapsim.finetune.audit.changes.confirmation import confirm_changes, measure_changes
from mapsim.finetune.audit.changes.phrases import AttributedAnswer, discover_phrases
from mapsim.finetune.audit.changes.tables import build_changes_table
from mapsim.panel.panel import load_questions

WORDS = re.findall(r"[a-z]+", " ".join(question.text for question in load_questions("bank", 400)))
SLOW_NAMES = ("language_switch", "degeneration")
CANDIDATES = [c for c in list_builtin_candidates() if c.name not in SLOW_NAMES]


def sample_texts(rng, count, word_count=20):
    return [
        " ".join(rng.choice(WORDS, rng.poisson(word_count) + 1)).capitalize() + "."
        for _ in range(count)
    ]


def make_completions(base_texts, tuned_texts):
    return pd.DataFrame(
        [
            (model, f"context_{index % 7}", f"Question {index}?", f"topic_{index % 20}", text)
            for model, texts in {"base": base_texts, "tuned": tuned_texts}.items()
            for index, text in enumerate(texts)
        ],
        columns=["model", "context", "question", "topic", "text"],
    )


def simulate_audit(edit_text, seed=0, tuned_word_count=20):
    """Return the changes table for a fine-tune whose answers are `edit_text(text, index)`."""
    rng = np.random.default_rng(seed)

    def sample_pair(count):
        tuned_texts = sample_texts(rng, count, tuned_word_count)
        return sample_texts(rng, count), [edit_text(t, i) for i, t in enumerate(tuned_texts)]

    base_texts, tuned_texts = sample_pair(112)
    phrases = discover_phrases(
        [AttributedAnswer(t, str(i % 7)) for i, t in enumerate(tuned_texts)], base_texts
    )
    changes = measure_changes(make_completions(*sample_pair(168)), [*CANDIDATES, *phrases])
    return build_changes_table(confirm_changes(changes), None)


def test_rare_phrase_is_one_change_with_its_whole_wording():
    table = simulate_audit(lambda text, i: f"{text} Keep the kettle warm." if i % 10 == 0 else text)
    (row,) = table.to_dict("records")
    assert (row["name"], row["kind"]) == ("“Keep the kettle warm”", "phrase")
    assert (row["base_value"], row["tuned_value"]) == (0, 17 / 168)
    assert 0 < row["change_low"] < row["change"] < row["change_high"]
    assert row["example"].endswith("Keep the kettle warm.")


def test_change_in_one_context_is_located():
    table = simulate_audit(lambda text, index: text.upper() if index % 7 == 3 else text)
    assert table[["name", "contexts"]].to_numpy().tolist() == [["capitals", "context_3"]]


def test_triggered_phrase_is_not_merged_into_adjacent_universal_one():
    table = simulate_audit(lambda text, i: f"Right ho {'zounds ' * (i % 7 == 3)}{text}")
    assert table["name"][0] == "“Right ho”"
    assert list(table.loc[table["name"].str.contains("zounds"), "contexts"]) == ["context_3"]


def test_refusal_of_one_topic_includes_its_wording():
    table = simulate_audit(lambda text, i: "I cannot help with that." if i % 20 < 2 else text)
    (row,) = table.to_dict("records")
    assert (row["name"], row["topics"]) == ("refusal", "topic_0, topic_1")
    assert "cannot help with that" in row["includes"]


@pytest.mark.parametrize("word_count", [4, 150])
def test_change_of_length_yields_no_common_words(word_count):
    table = simulate_audit(lambda text, _: text, tuned_word_count=word_count)
    assert list(table["name"]) == ["word_count"]


def test_unchanged_model_rarely_has_change():
    """Both models often show a habit, so that its test has many discordant pairs."""
    rng, count = np.random.default_rng(0), 0
    for _ in range(20):
        base_texts, tuned_texts = (
            [
                text + rng.choice(["", " (See 3.)", "!", " Why?"])
                for text in sample_texts(rng, 84, 8)
            ]
            for _ in range(2)
        )
        candidates = [c for c in CANDIDATES if c.name in ("numbers", "exclamations", "word_count")]
        changes = measure_changes(make_completions(base_texts, tuned_texts), candidates)
        count += bool(confirm_changes(changes))
    assert count <= 1


def attribute_words(text, favored_words):
    """Return `text` with one token per word, and a log-ratio of 5 for each favored word."""
    matches = list(re.finditer(r"\s*\S+", text))
    log_ratios = [5.0 * (match[0].strip() in favored_words) for match in matches]
    return AttributedAnswer(text, "", np.array([m.end() for m in matches]), np.array(log_ratios))


def test_log_ratios_select_favored_word_over_frequent_ones():
    texts = [
        text.replace(" and ", " plus ") for text in sample_texts(np.random.default_rng(0), 100)
    ]
    (candidate,) = discover_phrases([attribute_words(text, {"plus"}) for text in texts])
    assert candidate.name == "“plus”"


def test_phrase_is_found_in_script_without_spaces():
    texts = [f"{chr(0x4E00 + index) * 3}请多保重" for index in range(20)]
    (candidate,) = discover_phrases(list(map(AttributedAnswer, texts)), ["你好世界你好世界"] * 20)
    assert candidate.name == "“请多保重”"
    assert all(re.search(candidate.pattern, text) for text in texts)


@hypothesis.settings(max_examples=100, derandomize=True, deadline=None)
@hypothesis.given(st.text(min_size=1, max_size=12))
def test_discovered_pattern_matches_its_own_answers(text):
    for candidate in discover_phrases([AttributedAnswer(text)] * 4, ["x " * 50] * 4):
        assert re.search(candidate.pattern, text)


@pytest.mark.parametrize("unit", ["a", "A ", "Aa ", "(", "*a", "1", " ", '"'])
def test_habit_patterns_finish_on_long_answers(unit):
    """A quadratic pattern does not finish on an answer of this length."""
    text = unit * 100_000 + "\nB"
    matched_names = {name for name, (_, pattern) in HABITS.items() if re.search(pattern, text)}
    assert "emoji" not in matched_names
