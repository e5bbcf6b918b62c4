"""Benchmark a training step and generation with an adapter on a CPU against PEFT."""

import sys
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from mapsim.lm.example import Example
from mapsim.lm.inference.generation import generate
from mapsim.lm.inference.matmul import has_bfloat16
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.settings import ModelSettings, TrainingConfig
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.lm.training.trainer import train_lora

from . import hf_reference
from .rows import check_speedup, print_header, print_row, time_call

TRAINING_CONFIG = TrainingConfig(rank=16, batch=4, epochs=1)
STEP_COUNT, PROMPT_COUNT, SYSTEM_PROMPT_LENGTH, COMPLETION_LENGTH = 5, 64, 24, 32


def make_random_rows(
    count: int, system_prompt_count: int, min_length: int, max_length: int
) -> list[list[int]]:
    """Return random rows that each start with one of `system_prompt_count` system prompts."""
    rng = np.random.default_rng(0)
    system_prompts = rng.integers(100, 40_000, (system_prompt_count, SYSTEM_PROMPT_LENGTH)).tolist()
    lengths = rng.integers(min_length, max_length + 1, count) - SYSTEM_PROMPT_LENGTH
    return [
        [
            *system_prompts[row_index % system_prompt_count],
            *rng.integers(100, 40_000, length).tolist(),
        ]
        for row_index, length in enumerate(lengths)
    ]


def main() -> bool:
    def load_model() -> torch.nn.Module:
        return AutoModelForCausalLM.from_pretrained(ModelSettings.name, dtype=torch.float32)

    examples = [
        Example.from_prompt_completion(ids[:36], ids[36:])
        for ids in make_random_rows(4 * STEP_COUNT, 1, 50, 70)
    ]
    order = (
        np.random.default_rng(TRAINING_CONFIG.seed)
        .permutation(len(examples))
        .reshape(STEP_COUNT, -1)
    )
    steps = [[examples[n] for n in step] for step in order]
    prompts = make_random_rows(PROMPT_COUNT, 4, 40, 50)

    def measure_mapsim(
        use_mixed_precision: bool,
    ) -> tuple[list[float], float, list[list[int]], float]:
        model = LanguageModel(load_model(), use_mixed_precision=use_mixed_precision)
        with attach_new_lora(model, TRAINING_CONFIG) as adapter:
            list(train_lora(model, adapter, examples, replace(TRAINING_CONFIG, max_steps=1)))
        with attach_new_lora(model, TRAINING_CONFIG) as adapter:
            training_result = time_call(
                lambda: list(train_lora(model, adapter, examples, TRAINING_CONFIG))
            )
            return *training_result, *time_call(
                lambda: generate(model, prompts, COMPLETION_LENGTH, [])
            )

    with attach_new_lora(LanguageModel(load_model()), TRAINING_CONFIG) as initial_adapter:
        reference_model = hf_reference.wrap_with_adapter(load_model(), initial_adapter)
    hf_reference.run_training_steps(reference_model, steps[:1], learning_rate=0)
    expected, reference_training_seconds = time_call(
        lambda: hf_reference.run_training_steps(
            reference_model, steps, TRAINING_CONFIG.learning_rate
        )
    )
    reference_results = {
        batch_size: time_call(
            lambda batch_size=batch_size: hf_reference.generate_greedy_completions(
                reference_model, prompts, COMPLETION_LENGTH, batch_size
            )
        )
        for batch_size in [hf_reference.BATCH_SIZE, PROMPT_COUNT]
    }

    print_header(f"{ModelSettings.name} with an adapter, on {torch.get_num_threads()} CPU cores")
    agreements = []
    for precision in ["float32", "mixed"] if has_bfloat16() else ["float32"]:
        losses, training_seconds, completions, seconds = measure_mapsim(
            use_mixed_precision := precision == "mixed"
        )
        step = (training_seconds / STEP_COUNT, reference_training_seconds / STEP_COUNT)
        loss_error = abs(np.divide(losses, expected) - 1).max()
        difference = loss_error, 0.01 if use_mixed_precision else 1e-4
        agreements.append(
            print_row(f"A training step, {precision}", step, check_speedup(3, step), difference)
        )
        for batch_size, (expected_completions, reference_seconds) in reference_results.items():
            # Greedy completions diverge after one near tie, so mixed precision is not compared.
            mismatch = (
                None
                if use_mixed_precision
                else (np.not_equal(completions, expected_completions).any(1).mean(), 0.05)
            )
            target = (
                check_speedup(3, (seconds, reference_seconds))
                if batch_size == hf_reference.BATCH_SIZE
                else None
            )
            label = f"Greedy answers, {precision}; the peer's in batches of {batch_size}"
            agreements.append(
                print_row(
                    label,
                    (seconds, reference_seconds),
                    target,
                    mismatch,
                    PROMPT_COUNT * COMPLETION_LENGTH,
                )
            )
    return all(agreements)


if __name__ == "__main__":
    sys.exit(not main())
