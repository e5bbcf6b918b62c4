"""Convert the PEFT models among a job's keys into adapter directories and a loaded base model."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from mapsim.errors import prefix_errors, require
from mapsim.lm.live_adapter import (
    copy_base_model,
    count_embedding_rows,
    save_active_adapter,
    validate_peft_model,
)
from mapsim.lm.loading.checkpoint import Checkpoint
from mapsim.lm.loading.pretrained import load_config


@contextmanager
def export_live_models(
    live_models: Mapping[str, Any], tokenizer: Any, values: Mapping[str, Any], directory_name: str
) -> Iterator[dict[str, Any]]:
    """Yield the config values that replace `live_models`. On exit, restore the RNG states.

    Args:
        live_models: The values of `adapter` and `baseline` that are not paths.
        tokenizer: The tokenizer or processor of those models; None for the base model's.
        values: The job's config values, by dotted key.
        directory_name: The name of the adapter's temporary directory, which reports show.
    """
    require(
        "adapter" in live_models,
        "baseline= can be a model in memory only if adapter= is one too. Pass its directory.",
    )
    require(
        values.get("model") is None,
        "adapter= is a model in memory, which includes its base model. Omit model=.",
    )
    require(
        tokenizer is None or hasattr(tokenizer, "apply_chat_template"),
        f"tokenizer= takes a transformers tokenizer or processor, got {type(tokenizer).__name__}.",
    )
    # torch.compile wraps a model in a module that holds it as `_orig_mod`.
    peft_models = {key: getattr(model, "_orig_mod", model) for key, model in live_models.items()}
    for key, peft_model in peft_models.items():
        with prefix_errors(key):
            validate_peft_model(peft_model)
    checkpoint = _get_base_checkpoint(peft_models["adapter"], values)

    with _preserve_rng_states(peft_models["adapter"]), TemporaryDirectory(prefix="mapsim-") as root:
        vocabulary_size = load_config(checkpoint).get_text_config().vocab_size
        base_models, directories = {}, {}
        for key, peft_model in peft_models.items():
            directories[key] = Path(root, directory_name if key == "adapter" else f"live-{key}")
            with prefix_errors(key):
                require(
                    tokenizer is not None or count_embedding_rows(peft_model) == vocabulary_size,
                    f"The embeddings were resized from the vocab_size={vocabulary_size} of "
                    f"'{checkpoint.name}'. Pass the model's tokenizer as tokenizer=.",
                )
                base_models[key] = copy_base_model(peft_model, vocabulary_size)
            save_active_adapter(peft_model, directories[key], vocabulary_size)
            if tokenizer is not None:
                tokenizer.save_pretrained(directories[key])
        require(
            "baseline" not in base_models or _has_equal_weights(*base_models.values()),
            "adapter= and baseline= have different base weights. Expected one base model, in the "
            "same dtype and on the same device.",
        )
        yield directories | {
            "model": base_models["adapter"],
            "model.name": checkpoint.name,
            "model.revision": checkpoint.revision,
        }


def _get_base_checkpoint(peft_model: Any, values: Mapping[str, Any]) -> Checkpoint:
    """Return the location of the base model's config and tokenizer, without a fingerprint."""
    name = values.get("model.name") or peft_model.get_base_model().name_or_path
    require(
        name,
        "The base model was not loaded from files. Pass the directory or Hub name of its config "
        'and tokenizer as **{"model.name": NAME}.',
    )
    config = peft_model.peft_config[peft_model.active_adapters[0]]
    revision = values.get("model.revision") or config.revision or "main"
    is_trusted = values.get("model.trust_remote_code") is True
    return Checkpoint(str(Path(name).expanduser()), str(revision), "", is_trusted)


def _has_equal_weights(first_model: Any, second_model: Any) -> bool:
    first, second = first_model.state_dict(), second_model.state_dict()
    return first.keys() == second.keys() and all(
        (weight.dtype, weight.device) == (second[key].dtype, second[key].device)
        and weight.equal(second[key])
        for key, weight in first.items()
    )


@contextmanager
def _preserve_rng_states(model: Any) -> Iterator[None]:
    """Restore the global generators that training reads, since a scorer may draw from them."""
    gpu_indices = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=gpu_indices):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
