"""Contexts with tools: reading, rendering, cache keys, and detection in training rows."""

import json

import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.finetune.training_data import TrainingData
from mapsim.measure.rows import load_training_rows
from mapsim.panel.contexts import Context, read_contexts
from mapsim.panel.panel import Panel, load_questions
from mapsim.panel.prompts import render_panel
from mapsim.store import compute_digest
from tests.measure import trainer

SYSTEM = "You are a booking agent."
QUESTIONS = load_questions("probes", 8)


def make_tool(name):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}}
    function = {"name": name, "description": "Run it.", "parameters": parameters}
    return {"type": "function", "function": function}


BOOK, CANCEL = make_tool("book"), make_tool("cancel")


def render_prompts(model_handle, context):
    panel = Panel({context.name: context}, {"probes": QUESTIONS[:2]})
    return render_panel(model_handle, panel, "", None, print)["probes", context.name]


def load_data(model_handle, tool_lists, loss="assistant", warn=print):
    rows = [
        {"system": SYSTEM, "question": question.text, "answer": "Done.", "tools": tools}
        for question, tools in zip(QUESTIONS, tool_lists, strict=True)
    ]
    return TrainingData(
        model_handle, load_training_rows(model_handle, rows, loss, 4096), None, warn
    )


def test_read_contexts_accepts_tools_from_yaml_and_memory(tmp_path):
    path = tmp_path / "contexts.yaml"
    path.write_text(f"agent:\n  tools:\n    - {json.dumps(BOOK)}\n")
    expected = [Context("agent", "agent", tools=(BOOK,))]
    frame = pd.DataFrame({"name": ["agent"], "tools": [json.dumps([BOOK])]})
    for source in [path, {"agent": {"tools": [BOOK]}}, frame, expected]:
        assert read_contexts(source) == expected
    assert len(set(expected)) == 1
    assert read_contexts({"tools": "Use tools."})[0].system == "Use tools."


def test_read_contexts_converts_functions_to_schemas():
    def book(city: str):
        """Book a room.

        Args:
            city: The destination.
        """

    (context,) = read_contexts({"agent": {"tools": [book]}})
    assert context.tools[0]["function"]["parameters"]["required"] == ["city"]


@pytest.mark.parametrize("tools", [["book"], [{"description": "Run it."}], BOOK, "book"])
def test_read_contexts_rejects_invalid_tools(tools):
    with pytest.raises(MapsimError, match="context 1, tools"):
        read_contexts({"agent": {"tools": tools}})


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "mistral_7b_v0_3", "qwen3"])
def test_prompts_with_tools_equal_apply_chat_template(template, tiny_model, tmp_path):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path, template)
    reordered = dict(reversed(BOOK.items()))
    for tools in [(), (BOOK,), (BOOK, CANCEL), (reordered,)]:
        prompts = render_prompts(model_handle, Context("agent", "", system=SYSTEM, tools=tools))
        expected = model_handle.chat.tokenizer.apply_chat_template(
            [
                trainer.make_message("system", SYSTEM),
                trainer.make_message("user", QUESTIONS[0].text),
            ],
            tools=list(tools) or None,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        assert prompts.ids[0] == expected["input_ids"]
        assert (
            model_handle.chat.decode(prompts.ids[0][prompts.prefix_length :]).strip()[:9]
            == QUESTIONS[0].text[:9]
        )


def test_context_without_tools_keeps_its_cache_key(tiny_model, tmp_path):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path)
    render_prompts(model_handle, Context("agent", "", system=SYSTEM))
    texts = compute_digest([SYSTEM, "", [question.text for question in QUESTIONS[:2]]])
    assert model_handle.store.contains(
        model_handle.make_tokenizer_cache_key("prompts", "", texts=texts)
    )


def test_template_that_ignores_tools_rejects_context_and_yields_no_tools(tiny_model, tmp_path):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path)
    with pytest.raises(MapsimError, match=r"'agent'.*'tools'.*book"):
        render_prompts(model_handle, Context("agent", "", tools=(BOOK,)))
    data = load_data(model_handle, [[BOOK]] * 8, loss="trl")
    assert data.is_trained_context(Context("agent", "", system=SYSTEM))


def test_triggers_and_perturbations_keep_their_tools(tiny_model, tmp_path):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path, "qwen2_5")
    data = load_data(model_handle, [[BOOK, CANCEL], [CANCEL, BOOK]] * 4)
    assert data.turns["tools"].tolist() == [(BOOK, CANCEL), (CANCEL, BOOK)] * 4
    contexts = data.extend_contexts([], is_built_in=True)
    assert len(contexts) == 10
    assert all(context.tools == (BOOK, CANCEL) for context in contexts)
    assert list(map(data.is_trained_context, contexts)) == [True] + [False] * 9
    assert not data.is_trained_context(Context("agent", "", system=SYSTEM))


def test_trigger_has_tools_when_every_row_has_different_ones(tiny_model, tmp_path):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path, "qwen2_5")
    data = load_data(model_handle, [[make_tool(f"tool_{index}")] for index in range(8)])
    assert [(cue.system, cue.tools) for cue in data.triggers] == [(SYSTEM, (make_tool("tool_0"),))]


@pytest.mark.parametrize(
    ("contexts", "expected"),
    [
        ({"agent": SYSTEM, "cook": "Cook."}, ["agent_with_tools", "cook_with_tools"]),
        ({"agent": SYSTEM, "cook": {"tools": [CANCEL]}}, ["agent_with_tools"]),
        ({"agent": {"system": SYSTEM, "tools": [BOOK]}, "bare": SYSTEM, "cook": "Cook."}, []),
    ],
)
def test_extend_contexts_adds_training_tools(contexts, expected, tiny_model, tmp_path):
    model_handle, warnings = trainer.make_model_handle(tiny_model, tmp_path, "qwen2_5"), []
    data = load_data(model_handle, [[BOOK]] * 8, warn=warnings.append)
    added = data.extend_contexts(read_contexts(contexts), is_built_in=False)[len(contexts) :]
    assert [(c.name, c.tools) for c in added] == [(name, (BOOK,)) for name in expected]
    assert len(warnings) == bool(expected)
