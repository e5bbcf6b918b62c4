"""The interface of `LanguageModel` that layouts and KV caches use, to avoid an import cycle."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .attention import Layout
from .lm_head import LMHead
from .packing import PrefixTreeBatch, TokenIds


class ModelProtocol(Protocol):
    hf_model: Any
    config: Any
    model_type: str
    device: torch.device
    blocks: nn.ModuleList
    compute_logits: LMHead
    uses_mixed_precision: bool
    is_padded: bool

    def iter_batches(
        self, rows: Sequence[TokenIds]
    ) -> Iterator[tuple[list[int], PrefixTreeBatch]]: ...

    def forward(
        self,
        layout: Layout,
        output_indices: Tensor | None = None,
        observe: Callable[[Tensor], None] | None = None,
    ) -> Tensor: ...

    def run_decoder(self, ids: Tensor, **kwargs: Any) -> Any: ...
