"""Replace a frozen model's linear layers with faster ones, and run its LM head in float32."""

from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from .matmul import PrepackedWeight, has_onednn, matmul_float32

# Prepacking duplicates the weights, so above this parameter count only the LM head is prepacked.
MAX_PREPACKED_PARAMETER_COUNT = 800_000_000


def optimize_projections(hf_model: Any, use_mixed_precision: bool = False) -> None:
    """Replace `nn.Linear` layers in place, where the device and dtype have a faster path.

    Args:
        use_mixed_precision: Run their matmuls in bfloat16, except the LM head's.
    """
    weights, head = list(hf_model.parameters()), hf_model.get_output_embeddings()
    use_onednn = has_onednn() and all(w.is_cpu and w.dtype == torch.float32 for w in weights)
    is_small = sum(weight.numel() for weight in weights) <= MAX_PREPACKED_PARAMETER_COUNT
    for name, module in list(hf_model.named_modules()):
        if type(module) is not nn.Linear:
            continue
        if use_onednn:
            dtype = torch.bfloat16 if use_mixed_precision and module is not head else torch.float32
            hf_model.set_submodule(name, FrozenLinear(module, dtype, is_small or module is head))
        elif module is head and module.weight.dtype != torch.float32:
            hf_model.set_submodule(name, Float32Head(module, torch.float32, prepack=False))


class FrozenLinear(nn.Linear):
    """A linear layer with float32 input and output. See `PrepackedWeight` for the arguments."""

    def __init__(self, linear: nn.Linear, dtype: torch.dtype, prepack: bool) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias
        self._weight_arguments = dtype, prepack

    @cached_property
    def prepacked_weight(self) -> PrepackedWeight:
        return PrepackedWeight(self.weight, *self._weight_arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Linear:
        """Return an `nn.Linear`, since PEFT copies a layer in order to replace its weights."""
        linear = nn.Linear(self.in_features, self.out_features, device="meta")
        linear.weight, linear.bias = deepcopy((self.weight, self.bias), memo)
        return linear

    def forward(self, x: Tensor) -> Tensor:
        flat_input = x.reshape(-1, self.in_features)
        output = (
            _FrozenMatmul.apply(flat_input, self.prepacked_weight)
            if x.requires_grad
            else self.prepacked_weight.forward(flat_input)
        )
        output = output if self.bias is None else output + self.bias
        return output.view(*x.shape[:-1], self.out_features)


class Float32Head(FrozenLinear):
    """The LM head of a bfloat16 model. GPU inference needs no float32 copy of its weight."""

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad or not x.is_cuda:
            return super().forward(x)
        logits = matmul_float32(x.flatten(0, -2).to(self.weight.dtype), self.weight.T)
        logits = logits.unflatten(0, x.shape[:-1])
        return logits if self.bias is None else logits + self.bias


class _FrozenMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, prepacked_weight: PrepackedWeight) -> Tensor:
        ctx.prepacked_weight = prepacked_weight
        return prepacked_weight.forward(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.prepacked_weight.backward(gradients[0]), None
