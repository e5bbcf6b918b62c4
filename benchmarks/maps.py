"""Map similarity at the published size: 26 contexts × 400 questions × 3584, in 5 folds."""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from torch import Tensor

from mapsim.leakage.maps import RIDGE_PENALTIES
from mapsim.leakage.maps.similarity import (
    HiddenStates,
    compute_map_similarity,
    make_validation_folds,
)

from .rows import check_speedup, print_header, print_row, time_call

CONTEXT_COUNT, QUESTION_COUNT, HIDDEN_SIZE, LAYER_COUNT = 26, 400, 3584, 28
RUN_SCRIPT = Path(__file__).parents[1] / "run.py"
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def make_synthetic_states(seed: int, device: str) -> HiddenStates:
    """Return contexts with similar maps, a large offset and a few outlier dimensions."""
    rng = torch.Generator(device).manual_seed(seed)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=rng, device=device)

    topics, scale = sample_normal(QUESTION_COUNT, 64), 1 + 200 * (sample_normal(HIDDEN_SIZE) > 3)
    x, y = (
        topics
        @ (sample_normal(64, HIDDEN_SIZE) + 0.4 * sample_normal(CONTEXT_COUNT, 64, HIDDEN_SIZE))
        / 8
        + 0.5 * sample_normal(CONTEXT_COUNT, QUESTION_COUNT, HIDDEN_SIZE)
        + 0.3 * sample_normal(CONTEXT_COUNT, 1, HIDDEN_SIZE)
        + 20 * sample_normal(HIDDEN_SIZE)
        for _ in range(2)
    )
    return HiddenStates(
        x * scale, y * scale, torch.ones(x.shape[:2], dtype=torch.bool, device=device)
    )


def compute_directional(
    states: HiddenStates, solve: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> np.ndarray:
    """Compute the directional predictor one map at a time.

    `solve(train_x, train_y, test_x)` takes standardized inputs and centered targets.
    """
    scores = []
    for test in make_validation_folds(QUESTION_COUNT, 5):
        train, test_y = np.setdiff1d(range(QUESTION_COUNT), test), states.y[:, test]
        test_x = states.x[:, test].flatten(0, 1)
        total = test_y.var(1, correction=0).sum(1) * len(test)
        for x, y in zip(states.x[:, train], states.y[:, train], strict=True):
            mean, deviation = x.mean(0), x.std(0, correction=0) + 1e-9
            predicted = solve((x - mean) / deviation, y - y.mean(0), (test_x - mean) / deviation)
            errors = test_y - y.mean(0) - predicted.view_as(test_y)
            scores.append(1 - errors.square().sum((1, 2)) / total)
    return torch.stack(scores).view(5, CONTEXT_COUNT, CONTEXT_COUNT).mean(0).cpu().numpy()


def run_float64_reference(states: HiddenStates) -> np.ndarray:
    def solve_dual(z: Tensor, y: Tensor, test_x: Tensor) -> Tensor:
        eigenvalues, eigenvectors = torch.linalg.eigh(z @ z.T)
        projected, penalties = eigenvectors.T @ y, eigenvalues.new_tensor(RIDGE_PENALTIES)
        shrinkage = eigenvalues / (eigenvalues + penalties[:, None])
        gcv = (
            (1 - shrinkage).square()
            @ projected.square().sum(1)
            / (len(z) - 1 - shrinkage.sum(1)).square()
        )
        return test_x @ z.T @ eigenvectors / (eigenvalues + penalties[gcv.argmin()]) @ projected

    return compute_directional(
        HiddenStates(states.x.double(), states.y.double(), states.valid), solve_dual
    )


def run_himalaya(states: HiddenStates) -> np.ndarray:
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import KernelRidgeCV

    set_backend("torch")

    def solve(z: Tensor, y: Tensor, test_x: Tensor) -> Tensor:
        ridge = KernelRidgeCV(RIDGE_PENALTIES, solver_params={"local_alpha": False}, warn=False)
        return ridge.fit(z, y).predict(test_x)

    return compute_directional(states, solve)


def time_similarity_command(directory: str) -> tuple[float, float]:
    """Return the seconds and peak gigabytes of stage=similarity on layer 0 of `directory`."""
    overrides = ["stage=similarity", "activations=.", "layer=0", "hydra.run.dir=out"]
    command = [sys.executable, str(RUN_SCRIPT), *overrides, "engine.device=cpu", "tracker=offline"]
    # A child inherits its parent's peak RSS, so a small intermediate process measures it.
    wrapped_command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, *command]
    output, seconds = time_call(lambda: subprocess.check_output(wrapped_command, cwd=directory))
    return seconds, int(output) / 1e6


def run_command(states: HiddenStates) -> tuple[np.ndarray, float, float]:
    """Return the command's directional matrix, its seconds and its peak gigabytes."""
    with tempfile.TemporaryDirectory() as directory:
        for index, (x, y) in enumerate(zip(states.x, states.y, strict=True)):
            arrays = {"context": x[:, None], "answer": y[:, None]}
            save_file(arrays, Path(directory, f"c{index:03}.safetensors"))
        seconds, peak_gigabytes = time_similarity_command(directory)
        values = pd.read_csv(Path(directory, "out", "similarity.csv"))["directional_L0"].to_numpy()
    return values.reshape(CONTEXT_COUNT, CONTEXT_COUNT), seconds, peak_gigabytes


def benchmark_cpu() -> bool:
    print_header(
        f"Map similarity, one layer, on {torch.get_num_threads()} CPU cores, against himalaya"
    )
    states = make_synthetic_states(0, "cpu")
    command_matrix, command_seconds, peak_gigabytes = run_command(states)
    actual, seconds = time_call(lambda: compute_map_similarity(states).matrices["directional"])
    _, baseline_seconds = time_call(lambda: run_himalaya(states))
    expected = run_float64_reference(states)
    target = (
        f"2.5×; under 6 GB: {peak_gigabytes:.1f}",
        baseline_seconds / command_seconds >= 2.5 and peak_gigabytes < 6,
    )
    library_times = seconds, baseline_seconds
    return all(
        [
            print_row(
                "Library",
                library_times,
                check_speedup(3, library_times),
                (abs(actual - expected).max(), 1e-4),
            ),
            print_row(
                "Command",
                (command_seconds, baseline_seconds),
                target,
                (abs(command_matrix - expected).max(), 1e-4),
            ),
        ]
    )


def benchmark_gpu() -> bool:
    print_header(
        f"Map similarity on {torch.cuda.get_device_name()}, against a plain float64 dual form"
    )
    layers = [make_synthetic_states(layer, "cuda") for layer in range(LAYER_COUNT)]
    compute_map_similarity(layers[0]), run_float64_reference(layers[0])
    actual, seconds = time_call(
        lambda: [compute_map_similarity(s).matrices["directional"] for s in layers]
    )
    expected, baseline_seconds = time_call(lambda: list(map(run_float64_reference, layers)))
    max_error = abs(np.subtract(actual, expected)).max()
    return print_row(
        f"{LAYER_COUNT} layers",
        (seconds, baseline_seconds),
        ("12 s", seconds < 12),
        (max_error, 1e-4),
    )


if __name__ == "__main__":
    sys.exit(not (benchmark_gpu() if torch.cuda.is_available() else benchmark_cpu()))
