"""Load a tokenizer with its chat template, from a model or from the files of a fine-tune."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers.utils import cached_file

from mapsim.files.json import read_json

from .checkpoint import (
    VOCABULARY_PATTERNS,
    Checkpoint,
    TokenizerSource,
    find_local_files,
    list_tokenizer_files,
)

Loader = Callable[[Checkpoint], Any]


def load_chat_tokenizer(checkpoint: Checkpoint, load_tokenizer: Loader) -> Any:
    """Return the tokenizer. Its `chat_template` is None if no file supplies one.

    Args:
        checkpoint: A model, or a `TokenizerSource`.
        load_tokenizer: Loads the tokenizer of one directory or hub repository.
    """
    if not isinstance(checkpoint, TokenizerSource):
        tokenizer = load_tokenizer(checkpoint)
        tokenizer.chat_template = tokenizer.chat_template or _read_processor_template(checkpoint)
        return tokenizer
    base, finetune = checkpoint.base, checkpoint.finetune
    if checkpoint.is_template_only:
        tokenizer = load_tokenizer(base)
        tokenizer.chat_template = load_chat_tokenizer(finetune, load_tokenizer).chat_template
        return tokenizer
    if list_tokenizer_files(Path(finetune.name), VOCABULARY_PATTERNS):
        tokenizer = load_chat_tokenizer(finetune, load_tokenizer)
    else:
        tokenizer = _load_with_base_vocabulary(finetune, base, load_tokenizer)
    tokenizer.chat_template = (
        tokenizer.chat_template or load_chat_tokenizer(base, load_tokenizer).chat_template
    )
    return tokenizer


def describe_tokenizer(tokenizer: Any) -> dict[str, Any]:
    """Return all that determines a conversation's token ids, for comparing two tokenizers."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # A trainer saves its padding and truncation settings, which each call overrides.
        pipeline = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    else:
        pipeline = {"class": type(tokenizer).__name__, "vocabulary": tokenizer.get_vocab()}
    special_tokens = dict(tokenizer.special_tokens_map)
    if "pad_token" not in str(tokenizer.chat_template):  # TRL sets one if the model has none.
        special_tokens.pop("pad_token", None)
    return {"pipeline": pipeline, "special": special_tokens, "template": tokenizer.chat_template}


def _load_with_base_vocabulary(
    finetune: Checkpoint, base: Checkpoint, load_tokenizer: Loader
) -> Any:
    """Load a directory that holds only a chat template or a tokenizer_config.json."""
    load_tokenizer(base)  # Downloads the files.
    (config_path,) = find_local_files(base, ["config.json"])
    base_files = [config_path, *list_tokenizer_files(config_path.parent)]
    with TemporaryDirectory() as directory:
        for path in base_files:
            if "chat_template" not in f"{path.parent.name}/{path.name}":
                shutil.copyfile(path, Path(directory, path.name))
        for path in list_tokenizer_files(Path(finetune.name)):
            target = Path(directory, path.relative_to(finetune.name))
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, target)
        return load_chat_tokenizer(replace(finetune, name=directory), load_tokenizer)


def _read_processor_template(checkpoint: Checkpoint) -> str | None:
    """Return the template in chat_template.json, which only a multimodal processor reads."""
    try:
        path = cached_file(checkpoint.name, "chat_template.json", revision=checkpoint.revision)
    except OSError:  # The file is optional.
        return None
    contents = read_json(path) if path else None
    return contents.get("chat_template") if isinstance(contents, dict) else None
