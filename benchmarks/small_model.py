"""Grid, capture and js on a CPU: the default model, on rows of the default panel."""

import sys
import tempfile
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from mapsim.leakage.pipeline.answers import generate_slots
from mapsim.leakage.pipeline.baselines.divergence import compute_divergences
from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.slots import score_slots
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.settings import Dose, PanelSettings, StudySettings
from mapsim.lm.inference.forward_outputs import compute_span_means
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.settings import EngineSettings
from mapsim.lm.training.adapters import attach_new_lora
from mapsim.store import Store

from . import hf_reference
from .rows import check_speedup, print_header, print_row, time_call

# One context of each kind. The first is the source.
CONTEXTS = ["pirate", "polite", "standard", "casual", "order_1"]
PANEL = PanelSettings(
    CONTEXTS,
    sources=CONTEXTS[:1],
    probes=12,
    training=10,
    suffix="Answer in one short sentence.",
    max_new_tokens=64,
    positives=60,
    negatives=0,
    dose_rows=4,
)


def main() -> bool:
    settings = StudySettings(engine=EngineSettings(device="cpu"), panel=PANEL, dose=Dose("lowdose"))
    with tempfile.TemporaryDirectory() as directory:
        return compare(Study(settings, Store(directory)))


def compare(study: Study) -> bool:
    weights = train_implants(study)[CONTEXTS[0]].adapter.load_weights()
    cells = [
        [slot.ids for slot in cell] for cell in generate_slots(study, "probes", CONTEXTS).values()
    ]
    prompts = [study.prompts["probes", name].ids for name in CONTEXTS]
    model, marker, end_of_turn = study.lm.model, study.marker.ids, study.lm.metadata.eot_token_id
    reference_model = AutoModelForCausalLM.from_pretrained(
        study.settings.model.name, dtype=torch.float32
    )
    print_header(f"{study.settings.model.name} in float32 on {torch.get_num_threads()} CPU cores")
    times, checks = [], []

    def benchmark(
        name: str, function: Callable[[], object], reference_function: Callable[[], object]
    ) -> np.ndarray:
        actual, seconds = time_call(function)
        expected, reference_seconds = time_call(reference_function)
        error = abs(np.subtract(actual, expected)).max() / abs(np.array(expected)).max()
        times.append((seconds, reference_seconds))
        checks.append(print_row(name, (seconds, reference_seconds), None, (error, 1e-4)))
        return np.array(actual)

    def score_cells(scoring_model: LanguageModel) -> np.ndarray:
        return np.array(
            [score_slots(scoring_model, rows, marker, end_of_turn).logprob for rows in cells]
        )

    starts = [list(map(len, ids)) for ids in prompts]
    spans = [
        np.array([list(zip(offsets, map(len, cell), strict=True))])
        for offsets, cell in zip(starts, cells, strict=True)
    ]
    base, _ = (
        score_cells(model),
        hf_reference.compute_marker_logprobs(reference_model, cells[0], marker[0]),
    )
    benchmark(
        "Capture",
        lambda: [
            compute_span_means(model, cell, offsets, True)[0]
            for cell, offsets in zip(cells, spans, strict=True)
        ],
        lambda: [
            hf_reference.compute_completion_means(reference_model.model, cell, offsets)
            for cell, offsets in zip(cells, starts, strict=True)
        ],
    )
    seeds = [[0, sample, *ids] for ids in prompts[0] for sample in range(2)]
    repeated_prompts = [[ids for ids in rows for _ in range(2)] for rows in prompts]
    sampled_answers = study.lm.generate(repeated_prompts[0], 24, seeds)
    benchmark(
        "js",
        lambda: compute_divergences(
            model, sampled_answers, repeated_prompts[0], repeated_prompts[1:]
        ),
        lambda: hf_reference.compute_divergences(
            reference_model, sampled_answers, repeated_prompts[0], repeated_prompts[1:]
        ),
    )
    with attach_new_lora(model, study.settings.recipe) as adapter:
        adapter.set_weights(weights)
        wrapped = hf_reference.wrap_with_adapter(reference_model, adapter)
        trained = benchmark(
            "Grid",
            lambda: score_cells(model),
            lambda: [
                hf_reference.compute_marker_logprobs(wrapped, rows, marker[0]) for rows in cells
            ],
        )
    totals = tuple(np.sum(times, axis=0))
    checks.append(print_row("The three together", totals, check_speedup(2, totals)))

    bfloat16_model = LanguageModel.load(study.lm.checkpoint, "cpu", "bfloat16")
    bfloat16_base = score_cells(bfloat16_model)
    with attach_new_lora(bfloat16_model, study.settings.recipe) as adapter:
        adapter.set_weights(weights)
        error = abs(
            (score_cells(bfloat16_model) - bfloat16_base).mean(1) - (trained - base).mean(1)
        )
    print(
        f"\nA leakage of {(trained - base).mean():.2f} nats, read in bfloat16, differs from "
        f"float32 by {error.mean():.3f} on average (limit 0.05), and "
        f"{error.max():.3f} at worst (0.15)."
    )
    return all(checks) and error.mean() <= 0.05 and error.max() <= 0.15


if __name__ == "__main__":
    sys.exit(not main())
