"""Fused norms, gated activations and rotary embeddings for large models on a GPU.

The pointwise operations between a block's matmuls are memory-bound and take a quarter of its time.
Only these are compiled, which is fast and does not change where matmul results are rounded.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# Smaller tensors do not amortize the compilation time and the overhead per call.
MIN_COMPILED_NUMEL = 2**22
# On a CPU, the MLP activations of more tokens cause page faults in every block.
CPU_MLP_CHUNK_TOKENS = 512
GATED_MLP_CHILDREN = {"gate_proj", "up_proj", "down_proj", "act_fn"}
ROTARY_FUNCTION_NAME = "apply_rotary_pos_emb"


def fuse_pointwise(blocks: nn.Module, undo_stack: ExitStack) -> None:
    """Patch the `forward` of norms, MLPs and attention. Closing `undo_stack` restores them."""

    def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
        undo_stack.callback(setattr, module, "forward", module.forward)
        module.forward = forward

    for module in blocks.modules():
        forward = inspect.unwrap(type(module).forward)
        if type(module).__name__.endswith("RMSNorm"):
            replace_forward(module, partial(_call_fused, forward, module))
        elif {name for name, _ in module.named_children()} == GATED_MLP_CHILDREN:
            replace_forward(module, partial(_forward_gated_mlp, module))
        elif ROTARY_FUNCTION_NAME in forward.__code__.co_names:
            replace_forward(module, partial(_copy_with_fused_rotary(forward), module))


def _forward_gated_mlp(mlp: Any, x: Tensor) -> Tensor:
    if x.is_cpu and x.shape[-2] > CPU_MLP_CHUNK_TOKENS and not torch.is_grad_enabled():
        chunks = x.tensor_split(-(-x.shape[-2] // CPU_MLP_CHUNK_TOKENS), -2)
        return torch.cat([_forward_gated_mlp(mlp, chunk) for chunk in chunks], -2)
    gate_arguments = mlp.act_fn, mlp.gate_proj(x), mlp.up_proj(x)
    padded_rank = getattr(mlp.down_proj, "padded_rank", 0)
    if not padded_rank or x.dtype == torch.float32 or torch.is_grad_enabled():
        return mlp.down_proj(_call_fused(_apply_gate, *gate_arguments))
    # FusedLoraLinear appends columns to its input. Padding here avoids copying the largest tensor.
    padded_input = _call_fused(_apply_gate_and_pad, *gate_arguments, padded_rank)
    return mlp.down_proj(padded_input[..., :-padded_rank], padded_input)


def _apply_gate(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _apply_gate_and_pad(
    activation: nn.Module, gate: Tensor, up: Tensor, padded_rank: int
) -> Tensor:
    return nn.functional.pad(_apply_gate(activation, gate, up), (0, padded_rank))


@cache
def _copy_with_fused_rotary(forward: Any) -> Callable[..., Any]:
    """Copy an attention `forward` with fused rotary embeddings, leaving its class unmodified."""
    namespace = forward.__globals__ | {
        ROTARY_FUNCTION_NAME: partial(_call_fused, forward.__globals__[ROTARY_FUNCTION_NAME])
    }
    return FunctionType(
        forward.__code__, namespace, None, forward.__defaults__, forward.__closure__
    )


def _call_fused(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_large = any(
        isinstance(x, Tensor) and x.is_cuda and x.numel() >= MIN_COMPILED_NUMEL for x in args
    )
    return (_compile_function(function) if is_large else function)(*args, **kwargs)


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    # Without dynamic=True only the token dimension becomes dynamic, so the kernels are vectorized.
    return torch.compile(function)
