"""Compute logits from hidden states with a model's LM head and its logit post-processing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class LMHead:
    """Runs a model with its decoder bypassed, so that its logit scaling and softcapping apply."""

    def __init__(self, hf_model: Any, decoder: nn.Module) -> None:
        self._hf_model, self._decoder = hf_model, decoder
        self._dummy_input_ids = torch.zeros(1, 1, dtype=torch.long, device=hf_model.device)
        self._output_type = type(decoder(input_ids=self._dummy_input_ids, use_cache=False))

    def __call__(self, states: Tensor) -> Tensor:
        """Return float32 logits (positions, vocab_size). Near 20, bfloat16's step is 0.125."""
        head_device = self._hf_model.get_output_embeddings().weight.device
        output = self._output_type(last_hidden_state=states.to(head_device, torch.float32)[None])
        with patch_forward(self._decoder, lambda *_, **__: output):
            logits = self._hf_model(input_ids=self._dummy_input_ids, use_cache=False).logits
        return logits.squeeze(0).to(states.device)


@contextmanager
def patch_forward(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    instance_forward = vars(module).get("forward")  # accelerate sets one on a sharded model.
    module.forward = forward
    try:
        yield
    finally:
        if instance_forward is None:
            del module.forward
        else:
            module.forward = instance_forward
