"""Quantized models: bitsandbytes 4-bit weights stay quantized; MXFP4 and FP8 are dequantized."""

import logging
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from mapsim.errors import require

DEQUANTIZED_METHODS = ["mxfp4", "fp8"]


def get_quantization_config(config: Any, name: str) -> dict[str, Any]:
    """Return the `quantization_config` to load the model with; empty if it is not quantized.

    Args:
        config: The model's transformers config.
        name: The model's name in the error for an unsupported quantization method.
    """
    saved = getattr(config, "quantization_config", None) or {}
    method = "bitsandbytes in 8 bits" if saved.get("load_in_8bit") else saved.get("quant_method")
    require(
        not saved or saved.get("load_in_4bit") or method in DEQUANTIZED_METHODS,
        f"The model '{name}' is quantized with {method}, on which mapsim cannot train or evaluate "
        "small adapter updates. Choose the unquantized original, or a bitsandbytes 4-bit copy.",
    )
    return saved | {"dequantize": True} if method in DEQUANTIZED_METHODS else saved


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if installed, with `kernels` hidden. Call this before PEFT imports it.

    On some CPUs the import would download and run a kernel from the hub, which mapsim never uses.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    with ExitStack() as cleanup:
        cleanup.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if kernels := sys.modules.get("kernels"):
            cleanup.callback(sys.modules.update, kernels=kernels)
        cleanup.callback(sys.modules.pop, "kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        import_module("bitsandbytes")


def is_4bit(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit"


def use_input_compute_dtype(hf_model: nn.Module) -> None:
    """Make 4-bit layers compute in their input's dtype, not in the saved compute dtype."""
    layer: Any
    for layer in filter(is_4bit, hf_model.modules()):
        layer.compute_dtype, layer.compute_type_is_set = None, True
        layer.support_avx512bf16_for_cpu = False  # It repacks weights for inference only.


def dequantize_weight(layer: Any, dtype: torch.dtype) -> Tensor:
    """Return a 4-bit layer's dequantized weight, shape (out_features, in_features)."""
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, layer.weight.quant_state).to(dtype)
