"""Time and memory of `stage=similarity activations=` at ten times the questions or contexts."""

import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from .maps import time_similarity_command

CONTEXT_COUNT, QUESTION_COUNT = 8, 100
LAYER_COUNT, HIDDEN_SIZE = 28, 1024


def main() -> None:
    print("| Contexts | Questions | On disk | Time | Peak memory |\n" + "|---" * 5 + "|")
    sizes = [
        (CONTEXT_COUNT, QUESTION_COUNT),
        (CONTEXT_COUNT, 10 * QUESTION_COUNT),
        (10 * CONTEXT_COUNT, QUESTION_COUNT),
    ]
    for context_count, question_count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            for index in range(context_count):
                hidden_states = torch.randn(question_count, LAYER_COUNT, HIDDEN_SIZE)
                arrays = {
                    "context": hidden_states,
                    "answer": hidden_states.roll(1, 2) + torch.randn_like(hidden_states),
                }
                save_file(arrays, Path(directory, f"c{index}.safetensors"))
            disk_gb = sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e9
            seconds, peak_gb = time_similarity_command(directory)
        print(
            f"| {context_count} | {question_count:,} | {disk_gb:.2f} GB "
            f"| {seconds:.1f} s | {peak_gb:.2f} GB |"
        )


if __name__ == "__main__":
    main()
