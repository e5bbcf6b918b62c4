"""Select each row's next token from its last hidden state."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mapsim.lm.sampling_parameters import SamplingParameters

from .model import LanguageModel

# The number of logits per chunk. On a CPU, larger chunks exceed the processor cache and cause page
# faults on each allocation.
CPU_LOGIT_COUNT, GPU_LOGIT_COUNT = 2**22, 2**28
BLOCK_SIZE = 128
# Without top_k, top_p and min_p are first tried on this many of a row's largest logits.
CANDIDATE_COUNT, CANDIDATE_GROWTH = 64, 32


def select_next_tokens(
    model: LanguageModel,
    states: Tensor,
    uniforms: np.ndarray | None,
    sampling: SamplingParameters,
    previous_ids: Tensor | None = None,
) -> Tensor:
    """Return each row's next token, as transformers' logits processors would distribute it.

    Args:
        states: The input of the model's head, of shape (rows, hidden_size).
        uniforms: One number in [0, 1) for each row, or None for greedy decoding.
        previous_ids: The ids that the repetition penalty applies to, of shape (rows, length).
            Shorter rows are padded with one of their own ids.
    """
    logit_count = CPU_LOGIT_COUNT if states.is_cpu else GPU_LOGIT_COUNT
    chunk_size, tokens = max(32, logit_count // model.config.vocab_size), []
    for start in range(0, len(states), chunk_size):
        rows = slice(start, start + chunk_size)
        logits = model.compute_logits(states[rows])
        if previous_ids is not None:
            apply_repetition_penalty(logits, previous_ids[rows], sampling.repetition_penalty)
        if uniforms is None:
            tokens.append(logits.argmax(1))
        else:
            tokens.append(
                sample_tokens(
                    logits, torch.as_tensor(uniforms[rows], device=logits.device), sampling
                )
            )
    return torch.cat(tokens)


def apply_repetition_penalty(logits: Tensor, previous_ids: Tensor, penalty: float) -> None:
    """Lower the logits of `previous_ids` in place, once for each distinct id."""
    scores = logits.gather(1, previous_ids)
    logits.scatter_(1, previous_ids, torch.where(scores < 0, scores * penalty, scores / penalty))


def sample_tokens(logits: Tensor, uniforms: Tensor, sampling: SamplingParameters) -> Tensor:
    """Apply temperature, top_k, top_p and min_p, and invert the CDF in vocabulary order."""
    if 0 < sampling.top_k < logits.shape[1]:
        # The extra candidate shows whether the k-th logit is tied, since ties are kept.
        return _sample_truncated(logits, uniforms, sampling, sampling.top_k + 1)
    if sampling.top_p < 1 or sampling.min_p > 0:
        return _sample_truncated(logits, uniforms, sampling, CANDIDATE_COUNT)
    scores = logits if sampling.temperature == 1 else logits / sampling.temperature
    return _sample_indices(scores.softmax(1), uniforms)


def _sample_truncated(
    logits: Tensor, uniforms: Tensor, sampling: SamplingParameters, candidate_count: int
) -> Tensor:
    """Sample among the largest logits, and retry with more for rows that may keep others too."""
    vocab_size = logits.shape[1]
    # Selecting most of the vocabulary would cost as much as sorting all of it.
    if 4 * candidate_count > vocab_size:
        candidate_count = vocab_size
    scores, token_ids = _find_largest(logits, candidate_count)
    scores = scores / sampling.temperature
    has_top_k = 0 < sampling.top_k < vocab_size
    if has_top_k:
        in_top_k = scores >= scores[:, sampling.top_k - 1, None]
        probabilities = scores.masked_fill(~in_top_k, -torch.inf).softmax(1)
    else:
        probabilities = (logits / sampling.temperature).softmax(1).gather(1, token_ids)
    is_retained = probabilities >= sampling.min_p * probabilities[:, :1]
    if sampling.top_p < 1:
        is_retained[:, 1:] &= probabilities.cumsum(1, dtype=torch.float64)[:, :-1] < sampling.top_p
    # In vocabulary order, a small change of the logits seldom changes the token.
    weights = probabilities * is_retained
    if candidate_count == vocab_size:
        return _sample_indices(torch.empty_like(weights).scatter_(1, token_ids, weights), uniforms)
    token_ids, order = token_ids.sort(1)
    indices = _sample_indices(weights.gather(1, order), uniforms)
    tokens = token_ids.gather(1, indices[:, None])[:, 0]
    rows = (in_top_k if has_top_k else is_retained)[:, -1].nonzero()[:, 0]
    if len(rows):
        candidate_count *= CANDIDATE_GROWTH
        tokens[rows] = _sample_truncated(logits[rows], uniforms[rows], sampling, candidate_count)
    return tokens


def _find_largest(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `logits.topk(count)`, searching only the `count` blocks with the largest maxima."""
    block_count, remainder = divmod(logits.shape[1], BLOCK_SIZE)
    if 2 * count > block_count:
        return logits.topk(count)
    blocks = logits[:, : block_count * BLOCK_SIZE].unflatten(1, (block_count, BLOCK_SIZE))
    starts = blocks.amax(2).topk(count, sorted=False).indices * BLOCK_SIZE
    offsets = torch.arange(BLOCK_SIZE, device=logits.device)
    last_block = (block_count * BLOCK_SIZE + offsets[:remainder]).expand(len(logits), -1)
    token_ids = torch.cat([(starts[..., None] + offsets).flatten(1), last_block], 1)
    values, indices = logits.gather(1, token_ids).topk(count)
    return values, token_ids.gather(1, indices)


def _sample_indices(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Invert the CDF of each row's weights: first over blocks, then within the block."""
    if padding := -weights.shape[1] % BLOCK_SIZE:
        weights = pad(weights, (0, padding))
    blocks = weights.unflatten(1, (-1, BLOCK_SIZE))
    block_indices, fractions = _invert_cdf(blocks.sum(2), uniforms)
    rows = torch.arange(len(blocks), device=blocks.device)
    return block_indices * BLOCK_SIZE + _invert_cdf(blocks[rows, block_indices], fractions)[0]


def _invert_cdf(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the column that holds each row's quantile, and the quantile within that column."""
    edges = pad(weights.cumsum(1, dtype=torch.float64), (1, 0))
    # A quantile of exactly 0 must not select a leading column of weight 0.
    points = (quantiles[:, None] * edges[:, -1:]).clamp(min=torch.finfo(torch.float64).tiny)
    columns = (torch.searchsorted(edges, points) - 1).clamp(0, weights.shape[1] - 1)
    low, high = edges.gather(1, columns), edges.gather(1, columns + 1)
    return columns[:, 0], ((points - low) / (high - low))[:, 0]
