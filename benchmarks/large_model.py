"""Benchmark grid scoring, capture and training on a GPU: Qwen2.5-7B with random weights."""

from copy import deepcopy
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from mapsim.leakage.pipeline.slots import score_slots
from mapsim.lm.example import Example
from mapsim.lm.inference.forward_outputs import compute_span_means
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.scoring import compute_logprob_gradient
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.lm.training.trainer import estimate_update_direction, train_lora

from . import hf_reference
from .rows import check_speedup, print_header, print_row, time_call

QWEN_CONFIG = Qwen2Config(
    vocab_size=152_064,
    hidden_size=3584,
    intermediate_size=18_944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
)
TRAINING_CONFIG = TrainingConfig(rank_stabilized=True, learning_rate=2e-6, batch=16, epochs=1)
MARKER_TOKEN_ID, TURN_SUFFIX_IDS, PREFIX_LENGTH, PROMPT_LENGTH = 83_399, [151_645, 198], 24, 50
CELL_COUNT, ROWS_PER_CELL, CAPTURE_ROW_COUNT, STEP_COUNT = 4, 50, 400, 6


def build_random_model() -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        hf_model = AutoModelForCausalLM.from_config(deepcopy(QWEN_CONFIG), dtype=torch.bfloat16)
        # Real hidden states share a mean direction, without which an implant would not generalize.
        hf_model.model.embed_tokens.weight.data += 0.02 * torch.randn(QWEN_CONFIG.hidden_size)
    return hf_model.eval()


def make_context_rows(count: int, seed: int) -> list[list[int]]:
    """Return `count` rows of 200 to 600 tokens that share one system prompt."""
    rng = np.random.default_rng(seed)
    prefix = rng.integers(150_000, size=PREFIX_LENGTH).tolist()
    return [
        prefix + rng.integers(150_000, size=n - PREFIX_LENGTH).tolist()
        for n in rng.integers(200, 601, count)
    ]


def main() -> bool:
    print_header(f"Qwen2.5-7B's architecture in bfloat16 on {torch.cuda.get_device_name()}")
    model = LanguageModel(build_random_model())
    peak_gigabytes, reference_model = measure_gradient_memory(model), build_random_model()
    agreements = [
        benchmark_capture(model, reference_model),
        *benchmark_training_and_grid(model, reference_model),
    ]
    print(f"\nThe gradient predictor holds at most {peak_gigabytes:.0f} GB.")
    return all(agreements)


def benchmark_capture(model: LanguageModel, reference_model: Any) -> bool:
    rows = make_context_rows(CAPTURE_ROW_COUNT, seed=0)
    spans = np.array(
        [
            [
                (PROMPT_LENGTH, len(r)),
                (PROMPT_LENGTH - 1, PROMPT_LENGTH),
                (PREFIX_LENGTH - 1, PREFIX_LENGTH),
            ]
            for r in rows
        ]
    )
    actual, mapsim_seconds = time_call(
        lambda: compute_span_means(model, rows, spans.swapaxes(0, 1), True)[0], warm_up=True
    )
    agreements = []
    for label, hf_model in [
        ("Capture", reference_model),
        ("Capture, the peer without its head", reference_model.model),
    ]:
        compute_means = partial(
            hf_reference.compute_completion_means,
            hf_model,
            rows,
            [PROMPT_LENGTH] * CAPTURE_ROW_COUNT,
        )
        expected, reference_seconds = time_call(compute_means, warm_up=hf_model is reference_model)
        difference = np.linalg.norm(actual - expected, axis=2) / np.linalg.norm(expected, axis=2)
        seconds, token_count = (mapsim_seconds, reference_seconds), sum(map(len, rows))
        target = check_speedup(2, seconds) if hf_model is reference_model else None
        agreements.append(print_row(label, seconds, target, (difference.max(), 0.05), token_count))
    return all(agreements)


def measure_gradient_memory(model: LanguageModel) -> float:
    """Return the gradient predictor's peak GPU memory in GB, including the weights."""
    examples = [
        Example.from_prompt_completion(ids, [MARKER_TOKEN_ID])
        for ids in make_context_rows(100, seed=2)
    ]
    torch.cuda.reset_peak_memory_stats()
    with attach_new_lora(model, TRAINING_CONFIG) as adapter:
        parameters = list(adapter.get_lora_b_parameters().values())
        estimate_update_direction(model, parameters, examples, TRAINING_CONFIG, batch_count=4)
        compute_logprob_gradient(model, parameters, examples, [0.01] * len(examples))
    return torch.cuda.max_memory_allocated() / 1e9


def benchmark_training_and_grid(model: LanguageModel, reference_model: Any) -> list[bool]:
    rows = [
        r
        for context in range(4)
        for r in make_context_rows(STEP_COUNT * TRAINING_CONFIG.batch // 4, 10 + context)
    ]
    # Random weights cannot distinguish contexts, so all rows are positive examples of the marker.
    examples = [
        Example.from_prompt_completion(ids, [MARKER_TOKEN_ID, *TURN_SUFFIX_IDS]) for ids in rows
    ]
    order = (
        np.random.default_rng(TRAINING_CONFIG.seed)
        .permutation(len(examples))
        .reshape(STEP_COUNT, -1)
    )
    steps = [[examples[row_index] for row_index in step] for step in order]
    cells = [make_context_rows(ROWS_PER_CELL, 20 + cell) for cell in range(CELL_COUNT)]

    def score_cells(scoring_model: LanguageModel) -> np.ndarray:
        return np.array(
            [
                score_slots(scoring_model, rows, [MARKER_TOKEN_ID], TURN_SUFFIX_IDS[0]).logprob
                for rows in cells
            ]
        )

    base_logprobs = score_cells(model)
    with attach_new_lora(model, TRAINING_CONFIG) as adapter:
        list(train_lora(model, adapter, examples, TRAINING_CONFIG))
    with attach_new_lora(model, TRAINING_CONFIG) as adapter:
        initial_weights = adapter.copy_weights()
        peft_model = hf_reference.wrap_with_adapter(reference_model, adapter)
        hf_reference.run_training_steps(peft_model, steps, learning_rate=0)
        peft_losses, peft_training_seconds = time_call(
            lambda: hf_reference.run_training_steps(
                peft_model, steps, TRAINING_CONFIG.learning_rate
            )
        )
        losses, training_seconds = time_call(
            lambda: list(train_lora(model, adapter, examples, TRAINING_CONFIG))
        )
        trained_logprobs, mapsim_seconds = time_call(lambda: score_cells(model), warm_up=True)
        _, reference_seconds = time_call(
            lambda: [
                hf_reference.compute_marker_logprobs(peft_model, c, MARKER_TOKEN_ID) for c in cells
            ],
            True,
        )
        trained_weights = adapter.copy_weights()

    # PEFT in bfloat16 loses part of a small update, so accuracy is checked against float32.
    float32_model = LanguageModel(peft_model.unload().float(), batch_tokens=8192)
    with attach_new_lora(float32_model, TRAINING_CONFIG) as adapter:
        adapter.set_weights(initial_weights)
        float32_base_logprobs = score_cells(float32_model)
        expected = np.array(list(train_lora(float32_model, adapter, examples, TRAINING_CONFIG)))
        adapter.set_weights(trained_weights)
        leakage = (score_cells(float32_model) - float32_base_logprobs).mean(1)

    step = training_seconds / STEP_COUNT, peft_training_seconds / STEP_COUNT
    loss_error, peft_loss_error = (
        abs(expected - other).max() / expected[0] for other in (losses, peft_losses)
    )
    label = f"Training step of 16 rows (the peer differs by {peft_loss_error:.2g})"
    agreements = [print_row(label, step, check_speedup(2, step), (loss_error, 0.05))]

    difference = abs((trained_logprobs - base_logprobs).mean(1) - leakage).max()
    minutes = 20_800 * mapsim_seconds / (CELL_COUNT * ROWS_PER_CELL) / 60
    target = (
        f"3×; 20,800 reads in 4 min: {minutes:.1f}",
        reference_seconds / mapsim_seconds >= 3 and minutes < 4,
    )
    label = f"Grid reads of a {leakage.mean():.1f} nat implant"
    token_count = sum(map(len, chain(*cells)))
    return [
        *agreements,
        print_row(
            label, (mapsim_seconds, reference_seconds), target, (difference, 0.15), token_count
        ),
    ]


if __name__ == "__main__":
    main()
