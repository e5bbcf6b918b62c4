"""The vLLM subprocess. It runs as a script and does not import mapsim.

Each stdin line is a JSON call of a `Worker` method, and gets one JSON line in reply. At the end of
stdin, which also occurs if the parent is killed, the process exits and frees the GPU.
"""

import json
import os
import signal
import sys
import traceback
from typing import Any


class Worker:
    def start(
        self,
        directory: str,
        precision: str,
        memory_fraction: float,
        gpu_count: int,
        trust_remote_code: bool = False,
    ) -> None:
        from vllm import LLM

        self.llm = LLM(
            model=directory,
            dtype=precision,
            gpu_memory_utilization=memory_fraction,
            tensor_parallel_size=gpu_count,
            max_model_len=-1,  # The model's limit, or the longest that fits in memory.
            language_model_only=True,  # A vision tower would only take memory.
            trust_remote_code=trust_remote_code,
            generation_config="vllm",  # Ignore the model's generation_config.json.
            enable_lora=False,  # vLLM loses small LoRA updates to rounding.
            enable_sleep_mode=True,
        )

    def generate(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        stop_token_ids: list[int],
        seeds: list[int] | None,
        sampling: dict[str, Any],
    ) -> list[list[int]]:
        from vllm import SamplingParams

        parameters = [
            SamplingParams(
                **sampling,
                seed=None if seeds is None else seeds[row],
                max_tokens=max_new_tokens,
                stop_token_ids=stop_token_ids,
                ignore_eos=True,  # Stop only at stop_token_ids, like the transformers engine.
                detokenize=False,
            )
            for row in range(len(prompts))
        ]
        inputs = [{"prompt_token_ids": ids} for ids in prompts]
        outputs = self.llm.generate(inputs, parameters, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def sleep(self) -> None:
        self.llm.sleep(level=1)  # Offload the weights to the CPU and discard the KV cache.

    def wake(self) -> None:
        self.llm.wake_up()


def main() -> None:
    # Slurm signals all of a job's processes. Exiting here would fail a job that is to be requeued.
    for signal_name in {"SIGTERM", "SIGUSR2"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[signal_name], signal.SIG_IGN)
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout.
    worker = Worker()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        reply: dict[str, Any]
        try:
            reply = {"value": getattr(worker, method)(**arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
