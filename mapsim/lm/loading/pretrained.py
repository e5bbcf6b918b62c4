"""Load a model's config and tokenizer, and its weights onto a CPU, one GPU, or several."""

import gc
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import shorten
from typing import Any

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoTokenizer,
)

from mapsim.errors import MapsimError, require

from .checkpoint import (
    ADAPTER_FILES,
    Checkpoint,
    TokenizerSource,
    diagnose_checkpoint,
    diagnose_hub_error,
    download_checkpoint,
    has_adapter_config,
)
from .load_diagnostics import REDOWNLOAD_ADVICE
from .quantization import get_quantization_config, import_bitsandbytes
from .tokenizer_loading import load_chat_tokenizer

log = logging.getLogger(__name__)
CUDA_OUT_OF_MEMORY = re.compile(r"(CUDA|HIP)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")


def load_config(checkpoint: Checkpoint) -> Any:
    with wrap_load_errors(checkpoint, "config"):
        config = _load_pretrained(AutoConfig, checkpoint)
    get_quantization_config(config, checkpoint.name)  # Rejects an unsupported method early.
    return config


def get_auto_model_class(config: Any) -> Any:
    """Return the Auto class of a chat model. Some, such as Mistral 3, have no causal LM class."""
    is_multimodal_only = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    return AutoModelForImageTextToText if is_multimodal_only else AutoModelForCausalLM


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return a model's tokenizer, or for a `TokenizerSource` the one that it resolves to."""
    if isinstance(checkpoint, TokenizerSource):
        return load_chat_tokenizer(checkpoint, load_tokenizer)
    with wrap_load_errors(checkpoint, "tokenizer"):
        # mistral-common, a dependency of vLLM, would supply a class without a chat template.
        tokenizer = _load_pretrained(AutoTokenizer, checkpoint, mistral_format=False)
        # If the files are missing, transformers returns a tokenizer with only special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise FileNotFoundError("it has no vocabulary")
    return tokenizer


def load_hf_model(
    checkpoint: Checkpoint, device: str, precision: str, is_masked: bool = False
) -> Any:
    """Load and validate a transformers model.

    Args:
        checkpoint: The model's location.
        device: A torch device, or "spread" to shard the layers over all visible GPUs. "cuda"
            falls back to "spread" if the model does not fit on one GPU.
        precision: The name of the weights' torch dtype, such as "bfloat16".
        is_masked: Load a masked language model instead of a chat model.
    """
    can_spread = device == "cuda" and torch.cuda.device_count() > 1
    for placement in [device, "spread"] if can_spread else [device]:
        try:
            return _load(checkpoint, placement, precision, is_masked)
        except torch.OutOfMemoryError:
            log.info("The model does not fit on %s", placement)
        gc.collect()
        torch.cuda.empty_cache()
    raise MapsimError(
        f"The model '{checkpoint.name}' does not fit in GPU memory in {precision}. "
        "Free the GPU, or make more of them visible."
    )


@contextmanager
def suppress_transformers_warnings() -> Iterator[None]:
    """Set the log level of transformers to ERROR within the context."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def wrap_load_errors(checkpoint: Checkpoint, component: str) -> Iterator[None]:
    """Convert any exception but a GPU out-of-memory error into a `MapsimError` with advice.

    Args:
        checkpoint: The model that is being loaded.
        component: "config", "tokenizer", "architecture" or "weights".
    """
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A corrupt file can raise any exception type.
        if component == "weights" and CUDA_OUT_OF_MEMORY.search(str(error)):
            raise torch.OutOfMemoryError(str(error)) from error
        raise MapsimError(_format_load_error(checkpoint, component, error)) from error


def _format_load_error(checkpoint: Checkpoint, component: str, error: Exception) -> str:
    name = checkpoint.name
    if "trust_remote_code=True" in str(error) and not checkpoint.trust_remote_code:
        return (
            f"The model '{name}' needs its own Python code, which was not run. Read its .py "
            "files, and if you trust them, set model.trust_remote_code=true."
        )
    if problem := diagnose_hub_error(name, error) or diagnose_checkpoint(checkpoint):
        return problem
    cause = shorten(str(error).partition("\n\n")[0], 300, placeholder=" …").rstrip(".")
    if component == "tokenizer" and re.search("sentencepiece|tiktoken", str(error), re.IGNORECASE):
        advice = "A model with only a tokenizer.model needs `pip install sentencepiece protobuf`."
    elif re.search(r"NVIDIA driver|CUDA (error|driver)", str(error)):
        advice = "Check the GPU's driver against torch's CUDA version, or set engine.device=cpu."
    elif isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        advice = "The machine ran out of memory. Free some, or set model.precision=bfloat16."
    elif isinstance(error, ImportError):
        advice = "Install the missing package or, for a quantized model, choose its original."
    elif component == "tokenizer":
        advice = "The model needs its tokenizer.json and tokenizer_config.json."
    elif isinstance(error, OSError):
        advice = REDOWNLOAD_ADVICE
    else:
        advice = f"It may need a newer transformers than {transformers.__version__}."
    return f"Could not load the {component} of '{name}' ({cause}). {advice}"


def _load_pretrained(auto_class: Any, checkpoint: Checkpoint, **kwargs: Any) -> Any:
    # With trust_remote_code=None, transformers would prompt at the terminal.
    is_trusted = bool(checkpoint.trust_remote_code)
    return auto_class.from_pretrained(
        checkpoint.name, revision=checkpoint.revision, trust_remote_code=is_trusted, **kwargs
    )


@contextmanager
def _disable_safetensors_conversion() -> Iterator[None]:
    """Stop transformers from asking an external service to convert a .bin file to safetensors."""
    name = "DISABLE_SAFETENSORS_CONVERSION"
    previous_value, os.environ[name] = os.environ.get(name), "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[name]
        else:
            os.environ[name] = previous_value


@contextmanager
def _hide_adapter_files(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """Yield the checkpoint without adapter files, which transformers would apply on loading."""
    if not has_adapter_config(checkpoint):
        yield checkpoint
        return
    log.info("Ignoring the adapter files beside the weights of %s", checkpoint.name)
    with TemporaryDirectory() as directory:
        for path in download_checkpoint(checkpoint).iterdir():
            if path.name not in ADAPTER_FILES:
                Path(directory, path.name).symlink_to(path.absolute())
        yield replace(checkpoint, name=directory)


@contextmanager
def _expose_conversion_errors() -> Iterator[None]:
    """Re-raise an out-of-memory error from a weight conversion, such as merging experts.

    transformers catches it, writes it to its load report, and raises a generic RuntimeError.
    """
    logger, messages = logging.getLogger("transformers.modeling_utils"), []
    previous_level = logger.level

    def record_message(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return record.levelno >= logging.ERROR

    logger.setLevel(logging.WARNING)
    logger.addFilter(record_message)
    try:
        yield
    except RuntimeError as error:
        if CUDA_OUT_OF_MEMORY.search(report := "\n".join(messages)):
            raise torch.OutOfMemoryError("A weight conversion ran out of GPU memory.") from error
        if "can't allocate memory" in report:
            raise MemoryError("a weight conversion could not allocate memory") from error
        raise
    finally:
        logger.removeFilter(record_message)
        logger.setLevel(previous_level)


def _load(checkpoint: Checkpoint, device: str, precision: str, is_masked: bool) -> Any:
    config = load_config(checkpoint)
    if quantization_config := get_quantization_config(config, checkpoint.name):
        config.quantization_config = quantization_config
        import_bitsandbytes()
    log.info("Loading %s in %s on %s", checkpoint.name, precision, device)
    # Unused weights, such as BERT's pooler, need no warning. Missing weights are rejected below.
    with (
        _hide_adapter_files(checkpoint) as source,
        suppress_transformers_warnings(),
        wrap_load_errors(checkpoint, "weights"),
        _disable_safetensors_conversion(),
        _expose_conversion_errors(),
    ):
        hf_model, loading_info = _load_pretrained(
            AutoModelForMaskedLM if is_masked else get_auto_model_class(config),
            source,
            config=config,
            dtype=getattr(torch, precision),
            device_map="balanced" if device == "spread" else device,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    # transformers initializes these weights randomly, and only logs a warning.
    mismatched_keys = (key for key, *_ in loading_info["mismatched_keys"])
    invalid_keys = sorted({*loading_info["missing_keys"], *mismatched_keys})
    require(
        not invalid_keys,
        f"The model '{checkpoint.name}' has missing weights, or shapes that differ from its "
        f"config.json: {invalid_keys[:3]}. Expected a complete model with its language-model head.",
    )
    if any(weight.is_meta for weight in hf_model.parameters()):
        raise torch.OutOfMemoryError("Some weights were offloaded to disk.")
    for name, weight in hf_model.named_parameters():
        # A sum is finite only if all its terms are, and it allocates no copy of the weight.
        if weight.dtype in (torch.float32, torch.bfloat16) and not weight.sum().isfinite():
            raise MapsimError(
                f"The model '{checkpoint.name}' has NaN or inf in its weight {name}. Its training "
                "may have diverged: choose an earlier checkpoint, or download the model again."
            )
    return hf_model
