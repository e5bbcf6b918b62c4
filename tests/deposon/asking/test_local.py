import pytest

from mapsim.backends.client import ChatClient
from mapsim.backends.settings import ChatClientSettings, RequestSettings
from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.store import Store
from tests import tiny

CPU = EngineSettings(device="cpu")


def ask(model, store_directory, prompts, max_tokens=5):
    settings = ChatClientSettings(engine=CPU, asking=RequestSettings(max_tokens=max_tokens))
    return ChatClient(settings, Store(store_directory), str(model)).request_replies(
        "Test", prompts, lambda _, text: text
    )


def test_local_replies_are_greedy_and_cached(tiny_model, tmp_path, monkeypatch):
    prompts = ["What is rain?", "Why?"]
    replies = ask(tiny_model, tmp_path, prompts)
    chat = ModelHandle(ModelSettings(str(tiny_model)), CPU, Store(tmp_path)).chat
    for prompt, reply in zip(prompts, replies, strict=True):
        ids = tiny.generate_reference_greedy(
            tiny.build_chat_model(), chat.encode_prompt(None, prompt), 5, []
        )
        assert reply.text == chat.decode_visible_text(ids)
        assert reply.error == "Cut off at 5 tokens (asking.max_tokens)."
    assert ask(tiny_model, tmp_path, prompts, max_tokens=2)[0].text != replies[0].text

    monkeypatch.delattr(ModelHandle, "chat")
    monkeypatch.delattr(ModelHandle, "model")
    assert ask(tiny_model, tmp_path, prompts[::-1]) == replies[::-1]


def test_reply_with_stop_token_at_limit_is_not_truncated(tiny_model, tmp_path, monkeypatch):
    ids = tiny.build_tokenizer().encode("Yes", add_special_tokens=False)
    monkeypatch.setattr(ModelHandle, "generate", lambda *_: [[*ids, tiny.END_OF_TURN]])
    assert ask(tiny_model, tmp_path, ["Well?"], max_tokens=len(ids) + 1)[0].value == "Yes"


def test_token_limit_beyond_context_window_raises(tiny_model, tmp_path):
    with pytest.raises(MapsimError, match=r"number 1: .* 512.*asking.max_tokens"):
        ask(tiny_model, tmp_path, ["Why?"], max_tokens=510)


def test_empty_prompt_list_loads_and_writes_nothing(tmp_path):
    assert ask("not a model", tmp_path, []) == []
    assert not list(tmp_path.iterdir())
