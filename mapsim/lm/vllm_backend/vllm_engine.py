"""Generate with vLLM in a subprocess, since only process exit frees all of its GPU memory."""

import json
import logging
import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mapsim.errors import MapsimError, require
from mapsim.lm.gpus import VISIBLE_DEVICES_VARIABLE, list_visible_gpus
from mapsim.lm.loading.load_diagnostics import WEIGHT_FILE_PATTERN
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from mapsim.store import compute_digest

log = logging.getLogger(__name__)

WORKER_PATH = Path(__file__).with_name("vllm_worker.py")
EXIT_TIMEOUT_SECONDS = 30
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # Run in one process, so that batching does not depend on IPC timing.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
# Sleep mode offloads the weights to CPU memory, which is scarce in cluster jobs.
MAX_SLEEPING_BYTES = 20 * 10**9
# Keyed by a substring of vLLM's lowercased error message. The first match is used.
ADVICE_BY_ERROR = {
    "kv cache": "Raise engine.vllm_memory, or use engine=transformers.",
    "cache blocks": "Raise engine.vllm_memory, or use engine=transformers.",
    "memory": "Lower engine.vllm_memory if the GPU is shared, or use engine=transformers.",
    "compute capability": "This GPU is too old for vLLM in bfloat16. Use engine=transformers.",
    "process died": "It may have run out of the CPU's memory. Use engine=transformers.",
    "": "Use engine=transformers, which needs no vLLM.",
}


class VllmEngine:
    """A vLLM subprocess. It sleeps while transformers uses the GPU, and exits when collected."""

    def __init__(
        self,
        directory: Path,
        device: str,
        precision: str,
        memory_fraction: float,
        trust_remote_code: bool = False,
    ) -> None:
        log.info("Starting vLLM in %s on %s", precision, device)
        gpu_ids = list_visible_gpus()
        gpu_ids = gpu_ids if device == "spread" else [gpu_ids[int(device.partition(":")[2] or 0)]]
        default_environment = {"VLLM_LOGGING_LEVEL": "WARNING"}
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(WORKER_PATH)],  # -P keeps its directory off sys.path.
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=default_environment
            | dict(os.environ)
            | ENVIRONMENT
            | {VISIBLE_DEVICES_VARIABLE: ",".join(gpu_ids)},
        )
        self.close = weakref.finalize(self, _stop_process, self._process)
        weight_paths = [
            path for path in directory.iterdir() if WEIGHT_FILE_PATTERN.fullmatch(path.name)
        ]
        self.can_sleep = sum(path.stat().st_size for path in weight_paths) <= MAX_SLEEPING_BYTES
        model_arguments = {
            "directory": str(directory),
            "precision": precision,
            "trust_remote_code": trust_remote_code,
        }
        self._call_worker(
            "start", **model_arguments, memory_fraction=memory_fraction, gpu_count=len(gpu_ids)
        )
        self._is_awake = True

    def generate(
        self,
        prompts: Sequence[list[int]],
        max_new_tokens: int,
        stop_token_ids: list[int],
        seeds: Sequence[list[int]] | None = None,
        sampling: SamplingParameters = FULL_DISTRIBUTION,
    ) -> list[list[int]]:
        """Like `generation.generate`, but the same seed gives a different sample."""
        if not self._is_awake:
            self._call_worker("wake")
            self._is_awake = True
        integer_seeds = (
            None if seeds is None else [int(compute_digest(seed)[:15], 16) for seed in seeds]
        )
        parameters = asdict(replace(sampling, temperature=0.0) if seeds is None else sampling)
        completions = self._call_worker(
            "generate",
            prompts=list(prompts),
            max_new_tokens=max_new_tokens,
            stop_token_ids=stop_token_ids,
            seeds=integer_seeds,
            sampling=parameters,
        )
        require(
            all(
                len(ids) == max_new_tokens or (ids and ids[-1] in stop_token_ids)
                for ids in completions
            ),
            "vLLM truncated a completion: its KV cache cannot hold the full sequence. "
            "Raise engine.vllm_memory, or use engine=transformers.",
        )
        return completions

    def sleep(self) -> None:
        if self._is_awake:
            self._call_worker("sleep")
            self._is_awake = False

    def _call_worker(self, method: str, **arguments: object) -> Any:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        with suppress(BrokenPipeError):
            print(json.dumps([method, arguments]), file=requests, flush=True)
        reply = json.loads(replies.readline() or '{"error": "its process died"}')
        if error := reply.get("error"):
            advice = next(
                suggestion
                for substring, suggestion in ADVICE_BY_ERROR.items()
                if substring in error.lower()
            )
            raise MapsimError(f"vLLM could not {method} ({error}). {advice}")
        return reply["value"]


def _stop_process(process: subprocess.Popen[str]) -> None:
    try:
        process.communicate(timeout=EXIT_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
