"""The marker study at its published shape, at both doses, with every predictor but `js`.

Further arguments go to run.py. The work is kept in the store.
"""

import json
import subprocess
import sys
from pathlib import Path

from mapsim.leakage.maps import MAP_PREDICTORS
from mapsim.report.prose import format_estimate

RUN_SCRIPT, OUTPUT_DIRECTORY = Path(__file__).parents[1] / "run.py", Path("outputs", "predictors")
RANKED_STATISTICS = {"raw": "Raw", "within_source": "Within a source", "interaction": "Interaction"}
COSINES = ["cosine", "fresh_cosine", "centered_cosine", "prefix_cosine"]
GATES = ["whitened_gate", "whitened_gate_low", "whitened_gate_high"]
COMPARED = [*MAP_PREDICTORS, *COSINES, *GATES, "length", "base_prior"]
BASELINES = ["cosine", "directional"]


def run_battery_job(dose: str, predictor: str, compared: list[str]) -> dict:
    job_directory = OUTPUT_DIRECTORY / f"{dose}_{predictor}"
    overrides = ["panel=wide", f"dose={dose}", "covariates=cosine", f"predictor={predictor}"]
    overrides += [
        f"compare=[{','.join(compared)}]",
        "tracker=none",
        f"hydra.run.dir={job_directory}",
    ]
    command = [sys.executable, str(RUN_SCRIPT), *overrides, *sys.argv[1:]]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((job_directory / "results.json").read_text())


def print_test(results: dict) -> None:
    partial, null = results["partial"], results["null"]
    print(
        f"\n{results['predictor']}: {results['verdict']}. "
        f"ρ = {format_estimate(results['rho'], tuple(results['ci']))}, band {null['band']:.2f}, "
        f"p = {null['p']:.4f}, given the cosine "
        f"{format_estimate(partial['rho'], tuple(partial['ci']))}."
    )
    if results["map_skill"] is not None:
        print(f"Skill {results['map_skill']:.2f}, ceiling {results['ceiling']['value']:.2f}.")


def print_ranking(results: dict) -> None:
    ranked = results["ranking"]["predictors"]
    print(f"\n| Predictor | {' | '.join(RANKED_STATISTICS.values())} |\n{'|---' * 4}|")
    for name, statistics in ranked.items():
        print(
            _format_row(
                f"`{name}`",
                [(statistics[key]["rho"], statistics[key]["ci"]) for key in RANKED_STATISTICS],
            )
        )
    for name in BASELINES:
        entries = [ranked[name][key] for key in RANKED_STATISTICS]
        differences = [
            (-entry["difference"], [-end for end in entry["difference_ci"][::-1]])
            for entry in entries
        ]
        print(_format_row(f"*Lead of the gradient over `{name}`*", differences))


def _format_row(name: str, values: list[tuple]) -> str:
    cells = ["–" if rho is None else format_estimate(rho, tuple(ci)) for rho, ci in values]
    return f"| {' | '.join([name, *cells])} |"


def main() -> None:
    for dose in ("lowdose", "highdose"):
        print(f"\n{dose}")
        print_test(run_battery_job(dose, "directional", []))
        print_test(results := run_battery_job(dose, "gradient", COMPARED))
        print_ranking(results)


if __name__ == "__main__":
    main()
