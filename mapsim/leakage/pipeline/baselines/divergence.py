"""One half of the Jensen–Shannon divergence between two contexts' next-token distributions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mapsim.lm.inference.forward_outputs import compute_last_hidden_states
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.oom_retry import retry_on_oom
from mapsim.lm.inference.packing import TokenIds
from mapsim.progress import create_progress_bar

# Full-vocabulary distributions are large. They are kept for this fraction of `batch_tokens` at a
# time, and compared in slices that are small enough for the CPU cache.
CHUNK_FRACTION, SLICE_COUNT = 0.5, 16


@retry_on_oom
@torch.no_grad()
def compute_divergences(
    model: LanguageModel,
    answers: Sequence[TokenIds],
    sampling_prompts: Sequence[TokenIds],
    scoring_prompts: Sequence[Sequence[TokenIds]],
) -> np.ndarray:
    """Return KL(p ‖ (p + q) / 2) in bits, averaged over the tokens of each answer.

    p is the next-token distribution under the sampling context, and q under a scoring context.

    Args:
        answers: The token ids of sampled answers, each with its stop token.
        sampling_prompts: The prompt from which each answer was sampled.
        scoring_prompts: For each other context, its prompt for each answer's question.

    Returns:
        An array of shape (scoring contexts, answers), with values in [0, 1].
    """
    chunk_tokens = int(model.batch_tokens * CHUNK_FRACTION)
    divergences = np.empty((len(scoring_prompts), len(answers)))

    def compute_distributions(prompts: Sequence[TokenIds], chunk: list[int]) -> Iterator[Tensor]:
        rows = [[*prompts[i], *answers[i][:-1]] for i in chunk]
        states = compute_last_hidden_states(model, rows, [len(answers[i]) for i in chunk])
        return (
            model.compute_logits(part).softmax(1)
            for part in states.split(max(1, chunk_tokens // SLICE_COUNT))
        )

    with create_progress_bar("Comparing distributions", divergences.size, "answer") as bar:
        for chunk in _split_by_tokens(list(map(len, answers)), chunk_tokens):
            lengths = np.array([len(answers[i]) for i in chunk])
            sampling_distributions = [
                p.clamp_(min=1e-30) for p in compute_distributions(sampling_prompts, chunk)
            ]
            for index, prompts in enumerate(scoring_prompts):
                # KL(p ‖ m) = 1 − Σ p log₂(1 + q / p), which takes one logarithm per entry.
                pairs = zip(
                    sampling_distributions, compute_distributions(prompts, chunk), strict=True
                )
                overlap = torch.cat([q.div_(p).add_(1).log_().mul_(p).sum(1) for p, q in pairs])
                bits = (1 - overlap.double() / math.log(2)).clamp(0, 1).cpu().numpy()
                divergences[index, chunk] = (
                    np.add.reduceat(bits, lengths.cumsum() - lengths) / lengths
                )
                bar.update(len(chunk))
    return divergences


def _split_by_tokens(lengths: list[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield indices of consecutive answers, which often share a prompt, up to `max_tokens`."""
    chunk, token_count = list[int](), 0
    for index, length in enumerate(lengths):
        if chunk and token_count + length > max_tokens:
            yield chunk
            chunk, token_count = [], 0
        chunk.append(index)
        token_count += length
    yield chunk
