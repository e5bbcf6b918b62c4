"""`make bench`: time each workload against a reference, and fail if their results disagree.

With `--gpu`, as in `make gpu`, only the GPU benchmarks run.
"""

import gc
import pkgutil
import sys
import traceback
from collections.abc import Sequence

import torch

# Each function prints its table rows, and returns whether its results match the reference.
ON_CPU = [
    "maps:on_cpu",
    "small_capture:main",
    "small_adapter:main",
    "small_model:main",
    "anaphora:on_cpu",
    "deposon_paths:main",
    "deposon_field:main",
    "training_rows:main",
    "audit:main",
    "suite:main",
]
ON_GPU = ["gpu_sampling:main", "maps:on_gpu", "large_model:main", "anaphora:on_gpu"]


def run_benchmarks(names: Sequence[str]) -> list[str]:
    """Run every benchmark, even after a failure, and return the failure messages."""
    failure_messages = []
    for name in names:
        try:
            if not pkgutil.resolve_name(f"benchmarks.{name}")():
                failure_messages.append(f"{name} disagrees with its peer.")
        except Exception:
            traceback.print_exc()
            failure_messages.append(f"{name} stopped with an error.")
        gc.collect()  # Free the GPU memory of models in reference cycles.
    return failure_messages


def main(gpu_only: bool = False) -> None:
    failure_messages = [] if gpu_only else run_benchmarks(ON_CPU)
    if torch.cuda.is_available():
        failure_messages += run_benchmarks(ON_GPU)
    elif gpu_only:
        sys.exit("--gpu needs a GPU, but torch sees none.")
    else:
        print("\nThere is no GPU, so its rows were not measured.")
    if failure_messages:
        sys.exit("\n".join(failure_messages))
    print("\nEvery answer that was compared agrees with its peer's.")


if __name__ == "__main__":
    main(gpu_only="--gpu" in sys.argv[1:])
