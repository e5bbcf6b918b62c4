"""Locate a user's fine-tune: an adapter or a full model, in a directory or on the Hub."""

import re
from dataclasses import replace
from pathlib import Path

from mapsim.errors import MapsimError, prefix_errors, require
from mapsim.files.json import read_json
from mapsim.files.validation import LowercaseKeyDict, validate_schema
from mapsim.lm.handle import AdapterHandle, ModelHandle
from mapsim.lm.loading.adapter_types import require_supported
from mapsim.lm.loading.checkpoint import TOKENIZER_PATTERNS, Checkpoint, has_adapter_config
from mapsim.lm.loading.tokenizer_source import find_adapter_tokenizer, find_fallback_template
from mapsim.lm.settings import ModelSource
from mapsim.measure.adapters import ADAPTER_CONFIG_NAME, ADAPTER_WEIGHTS_NAME, AdaptedModel, Adapter
from mapsim.store import Store
from mapsim.store.fingerprint import fingerprint_files

from .decoding_config import GENERATION_CONFIG
from .settings import EvaluationSettings
from .shared_directory import require_merged_weights, require_unmerged_weights

WEIGHT_FILES = (ADAPTER_WEIGHTS_NAME, "adapter_model.bin")
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def resolve_base_model(
    settings: EvaluationSettings, source: ModelSource | None, store: Store
) -> ModelHandle:
    """Return the model of `settings.model`, whose default is `source`: an adapter's base model."""
    return ModelHandle(settings.model.resolve_defaults(source), settings.engine, store)


def resolve_adapted_model(
    name: str, adapter: Adapter, source: ModelSource | None, base_model: ModelHandle
) -> AdaptedModel:
    """Return an adapter as it is deployed. Its own `model_handle` must render its prompts.

    If `base_model` has no chat template, it gets the adapter's.

    Args:
        name: The adapter's path or Hub id.
        adapter, source: The results of `find_adapter`.
        base_model: The model that the adapter is loaded onto.
    """
    base, store = base_model.checkpoint, base_model.store
    if source:
        require_unmerged_weights(base, adapter.directory, source, store)
    tokenizer_source = find_adapter_tokenizer(adapter.directory, name, base, store)
    if tokenizer_source:
        _add_fallback_template(base_model, tokenizer_source)
    eos_token_ids = _read_eos_token_ids(adapter.directory / GENERATION_CONFIG)
    if tokenizer_source or eos_token_ids:
        return AdaptedModel(AdapterHandle(base_model, tokenizer_source, eos_token_ids), adapter)
    return AdaptedModel(base_model, adapter)


def resolve_full_model(
    key: str, name: str, settings: EvaluationSettings, store: Store, base_model: ModelHandle | None
) -> AdaptedModel:
    """Return the fully fine-tuned model at the path or Hub id `name`.

    Args:
        key: The setting whose value is `name`, for errors.
        base_model: The model that it was trained from, if that is evaluated too. If it has no chat
            template, it gets the fine-tune's.
    """
    model = replace(settings.model.resolve_defaults(), name=name, revision="main")
    with prefix_errors(f"{key}={name}"):
        model_handle = ModelHandle(model, settings.engine, store)
    if base_model:
        require_merged_weights(model_handle.checkpoint, base_model.checkpoint)
        _add_fallback_template(base_model, model_handle.checkpoint)
    else:
        require(
            not has_adapter_config(model_handle.checkpoint),
            f"{key}={name} holds both a model and an {ADAPTER_CONFIG_NAME}, so it is unknown "
            "whether its weights are merged. Move the adapter files to another directory.",
        )
    return AdaptedModel(model_handle)


def is_adapter(name: str) -> bool:
    """Return whether the path or Hub id `name` holds an adapter, and no full model."""
    directory = Path(name).expanduser()
    if _is_hub_id(name):
        return has_adapter_config(Checkpoint(name, "main", fingerprint=""))
    return (directory / ADAPTER_CONFIG_NAME).is_file() and not (directory / "config.json").is_file()


def find_adapter(
    name: str, store: Store, key: str = "adapter"
) -> tuple[Adapter, ModelSource | None]:
    """Return the adapter at the path or Hub id `name`, and the base model in its config.

    Args:
        key: The setting whose value is `name`, for errors.
    """
    directory = Path(name).expanduser()
    if _is_hub_id(name):
        directory = _download_adapter(name, key)
    require(directory.is_dir(), f"{key}={name}: no such directory.")
    if not (directory / ADAPTER_CONFIG_NAME).is_file():
        raise MapsimError(
            f"{key}={name} has no {ADAPTER_CONFIG_NAME}. {_suggest_adapter_fix(directory)}"
        )
    config = validate_schema(
        read_json(directory / ADAPTER_CONFIG_NAME),
        LowercaseKeyDict,
        str(directory / ADAPTER_CONFIG_NAME),
    )
    require_supported(config, name)
    weights = [directory / file for file in WEIGHT_FILES if (directory / file).is_file()]
    require(
        weights,
        f"{key}={name} has no weights, such as {ADAPTER_WEIGHTS_NAME}. Save or copy it again.",
    )
    adapter_digest = fingerprint_files(
        [directory / ADAPTER_CONFIG_NAME, weights[0]], store, "Fingerprint of the adapter"
    )
    base, revision = config.get("base_model_name_or_path"), config.get("revision") or "main"
    return Adapter(directory, adapter_digest), ModelSource(base, revision) if base else None


def parse_checkpoint_step(name: str) -> int | None:
    """Return N for a Trainer directory named `checkpoint-N`, or else None."""
    match = re.fullmatch(r"checkpoint-(\d+)", Path(name).name)
    return int(match[1]) if match else None


def _is_hub_id(name: str) -> bool:
    path = Path(name).expanduser()
    return bool(HUB_NAME.fullmatch(name)) and not path.exists() and not path.parent.exists()


def _add_fallback_template(base_model: ModelHandle, finetune: Checkpoint) -> None:
    base_model.tokenizer_source = base_model.tokenizer_source or find_fallback_template(
        base_model.checkpoint, finetune, base_model.store
    )


def _read_eos_token_ids(path: Path) -> list[int]:
    """Return the stop tokens of a generation_config.json, which need not exist."""
    if not path.is_file():
        return []
    value = validate_schema(read_json(path), LowercaseKeyDict, str(path)).get("eos_token_id")
    token_ids = value if isinstance(value, list) else [] if value is None else [value]
    require(
        all(type(token_id) is int and token_id >= 0 for token_id in token_ids),
        f"{path}: eos_token_id must be a token id or a list of token ids, got {value!r}.",
    )
    return token_ids


def _suggest_adapter_fix(directory: Path) -> str:
    if (directory / "config.json").is_file():
        return "It contains a full model, so pass it as tuned=."
    if adapter_directories := sorted(
        path.parent for path in directory.glob(f"*/{ADAPTER_CONFIG_NAME}")
    ):
        return f"Pass one of its subdirectories, such as {adapter_directories[-1]}."
    return "Pass the directory that PEFT's save_pretrained wrote."


def _download_adapter(name: str, key: str) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [ADAPTER_CONFIG_NAME, *WEIGHT_FILES, GENERATION_CONFIG, *TOKENIZER_PATTERNS]
    try:
        return Path(str(snapshot_download(name, allow_patterns=patterns)))
    except Exception as error:  # The hub and its HTTP client have errors of their own.
        raise MapsimError(
            f"{key}={name}: no such directory, and the Hugging Face hub did not provide it "
            f"({type(error).__name__}). A private one needs `hf auth login`."
        ) from error
