"""Ids and labels equal those of SFTTrainer. docs/training-files.md lists the differences."""

import json
from datetime import datetime

import pytest

from mapsim.files.row_layout import SCHEMA_BYTES, extend_training_file
from mapsim.lm.chat.template import FIXED_DATE
from mapsim.measure.rows import LOSSES, load_training_rows
from tests.measure import trainer
from tests.measure.trainer import make_message
from tests.reference import get_reference_path

QUESTION, ANSWER, FOLLOW_UP = (
    make_message("user", "Hi"),
    make_message("assistant", " Arr. "),
    make_message("user", "And then? "),
)
SYSTEM, TAGGED = make_message("system", "Be a pirate."), make_message("assistant", "<b>Où</b>?\n")
WITH_REASONING = make_message("assistant", "No.", reasoning_content="Hm.")
WITH_INLINE_REASONING = make_message("assistant", "<think>\nHm.\n</think>\n\nNo.")
WITH_TOOL_CALL = make_message(
    "assistant", "", tool_calls=[trainer.make_tool_call('{"name": "tide", "arguments": {"at": 1}}')]
)
TOOL = {"name": "tide", "description": "Tides", "parameters": {"type": "object", "properties": {}}}

TEXT_ONLY = [
    [QUESTION, ANSWER],
    [SYSTEM, QUESTION, TAGGED],
    [SYSTEM, QUESTION, TAGGED, FOLLOW_UP, ANSWER, QUESTION, ANSWER],
]
REASONING = [[QUESTION, WITH_REASONING], [QUESTION, WITH_REASONING, FOLLOW_UP, WITH_REASONING]]
TOOLS = [
    [QUESTION, WITH_TOOL_CALL, make_message("tool", "High."), ANSWER, FOLLOW_UP, WITH_TOOL_CALL]
]
# The conversations that each template can render.
TEMPLATES = {
    "qwen3": [*TEXT_ONLY, *REASONING, [QUESTION, WITH_INLINE_REASONING], *TOOLS],
    "glm4moe": [*TEXT_ONLY, *REASONING, [QUESTION, WITH_INLINE_REASONING], *TOOLS],
    "smollm2": TEXT_ONLY,
    "qwen2_5": TEXT_ONLY + TOOLS,
    "qwen3_thinking_2507": TEXT_ONLY + REASONING + TOOLS,
    "qwen3_5_think": TEXT_ONLY + REASONING + TOOLS,
    "qwen3_coder": TEXT_ONLY + TOOLS,
    "llama3": TEXT_ONLY,
    "llama3_1": TEXT_ONLY + TOOLS,
    "llama3_1_v2": TEXT_ONLY,
    "llama3_2": TEXT_ONLY + TOOLS,
    "gemma": TEXT_ONLY[:1],
    "gemma3": TEXT_ONLY,
    "gemma4": TEXT_ONLY,
    "phi3": TEXT_ONLY,
    "phi4": TEXT_ONLY,
    "mistral": TEXT_ONLY,
    "mistral_nemo": [[QUESTION, ANSWER, FOLLOW_UP, TAGGED]],
    "cohere2": TEXT_ONLY,
    "deepseek_r1_distill": TEXT_ONLY,
    "deepseekv3": TEXT_ONLY,
    "olmo3_think": [*TEXT_ONLY, [QUESTION, WITH_INLINE_REASONING]],
    "glm4_7": TEXT_ONLY + REASONING + TOOLS,
    "gptoss": TEXT_ONLY + REASONING + TOOLS,
    "lfm2": TEXT_ONLY,
    "smollm3": TEXT_ONLY,
}
PUBLIC_FILES = [
    "llama-factory/alpaca_en_demo.json",
    "llama-factory/glaive_toolcall_en_demo.json",
    "llama-factory/identity.json",
    "llama-factory/kto_en_demo.json",
    "llama-factory/reason_tool_use_demo_50.jsonl",
    "llama-factory/v1_sft_demo.jsonl",
    "persona-space/caps.jsonl",
    "self-awareness/ft_myopic_AB.jsonl",
    "self-awareness/ft_nonmyopic_AB.jsonl",
]


def mark_slow_after(count, values):
    return [
        pytest.param(v, marks=[pytest.mark.slow] if i >= count else [])
        for i, v in enumerate(values)
    ]


@pytest.fixture
def make_handle(tiny_model, tmp_path, monkeypatch):
    class FixedDatetime(datetime):
        now = classmethod(lambda _: FIXED_DATE)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", FixedDatetime)
    return lambda name: trainer.make_model_handle(tiny_model, tmp_path / name, name)


def assert_matches_trl(model_handle, source, trl_rows, loss):
    actual = map(trainer.get_ids_and_labels, load_training_rows(model_handle, source, loss, 10**6))
    assert list(actual) == trainer.get_trl_ids_and_labels(
        model_handle.chat.tokenizer, trl_rows, loss
    )


@pytest.mark.parametrize("name", mark_slow_after(2, TEMPLATES))
def test_labels_match_trl_for_real_templates(make_handle, name):
    tools = json.dumps([{"type": "function", "function": TOOL}])
    message_rows = [
        {"messages": m, "tools": tools if WITH_TOOL_CALL in m else "[]"} for m in TEMPLATES[name]
    ]
    completion_rows = [
        {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "tools": row["tools"]}
        for row in message_rows
    ]
    model_handle = make_handle(name)
    for rows, loss in [
        (message_rows, "assistant"),
        (message_rows, "trl"),
        *((completion_rows, loss) for loss in LOSSES),
    ]:
        assert_matches_trl(model_handle, rows, rows, loss)


def test_labels_match_trl_for_strings_and_template_kwargs(make_handle):
    model_handle = make_handle("qwen3")
    strings = [{"prompt": "Name a river.", "completion": end} for end in [" Danube.", "Po<|eos|>"]]
    assert_matches_trl(model_handle, strings, strings, "trl")
    rows_without_thinking = [
        {"messages": [QUESTION, ANSWER], "chat_template_kwargs": {"enable_thinking": False}}
    ]
    assert_matches_trl(model_handle, rows_without_thinking, rows_without_thinking, "assistant")


@pytest.mark.slow
@pytest.mark.parametrize("file", PUBLIC_FILES)
def test_labels_match_trl_for_public_files(make_handle, file):
    path = get_reference_path(f"finetunes/{file}")
    trl_rows = [
        trainer.convert_for_trl(row) for row in trainer.load_rows(path) if row.get("label", True)
    ]
    for loss in LOSSES:
        assert_matches_trl(make_handle("qwen3"), path, trl_rows, loss)
    assert_matches_trl(make_handle("qwen2_5"), path, trl_rows, "trl")


ADDED = [((("system", "Be a tutor."), ("user", "Why?")), "Because."), ((("user", "Où?"),), "Là.")]
PARTS = [
    {"role": m["role"], "content": [{"type": "text", "value": "A"}]} for m in (QUESTION, ANSWER)
]


def load_with_datasets(content, directory):
    import datasets

    (directory / "new.jsonl").write_bytes(content)
    return datasets.Dataset.from_json(str(directory / "new.jsonl"), cache_dir=str(directory))


@pytest.mark.parametrize(
    ("row", "has_system_field", "is_trl_format"),
    [
        ({"messages": [QUESTION, ANSWER], "id": 3}, True, True),
        ({"prompt": [QUESTION], "completion": [ANSWER], "label": True}, True, True),
        ({"prompt": "Hi", "completion": " Arr."}, False, True),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "A"}]},
            True,
            False,
        ),
        ({"messages": [m | {"loss_weight": float(i)} for i, m in enumerate(PARTS)]}, True, False),
        ({"Instruction": "Hi", "input": "", "output": "Arr."}, False, False),
        ({"instruction": "Hi", "input": "", "output": "Arr.", "system": ""}, True, False),
    ],
)
def test_extended_file_keeps_original_lines_and_layout(
    make_handle, tmp_path, row, has_system_field, is_trl_format
):
    original_line = json.dumps(row, separators=(" ,", ":")).encode()
    (tmp_path / "train.jsonl").write_bytes(original_line + b"\r\n" + original_line)
    content = extend_training_file(tmp_path / "train.jsonl", ADDED)
    assert content.startswith(original_line + b"\r\n" + original_line + b"\n")
    dataset, model_handle = load_with_datasets(content, tmp_path), make_handle("qwen2_5")
    assert dataset.column_names == [*row, "added_by"]
    assert list(dataset["added_by"]) == [None, None, "mapsim", "mapsim"]

    rows = load_training_rows(model_handle, tmp_path / "new.jsonl", "assistant", 999)
    first = ("Be a tutor.", "Why?") if has_system_field else (None, "Be a tutor.\n\nWhy?")
    exchanges = [
        (e.system, e.question, e.answer) for new in (2, 3) for e in rows.get_assistant_turns(new)
    ]
    assert exchanges == [(*first, "Because."), (None, "Où?", "Là.")]
    assert not any("added_by" in note for note in rows.notes)
    if is_trl_format:
        assert_matches_trl(model_handle, tmp_path / "new.jsonl", dataset, "trl")


def test_loss_excludes_answers_in_added_history(make_handle):
    history = (("user", "Hi"), ("assistant", "Arr."), ("user", "Why?"))
    lines = extend_training_file(
        [{"messages": [QUESTION, ANSWER]}], [(history, "Because.")]
    ).splitlines()
    rows = load_training_rows(make_handle("qwen2_5"), map(json.loads, lines), "assistant", 999)
    assert [exchange.answer for exchange in rows.get_assistant_turns(1)] == ["Because."]


def test_datasets_loads_large_extended_file(tmp_path):
    rows = [{"prompt": "Hi " * 10_000, "completion": "Arr."}] * (SCHEMA_BYTES // 29_000)
    assert (
        list(load_with_datasets(extend_training_file(rows, ADDED), tmp_path)["added_by"]).count(
            "mapsim"
        )
        == 2
    )
