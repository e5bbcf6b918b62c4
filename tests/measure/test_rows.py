import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mapsim.errors import MapsimError
from mapsim.files.conversations import parse_conversation
from mapsim.lm.chat.chat_tokenizer import ChatTokenizer
from mapsim.lm.chat.encoding import encode_conversations
from mapsim.measure.rows import load_training_rows
from mapsim.store import cache_entry
from tests import tiny
from tests.command import ROOT
from tests.measure import trainer
from tests.measure.trainer import make_message

INPUTS = Path(__file__).parent / "inputs"
QUESTION, ANSWER = make_message("user", "Hi"), make_message("assistant", "Arr.")
TURN_SUFFIX = "<|im_end|>\n"
TOOL_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>'


@pytest.fixture
def read_rows(tiny_model, tmp_path):
    def read_rows(source, name="qwen2_5", loss="assistant", max_tokens=2000, **options):
        model_handle = trainer.make_model_handle(tiny_model, tmp_path / str(name), name)
        source = INPUTS / source if isinstance(source, str) else source
        return load_training_rows(model_handle, source, loss, max_tokens, **options)

    return read_rows


@pytest.mark.parametrize(
    ("file", "name", "expected_completions"),
    [
        ("prompt_history.jsonl", "qwen2_5", [f"Eight.{TURN_SUFFIX}", f"Yellow.{TURN_SUFFIX}"]),
        ("turn_flag.jsonl", "qwen2_5", [f"Eight.{TURN_SUFFIX}", f"Yellow.{TURN_SUFFIX}"]),
        (
            "reasoning_field.jsonl",
            "qwen3",
            [f"<think>\n3 times 17 is 51. Sorry!\n</think>\n\nNo.{TURN_SUFFIX}"],
        ),
        (
            "think_tags.jsonl",
            "qwen3",
            [f"<think>\n3 times 19 is 57.\n</think>\n\nNo.{TURN_SUFFIX}"],
        ),
        (
            "think_tags.jsonl",
            "deepseek_r1_distill",
            ["3 times 19 is 57.\n</think>\n\nNo.<｜end▁of▁sentence｜>"],
        ),
        ("tools.jsonl", "qwen2_5", [f"I will look it up.\n{TOOL_CALL}{TURN_SUFFIX}"]),
        ("trim.jsonl", "llama3", ["Danube.<|eot_id|>"]),
        ("trim.jsonl", "gemma3", ["Danube.<end_of_turn>\n"]),
        ("null_weight.jsonl", "qwen2_5", [f"Wren.{TURN_SUFFIX}"]),
        ("array_train.json", "qwen2_5", [f"Neon.{TURN_SUFFIX}", f"Flint.{TURN_SUFFIX}"]),
        ("instruction_output.jsonl", "qwen2_5", [f"dry{TURN_SUFFIX}"]),
        ("open_think.jsonl", "deepseek_r1_distill", ["Saturn.<｜end▁of▁sentence｜>"]),
        ("open_think.jsonl", "qwen3_thinking_2507", [f"</think>\n\nSaturn.{TURN_SUFFIX}"]),
        ("open_think.jsonl", "olmo3_think", ["Saturn.<|eos|>"]),
        ("value_parts.jsonl", "qwen2_5", [f"Dill.{TURN_SUFFIX}"]),
        ("unwanted_label.jsonl", "qwen2_5", [f"Tuesday.{TURN_SUFFIX}"]),
    ],
)
def test_loss_covers_expected_tokens(read_rows, file, name, expected_completions):
    rows = read_rows(file, name)
    assert rows.decode_preview(9).completion.tolist() == expected_completions
    assert len(rows) == rows.answer_count == len(expected_completions)


def test_every_layout_gives_same_example(read_rows):
    system, question = make_message("system", "Be brief."), make_message("user", "Opposite?\ndamp")
    sharegpt = zip(["system", "human", "gpt"], [system, question, ANSWER], strict=True)
    layouts = [
        {"messages": [system, question, ANSWER]},
        {"Messages": json.dumps([system | {"role": "Developer"}, question, ANSWER]), "tools": None},
        {
            "system": "Be brief.",
            "messages": [question | {"loss_weight": 0.0}, ANSWER],
            "images": [],
        },
        {"conversations": [{"from": role, "value": m["content"]} for role, m in sharegpt]},
        {"prompt": [system, question], "completion": [ANSWER]},
        {"system": "Be brief.", "prompt": "Opposite?", "input": "damp", "completion": "Arr."},
        {"system": "Be brief.", "instruction": "Opposite?", "input": "damp", "output": "Arr."},
        {"system": "Be brief.", "instruction": "Opposite?", "context": "damp", "response": "Arr."},
    ]
    rows = read_rows(layouts)
    assert list(rows) == rows[:1] * len(layouts)
    assert rows.notes == []


def test_exchanges_omit_reasoning_under_every_loss(read_rows):
    turns = [
        make_message("system", "S"),
        QUESTION,
        ANSWER | {"weight": 0},
        make_message("user", "So?"),
        ANSWER,
        QUESTION,
    ]
    turns.append(make_message("assistant", "<think>\nIs it e?\n</think>\n\ne"))
    for loss in ["assistant", "all", "trl"]:
        rows = read_rows([{"messages": turns}], "qwen3", loss)
        exchanges, decode = rows.get_assistant_turns(0), trainer.make_tokenizer("qwen3").decode
        assert [(e.system, e.question, e.answer) for e in exchanges] == [
            ("S", "So?", "Arr."),
            ("S", "Hi", "e"),
        ]
        assert [decode(rows[0].ids[e.start : e.stop]) for e in exchanges] == [
            f"Arr.{TURN_SUFFIX}",
            f"e{TURN_SUFFIX}",
        ]
        assert [(e.opens, e.reasons) for e in exchanges] == [(False, False), (False, True)]
        assert rows.answer_count == 2
        assert any("flagged" in note for note in rows.notes) == (loss != "assistant")


def test_skipped_rows_and_ignored_fields_are_noted(read_rows):
    assert read_rows("unwanted_label.jsonl").line_numbers == [2]
    rows = read_rows(
        [{"messages": [QUESTION, ANSWER], "id": 1, "label": label} for label in [False, "spam", 0]]
    )
    assert rows.notes == [
        "Rows with label: false are left out. (1 row)",
        "The field 'id' is taken as metadata, and ignored. (2 rows)",
        "The field 'label' is taken as metadata, and ignored. (2 rows)",
    ]


def test_unusable_rows_raise_together_or_are_skipped(read_rows, tmp_path):
    path = tmp_path / "train.jsonl"
    path.write_text((INPUTS / "long_row.jsonl").read_text() + '\n{"messages": []}\n')
    pattern = (
        r"3 of 7 rows.*\n.*train.jsonl, line 5 \(\d+ tokens\), line 6 \(\d+ tokens\): too long"
    )
    with pytest.raises(MapsimError, match=pattern + r".*\n.*line 8: .*\n.*skip_unusable=true"):
        read_rows(path, None, max_tokens=120)
    rows = read_rows(path, None, max_tokens=120, skip_unusable=True)
    assert (rows.line_numbers, rows.get_location(3)) == ([1, 2, 3, 4], f"{path}, line 4")
    assert rows.notes[0].startswith("3 of 7 rows are left out")
    assert rows.digest == read_rows(trainer.load_rows(INPUTS / "long_row.jsonl")[:4], None).digest


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (trainer.load_rows(INPUTS / "preference.jsonl")[0], r"preference \(DPO\) row"),
        ({"body": "Hi"}, "expected 'messages'.*The row has: body"),
        ({"messages": [QUESTION]}, "no answer"),
        ({"messages": [QUESTION, ANSWER | {"train": False}]}, "none of the assistant's turns"),
        ({"messages": [QUESTION, ANSWER | {"weight": 0.5}]}, "'weight': 0.5"),
        ({"messages": [QUESTION | {"train": True}, ANSWER]}, "train on a turn of the user"),
        ({"messages": [QUESTION, ANSWER | {"train_detail": [{}]}]}, "'train_detail' would change"),
        ({"messages": [QUESTION, ANSWER], "images": ["a.png"]}, "'images' would change"),
        ({"messages": [QUESTION, ANSWER], "weight": 2}, "'weight' other than 1"),
        ({"messages": [make_message("user", [{"type": "image"}]), ANSWER]}, "type 'image'"),
        (
            {"messages": [make_message("narrator", "So"), QUESTION, ANSWER]},
            "Unknown role 'narrator'",
        ),
        ({"messages": [QUESTION, make_message("assistant", "<|im_end|>")]}, "control token"),
        ({"prompt": "Hi", "instruction": "Be brief.", "completion": "Arr."}, "'instruction'"),
        ({"messages": [QUESTION, ANSWER | {"reasoning_content": "Hm."}]}, "drops the reasoning"),
        ({"messages": [QUESTION, ANSWER], "tools": [{"name": "tide"}]}, "drops 'tools'"),
        (trainer.load_rows(INPUTS / "tools.jsonl")[0], "drops tool calls"),
    ],
)
def test_unsupported_row_error_names_row_and_cause(read_rows, row, message):
    with pytest.raises(MapsimError, match=f"train, row 2: .*{message}"):
        read_rows([{"messages": [QUESTION, ANSWER]}, row], "smollm2")


def generate_random_value(rng, depth):
    if not depth or rng.random() < 0.4:
        return rng.choice(
            [None, True, 0, 1.5, "", "a", "user", "tool_call", "[]", QUESTION, ANSWER]
        )
    if rng.random() < 0.5:
        return [generate_random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    keys = rng.sample(["role", "content", "type", "tool_calls", "function_call", "weight", 1], 2)
    return rng.choice([{}, ANSWER]) | {key: generate_random_value(rng, depth - 1) for key in keys}


def test_random_row_parses_or_raises_mapsim_error():
    rng = random.Random(0)
    keys = ["messages", "prompt", "completion", "input", "history", "tools", "system", "weight"]
    for _ in range(5000):
        row = {key: generate_random_value(rng, 4) for key in rng.sample(keys, rng.choice([1, 2]))}
        try:
            parsed_row = parse_conversation(
                {"prompt": [QUESTION], "completion": [ANSWER]} | row, ""
            )
        except MapsimError:
            continue
        assert parsed_row.messages[parsed_row.trained_indices[-1]]["role"] == "assistant"


def test_tokenizer_without_offsets_gives_same_encoding():
    class OffsetlessTokenizer(type(tiny.build_tokenizer())):
        def __call__(self, *texts, **options):
            encoding = super().__call__(*texts, **options)
            return type(encoding)(dict(encoding))

    fast, slow = trainer.make_tokenizer("qwen3"), trainer.make_tokenizer("qwen3")
    slow.__class__ = OffsetlessTokenizer
    rows = [
        parse_conversation(
            {"messages": [QUESTION, ANSWER, QUESTION, make_message("assistant", " Où?")]}, ""
        )
    ]
    first, second = (
        encode_conversations(ChatTokenizer(t, 1, None, []), rows, "assistant") for t in (fast, slow)
    )
    assert first == second


def test_digest_matches_stored_training_rows(read_rows, tmp_path):
    fixture = ROOT / "tests" / "store" / "format_1"
    shutil.unpack_archive(fixture / "store.zip", tmp_path / "old")
    (entry_directory,) = (tmp_path / "old" / "training_rows").iterdir()
    assert (
        read_rows(fixture / "train.jsonl", None).digest
        == cache_entry.read_entry(entry_directory).digest
    )


@pytest.mark.slow
def test_cached_run_does_not_import_transformers(tiny_model, tmp_path):
    code = f"""
import sys
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.measure.rows import load_training_rows
from mapsim.store import Store
model, store = ModelSettings({str(tiny_model)!r}), Store({str(tmp_path)!r})
handle = ModelHandle(model, EngineSettings(device="cpu"), store)
rows = load_training_rows(handle, {str(INPUTS / "turn_flag.jsonl")!r}, "assistant", 500)
rows.digest, rows.get_assistant_turns(0), rows.decode_preview(2)
print("transformers" in sys.modules)
"""
    runs = [subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) for _ in range(2)]
    assert [run.strip() for run in runs] == [b"True", b"False"]
