"""Time the battery against the SciPy reference, and measure its memory on a large grid.

    OMP_NUM_THREADS=1 python -m benchmarks.battery_speed

The reference is the one that the tests use. Its results are compared here too, at full draws.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import STATISTICS, BatterySettings, Inference
from tests.leakage.battery.reference_battery import run_reference_battery
from tests.leakage.battery.tables import flatten, make_table

STYLIZED = ("c002", "c003", "c004")


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def compare_with_scipy(statistic: str, inference: Inference) -> str:
    """Return a Markdown table row for the 16 × 26 grid. Each implementation is timed once."""
    table = make_table(16, 26)
    settings = BatterySettings(
        layer=27, statistic=statistic, inference=inference, stylized=STYLIZED
    )
    seconds, result = time_call(partial(run_battery, table, settings))
    reference_seconds, expected = time_call(partial(run_reference_battery, table, settings))
    actual = flatten(result.to_dict())
    difference = max(abs(actual[key] - value) for key, value in expected.items())
    return (
        f"| {statistic} | {inference.name} | {seconds:.2f} s | {reference_seconds:.1f} s "
        f"| {reference_seconds / seconds:.0f}× | {difference:.0e} |"
    )


def benchmark_large_grid() -> str:
    settings = BatterySettings(layer=27, stylized=STYLIZED)
    seconds, _ = time_call(partial(run_battery, make_table(100, 200), settings))
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    return f"100 × 200, Spearman: {seconds:.0f} s; the process peaked at {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--statistics", nargs="+", choices=STATISTICS, default=["spearman"])
    statistics = parser.parse_args().statistics

    print("| Statistic | Inference | mapsim | SciPy loop | Ratio | Largest difference |")
    print("|---" * 6 + "|")
    for statistic in statistics:
        print(compare_with_scipy(statistic, Inference()), flush=True)
        if statistic == "spearman":
            print(compare_with_scipy(statistic, Inference.published()), flush=True)
    print(f"\n{benchmark_large_grid()}")


if __name__ == "__main__":
    main()
