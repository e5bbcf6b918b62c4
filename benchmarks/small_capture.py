"""Time generation with hidden states on a CPU, against `generate` plus a second forward pass."""

import sys
import tempfile
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.settings import PanelSettings, StudySettings
from mapsim.lm.handle import ModelMetadata
from mapsim.lm.inference.generation import generate, generate_with_states
from mapsim.lm.settings import EngineSettings
from mapsim.store import Store

from . import hf_reference
from .rows import check_speedup, print_header, print_row, time_call

CONTEXT, PROMPT_COUNT, MAX_NEW_TOKENS = "standard", 64, 32
PANEL = PanelSettings([CONTEXT], bank=PROMPT_COUNT, suffix="Answer in one short sentence.")


def run_reference(
    reference_model: Any, prompts: list[list[int]], facts: ModelMetadata, batch_size: int
) -> tuple[list[list[int]], np.ndarray]:
    """Generate with transformers, then take the hidden states in a pass that skips the LM head."""
    answers = hf_reference.generate_greedy_completions(
        reference_model, prompts, MAX_NEW_TOKENS, batch_size, facts.stop_token_ids
    )
    stripped = [answer[:-1] if answer[-1] in facts.stop_token_ids else answer for answer in answers]
    rows = [
        [*prompt, *answer, *facts.turn_suffix_ids]
        for prompt, answer in zip(prompts, stripped, strict=True)
    ]
    return answers, hf_reference.compute_completion_means(
        reference_model.model, rows, list(map(len, prompts))
    )


def main() -> bool:
    settings = StudySettings(engine=EngineSettings(device="cpu"), panel=PANEL)
    with tempfile.TemporaryDirectory() as directory:
        study = Study(settings, Store(directory))
        model, facts, prompts = (
            study.lm.model,
            study.lm.metadata,
            study.prompts["bank", CONTEXT].ids,
        )
    reference_model = AutoModelForCausalLM.from_pretrained(settings.model.name, dtype=torch.float32)
    (
        generate(model, prompts[:2], 2, []),
        hf_reference.generate_greedy_completions(reference_model, prompts[:2], 2, 2),
    )

    print_header(
        f"{PROMPT_COUNT} answers with their states, on {torch.get_num_threads()} CPU cores"
    )
    run_mapsim = partial(
        generate_with_states,
        model,
        prompts,
        MAX_NEW_TOKENS,
        facts.stop_token_ids,
        facts.turn_suffix_ids,
        True,
    )
    (answers, states), seconds = time_call(run_mapsim)
    checks = []
    for batch_size in [hf_reference.BATCH_SIZE, PROMPT_COUNT]:
        (reference_answers, means), reference_seconds = time_call(
            partial(run_reference, reference_model, prompts, facts, batch_size)
        )
        # Greedy decoding can diverge after a near tie, so a few answers may differ.
        is_equal = np.array(
            [
                answer == reference
                for answer, reference in zip(answers, reference_answers, strict=True)
            ]
        )
        error = abs(states[1] - means)[is_equal].max(initial=0) / abs(means).max()
        name = (
            f"The peer generates in batches of {batch_size}; {is_equal.sum()} answers are the same"
        )
        target = (
            check_speedup(3, (seconds, reference_seconds))
            if batch_size == hf_reference.BATCH_SIZE
            else None
        )
        is_close = print_row(
            name, (seconds, reference_seconds), target, (error, 1e-4), sum(map(len, answers))
        )
        checks.append(is_close and is_equal.mean() >= 0.95)
    return all(checks)


if __name__ == "__main__":
    sys.exit(not main())
