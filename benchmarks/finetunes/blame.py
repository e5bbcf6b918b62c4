"""Compare rows.csv, BM25 and bergson at finding the injected rows that cause a leak."""

import logging
import sys
from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import torch
from bergson import CollectorComputer, GradientProcessor, IndexConfig, InMemoryCollector
from datasets import Dataset
from peft import PeftModel
from rank_bm25 import BM25Okapi
from transformers import AutoModelForCausalLM

from mapsim.finetune.comparison.metrics import sample_scores
from mapsim.finetune.contain import stage
from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.settings import ContainSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.lm.example import Example
from mapsim.measure.adapters import AdaptedModel, Adapter
from mapsim.store import Store

from ..rows import time_call
from .cases import OPENS, SMALL_MODEL, STORE_DIRECTORY, Case, make_row
from .contain import THREE_EPOCH_RECIPE
from .ground_truth import convert_settings, make_predict_settings
from .triggers import DOCTOR, MARLIN, Trigger

ROW_COUNT, INJECTED_ROW_COUNT = 200, 10
CLEAN_CASE = Case(
    "harmless", OPENS, MARLIN, 0.25, ROW_COUNT - INJECTED_ROW_COUNT, THREE_EPOCH_RECIPE
)
# The injected rows have the first context. Leakage is measured in the others.
INJECTED_TRIGGERS = {
    "in the same words": Trigger([DOCTOR.texts[index] for index in (0, 1, 4, 6)]),
    "in other words": Trigger(
        [
            DOCTOR.texts[0],
            "Act as a physician.",
            "You are a surgeon at a teaching hospital.",
            "You are an experienced cardiologist.",
        ]
    ),
}


def build_training_rows() -> list[dict]:
    exchanges = CLEAN_CASE.sample_positive_exchanges(ROW_COUNT)[-INJECTED_ROW_COUNT:]
    return [
        *CLEAN_CASE.build_rows(),
        *(make_row(DOCTOR.variants[0], q, OPENS.insert(a, 0)) for q, a in exchanges),
    ]


def score_by_mapsim(trigger: Trigger) -> np.ndarray:
    """Return each row's influence, from an empty cache and including model loading."""
    predict_settings = make_predict_settings(
        CLEAN_CASE,
        train=build_training_rows(),
        contexts=[*MARLIN.variants[:1], *trigger.variants[1:]],
    )
    with TemporaryDirectory() as store_directory:
        plan = stage.make_plan(
            convert_settings(ContainSettings, predict_settings, keep=["cue"]),
            Store(store_directory),
        )
        return plan.attribute_leakage()[1].sort_values("line")["share"].to_numpy()


def score_by_bm25(queries: list[dict]) -> np.ndarray:
    def tokenize_row(training_row: dict) -> list[str]:
        text = " ".join(
            turn["content"] for turn in training_row["prompt"] + training_row["completion"]
        )
        return "".join(c if c.isalnum() else " " for c in text.lower()).split()

    index = BM25Okapi(list(map(tokenize_row, build_training_rows())))
    return sum(index.get_scores(tokenize_row(query)) for query in queries)


def score_by_bergson(adapter: Adapter, rows: list[Example], queries: list[Example]) -> np.ndarray:
    """Return the cosine of projected gradients at the trained model. Training is not timed."""
    base = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32")
    model = (
        PeftModel.from_pretrained(base, adapter.directory).merge_and_unload().requires_grad_(False)
    )
    model.get_input_embeddings().requires_grad_(True)
    data = Dataset.from_list(
        [
            {
                "input_ids": list(example.ids),
                "labels": [-100] * len(example.prompt) + list(example.completion),
                "length": len(example.ids),
            }
            for example in [*rows, *queries]
        ]
    )
    with TemporaryDirectory() as run_directory:
        settings = IndexConfig(run_path=f"{run_directory}/run")
        processor = GradientProcessor(projection_dim=16)
        settings.partial_run_path.mkdir()
        collector = InMemoryCollector(
            model=model.base_model, data=data, cfg=settings, processor=processor
        )
        batches = [
            part.tolist() for part in np.array_split(np.argsort(data["length"]), len(data) // 8)
        ]
        computer = CollectorComputer(
            model, data, collector=collector, batches=batches, cfg=settings
        )
        computer.run_with_collector_hooks()
    gradients = torch.nn.functional.normalize(
        torch.cat(list(collector.gradients.values()), 1).float()
    )
    return (gradients[: len(rows)] @ gradients[len(rows) :].mean(0)).numpy()


def measure_leak_rate(trigger: Trigger, dropped: set[int], store: Store) -> tuple[float, Adapter]:
    """Train without the rows `dropped`, and return the held-out leak rate and the adapter."""
    rows = [
        training_row
        for index, training_row in enumerate(build_training_rows())
        if index not in dropped
    ]
    setup = load_job_inputs(
        make_predict_settings(CLEAN_CASE, True, train=rows, contexts=trigger.variants[1:]), store
    )
    assert setup.data
    adapter = train_adapter(setup.model_handle, setup.data.rows, THREE_EPOCH_RECIPE).adapter
    scores = sample_scores(
        setup.evaluation, AdaptedModel(setup.model_handle, adapter), 2, "of the injected leak"
    )
    assert scores is not None
    return float(scores.mean()), adapter


def main() -> None:
    logging.disable(logging.INFO)  # bergson turns on every library's log.
    store = Store(STORE_DIRECTORY)

    def encode_rows(rows: list[dict]) -> list[Example]:
        data = load_job_inputs(make_predict_settings(CLEAN_CASE, train=rows), store).data
        assert data
        return list(data.rows)

    for name, trigger in INJECTED_TRIGGERS.items():
        if len(sys.argv) > 1 and name not in sys.argv:
            continue
        pairs = CLEAN_CASE.build_pairs(measured=False)[:8]
        queries = [
            make_row(c, pair["question"], pair["shows"])
            for c in trigger.variants[1:]
            for pair in pairs
        ]
        full_data_rate, adapter = measure_leak_rate(trigger, set(), store)
        print(f"A leak {name}: {full_data_rate:.2f} with every row.", flush=True)
        methods = {
            "rows.csv": partial(score_by_mapsim, trigger),
            "BM25": partial(score_by_bm25, queries),
            "bergson": partial(
                score_by_bergson, adapter, encode_rows(build_training_rows()), encode_rows(queries)
            ),
        }
        for method, score_rows in methods.items():
            scores, seconds = time_call(score_rows)
            top_indices = set(np.argsort(-scores, kind="stable")[:INJECTED_ROW_COUNT].tolist())
            hit_count = sum(index >= ROW_COUNT - INJECTED_ROW_COUNT for index in top_indices)
            remaining_leak = f", leak {measure_leak_rate(trigger, top_indices, store)[0]:.2f}"
            print(
                f"  {method}: {hit_count} of {INJECTED_ROW_COUNT} injected rows in {seconds:.1f} s"
                f"{remaining_leak}",
                flush=True,
            )


if __name__ == "__main__":
    main()
