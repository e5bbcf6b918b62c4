"""Matrix multiplication with the fastest backend for the device.

PyTorch's float32 matmul uses MKL, which runs at half speed on AMD processors. On those, oneDNN is
used instead, with the same float32 arithmetic. All other devices use PyTorch's default.
"""

import os
from functools import cache

import torch
from torch import Tensor

# Below this many multiplications, oneDNN's cost per call outweighs its speed.
MIN_ONEDNN_MULTIPLICATIONS = 2**20
TYPICAL_BATCH_SIZE = 256
# oneDNN and PyTorch each cache the primitives of the last 1,024 shapes. Batches rarely repeat a
# shape, and stale primitives fragment the heap until malloc takes a fifth of the training time. One
# pass needs about 40.
PRIMITIVE_CACHE_CAPACITY = 64
for variable in ["ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"]:
    os.environ.setdefault(variable, str(PRIMITIVE_CACHE_CAPACITY))  # Read at the first matmul.


def matmul(left: Tensor, right: Tensor, addend: Tensor | None = None) -> Tensor:
    """Return `left @ right + addend` for matrices, without broadcasting or autograd."""
    if _should_use_onednn(left, right):
        return _run_onednn_linear(left, right.T, addend)
    return left @ right if addend is None else torch.addmm(addend, left, right)


def batch_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` for 3-D tensors with equal batch sizes, without autograd."""
    if _should_use_onednn(left[0], right[0]):
        return torch.stack([matmul(*pair) for pair in zip(left, right, strict=True)])
    return left @ right


def matmul_float32(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, accumulated and returned in float32, without autograd."""
    if left.is_cuda and left.dtype != torch.float32 and _has_float_output(left.device):
        return torch.mm(left, right, out_dtype=torch.float32)
    return matmul(left.float(), right.float())


class PrepackedWeight:
    """A frozen weight (out_features, in_features) for repeated matmuls with float32 inputs.

    Args:
        dtype: The compute dtype. Results are always float32.
        prepack: Store a copy in oneDNN's blocked format. Otherwise every matmul reorders the
            weight, which dominates the time at the small batch sizes of decoding.
    """

    def __init__(self, weight: Tensor, dtype: torch.dtype, prepack: bool) -> None:
        self.weight = weight.detach().to(dtype)
        self._prepacked = None
        if prepack and weight.is_cpu and has_onednn():
            self._prepacked = torch.ops.mkldnn._reorder_linear_weight(
                self.weight, TYPICAL_BATCH_SIZE
            )

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if self._prepacked is None:
            return matmul(x, self.weight.T).float()
        return _run_onednn_linear(x, self._prepacked, None).float()

    def backward(self, gradient: Tensor) -> Tensor:
        return matmul(gradient.to(self.weight.dtype), self.weight).float()


@cache
def has_onednn() -> bool:
    capability = torch.backends.cpu.get_cpu_capability()
    is_built = torch.backends.mkldnn.is_available() and capability.startswith("AVX")
    return is_built and _check_onednn_operators()


def _check_onednn_operators() -> bool:
    """Return whether torch's private oneDNN operators exist and agree with its public product."""
    # Small integers make every product exact, and leave the global random state untouched.
    values = torch.arange(35, dtype=torch.float32, device="cpu") % 11 - 5
    x, weight, addend = values[:15].view(3, 5), values[15:].view(4, 5), values[:12].view(3, 4)
    expected = x @ weight.T
    try:
        prepacked = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_BATCH_SIZE)
        return (
            torch.equal(_run_onednn_linear(x, weight, None), expected)
            and torch.equal(_run_onednn_linear(x, prepacked, None), expected)
            and torch.equal(_run_onednn_linear(x, weight, addend), expected + addend)
        )
    except AttributeError, RuntimeError, TypeError:
        return False


def _has_float_output(device: torch.device) -> bool:
    """Return whether cuBLAS multiplies bfloat16 into float32, which needs Ampere or newer."""
    return torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def has_bfloat16() -> bool:
    """Return whether this CPU has native bfloat16 instructions. Emulation is slow."""
    return has_onednn() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache
def _is_amd() -> bool:
    return has_onednn() and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _should_use_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        left.is_cpu
        and _is_amd()
        and (left.dtype == torch.float32 or (left.dtype == torch.bfloat16 and has_bfloat16()))
        and left.numel() * right.shape[1] >= MIN_ONEDNN_MULTIPLICATIONS
    )


def _run_onednn_linear(x: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    # A non-contiguous weight would select oneDNN's slow reference kernel.
    if not weight.is_mkldnn:
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
    if addend is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, addend, weight, None, "add")
