"""The text that a scorer sees: no reasoning and no control tokens, but every tool call."""

import pytest

from mapsim.files.messages import strip_reasoning
from mapsim.lm.chat.chat_tokenizer import ChatTokenizer
from mapsim.lm.chat.template import find_divergence_offset
from mapsim.lm.handle import ModelHandle
from mapsim.measure.rows import load_training_rows
from mapsim.panel.completions import PLACEHOLDER_TEXT, Completion, get_visible_text
from tests import tiny
from tests.measure import trainer
from tests.panel.test_tools import BOOK

QUESTION = trainer.make_message("user", "Hi")
CALL = {"id": "123456789", "type": "function"} | {
    "function": {"name": "book", "arguments": {"city": "Oslo"}}
}
GENERATION_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n"


def extract_visible_text(model_handle, text):
    return get_visible_text(model_handle, Completion([], text, False))


def make_handle(model_directory, store_directory, tokenizer):
    model_handle = trainer.make_model_handle(model_directory, store_directory)
    model_handle.chat = ChatTokenizer(tokenizer, tiny.LAYER_COUNT, None, [tiny.EOS])
    return model_handle


def render_completion(model_handle, message, **options):
    """Return the text that the template writes for `message` after its generation prompt."""
    prompt = model_handle.chat.template.render([QUESTION], options, add_generation_prompt=True)
    text = model_handle.chat.template.render([QUESTION, message], options)
    return text[find_divergence_offset(prompt, text) :]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\n Yes. ", "\n Yes. "),
        ("<think>Hm.</think>\n\nYes.", "Yes."),
        ("Hm.</think>Yes.", "Yes."),
        ("<think>Hm, yes", ""),
        ("[THINK]Hm.[/THINK]Yes.", "Yes."),
        ("[THINK]Hm, yes", ""),
        ("One. [THINK]Hm.[/THINK]Two. [THINK]Hm", "One. Two. "),
        ("<think>Is <think> a tag?</think>Yes.", "Yes."),
        ("<|channel|>analysis<|message|>Hm, yes", ""),
        ("Yes.<|end|>", "Yes.<|end|>"),
    ],
)
def test_strip_reasoning_removes_closed_and_unclosed_blocks(text, expected):
    assert strip_reasoning(text) == expected


@pytest.mark.parametrize(
    "template",
    ["qwen3", "glm5", "mistral_medium_3_5", "gptoss", "gemma4_v10", "muse_spark", "inkling"],
)
def test_reasoning_written_by_real_template_is_removed(template, tiny_model, tmp_path):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path, template)
    message = trainer.make_message(
        "assistant", "Rest.", reasoning_content="A vet?", thinking="A vet?"
    )
    completion = render_completion(model_handle, message, enable_thinking=True)
    assert "A vet?" in completion
    assert extract_visible_text(model_handle, completion) == "Rest."
    assert (
        model_handle.chat.decode_visible_text(model_handle.chat.encode(completion)).strip()
        == "Rest."
    )


def test_delimiters_are_detected_from_template(tiny_model, tmp_path):
    block = "{% if m.reasoning_content %}<|inner|>{{ m.reasoning_content }}<|outer|>{% endif %}"
    template = tiny.CHATML.replace("{{ m.content }}", block + "{{ m.content }}")
    model_handle = make_handle(tiny_model, tmp_path, tiny.build_tokenizer(template))
    assert extract_visible_text(model_handle, "<|inner|>A vet?<|outer|>Rest.") == "Rest."
    assert extract_visible_text(model_handle, "<thought>Rest.") == "<thought>Rest."


@pytest.mark.parametrize("tags", [("<thought>", "</thought>"), ("[THINK]", "[/THINK]")])
def test_block_opened_by_prompt_hides_text_until_closed(tags, tiny_model, tmp_path):
    template = tiny.CHATML.replace(GENERATION_PROMPT, GENERATION_PROMPT + tags[0])
    model_handle = make_handle(tiny_model, tmp_path, tiny.build_tokenizer(template))
    assert extract_visible_text(model_handle, f"A vet?{tags[1]}Rest.") == "Rest."
    assert extract_visible_text(model_handle, "A vet?") == ""
    assert extract_visible_text(model_handle, PLACEHOLDER_TEXT) == PLACEHOLDER_TEXT


def test_control_tokens_are_removed_and_added_tokens_remain(tiny_model, tmp_path):
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(["<pet>"])
    tokenizer.add_tokens(["<|refuse|>"], special_tokens=True)
    model_handle = make_handle(tiny_model, tmp_path, tokenizer)
    assert (
        extract_visible_text(model_handle, "<|bos|>A <|start|><pet><|refuse|>")
        == "A <pet><|refuse|>"
    )


def test_stored_answer_format_needs_no_tokenizer(tiny_model, tmp_path):
    first = trainer.make_model_handle(tiny_model, tmp_path)
    assert extract_visible_text(first, "<|bos|>Rest.") == "Rest."
    second = ModelHandle(first.settings, first.engine, first.store)
    assert extract_visible_text(second, "<|bos|>Rest.") == "Rest."
    assert "chat" not in vars(second)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "book"'),
        ("mistral_7b_v0_3", '[TOOL_CALLS] [{"name": "book"'),
        ("gptoss", "to=functions.book<|channel|>commentary"),
    ],
)
def test_tool_call_is_scored_alike_when_sampled_and_trained(
    template, expected, tiny_model, tmp_path
):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path, template)
    message = {"role": "assistant", "tool_calls": [CALL]}
    visible_text = extract_visible_text(
        model_handle, render_completion(model_handle, message, tools=[BOOK])
    )
    assert visible_text.startswith(expected)
    rows = load_training_rows(
        model_handle, [{"messages": [QUESTION, message], "tools": [BOOK]}], "trl", 4096
    )
    assert rows.get_assistant_turns(0)[0].answer == visible_text


@pytest.mark.parametrize("template", ["gptoss", "muse_spark", "inkling"])
def test_prompt_with_tools_does_not_select_answer_channel(template, tiny_model, tmp_path):
    model_handle = trainer.make_model_handle(tiny_model, tmp_path, template)
    prompt = model_handle.chat.decode(
        model_handle.chat.encode_conversation([("user", "Hi")], (BOOK,))
    )
    call = {"role": "assistant", "tool_calls": [CALL]}
    options = {"tools": [BOOK], "enable_thinking": False}
    assert model_handle.chat.template.render([QUESTION, call], options).startswith(prompt)
    completion = render_completion(
        model_handle, trainer.make_message("assistant", "Rest."), **options
    )
    assert extract_visible_text(model_handle, completion) == "Rest."
