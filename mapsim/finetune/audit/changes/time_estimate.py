"""Estimate the job's time in a dry run, from its tokens and the device's speed."""

from mapsim.lm.handle import ModelHandle
from mapsim.store.dry_store import DryRunStore

ANSWER_TOKEN_RANGE = (20, 120)
"""The mean lengths of an answer for which the time is estimated, since the real one is unknown."""
FLOPS_UTILIZATION = 0.8
"""A row's operations per second, if shared prefixes counted, as a fraction of a large product's."""


def estimate_duration(
    store: DryRunStore, model_handle: ModelHandle, max_new_tokens: int
) -> tuple[float, float]:
    """Return the seconds that the missing entries would take, for short and for long answers."""
    from mapsim.lm.inference.throughput import measure_flops

    flops = FLOPS_UTILIZATION * measure_flops(model_handle.torch_device, model_handle.precision)
    seconds_per_token = 2 * model_handle.sizes.matmul_parameter_count / flops
    entries = [entry for step in store.missing.values() for entry in step]
    max_token_count = sum(entry.token_count for entry in entries)
    # An entry with an upper bound counts `max_new_tokens` for each of its answers.
    answer_count = sum(entry.row_count for entry in entries if entry.is_upper_bound)
    shortest, longest = (
        seconds_per_token * (max_token_count - answer_count * max(0, max_new_tokens - length))
        for length in ANSWER_TOKEN_RANGE
    )
    return shortest, longest
