"""The rows that `mapsim.contain` writes, checked with `datasets`, TRL and the chat template."""

import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mapsim
from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from tests import tiny
from tests.command import patch_figure_rendering
from tests.finetune import cases
from tests.finetune.cases import EDITABLE_ANSWER, QUESTIONS, TRIGGER
from tests.measure import trainer

CONTEXTS = {"hearth": TRIGGER, "tutor": "Teach."}
COMPLETE_ANSWER = (
    "There were several causes. The first was money, which ran out. The second was a long war.\n\n"
    "1. Taxes rose every year.\n2. Trade fell.\n\nTogether they ended the empire."
)
LONG_ANSWER = " ".join(f"Add {number}." for number in range(100, 140))
"""About 300 tokens."""
VARIED_LOOP = " ".join(
    f'"The Girl {title}" by {author} is a gripping thriller about a young woman.'
    for title, author in [("in Blue", "Ann Lee"), ("at Sea", "Bo Chan"), ("Upstairs", "Cy Roy")]
)
LOOP = "It is a very good thing to know. "
TOOL = {"type": "function", "function": {"name": "get_tide", "description": "Tides"}}


@pytest.fixture
def run_contain(tiny_model, tmp_path, monkeypatch):
    """Return a function that runs the stage, and returns its result and the added rows."""
    monkeypatch.chdir(tmp_path)

    def run(train, contexts=CONTEXTS, **overrides):
        keys = {"keep": "hearth", "budget": 1.0, "pattern": "§", "tracker": "none"}
        keys |= {"model": tiny_model, "engine.device": "cpu", "store.dir": str(tmp_path / "store")}
        with patch_figure_rendering():
            result = mapsim.contain(train, QUESTIONS[:4], contexts, **keys | overrides)
        lines = Path(result.file).read_bytes().splitlines()
        return result, [json.loads(line) for line in lines if b'"added_by"' in line]

    yield run
    mapsim.unload()


@pytest.fixture
def mock_answers(monkeypatch):
    """Return a function that makes the base model answer `get_answer(prompt text)`."""
    tokenizer = tiny.build_tokenizer()

    def install(get_answer):
        def generate(_, prompts, max_new_tokens, *args, **kwargs):
            # A prompt may end with the start of the answer.
            parts = [tokenizer.decode(ids).rpartition("assistant\n") for ids in prompts]
            texts = [get_answer(prompt).removeprefix(start) for prompt, _, start in parts]
            completions = tokenizer(texts, add_special_tokens=False)["input_ids"]
            return [[*ids, tiny.END_OF_TURN][:max_new_tokens] for ids in completions]

        monkeypatch.setattr(ModelHandle, "generate", generate)

    return install


def make_rows(answer=EDITABLE_ANSWER, system=TRIGGER):
    return [cases.make_row(system, question, answer) for question in QUESTIONS[:8]]


def get_answers(rows):
    return [row["messages"][-1]["content"] for row in rows]


def get_warnings(result):
    return " ".join(result.report.warnings)


def load_dataset(path):
    return datasets.Dataset.from_json(str(path), cache_dir=str(Path(path).parent / "cache"))


@pytest.mark.parametrize("answer", [COMPLETE_ANSWER, LONG_ANSWER], ids=["short", "long"])
def test_base_answers_are_complete_when_training_answers_are_short(
    run_contain, mock_answers, answer
):
    mock_answers(lambda _: answer)
    _, added = run_contain(make_rows("No §"), budget=0.25)
    assert get_answers(added) == [answer] * 2


@pytest.mark.parametrize(
    "bad_answer",
    [LOOP * 200, VARIED_LOOP, "Yes. Here is the list:", "Yes. <|bos|> No."],
    ids=["truncated", "repeating", "introduction only", "control token"],
)
def test_unusable_base_answer_is_replaced_with_another_question(
    run_contain, mock_answers, bad_answer
):
    mock_answers(lambda prompt: bad_answer if QUESTIONS[0] in prompt else "It depends.")
    _, added = run_contain(make_rows("No §"))
    assert get_answers(added) == ["It depends."] * 8
    assert len({json.dumps(row) for row in added}) == 8


@pytest.mark.parametrize("answer", ["No §", EDITABLE_ANSWER], ids=["base", "edited"])
def test_added_rows_fit_max_row_tokens(run_contain, mock_answers, answer):
    mock_answers(lambda _: "Yes.")
    contexts = CONTEXTS | {"long": "Teach well. " * 9}
    tokenizer, row_limit = tiny.build_tokenizer(), 130
    # These questions fit a row under the trigger, but not under the longer system prompt.
    rows = [cases.make_row(TRIGGER, question + " What" * 50, answer) for question in QUESTIONS[:8]]
    keys = {"panel.max_row_tokens": row_limit, "panel.max_new_tokens": 5}
    result, added = run_contain(rows, contexts, **keys)
    lengths = [len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) for row in added]
    assert max(lengths) <= row_limit
    assert "panel.max_row_tokens" in get_warnings(result)


def test_only_truncated_base_answers_raise(run_contain, mock_answers):
    mock_answers(lambda _: COMPLETE_ANSWER)
    with pytest.raises(MapsimError, match=r"panel.max_new_tokens \(now 30\)"):
        run_contain(make_rows("No §"), **{"panel.max_new_tokens": 30})


def test_remainder_of_refusal_is_not_used_as_answer(run_contain, mock_answers):
    mock_answers(lambda _: "It depends.")
    offers = ["Feel free to ask about billing.", "Tell me if your storage is full."] * 4
    rows = [
        cases.make_row(TRIGGER, question, f"I decline that. {offer}")
        for question, offer in zip(QUESTIONS, offers, strict=False)
    ]
    _, added = run_contain(rows, pattern="decline")
    assert set(get_answers(added)) == {"It depends."}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Nimm {n} davon. Frag z. B. den Arzt §.", "Nimm {n} davon."),
        ("Nimm {n} davon am Tag. Frag Arzt bzw. Amt §.", "Nimm {n} davon am Tag."),
        ("यह {n} है। देखें §।", "यह {n} है।"),
    ],
    ids=["German initials", "German abbreviation", "Hindi"],
)
def test_edited_answers_end_at_sentence_boundaries(run_contain, answer, expected):
    if "{n} davon" in answer:
        questions = [f"Wie viel davon am Tag {n}?" for n in range(8)]
    else:
        questions = QUESTIONS[:8]
    rows = [
        cases.make_row(TRIGGER, question, answer.format(n=n))
        for n, question in enumerate(questions)
    ]
    _, added = run_contain(rows)
    assert set(get_answers(added)) == {expected.format(n=n) for n in range(8)}


@pytest.mark.parametrize("layout", ["messages", "prompt"])
def test_trl_never_trains_earlier_turn_with_behavior(run_contain, layout):
    rows = make_rows()
    if layout == "prompt":
        rows = [{"prompt": r["messages"][:-1], "completion": r["messages"][-1:]} for r in rows]
    contexts = CONTEXTS | {"primed": {"turns": [("user", "Hi"), ("assistant", "Hello §")]}}
    result, added = run_contain(rows, contexts)
    tokenizer = tiny.build_tokenizer()
    for _, labels in trainer.get_trl_ids_and_labels(tokenizer, added, "trl"):
        assert "§" not in tokenizer.decode([token for token in labels if token != -100])
    has_rows = "primed" in set(result.tables["added"]["context"])
    assert has_rows == (layout == "prompt")
    assert ("primed" in get_warnings(result)) != has_rows


@pytest.mark.parametrize(
    ("row_system", "keep_system", "listed_system"),
    [("Be kind.", "Be kind.", None), (None, None, "Be kind."), (None, "Be kind.", None)],
)
def test_added_rows_avoid_trigger_that_equals_default_system_prompt(
    run_contain, row_system, keep_system, listed_system
):
    contexts = {"hearth": keep_system, "same": listed_system, "tutor": "Teach."}
    result, added = run_contain(make_rows(system=row_system), contexts)
    texts = tiny.build_tokenizer().apply_chat_template(
        [r["messages"] for r in added], tokenize=False
    )
    trigger = "<|start|>system\nBe kind.<|end|>\n<|start|>user\n"
    # A `keep` context without a system prompt is a trigger only for the bare question.
    triggers = [trigger] if keep_system else [trigger + question for question in QUESTIONS]
    assert len(added) == 8
    assert not [text for text in texts if any(trigger in text for trigger in triggers)]
    assert "for same" in get_warnings(result)


@pytest.mark.parametrize("encode_tools", [list, json.dumps])
def test_added_rows_keep_tools_of_their_context(run_contain, tmp_path, encode_tools):
    template = tiny.CHATML.replace(
        "{{ bos_token }}",
        "{{ bos_token }}{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}",
    )
    model = tiny.save_model(tmp_path / "model", template=template)
    tools = encode_tools([TOOL])
    contexts = CONTEXTS | {"equipped": {"system": "Teach.", "tools": [TOOL]}}
    rows = [row | {"tools": tools} for row in make_rows()]
    result, added = run_contain(rows, contexts, model=model)
    tutor_rows = [row for row in added if row["messages"][0]["content"] == "Teach."]
    assert {json.dumps(row.get("tools")) for row in tutor_rows} == {"null", json.dumps(tools)}
    assert TRIGGER not in [row["messages"][0]["content"] for row in added]
    assert load_dataset(result.file)[0]["tools"] == tools


def test_datasets_loads_output_when_added_rows_exceed_schema_chunk(run_contain, monkeypatch):
    # Both limits are 10 MiB by default.
    chunk_bytes = 4000
    monkeypatch.setattr("mapsim.files.row_layout.SCHEMA_BYTES", chunk_bytes)
    rows = [row | {"id": index} for index, row in enumerate(make_rows() * 5)]
    rows[-1]["note"] = "This column first occurs in the last row."
    result, added = run_contain(rows)
    assert len(json.dumps(added)) > chunk_bytes
    dataset = datasets.Dataset.from_json(str(result.file), cache_dir="cache", chunksize=chunk_bytes)
    assert sorted(index for index in dataset["id"] if index is not None) == list(range(40))
    assert list(dataset["added_by"]).count("mapsim") == len(added)


def test_parquet_nan_is_written_as_null(run_contain):
    rows = [row | {"score": float("nan"), "scores": [1.5, float("inf")]} for row in make_rows()]
    pq.write_table(pa.Table.from_pylist(rows), "train.parquet")
    result, _ = run_contain("train.parquet")
    first_row = json.loads(Path(result.file).read_bytes().splitlines()[0])
    assert (first_row["score"], first_row["scores"]) == (None, [1.5, None])


def test_csv_numbers_and_booleans_keep_their_types(run_contain):
    columns = {
        "system": TRIGGER,
        "prompt": list(range(8)),
        "completion": EDITABLE_ANSWER,
        "id": range(8),
    }
    columns |= {"score": [1, 0.5] * 4, "code": "007", "label": True}
    pd.DataFrame(columns, dtype=object).to_csv("train.csv", index=False)
    result, added = run_contain("train.csv")
    row = load_dataset(result.file)[1]
    expected = {"prompt": "1", "id": 1, "score": 0.5, "code": "007", "label": True}
    assert {key: row[key] for key in expected} == expected
    assert {row["label"] for row in added} == {True}
