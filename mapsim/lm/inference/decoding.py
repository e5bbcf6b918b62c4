"""Decode prompts token by token, in batches sized for the device and the model's layout."""

import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from mapsim.lm.sampling_parameters import SamplingParameters

from .generation_state import PLANNED_TOKEN_COUNT, AppendToken, GenerationState, get_next_uniforms
from .kv_cache import NativeCache, PackedCache
from .model import LanguageModel
from .packing import group_by_token_budget
from .sampling import select_next_tokens
from .tree_cache import TreeCache

# A cached token takes far less memory than one in a forward pass, so more of them fit.
CACHED_PER_BATCH_TOKEN = 8
# CPU matrix multiplication reaches full throughput at this batch size.
CPU_MAX_ROWS = 192
# A CPU out-of-memory error kills the process, so the KV cache has a fixed limit there.
CPU_CACHE_BYTES = 3 * 2**30
# Queued prompts are admitted when the batch shrinks to this fraction of its capacity. Admitting
# many at once lets them share a prefix.
REFILL_FRACTION = 2 / 3
# A padded batch is prefilled to the length of its shortest prompt, and the remaining prompt tokens
# are fed one per step. Its prompt lengths differ by less than this many tokens.
PADDED_LENGTH_RANGE = 32

StepObserver = Callable[[list[GenerationState], list[Tensor]], None]
"""Receives a step's rows and, at the token that each has just processed, the output
(rows, hidden_size) of every block and then that of the final norm."""


def decode_rows(
    model: LanguageModel,
    rows: list[GenerationState],
    max_added_tokens: int,
    append_token: AppendToken,
    sampling: SamplingParameters,
    observe: StepObserver | None = None,
) -> None:
    """Pass each row's next token to `append` until all rows are finished.

    Args:
        max_added_tokens: The most ids that a row can gain.
        observe: Receives every token from the prompt's last on. Requires `uses_tree_cache`.
    """
    # A row that is evicted, or becomes long under LongRoPE, is prefilled again in the next pass.
    while unfinished := [row for row in rows if not row.is_finished]:
        for batch, max_rows in _plan_batches(model, unfinished, max_added_tokens):
            _decode_batch(model, batch, max_rows, max_added_tokens, append_token, sampling, observe)


def uses_tree_cache(model: LanguageModel) -> bool:
    """Return whether the model decodes with a `TreeCache`."""
    return (
        model.device.type == "cpu" and model.hf_model.dtype == torch.float32 and not model.is_padded
    )


def _group_by_rope(
    model: LanguageModel, rows: list[GenerationState]
) -> Iterator[list[GenerationState]]:
    """Yield LongRoPE's long and short rows, sorted so that shared prefixes are adjacent."""
    for indices in group_by_token_budget(
        [len(row.input_ids) for row in rows], sys.maxsize, model.uses_long_rope
    ):
        yield sorted((rows[index] for index in indices), key=lambda row: row.input_ids)


def _plan_batches(
    model: LanguageModel, rows: list[GenerationState], max_added_tokens: int
) -> Iterator[tuple[list[GenerationState], int]]:
    """Yield the rows of each cache, and how many of them it holds at a time."""
    planned_count = min(max_added_tokens, PLANNED_TOKEN_COUNT)
    lengths = [len(row.input_ids) + planned_count for row in rows]
    budget = min(model.batch_tokens * CACHED_PER_BATCH_TOKEN, _get_cache_token_limit(model))
    if model.device.type == "cpu":
        budget = min(budget, CPU_MAX_ROWS * max(lengths))
    if uses_tree_cache(model):
        for batch in _group_by_rope(model, rows):
            max_length = max(len(row.input_ids) for row in batch) + planned_count
            yield batch, min(len(batch), max(1, budget // max_length))
        return

    def get_group_key(length: int) -> tuple[bool, int]:
        prompt_length = length - planned_count
        length_bucket = prompt_length // PADDED_LENGTH_RANGE if model.is_padded else 0
        return model.uses_long_rope(prompt_length), length_bucket

    if model.is_padded:  # Its prompts are prefilled in one forward pass.
        budget = min(budget, model.batch_tokens * max(lengths) // (max(lengths) - planned_count))
    for indices in group_by_token_budget(lengths, budget, get_group_key):
        yield [rows[index] for index in indices], len(indices)


def _get_cache_token_limit(model: LanguageModel) -> int:
    """Return the number of cached tokens above which rows are evicted."""
    if model.device.type != "cpu":
        return model.batch_tokens * CACHED_PER_BATCH_TOKEN
    head_count = getattr(model.config, "num_attention_heads", 1)
    key_fraction = (getattr(model.config, "num_key_value_heads", None) or head_count) / head_count
    key_size = round(key_fraction * model.config.hidden_size)
    return CPU_CACHE_BYTES // (2 * key_size * len(model.blocks) * model.hf_model.dtype.itemsize)


def _decode_batch(
    model: LanguageModel,
    queued: list[GenerationState],
    max_rows: int,
    max_added_tokens: int,
    append_token: AppendToken,
    sampling: SamplingParameters,
    observe: StepObserver | None,
) -> None:
    """Continue up to `max_rows` rows at a time, until each is finished or evicted."""
    lengths = [len(row.input_ids) for row in queued]
    active, block_outputs = list[GenerationState](), list[Tensor]()
    uses_long_rope, max_length = model.uses_long_rope(max(lengths)), max(lengths) + max_added_tokens
    planned_length = max(lengths) + min(max_added_tokens, PLANNED_TOKEN_COUNT)
    token_limit = max(max_length, min(max_rows * max_length, _get_cache_token_limit(model)))
    cache: NativeCache | PackedCache | TreeCache
    if model.is_padded:
        cache = NativeCache(model)
    elif uses_tree_cache(model):
        cache = TreeCache(model, token_limit, max_length, block_outputs.append if observe else None)
    else:
        # This cache preallocates each row, so a row is evicted at token_limit / max_rows.
        max_length = min(max_length, token_limit // max_rows)
        cache = PackedCache(model, max_rows, max_length)
    while True:
        states = []
        if active:
            next_ids = [row.input_ids[row.cached_token_count] for row in active]
            states.append(cache.step(torch.tensor(next_ids, device=model.device)))
            for row in active:
                row.cached_token_count += 1
            if observe:
                observe(active, [*block_outputs, *states])
                block_outputs.clear()
        if queued and len(active) <= REFILL_FRACTION * max_rows:
            free_count = token_limit - sum(row.cached_token_count for row in active)
            admitted_count = min(max_rows - len(active), free_count // planned_length)
            admitted, queued = queued[:admitted_count], queued[admitted_count:]
            for row in admitted:
                if observe:  # An evicted row resumes after the last token that was observed.
                    row.cached_token_count = row.cached_token_count or len(row.input_ids) - 1
                else:
                    row.cached_token_count = min(lengths) if model.is_padded else len(row.input_ids)
            if admitted:
                states.append(
                    cache.prefill([r.input_ids[: r.cached_token_count] for r in admitted])
                )
                active += admitted
        _append_next_tokens(model, active, torch.cat(states), append_token, sampling)
        is_retained, token_count = [], 0
        for row in active:
            continues = (
                not row.is_finished and model.uses_long_rope(len(row.input_ids)) == uses_long_rope
            )
            continues = continues and row.cached_token_count < max_length
            token_count += row.cached_token_count + 1 if continues else 0
            is_retained.append(continues and token_count <= token_limit)
        if not any(is_retained) and not queued:
            return
        active = [active[index] for index in cache.retain_rows(is_retained)]


def _append_next_tokens(
    model: LanguageModel,
    active: list[GenerationState],
    states: Tensor,
    append_token: AppendToken,
    sampling: SamplingParameters,
) -> None:
    """Extend the incomplete rows whose `input_ids` are all cached."""
    indices = [
        index
        for index, row in enumerate(active)
        if row.cached_token_count == len(row.input_ids) and not row.is_complete
    ]
    if not indices:
        return
    rows, previous_ids = [active[index] for index in indices], None
    if sampling.repetition_penalty != 1:
        max_length = max(len(row.input_ids) for row in rows)
        padded = [
            row.input_ids + row.input_ids[:1] * (max_length - len(row.input_ids)) for row in rows
        ]
        previous_ids = torch.as_tensor(np.array(padded), device=model.device)
    tokens = select_next_tokens(
        model, states[indices], get_next_uniforms(rows), sampling, previous_ids
    )
    for row, token in zip(rows, tokens.tolist(), strict=True):
        append_token(row, token)
