"""Tests of trust_remote_code, with model code that creates a sentinel file when it is imported."""

import json
import shutil
import sys

import pytest

from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from mapsim.lm.loading.checkpoint import download_checkpoint, resolve_checkpoint
from mapsim.lm.loading.sizes import compute_model_sizes
from mapsim.lm.masked_handle import MaskedHandle
from mapsim.lm.settings import EngineSettings, MaskedModelSettings, ModelSettings
from mapsim.store import Store
from tests import tiny

REMOTE_CODE = """
import pathlib
import transformers

pathlib.Path({sentinel!r}).touch()

class Config(transformers.{family}Config):
    model_type = {model_type!r}

class Model(transformers.{family}For{head}):
    config_class = Config
"""
CPU = EngineSettings(device="cpu")


@pytest.fixture
def sentinel(tmp_path, monkeypatch):
    """The sentinel's path. Also forbids `input`, and isolates transformers' module cache."""
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("prompted at the terminal"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "py"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path / "sentinel"
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def copy_with_remote_code(source, sentinel, model_type, family="Llama", head="CausalLM"):
    directory = shutil.copytree(source, sentinel.parent / "model")
    (directory / "custom.py").write_text(
        REMOTE_CODE.format(sentinel=str(sentinel), model_type=model_type, family=family, head=head)
    )
    classes = {"AutoConfig": "custom.Config", f"AutoModelFor{head}": "custom.Model"}
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(
        json.dumps(config | {"model_type": model_type, "auto_map": classes})
    )
    return directory


@pytest.mark.parametrize("location", ["directory", "hub"])
def test_chat_model_code_runs_only_if_trusted(location, hub, tiny_model, sentinel, tmp_path):
    directory = copy_with_remote_code(tiny_model, sentinel, f"custom_{location}")
    hub.add("lab/custom", directory)
    name = "lab/custom" if location == "hub" else str(directory)
    untrusted, trusted = (
        ModelHandle(ModelSettings(name, trust_remote_code=trust), CPU, Store(tmp_path))
        for trust in [False, True]
    )
    for action in [
        lambda: untrusted.chat,
        lambda: untrusted.model,
        lambda: compute_model_sizes(untrusted.checkpoint),
    ]:
        with pytest.raises(MapsimError, match=r"set model\.trust_remote_code=true"):
            action()
    assert not sentinel.exists()

    assert (download_checkpoint(trusted.checkpoint) / "custom.py").exists()
    expected = tiny.generate_reference_greedy(
        tiny.build_chat_model(), [5, 6], 3, trusted.metadata.stop_token_ids
    )
    assert trusted.generate([[5, 6]], 3) == [expected]
    assert compute_model_sizes(trusted.checkpoint).hidden_size == 32
    assert sentinel.exists()
    assert trusted.checkpoint.fingerprint != untrusted.checkpoint.fingerprint


def test_masked_model_code_runs_only_if_trusted(sentinel, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "vocab_size": 9}
    BertForMaskedLM(BertConfig(**sizes)).save_pretrained(tmp_path / "bert")
    directory = copy_with_remote_code(
        tmp_path / "bert", sentinel, "custom_masked", "Bert", "MaskedLM"
    )

    def load_component(trust):
        settings = MaskedModelSettings(str(directory), trust_remote_code=trust)
        return MaskedHandle(settings, CPU, Store(tmp_path)).model

    with pytest.raises(MapsimError, match=r"set model\.trust_remote_code=true"):
        load_component(False)
    assert not sentinel.exists()
    assert type(load_component(True).hf_model).__name__ == "Model"
    assert sentinel.exists()


def test_tokenizer_code_runs_only_if_trusted(tiny_model, sentinel, tmp_path):
    directory = copy_with_remote_code(tiny_model, sentinel, "llama")
    with (directory / "custom.py").open("a") as file:
        print("class Tokens(transformers.PreTrainedTokenizerFast): pass", file=file)
    shutil.copy(tiny_model / "config.json", directory)
    config = json.loads((directory / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Tokens", "auto_map": {"AutoTokenizer": [None, "custom.Tokens"]}}
    (directory / "tokenizer_config.json").write_text(json.dumps(config))

    def load_component(trust):
        settings = ModelSettings(str(directory), trust_remote_code=trust)
        return ModelHandle(settings, CPU, Store(tmp_path)).chat

    with pytest.raises(MapsimError, match=r"set model\.trust_remote_code=true"):
        load_component(False)
    assert not sentinel.exists()
    assert type(load_component(True).tokenizer).__name__ == "Tokens"


def test_known_architecture_loads_without_remote_code(tiny_model, sentinel, tmp_path):
    directory = copy_with_remote_code(tiny_model, sentinel, "llama")
    model_handle = ModelHandle(ModelSettings(str(directory)), CPU, Store(tmp_path))
    assert len(model_handle.model.blocks) == model_handle.metadata.num_hidden_layers
    assert not sentinel.exists()


def test_fingerprint_includes_code_only_if_trusted(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model, tmp_path / "model")

    def get_fingerprints():
        sources = (
            ModelSettings(str(directory), trust_remote_code=trust) for trust in [False, True]
        )
        return [resolve_checkpoint(source, Store(tmp_path)).fingerprint for source in sources]

    fingerprints = [get_fingerprints()]
    for code in ["x = 1", "x = 2"]:
        (directory / "custom.py").write_text(code)
        fingerprints.append(get_fingerprints())
    untrusted, trusted = zip(*fingerprints, strict=True)
    assert set(untrusted) == {trusted[0]}
    assert len(set(trusted)) == 3


def test_trust_remote_code_does_not_shift_positional_settings():
    settings = ModelSettings("m", "v2", "float32", True)
    assert (settings.precision, settings.trust_remote_code) == ("float32", False)
