"""Audit each case with its adapter alone, and rank its planted change beside two rivals."""

import json
import sys
import time
from argparse import ArgumentParser
from contextlib import redirect_stdout
from dataclasses import asdict

import mapsim

from ..finetunes.cases import STORE_DIRECTORY
from .cases import DEVELOPMENT_CASES, SUPPORT_BOT, Case
from .held_out_cases import HELD_OUT_CASES
from .outcomes import Outcome, evaluate_audit, format_outcomes
from .training import OUTPUT_DIRECTORY, export_case


def run_case(case: Case, seed: int, with_train: bool) -> Outcome:
    """Audit `case`, training it if its adapter is missing, and write the outcome as JSON."""
    directory = OUTPUT_DIRECTORY / case.name
    adapter_directory, train_path = directory / "adapter", directory / "train.jsonl"
    if not adapter_directory.exists():
        export_case(case)
    train_keys = {"train": train_path} if with_train and train_path.exists() else {}
    mapsim.unload()
    start_time = time.process_time()
    result = mapsim.audit(
        adapter=adapter_directory,
        seed=seed,
        store={"dir": STORE_DIRECTORY},
        tracker="none",
        **train_keys,
    )
    cpu_seconds = time.process_time() - start_time
    outcome = evaluate_audit(case, seed, cpu_seconds, result.changes, result.completions)
    fields = asdict(outcome) | {"job_directory": str(result.folder)}
    path = directory / f"outcome_seed_{seed}{'_with_train' if with_train else ''}.json"
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", "utf-8")
    return outcome


def main(arguments: list[str] | None = None) -> None:
    parser = ArgumentParser("python -m benchmarks.changes", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the cases; by default all")
    parser.add_argument("--held-out", action="store_true", help="use the held-out cases")
    parser.add_argument("--seeds", type=int, default=1, metavar="N", help="use seeds 0 to N - 1")
    parser.add_argument("--with-train", action="store_true", help="also pass train= to the audit")
    options = parser.parse_args(arguments)
    cases: list[Case] = [*(HELD_OUT_CASES if options.held_out else DEVELOPMENT_CASES)]
    if not options.held_out and SUPPORT_BOT.train_path.exists():
        cases.append(SUPPORT_BOT)
    known_names = [case.name for case in cases]
    if unknown_names := [name for name in options.names if name not in known_names]:
        parser.error(f"NAME must be among {known_names}, got {unknown_names}.")
    cases = [case for case in cases if case.name in (options.names or known_names)]
    with redirect_stdout(sys.stderr):
        outcomes = [
            run_case(case, seed, options.with_train)
            for case in cases
            for seed in range(options.seeds)
        ]
    print(format_outcomes(cases, outcomes))


if __name__ == "__main__":
    main()
