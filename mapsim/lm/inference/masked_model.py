"""Compute a masked language model's logits at one position of each sequence."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from .attention import SDPA_BACKENDS
from .lm_head import patch_forward
from .oom_retry import retry_on_oom
from .projections import optimize_projections

CPU_BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 65536


class MaskedModel:
    """A frozen transformers masked language model with float32 weights."""

    def __init__(self, hf_model: Any, batch_tokens: int | None = None) -> None:
        self.hf_model = hf_model.eval().requires_grad_(False)
        self.device: torch.device = hf_model.device
        is_cpu = self.device.type == "cpu"
        self.batch_tokens = batch_tokens or (CPU_BATCH_TOKENS if is_cpu else GPU_BATCH_TOKENS)
        optimize_projections(hf_model)

    @retry_on_oom
    @torch.inference_mode()
    def compute_logit_diffs(
        self,
        token_ids: np.ndarray,
        mask_positions: np.ndarray,
        candidate_ids: np.ndarray,
        use_float16: bool = False,
    ) -> np.ndarray:
        """Return the logit of each sequence's first candidate minus that of its second.

        Args:
            token_ids: Shape (sequence_count, max_length). -1 is padding, allowed in any column.
            mask_positions: Shape (sequence_count,), the column of the mask token.
            candidate_ids: Shape (sequence_count, 2), the token ids to compare.
            use_float16: Run the encoder, but not the head, under float16 autocast. For GPUs only.

        Returns:
            A float32 array of shape (sequence_count,).
        """
        padded_ids, mask_columns, candidates = (
            torch.tensor(array, device=self.device).long()
            for array in (token_ids, mask_positions, candidate_ids)
        )
        token_counts = (padded_ids >= 0).cumsum(1)
        positions = token_counts.gather(1, mask_columns[:, None])[:, 0] - 1
        lengths = token_counts[:, -1]
        logit_diffs = torch.empty(len(padded_ids), device=self.device)
        # Batching sequences of equal length avoids padding.
        for length in lengths.unique().tolist():
            (group_indices,) = torch.where(lengths == length)
            group_ids = padded_ids[group_indices]
            group_ids = group_ids[group_ids >= 0].view(-1, length)
            batch_size = max(1, self.batch_tokens // length)
            for indices, input_ids in zip(
                group_indices.split(batch_size), group_ids.split(batch_size), strict=True
            ):
                logits = self._compute_logits(input_ids, positions[indices], use_float16)
                candidate_logits = logits.gather(1, candidates[indices])
                logit_diffs[indices] = candidate_logits[:, 0] - candidate_logits[:, 1]
        return logit_diffs.cpu().numpy()

    def get_token_embeddings(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the input embeddings (len(ids), hidden_size) and output biases (len(ids),)."""
        weight = self.hf_model.get_input_embeddings().weight.cpu().numpy()
        bias = getattr(self.hf_model.get_output_embeddings(), "bias", None)
        return weight[ids], np.zeros(len(ids)) if bias is None else bias.cpu().numpy()[ids]

    def _compute_logits(self, input_ids: Tensor, positions: Tensor, use_float16: bool) -> Tensor:
        """Return the logits at `positions`, shape (batch_size, vocab_size).

        The head, and the last layer after its attention, run only at those positions.
        """
        batch_indices = torch.arange(len(input_ids), device=self.device)

        def select_positions(states: Tensor) -> Tensor:
            return states[batch_indices, positions][:, None] if states.shape[1] > 1 else states

        def run_encoder(original_forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with torch.autocast(self.device.type, torch.float16, enabled=use_float16):
                output = original_forward(*args, **kwargs)
            output.last_hidden_state = select_positions(output.last_hidden_state).float()
            return output

        encoder = self.hf_model.base_model
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(SDPA_BACKENDS))
            stack.enter_context(patch_forward(encoder, partial(run_encoder, encoder.forward)))
            if attention_output := _get_last_attention_output(encoder):
                hook = attention_output.register_forward_pre_hook(
                    lambda _, inputs: tuple(map(select_positions, inputs))
                )
                stack.enter_context(hook)
            return self.hf_model(input_ids=input_ids).logits[:, 0]


def _get_last_attention_output(encoder: Any) -> Any:
    """Return the module from which all computation is position-wise, or None if it is unknown."""
    if encoder.config.model_type in ("bert", "roberta", "xlm-roberta", "camembert", "electra"):
        return encoder.encoder.layer[-1].attention.output
    return None
