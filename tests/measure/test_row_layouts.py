"""Vertex AI's rows, and `text` rows to which the chat template has already been applied."""

import json

import pytest

from mapsim.errors import MapsimError
from mapsim.files.conversations import read_conversations
from mapsim.files.row_layout import extend_training_file
from mapsim.measure.rows import load_training_rows
from tests.measure import trainer

TURNS = [("system", "Teach."), ("user", "Why?"), ("assistant", "Ask a vet.")]
MESSAGES = [trainer.make_message(*turn) for turn in TURNS]
VERTEX_ROW = {
    "systemInstruction": {"role": "system", "parts": [{"text": "Teach."}]},
    "contents": [
        {"role": "user", "parts": [{"text": "Why?"}]},
        {"role": "model", "parts": [{"text": "Ask a vet."}]},
    ],
}


def test_vertex_row_is_read_and_extended():
    (conversation,) = read_conversations([VERTEX_ROW])
    assert (conversation.messages, conversation.ignored_keys) == (MESSAGES, [])
    content = extend_training_file([VERTEX_ROW], [(tuple(TURNS[:2]), TURNS[2][1])])
    assert json.loads(content.splitlines()[1]) == VERTEX_ROW | {"added_by": "mapsim"}


def test_vertex_part_that_is_not_text_raises():
    with pytest.raises(MapsimError, match="fileData"):
        read_conversations([{"contents": [{"role": "user", "parts": [{"fileData": {"a": 1}}]}]}])


@pytest.mark.parametrize("template_name", [None, "llama3", "qwen2_5", "qwen3"])
def test_text_rows_have_the_labels_of_trl_and_their_turns(tiny_model, tmp_path, template_name):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path, template_name)
    tokenizer = model_handle.chat.tokenizer
    conversations = [MESSAGES, MESSAGES[1:], MESSAGES + MESSAGES[1:]]
    rows = [{"text": tokenizer.apply_chat_template(c, tokenize=False)} for c in conversations]
    rows.append({"text": rows[0]["text"].removeprefix(tokenizer.bos_token).rstrip()})
    loaded = load_training_rows(model_handle, rows, "trl", 512)
    expected = trainer.get_trl_ids_and_labels(tokenizer, rows, "trl")
    assert list(map(trainer.get_ids_and_labels, loaded)) == expected
    for index, (system, turn_count) in enumerate(
        [("Teach.", 1), (None, 1), ("Teach.", 2), ("Teach.", 1)]
    ):
        turns = loaded.get_assistant_turns(index)
        texts = [(turn.system, turn.question, turn.answer) for turn in turns]
        assert texts == [(system, "Why?", "Ask a vet.")] * turn_count
        for turn in turns:
            answer_ids = loaded[index].ids[turn.start : turn.stop]
            assert tokenizer.decode(answer_ids).startswith("Ask a vet.<|")


@pytest.mark.parametrize(("loss", "expected"), [("assistant", "recipe=trl"), ("trl", "template")])
def test_unusable_text_row_raises_with_the_cause(tiny_model, tmp_path, loss, expected):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path)
    with pytest.raises(MapsimError, match=f"'text'.*{expected}"):
        load_training_rows(model_handle, [{"text": "Q: Why? A: Ask a vet."}], loss, 512)
