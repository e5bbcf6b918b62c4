"""Greedy and sampled generation. The model's `GenerationConfig` is ignored."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from mapsim.errors import require
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from mapsim.progress import create_progress_bar

from .decoding import StepObserver, decode_rows, uses_tree_cache
from .forward_outputs import OVERFLOW_MESSAGE
from .generation_state import PLANNED_TOKEN_COUNT, GenerationState
from .model import LanguageModel
from .oom_retry import retry_on_oom
from .packing import TokenIds


@retry_on_oom
@torch.no_grad()
def generate(
    model: LanguageModel,
    prompts: Sequence[TokenIds],
    max_new_tokens: int,
    stop_token_ids: Collection[int],
    seeds: Sequence[Sequence[int]] | None = None,
    sampling: SamplingParameters = FULL_DISTRIBUTION,
) -> list[list[int]]:
    """Continue each prompt up to and including a stop token, or up to `max_new_tokens`.

    Args:
        seeds: One for each prompt. A row's sample does not depend on the rest of its batch.
            None selects greedy decoding, as does a temperature of 0.
        sampling: Greedy decoding uses only its repetition penalty.
    """
    rows = [GenerationState(index, list(prompt)) for index, prompt in enumerate(prompts)]
    if seeds is not None and not sampling.is_greedy:
        for row, seed in zip(rows, seeds, strict=True):
            row.uniforms = np.random.default_rng(seed).random(max_new_tokens)
    return _complete_rows(model, rows, max_new_tokens, stop_token_ids, sampling)


def can_capture_states(
    model: LanguageModel, prompts: Sequence[TokenIds], max_added_tokens: int
) -> bool:
    """Return whether `generate_with_states` supports these prompts and completion lengths."""
    lengths = list(map(len, prompts))
    # With LongRoPE, crossing the length threshold changes all of a row's hidden states.
    return (
        uses_tree_cache(model)
        and min(lengths) > 1
        and not model.uses_long_rope(max(lengths) + max_added_tokens)
    )


@torch.no_grad()
def generate_with_states(
    model: LanguageModel,
    prompts: Sequence[TokenIds],
    max_new_tokens: int,
    stop_token_ids: Collection[int],
    turn_suffix_ids: TokenIds,
    final_norm: bool = False,
) -> tuple[list[list[int]], np.ndarray]:
    """Generate greedily, and capture what `compute_span_means` would give in a second pass.

    Args:
        turn_suffix_ids: Fed to the model after each completion, instead of its stop token.
        final_norm: Take the last layer's hidden states after the final norm.

    Returns:
        The completions, and an array (2, prompts, layers, hidden_size) with each block's output
        at the last prompt token, and its mean over the completion and the suffix.
    """
    sums = torch.zeros(2, len(prompts), len(model.blocks), model.config.hidden_size)

    def accumulate_states(active: list[GenerationState], outputs: list[Tensor]) -> None:
        layers = [*outputs[:-2], outputs[-1 if final_norm else -2]]
        # The first observed token of a row is its prompt's last.
        indices = [row.index + (len(prompts) if row.completion else 0) for row in active]
        sums.flatten(0, 1).index_add_(0, torch.tensor(indices), torch.stack(layers, 1))

    rows = [GenerationState(index, list(prompt)) for index, prompt in enumerate(prompts)]
    completions = _complete_rows(
        model,
        rows,
        max_new_tokens,
        stop_token_ids,
        FULL_DISTRIBUTION,
        turn_suffix_ids,
        accumulate_states,
    )
    added_token_counts = [
        len(row.input_ids) - len(prompt) for row, prompt in zip(rows, prompts, strict=True)
    ]
    sums[1] /= torch.tensor(added_token_counts)[:, None, None]
    require(sums.isfinite().all(), OVERFLOW_MESSAGE)
    return completions, sums.numpy()


def _complete_rows(
    model: LanguageModel,
    rows: list[GenerationState],
    max_new_tokens: int,
    stop_token_ids: Collection[int],
    sampling: SamplingParameters,
    turn_suffix_ids: TokenIds = (),
    observe: StepObserver | None = None,
) -> list[list[int]]:
    # The bar's total assumes that a row ends at the next multiple of `planned_count` tokens, and
    # is corrected when the row ends earlier or later.
    planned_count, stop_token_ids = min(max_new_tokens, PLANNED_TOKEN_COUNT), set(stop_token_ids)
    with create_progress_bar("Generating tokens", len(rows) * planned_count, "token") as bar:

        def append_token(row: GenerationState, token: int) -> None:
            row.completion.append(token)
            length = len(row.completion)
            assert bar.total is not None
            row.is_complete = token in stop_token_ids or length >= max_new_tokens
            if row.is_complete:
                bar.total -= min(-length % planned_count, max_new_tokens - length)
                if observe:
                    row.input_ids += (
                        turn_suffix_ids if token in stop_token_ids else [token, *turn_suffix_ids]
                    )
            else:
                row.input_ids.append(token)
                if length % planned_count == 0:
                    bar.total += min(planned_count, max_new_tokens - length)
            bar.update()

        decode_rows(
            model, rows, max_new_tokens + len(turn_suffix_ids), append_token, sampling, observe
        )
    return [row.completion for row in rows]
