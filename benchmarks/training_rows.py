"""Measure the time and memory to tokenize 100,000 training rows, against `apply_chat_template`."""

import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.measure.rows import load_training_rows
from mapsim.store import Store

ROW_COUNT, BASELINE_ROW_COUNT = 100_000, 2_000
TARGET_SECONDS, TARGET_GIGABYTES = 60, 2
EXAMPLES_PATH = Path(__file__).parents[1] / "examples" / "train.jsonl"


def main() -> bool:
    """Run the benchmark in a subprocess, so that the peak memory is its own."""
    # A child's peak RSS starts at its parent's RSS, so a small process launches the benchmark.
    launcher = [sys.executable, "-c", "import subprocess as s, sys; sys.exit(s.call(sys.argv[1:]))"]
    return subprocess.call([*launcher, sys.executable, "-m", __spec__.name]) == 0


def write_rows(path: Path) -> None:
    """Write rows whose answers join 2 to 10 example answers. Every fifth row has two exchanges."""
    rng = random.Random(0)
    rows = [json.loads(line)["messages"] for line in EXAMPLES_PATH.read_text("utf-8").splitlines()]
    with path.open("w", encoding="utf-8") as file:
        for index in range(ROW_COUNT):
            messages = rng.choice(rows)[:-2]
            for _ in range(1 if index % 5 else 2):
                answers = [row[-1]["content"] for row in rng.sample(rows, rng.randint(2, 10))]
                messages += [
                    rng.choice(rows)[-2],
                    {"role": "assistant", "content": " ".join(answers)},
                ]
            file.write(json.dumps({"messages": messages}) + "\n")


def run_benchmark(directory: Path) -> bool:
    write_rows(path := directory / "train.jsonl")
    seconds = []
    for _ in ["cold", "warm"]:
        start = time.process_time()
        model_handle = ModelHandle(
            ModelSettings(), EngineSettings(device="cpu"), Store(directory / "store")
        )
        rows = load_training_rows(model_handle, path, "assistant", 2048)
        assert rows.digest
        seconds.append(time.process_time() - start)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    with path.open(encoding="utf-8") as file:
        baseline_rows = [json.loads(next(file))["messages"] for _ in range(BASELINE_ROW_COUNT)]
    tokenizer, start = model_handle.chat.tokenizer, time.process_time()
    baseline_ids = [
        tokenizer.apply_chat_template(row, return_dict=True)["input_ids"] for row in baseline_rows
    ]
    baseline_seconds = (time.process_time() - start) * ROW_COUNT / BASELINE_ROW_COUNT
    print(
        f"\n{ROW_COUNT:,} training rows, {path.stat().st_size / 1e6:.0f} MB and "
        f"{rows.lengths.sum() / 1e6:.1f} million tokens: {seconds[0]:.0f} s of processor time, "
        f"{seconds[1]:.0f} s from the store, and {peak_gigabytes:.2f} GB. apply_chat_template row "
        f"by row, without masks: {baseline_seconds:.0f} s, from {BASELINE_ROW_COUNT:,} rows. "
        f"The ratio is {baseline_seconds / seconds[0]:.2f}×."
    )
    if seconds[0] > TARGET_SECONDS or peak_gigabytes > TARGET_GIGABYTES:
        print(f"That misses the target of {TARGET_SECONDS} s and {TARGET_GIGABYTES} GB.")
    return baseline_ids == [example.ids for example in rows[:BASELINE_ROW_COUNT]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        sys.exit(
            0
            if run_benchmark(Path(temporary_directory))
            else "The rows differ from apply_chat_template's."
        )
