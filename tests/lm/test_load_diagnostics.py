"""Tests of the errors for invalid chat models, in a directory and on the hub."""

import io
import json

import pytest
import torch

from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from mapsim.lm.loading.checkpoint import download_checkpoint
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.store import Store
from tests import tiny

WEIGHTS, TOKENIZER = "model.safetensors", ["tokenizer.json", "tokenizer_config.json"]
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b""}
CORRUPT_PATTERN = "is truncated or corrupt.*(download the model again|--force-download)"


def remove_files(files, *names):
    return {name: data for name, data in files.items() if name not in names}


def update_config(files, **changes):
    return files | {"config.json": json.dumps(json.loads(files["config.json"]) | changes).encode()}


def make_truncated_bin():
    torch.save(tiny.build_chat_model().state_dict(), buffer := io.BytesIO())
    return {"pytorch_model.bin": buffer.getvalue()[:9000]}


# For each case, a transform of the tiny model's files, and the expected error pattern.
INVALID_MODELS = {
    "base": (
        lambda f: remove_files(f, "chat_template.jinja"),
        "base model. Choose its instruction",
    ),
    "masked": (
        lambda f: update_config(f, model_type="bert", architectures=["BertForMaskedLM"]),
        "masked language model, and this study needs a chat model",
    ),
    "t5": (lambda f: f | {"config.json": b'{"model_type": "t5"}'}, "is an encoder-decoder"),
    "no weights": (lambda f: remove_files(f, WEIGHTS), "has no weights.*download the model again"),
    "truncated weights": (
        lambda f: f | {WEIGHTS: f[WEIGHTS][:9000]},
        f"model.safetensors {CORRUPT_PATTERN}",
    ),
    "truncated bin": (
        lambda f: remove_files(f, WEIGHTS) | make_truncated_bin(),
        f"pytorch_model.bin {CORRUPT_PATTERN}",
    ),
    "truncated config": (
        lambda f: f | {"config.json": b'{"model_'},
        f"config.json {CORRUPT_PATTERN}",
    ),
    "truncated template": (
        lambda f: f | {"chat_template.jinja": b"\n{% if"},
        "syntax error in line 2",
    ),
    "pointer": (lambda f: f | {WEIGHTS: b"version https://git-lfs.example"}, "git lfs pull"),
    "shapes": (lambda f: update_config(f, intermediate_size=8), r"shapes.*config\.json.*mlp"),
    "too new": (lambda f: update_config(f, model_type="future"), "a newer transformers"),
    "no tokenizer": (
        lambda f: remove_files(update_config(f, model_type="qwen2"), *TOKENIZER),
        "needs its tokenizer.json",
    ),
    "only SentencePiece": (
        lambda f: remove_files(f, *TOKENIZER) | {"tokenizer.model": b"\n\x0e"},
        "pip install sentencepiece",
    ),
    "gguf": (lambda f: {"m-q4.gguf": b"GGUF"}, "is in GGUF.*the original"),
    "gguf, config": (lambda f: {"m.gguf": b"GGUF", "config.json": f["config.json"]}, "in GGUF"),
    "adapter": (lambda f: ADAPTER, "only an adapter.*merge"),
    "nested": (lambda f: {f"final/{name}": f[name] for name in f}, "Pass the directory .*/final"),
}


def make_handle(name, tmp_path, revision="main"):
    return ModelHandle(
        ModelSettings(str(name), revision), EngineSettings(device="cpu"), Store(tmp_path)
    )


def generate_token(model_handle):
    return model_handle.generate([model_handle.chat.encode_prompt(None, "Hi")], 1)


@pytest.mark.parametrize("location", ["directory", "hub"])
@pytest.mark.parametrize(("transform", "message"), INVALID_MODELS.values(), ids=INVALID_MODELS)
def test_invalid_model_error_gives_cause_and_advice(
    hub, tiny_model, tmp_path, location, transform, message
):
    files = hub.repositories["lab/m"] = transform(hub.add("lab/m", tiny_model))
    for name, data in files.items():
        (path := tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    with pytest.raises(MapsimError, match=message):
        generate_token(make_handle("lab/m" if location == "hub" else tmp_path / "m", tmp_path))


def test_gguf_file_and_broken_symlink_raise(tmp_path):
    (tmp_path / "m.gguf").touch()
    with pytest.raises(MapsimError, match="is in GGUF"):
        make_handle(tmp_path / "m.gguf", tmp_path)
    (tmp_path / "config.json").touch()
    (tmp_path / WEIGHTS).symlink_to("gone")
    with pytest.raises(MapsimError, match=r"model\.safetensors is a broken symlink"):
        make_handle(tmp_path, tmp_path / "store")


def test_unknown_model_and_revision_raise(hub, tiny_model, tmp_path):
    hub.add("lab/m", tiny_model)
    with pytest.raises(MapsimError, match=r"Unknown model 'lab/n'.*hf auth login"):
        make_handle("lab/n", tmp_path)
    with pytest.raises(MapsimError, match=r"no revision 'v9'\. Set model\.revision"):
        make_handle("lab/m", tmp_path, "v9")


def test_gated_model_raises_even_with_cached_config(hub, tiny_model, tmp_path):
    hub.add("lab/m", tiny_model)
    hub.add("lab/n", tiny_model)
    model_handle = make_handle("lab/m", tmp_path)
    hub.gated_repositories |= {"lab/m", "lab/n"}
    actions = [
        lambda: make_handle("lab/n", tmp_path),
        lambda: download_checkpoint(model_handle.checkpoint),
    ]
    for action in [*actions, lambda: model_handle.chat, lambda: model_handle.model]:
        with pytest.raises(MapsimError, match=r"is gated\. Accept its terms.*hf auth login"):
            action()


def test_download_rejects_gguf_repository(hub, tiny_model, tmp_path):
    files = hub.add("lab/m", tiny_model)
    files["m.gguf"] = files.pop(WEIGHTS)
    with pytest.raises(MapsimError, match="is in GGUF"):
        download_checkpoint(make_handle("lab/m", tmp_path).checkpoint)
