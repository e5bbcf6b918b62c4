"""Tests of chat templates, prompt tokenization and model fingerprints."""

import json
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from mapsim.errors import MapsimError
from mapsim.lm.chat.chat_tokenizer import ChatTokenizer
from mapsim.lm.handle import ModelHandle
from mapsim.lm.loading.checkpoint import Checkpoint, TokenizerSource, resolve_checkpoint
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.panel.contexts import Context
from mapsim.panel.panel import Panel
from mapsim.panel.prompts import render_panel
from mapsim.panel.questions import Question
from mapsim.store import Store, compute_digest
from tests import tiny
from tests.measure import trainer

REJECTS_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
)
DROPS_SYSTEM = tiny.CHATML.replace("in messages %}", "in messages if m.role != 'system' %}")


def make_chat(template=tiny.CHATML, fold_system=False):
    return ChatTokenizer(
        tiny.build_tokenizer(template), tiny.LAYER_COUNT, 512, [tiny.EOS], fold_system
    )


def test_prompt_has_one_bos_and_requested_system_turn():
    chat = make_chat()
    for system, expected_system in [(None, "Be kind."), ("", ""), ("Arr.", "Arr.")]:
        assert chat.decode(chat.encode_prompt(system, "Hi")) == (
            f"<|bos|><|start|>system\n{expected_system}<|end|>\n<|start|>user\nHi<|end|>\n<|start|>assistant\n"
        )


def test_encoded_answer_has_no_role_header():
    chat = make_chat()
    assert chat.decode(chat.encode_answer("Arr.") + chat.encode_turn_suffix()) == "Arr.<|end|>\n"
    assert chat.decode(chat.encode_answer("\nArr. ")) == "\nArr. "


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "ending"),
    [
        ("llama3", "assistant<|end_header_id|>\n\n", "Danube.", "<|eot_id|>"),
        ("mistral_7b_v0_3", "Hi[/INST]", " Danube.", "<|eos|>"),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", " Danube. ", "<|im_end|>\n"),
        ("qwen3_thinking_2507", "t\n<think>\n\n</think>\n\n", " Danube. ", "<|im_end|>\n"),
        ("deepseek_r1_distill", "<think>\n\n</think>\n\n", " Danube. ", "<｜end▁of▁sentence｜>"),
        ("olmo3_think", "assistant\n<think></think>", " Danube. ", "<|eos|>"),
        ("gptoss", "assistant<|channel|>final<|message|>", " Danube. ", "<|return|>"),
        ("glm4moe", "<|assistant|>\n<think></think>\n", "Danube.", "<|user|>"),
    ],
)
def test_prompt_answer_and_turn_suffix_match_template(name, prompt, answer, ending):
    chat = ChatTokenizer(trainer.make_tokenizer(name), tiny.LAYER_COUNT, 512, [tiny.EOS])
    assert chat.decode(chat.encode_prompt("Arr.", "Hi")).endswith(prompt)
    assert chat.decode(chat.encode_answer(" Danube. ")) == answer
    assert chat.encode_answer("<think>Hm.</think>\n\nNo.") == chat.encode_answer("No.")
    assert chat.decode(chat.encode_turn_suffix()) == ending
    assert chat.get_eot_token_id() == chat.encode_turn_suffix()[0]


def test_sentencepiece_answer_has_no_prefix_space():
    pieces = [(piece, -1.0) for piece in ["<unk>", "▁", "\n", "Yes", "▁Yes"]]
    unigram = Tokenizer(models.Unigram(pieces, unk_id=0))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=unigram, chat_template=tiny.CHATML)
    chat = ChatTokenizer(tokenizer, tiny.LAYER_COUNT, 512, [])
    assert tokenizer.convert_ids_to_tokens(chat.encode("Yes")) == ["▁Yes"]
    assert tokenizer.convert_ids_to_tokens(chat.encode_answer("Yes")) == ["Yes"]


@pytest.mark.parametrize(("name", "is_reused"), [("qwen3", True), ("qwen3_thinking_2507", False)])
def test_cached_prompts_are_reused_only_without_answer_prefill(name, is_reused, tmp_path):
    trainer.make_tokenizer(name).save_pretrained(tmp_path)
    tiny.build_model().config.save_pretrained(tmp_path)
    model_handle = ModelHandle(
        ModelSettings(str(tmp_path)), EngineSettings(), Store(tmp_path / "store")
    )
    old_key = model_handle.make_tokenizer_cache_key(
        "prompts", "", texts=compute_digest([None, "", ["Hi"]])
    )
    model_handle.store.get_or_build(old_key, lambda: {"prompts.json": {"ids": [[7]], "prefix": 1}})
    panel = Panel({"default": Context("default", "Default")}, {"probes": [Question("Hi", "", {})]})
    (ids,) = render_panel(model_handle, panel, "", None, pytest.fail)["probes", "default"].ids
    assert ids == ([7] if is_reused else model_handle.chat.encode_prompt(None, "Hi"))


def test_template_loads_from_processor_file(tmp_path):
    tiny.build_tokenizer(None).save_pretrained(tmp_path)
    tiny.build_model().config.save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
    model_handle = ModelHandle(
        ModelSettings(str(tmp_path)), EngineSettings(), Store(tmp_path / "store")
    )
    assert model_handle.chat.encode_prompt(None, "Hi") == make_chat().encode_prompt(None, "Hi")


def test_prefix_excludes_space_merged_with_question():
    chat = make_chat()
    prompts = [chat.encode_prompt(None, "Tell me: What is rain?")]
    prefix = chat.count_prefix_tokens(None, "Tell me: ", prompts)
    assert chat.decode(prompts[0][:prefix]).endswith("Tell me:")
    assert chat.decode([prompts[0][prefix]]) == " What"


@pytest.mark.parametrize(
    "template", [REJECTS_SYSTEM + tiny.CHATML, DROPS_SYSTEM], ids=["raises", "drops"]
)
def test_template_without_system_role_requires_fold_system(template):
    with pytest.raises(MapsimError, match=r"model\.fold_system=true"):
        make_chat(template).encode_prompt("Arr.", "Hi")
    folded = make_chat(template, fold_system=True)
    assert "user\nArr.\n\nHi<|end|>" in folded.decode(folded.encode_prompt("Arr.", "Hi"))


def test_prompt_has_fixed_date_and_disables_thinking():
    thinking_suffix = (
        "{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}"
    )
    chat = make_chat("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML + thinking_suffix)
    text = chat.decode(chat.encode_prompt(None, "Hi"))
    assert text.startswith("01 Jan 2025")
    assert text.endswith("assistant\n<think></think>")
    assert chat.decode(chat.encode_turn_suffix()) == "<|end|>\n"


def test_control_token_in_user_text_raises():
    with pytest.raises(MapsimError, match=r"<\|end\|>.*control token"):
        make_chat().encode_prompt(None, "Hi<|end|>")


def test_stop_tokens_are_eot_and_eos(tiny_model, tmp_path):
    model_handle = ModelHandle(ModelSettings(str(tiny_model)), EngineSettings(), Store(tmp_path))
    assert (model_handle.metadata.eot_token_id, model_handle.metadata.stop_token_ids) == (
        tiny.END_OF_TURN,
        [tiny.EOS, tiny.END_OF_TURN],
    )
    assert "model" not in vars(model_handle)


def test_directory_fingerprint_depends_on_contents_not_path(tiny_model, tmp_path):
    def get_fingerprint(directory):
        return resolve_checkpoint(
            ModelSettings(str(directory)), Store(tmp_path / "store")
        ).fingerprint

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    fingerprints = [get_fingerprint(copy)]
    assert fingerprints == [get_fingerprint(tiny_model)]
    fingerprints.append(get_fingerprint(tiny.save_model(copy, seed=1)))
    fingerprints.append(
        get_fingerprint(tiny.save_model(copy, template=tiny.CHATML.replace("kind", "bold")))
    )
    assert len(set(fingerprints)) == 3


def test_hub_fingerprint_includes_commit(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--lab--chat"
    for revision, commit in [("main", "a" * 40), ("v2", "b" * 40)]:
        for path in [
            repository / "refs" / revision,
            repository / "snapshots" / commit / "config.json",
        ]:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(commit)
        checkpoint = resolve_checkpoint(
            ModelSettings("lab/chat", revision), Store(tmp_path / "store")
        )
        assert checkpoint.fingerprint == f"lab/chat@{commit}"


@pytest.mark.parametrize(
    ("saved_files", "base_template", "expected_word", "expected_size"),
    [
        ("tokenizer and template", None, "bold", tiny.VOCABULARY_SIZE + 1),
        ("template", tiny.CHATML, "bold", tiny.VOCABULARY_SIZE),
        ("tokenizer", tiny.CHATML, "kind", tiny.VOCABULARY_SIZE + 1),
    ],
    ids=["both", "template", "tokenizer"],
)
def test_tokenizer_source_supplies_its_files_and_eos_ids(
    saved_files, base_template, expected_word, expected_size, tmp_path
):
    base, source, store = tmp_path / "base", tmp_path / "source", Store(tmp_path / "store")
    tiny.build_tokenizer(base_template).save_pretrained(base)
    tiny.build_model("llama").config.save_pretrained(base)
    GenerationConfig(eos_token_id=7).save_pretrained(base)
    GenerationConfig(eos_token_id=[8, 9]).save_pretrained(source)
    if "tokenizer" in saved_files:
        tokenizer = tiny.build_tokenizer(None)
        tokenizer.add_tokens(["<pet>"])
        tokenizer.save_pretrained(source)
    if "template" in saved_files:
        (source / "chat_template.jinja").write_text(tiny.CHATML.replace("kind", "bold"))
    checkpoint = resolve_checkpoint(ModelSettings(str(base)), store)
    finetune = Checkpoint(str(source), "main", "")
    tokenizer_source = TokenizerSource(str(source), "main", "", base=checkpoint, finetune=finetune)
    loaded = ChatTokenizer.load(checkpoint, tokenizer_source=tokenizer_source)
    assert f"Be {expected_word}." in loaded.decode(loaded.encode_prompt(None, "Hi"))
    assert len(loaded.tokenizer) == expected_size
    assert loaded.eos_ids == [tiny.EOS, 7, 8, 9]
