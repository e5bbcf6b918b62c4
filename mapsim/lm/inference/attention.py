"""The attention implementation that is registered with transformers and delegates to a `Layout`."""

import sys
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from mapsim.errors import require

PACKED_ATTENTION_NAME = "mapsim"
# cuDNN's kernel is excluded: it builds a plan for each new shape, and shapes rarely repeat.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionConfig:
    layer_index: int
    scale: float
    window: int
    """The sliding window in tokens, including the query token."""
    softcap: float | None
    """Gemma 2 limits attention scores to ±softcap with tanh."""

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Attend on (rows, heads, length, head_dim) tensors; causally if `mask` is None."""
        group_size = query.shape[1] // key.shape[1]
        if self.softcap is None:
            return scaled_dot_product_attention(
                query,
                key,
                value,
                attn_mask=mask,
                is_causal=mask is None,
                scale=self.scale,
                enable_gqa=group_size > 1,
            )
        # PyTorch's fused kernels do not support softcapping, so the scores are materialized.
        key, value = (
            s.repeat_interleave(group_size, 1) if group_size > 1 else s for s in (key, value)
        )
        scores = torch.tanh((query @ key.mT).float() * (self.scale / self.softcap)) * self.softcap
        if mask is None:
            mask = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
        return scores.masked_fill_(~mask, -torch.inf).softmax(-1).to(value.dtype) @ value


class Layout(Protocol):
    """A flat list of tokens that defines which of them attend to which."""

    @property
    def tokens(self) -> Tensor: ...

    @property
    def positions(self) -> Tensor: ...

    def attend(
        self, attention_config: AttentionConfig, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor: ...


def _forward_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Pass transformers' (1, heads, tokens, head_dim) tensors to `kwargs["layout"]`."""
    require(kwargs.get("s_aux") is None, "it has attention sinks")
    # In a sharded model, attention runs on the first GPU, which holds the layout and KV cache.
    layout, original_device = kwargs["layout"], query.device
    query, key, value = (s[0].transpose(0, 1).to(layout.tokens.device) for s in (query, key, value))
    scale = kwargs.get("scaling") or query.shape[-1] ** -0.5
    window = kwargs.get("sliding_window") or sys.maxsize
    attention_config = AttentionConfig(module.layer_idx, scale, window, kwargs.get("softcap"))
    return layout.attend(attention_config, query, key, value)[None].to(original_device), None


AttentionInterface.register(PACKED_ATTENTION_NAME, _forward_attention)
