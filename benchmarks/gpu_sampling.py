"""Benchmark an audit's sampling on a GPU: Qwen2.5-7B with random weights and a LoRA.

The references are transformers' `generate` and `generate_batch`. They run the merged model, so they
have no adapter overhead, and stop after REFERENCE_TIMEOUT_SECONDS, which excludes the slow final
steps with few active rows.
"""

import gc
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from transformers.generation.continuous_batching.utils import WorkloadHints

from mapsim.lm.inference.attention import SDPA_BACKENDS
from mapsim.lm.inference.generation import generate
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.sampling_parameters import FULL_DISTRIBUTION, SamplingParameters
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora

from . import hf_reference
from .large_model import QWEN_CONFIG, build_random_model
from .rows import time_call

CONTEXT_COUNT, QUESTION_COUNT, SAMPLE_COUNT = 59, 16, 4
MAX_NEW_TOKENS, MEAN_LENGTH = 1024, 160
# Random weights sample almost uniformly, so lengths are geometric with a mean of MEAN_LENGTH.
STOP_TOKEN_IDS = list(range(1, 1 + QWEN_CONFIG.vocab_size // MEAN_LENGTH))
QWEN_SAMPLING = SamplingParameters(0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)
TARGET_TOKENS_PER_SECOND, TARGET_RATIO = 25_000, 3
GENERATE_BATCH_SIZE, REFERENCE_TIMEOUT_SECONDS = 512, 20
# In nats. The most likely token leads a random one by about 5.
MAX_GREEDY_GAP = 0.5


def make_prompts() -> list[list[int]]:
    """Return system prompts of 15 to 60 tokens, each followed by questions of 12 to 40."""
    rng = np.random.default_rng(0)
    system_prompts, questions = (
        [rng.integers(1000, 150_000, rng.integers(low, high + 1)).tolist() for _ in range(count)]
        for count, low, high in [(CONTEXT_COUNT, 15, 60), (QUESTION_COUNT, 12, 40)]
    )
    return [s + q for s in system_prompts for q in questions for _ in range(SAMPLE_COUNT)]


def measure_mapsim(
    model: LanguageModel,
    prompts: list[list[int]],
    max_new_tokens: int = MAX_NEW_TOKENS,
    sampling: SamplingParameters = FULL_DISTRIBUTION,
) -> float:
    """Return the tokens per second of one whole call, including its prefill."""
    seeds = [[index] for index in range(len(prompts))]
    completions, seconds = time_call(
        lambda: generate(model, prompts, max_new_tokens, STOP_TOKEN_IDS, seeds, sampling)
    )
    return sum(map(len, completions)) / seconds


def make_generation_config(**kwargs: Any) -> GenerationConfig:
    tokens = {"max_new_tokens": MAX_NEW_TOKENS, "eos_token_id": STOP_TOKEN_IDS, "pad_token_id": 0}
    return GenerationConfig(do_sample=True, top_k=0, **tokens, **kwargs)


def measure_generate(reference_model: Any, prompts: list[list[int]]) -> float:
    """Return the tokens per second of one batch, up to the time limit."""
    rows = [torch.tensor(ids) for ids in prompts[:GENERATE_BATCH_SIZE]]
    ids = pad_sequence(rows, batch_first=True, padding_side="left").to(reference_model.device)
    config = make_generation_config(max_time=REFERENCE_TIMEOUT_SECONDS)
    with sdpa_kernel(SDPA_BACKENDS):  # cuDNN's kernel would be planned again for every length.
        output, seconds = time_call(
            lambda: reference_model.generate(ids, config, attention_mask=ids > 0)
        )
    return int(output[:, ids.shape[1] :].count_nonzero()) / seconds


def measure_generate_batch(reference_model: Any, prompts: list[list[int]]) -> float:
    """Return the tokens per second of `generate_batch`'s engine, up to the time limit."""
    hints = WorkloadHints(max(map(len, prompts)), MAX_NEW_TOKENS, len(prompts))
    config, outputs = make_generation_config(), []
    with reference_model.continuous_batching_context_manager(
        config, workload_hints=hints
    ) as manager:
        start = time.perf_counter()
        manager.add_requests(prompts, max_new_tokens=MAX_NEW_TOKENS)
        while (
            len(outputs) < len(prompts) and time.perf_counter() - start < REFERENCE_TIMEOUT_SECONDS
        ):
            outputs += filter(None, [manager.get_result(timeout=0.1)])
        seconds = time.perf_counter() - start
        manager.stop(hard_stop=True)  # Unfinished requests are returned with their tokens so far.
        outputs += iter(lambda: manager.get_result(timeout=0.1), None)
    return sum(len(output.generated_tokens) for output in outputs) / seconds


@torch.no_grad()
def measure_greedy_gap(
    model: LanguageModel, reference_model: Any, prompts: list[list[int]]
) -> float:
    """Return the most nats by which the reference's argmax exceeds mapsim's greedy token."""
    completions, gaps = generate(model, prompts[::2], 32, STOP_TOKEN_IDS), []
    for prompt, completion in list(zip(prompts[::2], completions, strict=True))[::32]:
        ids = torch.tensor(prompt + completion, device=reference_model.device)
        logits = reference_model(ids[None, :-1]).logits[0, len(prompt) - 1 :].float()
        gaps.append((logits.amax(1) - logits.gather(1, ids[len(prompt) :, None])[:, 0]).max())
    return float(torch.stack(gaps).max())


def main() -> bool:
    prompts = make_prompts()
    model = LanguageModel(build_random_model())
    with attach_new_lora(model, TrainingConfig(rank=16, alpha=32)) as adapter:
        for weight in adapter.get_lora_b_parameters().values():
            torch.nn.init.normal_(weight, std=0.01)
        reference_model = hf_reference.wrap_with_adapter(
            build_random_model(), adapter
        ).merge_and_unload()
        gap, first_seconds = time_call(partial(measure_greedy_gap, model, reference_model, prompts))
        rate = measure_mapsim(model, prompts)
        rates = {
            "The same with `max_new_tokens=256`": measure_mapsim(model, prompts, 256),
            "The same with top-k, top-p and a repetition penalty": measure_mapsim(
                model, prompts, 256, QWEN_SAMPLING
            ),
        }
    del model, adapter
    gc.collect()
    reference_rates = {"generate": measure_generate(reference_model, prompts)}
    torch.cuda.empty_cache()
    reference_rates["generate_batch"] = measure_generate_batch(reference_model, prompts)

    print(f"\nSampling {len(prompts):,} completions with a LoRA on {torch.cuda.get_device_name()}")
    print("\n| Work | Tokens/s | mapsim's ratio |\n|---|---|---|")
    for name, reference_rate in reference_rates.items():
        print(f"| transformers' `{name}` | {reference_rate:,.0f} | {rate / reference_rate:.1f}× |")
    for name, mapsim_rate in {"mapsim": rate, **rates}.items():
        print(f"| {name} | {mapsim_rate:,.0f} | |")
    is_met = rate >= max(TARGET_TOKENS_PER_SECOND, TARGET_RATIO * max(reference_rates.values()))
    print(
        f"\nThe target of {TARGET_TOKENS_PER_SECOND:,} tokens/s and {TARGET_RATIO}× is "
        f"{'met' if is_met else 'missed'}. The untimed first call, which compiles, took "
        f"{first_seconds:.0f} s. Its greedy tokens are within {gap:.2f} nats of the peer's best.",
        flush=True,
    )
    return gap <= MAX_GREEDY_GAP


if __name__ == "__main__":
    sys.exit(not main())
