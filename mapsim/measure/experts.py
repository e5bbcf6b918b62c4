"""Add to the cache key of a mixture-of-experts training run that its experts are frozen."""

import re

from mapsim.lm.handle import ModelHandle
from mapsim.lm.loading.checkpoint import Checkpoint, find_local_files

EXPERT_COUNT_PATTERN = re.compile(rb'"\w*experts\w*"\s*:\s*\[?\s*[1-9]')
"""Matches a config entry such as `"num_local_experts": 8` or `"n_routed_experts": 64`."""


def get_expert_key_inputs(model_handle: ModelHandle) -> dict[str, str]:
    """Return the extra cache key inputs of a computation that attaches a new LoRA adapter.

    Version 0.2.0 let PEFT decide whether experts and routers were adapted, so its entries for such
    models must not be reused. Dense models get no extra input, and keep their keys.
    """
    return {"experts": "frozen"} if has_experts(model_handle.checkpoint) else {}


def has_experts(checkpoint: Checkpoint) -> bool:
    """Search config.json as text, so that a fully cached job does not import transformers."""
    (config_path,) = find_local_files(checkpoint, ["config.json"])
    return bool(EXPERT_COUNT_PATTERN.search(config_path.read_bytes()))
