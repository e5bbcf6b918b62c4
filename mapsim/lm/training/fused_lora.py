"""A LoRA layer that adds its update to the base layer's output before rounding.

PEFT adds the update to an output that is already rounded to bfloat16, so updates below half an ulp
are lost, which is much of a weak adapter's effect. Merging the weights loses them too, as does
`addmm` with some cuBLAS kernels. The single matmul [x, xAᵀ] [W, B]ᵀ rounds once on any device.
"""

from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from transformers.pytorch_utils import Conv1D

from mapsim.lm.inference.matmul import matmul
from mapsim.lm.loading.quantization import dequantize_weight, is_4bit

ADAPTER_NAME = "default"
# The rank is padded to a multiple of this, which keeps GPU matmuls at full throughput.
RANK_ALIGNMENT = 64


class FusedLoraLinear(lora.Linear):
    def forward(self, x: Tensor, padded_input: Tensor | None = None) -> Tensor:
        """`padded_input`, if passed, is `x` with `padded_rank` zero columns appended."""
        flat_input, scale = x.flatten(0, -2), self.scaling[ADAPTER_NAME]
        dropout_output = self.lora_dropout[ADAPTER_NAME](flat_input)
        lora_a, lora_b = self.lora_A[ADAPTER_NAME].weight, self.lora_B[ADAPTER_NAME].weight
        if x.dtype == torch.float32:
            output = _Float32LoraUpdate.apply(
                self.base_layer(flat_input), dropout_output, lora_a, lora_b, scale
            )
        else:
            projected = linear(dropout_output, lora_a.to(x.dtype)) * scale
            output = _FusedLoraMatmul.apply(
                flat_input,
                projected,
                lora_b,
                self._get_fused_weight,
                self.base_layer.bias,
                padded_input,
            )
        return output.unflatten(0, x.shape[:-1])

    @property
    def padded_rank(self) -> int:
        return -(-self.r[ADAPTER_NAME] // RANK_ALIGNMENT) * RANK_ALIGNMENT

    def _get_fused_weight(self, lora_b: Tensor) -> Tensor:
        """Return [W, B, zeros]. It is rebuilt per call if W is 4-bit or shared with a user."""
        layer, in_features = self.base_layer, self.in_features
        if is_4bit(layer):
            fused_weight = pad(dequantize_weight(layer, lora_b.dtype), (0, self.padded_rank))
        elif getattr(layer.weight, "is_borrowed", False):
            fused_weight = self._pad_weight()
        else:
            fused_weight = self._padded_weight
        fused_weight[:, in_features : in_features + lora_b.shape[1]] = lora_b
        return fused_weight

    @cached_property
    def _padded_weight(self) -> Tensor:
        """W with `padded_rank` more columns. The base layer holds a view, so W is stored once."""
        weight, is_transposed = self.base_layer.weight, isinstance(self.base_layer, Conv1D)
        fused_weight = self._pad_weight()
        weight.data = (
            fused_weight[:, : -self.padded_rank].T
            if is_transposed
            else fused_weight[:, : -self.padded_rank]
        )
        return fused_weight

    def _pad_weight(self) -> Tensor:
        """Return a copy of W with shape (out_features, in_features + padded_rank)."""
        weight, is_transposed = self.base_layer.weight.data, isinstance(self.base_layer, Conv1D)
        return pad(weight.T if is_transposed else weight, (0, self.padded_rank)).contiguous()


def run_in_float32(layer: nn.Module, output_dtype: torch.dtype) -> None:
    """Patch a PEFT layer to compute in float32 and round only its output, to `output_dtype`."""
    forward = layer.forward

    def forward_in_float32(*args: Any, **kwargs: Any) -> Any:
        bfloat16_data = {w: w.data for w in layer.parameters() if w.dtype == torch.bfloat16}
        try:
            for weight, data in bfloat16_data.items():
                weight.data = data.float()
            return _cast_floats(forward(*_cast_floats(args, torch.float32), **kwargs), output_dtype)
        finally:
            for weight, data in bfloat16_data.items():
                weight.data = data

    layer.forward = forward_in_float32


def _cast_floats(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, tuple):
        return tuple(_cast_floats(element, dtype) for element in value)
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


class _Float32LoraUpdate(torch.autograd.Function):
    """Computes base + scale · x Aᵀ Bᵀ in float32, with mapsim's `matmul`."""

    @staticmethod
    def forward(
        ctx: Any, base: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor, scale: float
    ) -> Tensor:
        projected = matmul(x, lora_a.T).mul_(scale)
        ctx.save_for_backward(x, lora_a, lora_b, projected)
        ctx.scale = scale
        return matmul(projected, lora_b.T, addend=base)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, lora_a, lora_b, projected), grad_output = ctx.saved_tensors, gradients[0].contiguous()
        grad_projected = matmul(grad_output, lora_b).mul_(ctx.scale)
        grad_input = matmul(grad_projected, lora_a) if ctx.needs_input_grad[1] else None
        return (
            grad_output,
            grad_input,
            matmul(grad_projected.T, x),
            matmul(projected.T, grad_output).T,
            None,
        )


class _FusedLoraMatmul(torch.autograd.Function):
    """Computes [x, xAᵀ] [W, B]ᵀ. Unlike autograd, it neither saves x nor differentiates W."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        projected: Tensor,
        lora_b: Tensor,
        get_fused_weight: Any,
        bias: Any,
        padded_input: Any,
    ) -> Tensor:
        in_features, rank = x.shape[1], projected.shape[1]
        ctx.save_for_backward(projected)
        ctx.get_fused_weight = partial(get_fused_weight, lora_b.to(x.dtype))
        ctx.in_features = in_features
        fused_weight = ctx.get_fused_weight()
        if padded_input is None:
            padded_input = torch.cat(
                [x, pad(projected, (0, fused_weight.shape[1] - in_features - rank))], 1
            )
        else:
            padded_input[..., in_features : in_features + rank] = projected
        return linear(padded_input.view(-1, fused_weight.shape[1]), fused_weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (projected,), (grad_output,) = ctx.saved_tensors, gradients
        grad_padded_input = grad_output @ ctx.get_fused_weight()
        grad_input = grad_padded_input[:, : ctx.in_features]
        grad_projected = grad_padded_input[:, ctx.in_features :][:, : projected.shape[1]]
        return grad_input, grad_projected, (grad_output.T @ projected).float(), None, None, None
