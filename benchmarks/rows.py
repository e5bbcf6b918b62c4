"""Time a function, and print a table row that compares it with a reference implementation."""

import os
import time
from collections.abc import Callable

import torch


def time_call[Result](
    function: Callable[[], Result], warm_up: bool = False
) -> tuple[Result, float]:
    """Return `function`'s result and duration in seconds. `warm_up` adds an untimed first call."""
    for _ in range(1 + warm_up):
        _synchronize_gpu()
        start = _read_clock()
        result = function()
        _synchronize_gpu()
    return result, _read_clock() - start


def print_header(title: str) -> None:
    print(f"\n{title}\n\n| Work | mapsim | Peer | Ratio | Target | Difference |\n{'|---' * 6}|")


def print_row(
    label: str,
    seconds: tuple[float, float],
    target: tuple[str, bool] | None,
    difference: tuple[float, float] | None = None,
    token_count: int | None = None,
) -> bool:
    """Print a table row, and return whether the results agree. A missed target is only printed.

    Args:
        seconds: The durations of mapsim and of the reference.
        target: The speed target's description, and whether it was met.
        difference: The measured difference between the results, and its tolerance.
        token_count: If set, tokens per second are printed too.
    """
    times = [
        f"{s:.2f} s" + (f", {token_count / s:,.0f} tokens/s" if token_count else "")
        for s in seconds
    ]
    target_text, is_met = target or ("", True)
    agrees = difference is None or difference[0] <= difference[1]
    difference_text = f"{difference[0]:.2g}" if difference else ""
    ratio = f"{seconds[1] / seconds[0]:.2f}×"
    cells = [
        label,
        *times,
        ratio,
        target_text if is_met else f"{target_text}, missed",
        difference_text if agrees else f"{difference_text}, TOO LARGE",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return agrees


def check_speedup(ratio: float, seconds: tuple[float, float]) -> tuple[str, bool]:
    return f"{ratio:g}×", seconds[1] / seconds[0] >= ratio


def _read_clock() -> float:
    """Return wall time, or on a single thread CPU time, which is robust to other processes."""
    if torch.get_num_threads() > 1 or torch.cuda.is_available():
        return time.perf_counter()
    return time.process_time() + os.times().children_user + os.times().children_system


def _synchronize_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
