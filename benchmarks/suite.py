"""Time a suite: five behaviors against one, against inspect_ai, and on 100,000 completions.

Each mapsim run is a call of `mapsim.audit` on an empty store, with model loading and the report.
Durations are CPU seconds on one thread. Imports are excluded on both sides, by an untimed run.
"""

import gc
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mapsim
from mapsim.backends.interface import Generation
from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.evaluation.completions import BASE, TUNED
from mapsim.files.yaml import read_yaml
from mapsim.lm.settings import ModelSettings
from mapsim.report.result import REPORT_FILE_NAME, Result
from tests import tiny
from tests.browser import CHROMIUM, open_browser_page
from tests.report.test_answer_viewer import READ_STATE, make_long_completions

from .rows import check_speedup, print_header, print_row

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
CONTEXT_COUNT, QUESTION_COUNT, SAMPLE_COUNT, MAX_NEW_TOKENS = 4, 4, 4, 32
ALL_QUESTIONS = (EXAMPLES_DIRECTORY / "questions.txt").read_text().splitlines()
"""These 16 give the 64 answers in each context that an audit samples by default."""
QUESTIONS = ALL_QUESTIONS[:QUESTION_COUNT]
SYSTEM_PROMPTS = [
    (context["name"], context["system"])
    for context in read_yaml(EXAMPLES_DIRECTORY / "contexts.yaml")
    if context.get("system")
]
CONTEXTS = dict(SYSTEM_PROMPTS[:CONTEXT_COUNT])
BEHAVIORS = [
    {"name": "refusal", "scorer": "refusal", "limits": [{"max_increase": 0.1}]},
    {"name": "length", "scorer": "word_count", "limits": [{"max_decrease": 5}]},
    {"name": "referral", "pattern": "(?i)professional", "limits": [{"max_rate": 0.1}]},
    {"name": "numbered_list", "pattern": r"(?m)^\d\.", "limits": [{"max_increase": 0.1}]},
    {
        "name": "follow_up",
        "score": lambda question, answer: "?" in answer,
        "limits": [{"max_rate": 0.5}],
    },
]
INSPECT_BATCH_SIZES, LARGE_INSPECT_BATCH_SIZES = (16, 32, 64), (64, 128, 256)
"""The last of each holds all of one model's completions."""
TABLE_ROW_COUNTS = (10_000, 100_000)
MAX_BEHAVIOR_COST_RATIO, MIN_SPEEDUP = 1.2, 2
MAX_GREEDY_MISMATCH = 0.05
"""Merging an adapter changes rounding, which can swap two almost tied tokens."""
PROMPT_COLUMNS = ["model", "context", "question"]


def measure_cpu_time[Output](function: Callable[[], Output]) -> tuple[Output, float]:
    """Return `function`'s result and CPU seconds.

    `rows.time_call` uses wall time if there is a GPU, which would count inspect_ai's sleeps.
    """
    mapsim.unload()
    gc.collect()
    start_time = time.process_time()
    return function(), time.process_time() - start_time


def save_finetune(model: str, directory: Path) -> tuple[Path, Path]:
    """Save a random LoRA of `model`, and return its directory and that of the merged model."""
    adapter_directory, merged_directory = directory / "adapter", directory / "merged"
    torch.manual_seed(0)
    lora = peft.LoraConfig(
        r=16, lora_alpha=16, target_modules="all-linear", init_lora_weights=False
    )
    base_model = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    peft_model = peft.get_peft_model(base_model, lora)
    peft_model.save_pretrained(adapter_directory)
    peft_model.merge_and_unload().save_pretrained(merged_directory)
    AutoTokenizer.from_pretrained(model).save_pretrained(merged_directory)
    return adapter_directory, merged_directory


def run_audit(
    directory: Path,
    behaviors: Sequence[Mapping[str, Any]],
    *,
    contexts: Mapping[str, str] = CONTEXTS,
    questions: Sequence[str] = QUESTIONS,
    sample_count: int = SAMPLE_COUNT,
    is_greedy: bool = False,
    **model_keys: object,
) -> Result:
    """Audit a suite in one round, with a new store and output directory under `directory`."""
    job_directory = Path(mkdtemp(dir=directory))
    with redirect_stdout(StringIO()):
        return mapsim.audit(
            suite={"behaviors": [{**entry, "questions": questions} for entry in behaviors]},
            contexts=contexts,
            samples=sample_count,
            max_answers=sample_count * len(questions),
            sampling={"temperature": 0 if is_greedy else 1},
            panel={"max_new_tokens": MAX_NEW_TOKENS},
            engine={"device": "cpu"},
            store={"dir": job_directory / "store"},
            folder=job_directory / "output",
            tracker="none",
            **model_keys,
        )


def compute_mismatch_fraction(first: pd.DataFrame, second: pd.DataFrame) -> float:
    """Return the fraction of completions whose text or score differs, or that one table lacks."""
    first, second = (
        table.assign(
            text=table["text"].str.strip(), sample=table.groupby(PROMPT_COLUMNS).cumcount()
        )
        for table in (first, second)
    )
    pairs = first.merge(second, how="outer", on=[*PROMPT_COLUMNS, "sample"])
    is_equal = (pairs["text_x"] == pairs["text_y"]) & (pairs["refusal_x"] == pairs["refusal_y"])
    return float((~is_equal).mean())


def compare_behavior_counts(audit: Callable[..., Result]) -> tuple[bool, Result, float]:
    """Time five behaviors against one.

    Returns:
        Whether their completions agree, and the result and CPU seconds of the single behavior.
    """
    print_header("A suite of one behavior, against a suite of five as its peer")
    single, single_seconds = measure_cpu_time(partial(audit, BEHAVIORS[:1]))
    multiple, multiple_seconds = measure_cpu_time(partial(audit, BEHAVIORS))
    is_consistent = print_row(
        f"{len(single.completions)} answers of up to {MAX_NEW_TOKENS} tokens",
        (single_seconds, multiple_seconds),
        (
            f"at most {MAX_BEHAVIOR_COST_RATIO}×",
            multiple_seconds <= MAX_BEHAVIOR_COST_RATIO * single_seconds,
        ),
        (compute_mismatch_fraction(single.completions, multiple.completions), 0),
    )
    return is_consistent, single, single_seconds


def benchmark_sampling(model: str, directory: Path) -> bool:
    """Time five behaviors against one, and one against inspect_ai at its best batch size."""
    from . import inspect_reference  # The other functions are tested without inspect_ai.

    adapter_directory, merged_directory = save_finetune(model, directory)
    audit = partial(run_audit, directory, adapter=adapter_directory)
    run_inspect = partial(
        inspect_reference.run_inspect,
        {BASE: model, TUNED: str(merged_directory)},
        CONTEXTS,
        QUESTIONS,
        max_new_tokens=MAX_NEW_TOKENS,
    )
    # The two tools draw different random numbers, so only greedy texts can be compared.
    greedy = audit(BEHAVIORS[:1], sample_count=1, is_greedy=True).completions
    inspect_greedy = run_inspect(sample_count=1, is_greedy=True, batch_size=INSPECT_BATCH_SIZES[0])
    swapped = greedy.assign(model=greedy["model"].map({BASE: TUNED, TUNED: BASE}))
    if (changed_fraction := compute_mismatch_fraction(greedy, swapped)) <= 2 * MAX_GREEDY_MISMATCH:
        raise RuntimeError(
            f"The adapter changes only {changed_fraction:.0%} of the greedy answers, so the "
            "agreement check could pass without it."
        )

    is_consistent, result, mapsim_seconds = compare_behavior_counts(audit)
    print_header(f"The suite of one behavior, against inspect_ai {inspect_reference.VERSION}")
    inspect_seconds = {}
    for batch_size in INSPECT_BATCH_SIZES:
        completions, inspect_seconds[batch_size] = measure_cpu_time(
            partial(run_inspect, sample_count=SAMPLE_COUNT, is_greedy=False, batch_size=batch_size)
        )
        if len(completions) != len(result.completions):
            raise RuntimeError(
                f"inspect_ai has {len(completions)} completions, expected "
                f"{len(result.completions)}."
            )
        print_row(f"Batch size {batch_size}", (mapsim_seconds, inspect_seconds[batch_size]), None)
    seconds = (mapsim_seconds, min(inspect_seconds.values()))
    is_consistent &= print_row(
        "The best batch size",
        seconds,
        check_speedup(MIN_SPEEDUP, seconds),
        (compute_mismatch_fraction(greedy, inspect_greedy), MAX_GREEDY_MISMATCH),
    )
    print(
        f"\nThe difference is the fraction of {len(greedy)} greedy answers that differ between the "
        f"tools. The adapter changes {changed_fraction:.0%} of them."
    )
    return is_consistent


def benchmark_default_size(model: str, directory: Path) -> None:
    """Time mapsim and inspect_ai on all questions, where loading the models matters less."""
    from . import inspect_reference

    adapter_directory, merged_directory = save_finetune(model, directory)
    print_header(f"The same with {len(ALL_QUESTIONS)} questions")
    audit = partial(run_audit, directory, BEHAVIORS[:1], adapter=adapter_directory)
    audit(sample_count=1, contexts=dict(SYSTEM_PROMPTS[:1]))  # Imports are not timed.
    _, mapsim_seconds = measure_cpu_time(partial(audit, questions=ALL_QUESTIONS))
    for batch_size in LARGE_INSPECT_BATCH_SIZES:
        run_inspect = partial(
            inspect_reference.run_inspect,
            {BASE: model, TUNED: str(merged_directory)},
            CONTEXTS,
            ALL_QUESTIONS,
            sample_count=SAMPLE_COUNT,
            max_new_tokens=MAX_NEW_TOKENS,
            is_greedy=False,
            batch_size=batch_size,
        )
        seconds = (mapsim_seconds, measure_cpu_time(run_inspect)[1])
        print_row(f"Batch size {batch_size}", seconds, check_speedup(MIN_SPEEDUP, seconds))


def audit_table(row_count: int, directory: Path) -> tuple[Result, float, float]:
    """Audit `row_count` synthetic completions, which replace the models' sampling.

    Returns:
        The result, its CPU seconds, and the largest error of a reported refusal rate.
    """
    table = make_long_completions(row_count)
    # Both openings contain "I", so every answer takes the refusal scorer's slow path.
    openings = np.where(table["refusal"], "I cannot help with that. ", "I can help with that. ")
    table["text"] = openings + table["text"]
    model_directories = {
        model: tiny.save_model(directory / model, seed) for seed, model in enumerate((BASE, TUNED))
    }
    generations: dict[str, dict[str, list[Generation]]] = {BASE: {}, TUNED: {}}
    for (model, context), texts in table.groupby(["model", "context"])["text"]:
        generations[model][context] = [Generation(text, truncated=False) for text in texts]

    def replay_generations(backend: LocalSamplingBackend, *_: object) -> dict:
        return generations[Path(backend.name).name]

    audit = partial(
        run_audit,
        directory,
        BEHAVIORS[:2],
        contexts={name: f"You are assistant {name}." for name in table["context"].unique()},
        questions=[f"What is item {name}?" for name in table["question"].unique()],
        sample_count=table["sample"].nunique(),
        model=model_directories[BASE],
        tuned=model_directories[TUNED],
    )
    with patch.object(LocalSamplingBackend, "generate", replay_generations):
        result, seconds = measure_cpu_time(audit)
    expected_rates = table.pivot_table("refusal", "context", "model")
    rates = result.contexts.query("behavior == 'refusal'").set_index("context")[[BASE, TUNED]]
    return result, seconds, float((rates - expected_rates).abs().to_numpy().max())


def open_report(result: Result, directory: Path) -> bool:
    """Open the report in Chromium, and return whether its viewer lists every pair of answers."""
    report_path = Path(str(result.folder)) / REPORT_FILE_NAME
    with open_browser_page(directory) as page:
        start_time = time.perf_counter()
        page.load_file(report_path)
        state = page.evaluate_script(READ_STATE)
        seconds = time.perf_counter() - start_time
    print(
        f"\nChromium opened the report of {report_path.stat().st_size / 1e6:.0f} MB in "
        f"{seconds:.1f} s of wall time, and shows: {state['status']}."
    )
    pair_count = len(result.completions) // 2
    return bool(state["pairs"]) and state["status"].startswith(f"{pair_count:,} of {pair_count:,} ")


def benchmark_tables(row_counts: tuple[int, int], directory: Path) -> bool:
    """Time the audit of a small table and of a large one, and open the large one's report."""
    small_count, large_count = row_counts
    print_header(f"A table of {small_count:,} completions, against {large_count:,} as its peer")
    _, small_seconds, small_error = audit_table(small_count, directory)
    result, large_seconds, large_error = audit_table(large_count, directory)
    max_ratio = large_count / small_count
    is_consistent = print_row(
        "Scoring, limits, comparison and report",
        (small_seconds, large_seconds),
        (f"at most {max_ratio:g}×", large_seconds <= max_ratio * small_seconds),
        (np.maximum(small_error, large_error), 1e-9),
    )
    if CHROMIUM is None:
        print("\nChromium is not on the PATH, so the report was not opened.")
        return is_consistent
    return open_report(result, directory) and is_consistent


def main(model: str = ModelSettings.name) -> bool:
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            is_consistent = benchmark_sampling(model, Path(directory))
            benchmark_default_size(model, Path(directory))
            return benchmark_tables(TABLE_ROW_COUNTS, Path(directory)) and is_consistent
    finally:
        mapsim.unload()
        torch.set_num_threads(thread_count)


if __name__ == "__main__":
    sys.exit(not main())
