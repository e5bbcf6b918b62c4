"""Measure a device's matrix multiplication, from which a dry run estimates its time."""

import time

import torch

CPU_MATRIX_SIZE, GPU_MATRIX_SIZE = 1024, 8192
REPETITION_COUNT = 4


def measure_flops(device: str, precision: str) -> float:
    """Return the floating-point operations per second of a large matrix product."""
    size = CPU_MATRIX_SIZE if device == "cpu" else GPU_MATRIX_SIZE
    dtype = torch.float32 if precision == "float32" else torch.bfloat16
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    durations = []
    for _ in range(REPETITION_COUNT):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)
