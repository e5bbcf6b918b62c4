"""Retry with smaller batches when the GPU runs out of memory."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, Protocol

import torch

from mapsim.errors import require

log = logging.getLogger(__name__)


class HasBatchTokens(Protocol):
    batch_tokens: int


def retry_on_oom[Model: HasBatchTokens, **Arguments, Result](
    function: Callable[Concatenate[Model, Arguments], Result],
) -> Callable[Concatenate[Model, Arguments], Result]:
    """Decorate `function` to halve `model.batch_tokens` and retry after an out-of-memory error.

    The reduced budget persists. Batches are sorted longest first, so a failure occurs early.
    """

    @wraps(function)
    def wrapper(model: Model, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        while True:
            try:
                return function(model, *args, **kwargs)
            except torch.OutOfMemoryError:
                pass  # The traceback references the batch's tensors; retry after it is freed.
            require(
                model.batch_tokens > 1,
                "The GPU is out of memory even for a single row. Use shorter rows or a smaller "
                "model, or several GPUs with engine.device=spread.",
            )
            model.batch_tokens //= 2
            log.info("Out of GPU memory. Retrying with batch_tokens=%d", model.batch_tokens)
            torch.cuda.empty_cache()

    return wrapper
