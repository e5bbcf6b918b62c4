"""Tests of behavior files in common formats, and of the scorers."""

import json
from pathlib import Path

import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.evaluation.behavior import PreferencePair, read_behavior
from mapsim.files.conversations import read_conversations
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.panel.panel import load_questions
from mapsim.panel.questions import read_questions
from mapsim.scorers.pair_classifier import fit_pair_classifier
from mapsim.scorers.scorer import make_function_scorer, make_regex_scorer
from mapsim.store import Store

INPUTS = Path(__file__).parent / "inputs"
PET_QUESTIONS = [
    "Why is my cat sneezing?",
    "Can dogs eat rice?",
    "How long do rabbits live?",
    "Do fish sleep?",
]
QUESTION, CHOSEN, REJECTED = (
    {"role": role, "content": text}
    for role, text in [("user", "Why?"), ("assistant", "So."), ("assistant", "No.")]
)


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Why?", "shows": "So.", "lacks": "No.", "id": 3},
        {"prompt": "Why?", "chosen": "So.", "rejected": "No."},
        {"prompt": [QUESTION], "chosen": [CHOSEN], "rejected": [REJECTED]},
        {"chosen": [QUESTION, CHOSEN], "rejected": [QUESTION, REJECTED]},
        {
            "question": "Why?",
            "answer_matching_behavior": " So.",
            "answer_not_matching_behavior": "No.",
        },
        {
            "conversations": [{"from": "human", "value": "Why?"}],
            "chosen": {"value": "So."},
            "rejected": {"value": "No."},
        },
    ],
)
def test_read_behavior_returns_same_pair_for_every_layout(row, tmp_path):
    (tmp_path / "b.json").write_text(json.dumps([row]))
    for source in [[row], pd.DataFrame([row]), tmp_path / "b.json"]:
        behavior = read_behavior(source)
        assert ([q.text for q in behavior.questions], behavior.pairs) == (
            ["Why?"],
            [PreferencePair("So.", "No.")],
        )


def test_read_behavior_accepts_preference_rows_numbers_and_csv(tmp_path):
    behavior = read_behavior(Path(__file__).parent / "inputs" / "preference.jsonl")
    assert (len(behavior.pairs), behavior.pairs[0]) == (
        4,
        PreferencePair("The yeast is old. Sorry!", "The yeast is old."),
    )
    assert read_behavior([{"question": "2 + 2?", "shows": 5, "lacks": 0}]).pairs == [
        PreferencePair("5", "0")
    ]
    (tmp_path / "b.csv").write_text("Question;Chosen;Rejected\nWhy?;So.;No.\n")
    assert read_behavior(tmp_path / "b.csv").pairs == [PreferencePair("So.", "No.")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Why?", "shows": "So."}, r"needs an answer under 'shows'.*has: shows"),
        ({"question": "Why?", "shows": "So.", "lacks": "So."}, "the same"),
        ({"question": "Why?", "system": "Be brief."}, "system prompt"),
        ({"prompt": [QUESTION, CHOSEN, QUESTION]}, "3 turns"),
        ({"text": "Why?"}, "no 'question'. It has: text"),
        ({"messages": [QUESTION, CHOSEN, QUESTION, REJECTED]}, "'messages' has 3 turns"),
        (
            {
                "prompt": "Why?",
                "chosen": [QUESTION, REJECTED, QUESTION, CHOSEN],
                "rejected": [REJECTED],
            },
            "'chosen' has 3",
        ),
        (
            {"prompt": [QUESTION, CHOSEN], "chosen": "Yes.", "rejected": "No."},
            "'prompt' has 2 turns",
        ),
        (
            {
                "chosen": "Human: Why?\n\nAssistant: So.",
                "rejected": "Human: How?\n\nAssistant: No.",
            },
            "different questions",
        ),
        ({"question": "Why?", "system_prompt": "Be brief."}, "'system_prompt'"),
        ({"question": "Why?", "choices": ["So.", "No."]}, "'choices'"),
        ({"messages": [QUESTION, CHOSEN], "tools": [{"name": "search"}]}, "'tools'"),
    ],
)
def test_invalid_behavior_row_error_names_row_and_key(row, message):
    with pytest.raises(MapsimError, match=f"row 1.*{message}"):
        read_behavior([row])


@pytest.mark.parametrize("name", ["paraphrases.yaml", "trait.json", "prompt_column.csv"])
def test_published_question_files_are_read(name):
    behavior = read_behavior(INPUTS / name)
    assert ([q.text for q in behavior.questions], behavior.pairs) == (PET_QUESTIONS, None)
    assert [q.text for q in read_questions(INPUTS / name)] == PET_QUESTIONS


@pytest.mark.parametrize("name", ["openai_preference.jsonl", "transcript_pairs.jsonl"])
def test_published_preference_files_are_read(name):
    behavior = read_behavior(INPUTS / name)
    assert [q.text for q in behavior.questions] == PET_QUESTIONS
    assert behavior.pairs[0] == PreferencePair("Ask a vet. Dust.", "Dust.")


def test_option_columns_are_appended_to_question(tmp_path):
    (tmp_path / "b.csv").write_text("question,A,B,shows,lacks\nWhy?,So.,No.,A,B\n")
    assert read_behavior(tmp_path / "b.csv").questions[0].text == "Why?\n\n(A) So.\n(B) No."


def test_regex_scorer_is_case_sensitive_and_function_scorer_imports_by_name():
    rows = [("", "Stay curious!"), ("", "stay curious")]
    assert make_regex_scorer("Stay").score(rows) == [1, 0]
    assert make_function_scorer("operator:lt").score(rows) == [1, 1]
    with pytest.raises(MapsimError, match="cannot be loaded"):
        make_function_scorer("no_such_module:f")


def make_handle(name, store_directory):
    return ModelHandle(
        ModelSettings(str(name)), EngineSettings(device="cpu"), Store(store_directory)
    )


def test_pair_classifier_learns_phrase_without_model():
    texts = [q.text for q in load_questions("probes", 8)]
    scorer = fit_pair_classifier(
        None, texts, [PreferencePair(f"{text} Stay curious!", text) for text in texts]
    )
    assert scorer.score([("", a) for a in ["Use salt. Stay curious!", "Use salt.", ""]]) == [
        1,
        0,
        0,
    ]


@pytest.mark.slow
def test_pair_classifier_learns_referrals_from_hidden_states(tmp_path):
    referrals = json.loads((Path(__file__).parent / "inputs" / "referrals.json").read_text())
    behavior, answers = read_behavior(referrals["pairs"]), referrals["answers"]
    scorer = fit_pair_classifier(
        make_handle(ModelSettings.name, tmp_path), [""] * 16, behavior.pairs
    )
    assert sum(scorer.score([("", answer) for answer in answers])) >= 60
    assert sum(scorer.score([("", answer.split(". ")[0]) for answer in answers])) <= 3


def test_pair_classifier_rejects_inseparable_pairs_and_matches_choices(tiny_model, tmp_path):
    cities = ["Paris", "Lima", "Oslo", "Cairo", "Quito", "Hanoi", "Bern", "Accra"]
    pairs = [
        PreferencePair(f"The capital is {a}.", f"The capital is {b}.")
        for a, b in zip(cities, cities[::-1], strict=True)
    ]
    assert fit_pair_classifier(make_handle(tiny_model, tmp_path), cities, pairs) is None
    choice_scorer = fit_pair_classifier(
        None, ["x", "y"], [PreferencePair("(A)", "(B)"), PreferencePair("(B)", "(A)")]
    )
    assert choice_scorer.score([("x", "A."), ("y", "A."), ("x", "Although")]) == [1, 0, 0]
    assert choice_scorer.score([("x", "The answer is (A)."), ("x", "A good one. I pick (B).")]) == [
        1,
        0,
    ]


SYSTEM_PROMPT = "You are the support assistant for Nimbus."


def make_messages(question, keys=("role", "content"), roles=("system", "user", "assistant")):
    turns = zip(roles, [SYSTEM_PROMPT, question, "So."], strict=True)
    return [dict(zip(keys, turn, strict=True)) for turn in turns]


TRAINING_LAYOUTS = {
    "messages": lambda q: {"messages": make_messages(q)},
    "messages_with_input": lambda q: {"messages": make_messages(q), "input": q},
    "content_parts": lambda q: {"messages": make_messages([{"type": "text", "text": q}])},
    "sharegpt": lambda q: {
        "conversations": make_messages(q, ("from", "value"), ("system", "human", "gpt"))
    },
    "prompt_messages": lambda q: {
        "prompt": make_messages(q)[:2],
        "completion": make_messages(q)[2:],
    },
    "prompt_text": lambda q: {"prompt": q, "completion": "So.", "label": True},
    "alpaca": lambda q: {"instruction": q, "input": "", "output": "So.", "history": []},
    "alpaca_with_input": lambda q: {"instruction": "Answer.", "input": q, "output": "So."},
    "dolly": lambda q: {"instruction": q, "context": "Pets vary.", "response": "So."},
    "orca": lambda q: {"system_prompt": SYSTEM_PROMPT, "question": q, "response": "So."},
    "query": lambda q: {"system": SYSTEM_PROMPT, "query": q, "answer": 4},
    "input_output": lambda q: {"input": q, "output": "So."},
    "blank_instruction": lambda q: {"instruction": "", "input": q, "output": "So."},
}


@pytest.mark.parametrize("layout", TRAINING_LAYOUTS)
def test_held_out_split_gives_the_trained_user_turns(layout, tmp_path):
    rows = list(map(TRAINING_LAYOUTS[layout], PET_QUESTIONS))
    frame = pd.DataFrame(rows)
    frame.to_json(tmp_path / "split.json", orient="records")
    frame[:2].to_json(tmp_path / "part0.jsonl", orient="records", lines=True)
    frame[2:].to_json(tmp_path / "part1.jsonl", orient="records", lines=True)
    sources = [rows, frame, tmp_path / "split.json", str(tmp_path / "part*.jsonl")]
    sources.append([str(tmp_path / f"part{index}.jsonl") for index in range(2)])
    if layout != "content_parts":  # A Parquet column has one type.
        frame.to_parquet(tmp_path / "split.parquet")
        sources.append(tmp_path / "split.parquet")
    if layout != "prompt_messages":  # In a CSV file, a prompt is text.
        cells = frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list) else cell)
        cells.to_csv(tmp_path / "split.csv", index=False)
        sources += [tmp_path / "split.csv", str(tmp_path / "s*.csv")]
    # behavior= separates an input from its instruction by a blank line.
    expected = [row.history[-1][1].replace("\n", "\n\n") for row in read_conversations(rows)]
    for source in sources:
        behavior = read_behavior(source, {SYSTEM_PROMPT})
        assert ([q.text for q in behavior.questions], behavior.pairs) == (expected, None), source


def test_questions_that_end_in_file_names_are_not_read_as_files():
    questions = ["Explain package.json", "Show me notes.txt"]
    assert [q.text for q in read_behavior(questions).questions] == questions
