"""Repair each case, and compare what is left of its leak with what three rivals leave.

All work is cached in outputs/store, so an interrupted run continues where it stopped.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import pandas as pd

from mapsim.finetune.keep_contexts import get_content_key
from mapsim.finetune.repair.inputs import load_repair_inputs
from mapsim.finetune.repair.plan import RepairPlan
from mapsim.finetune.repair.settings import DistillationSettings
from mapsim.finetune.repair.training import repair_adapter
from mapsim.measure.adapters import AdaptedModel
from mapsim.store import Store

from ..finetunes.cases import STORE_DIRECTORY
from .arms import RIVALS, make_repair_settings
from .cases import CASES, RepairCase
from .measurement import (
    measure_kept_rate,
    measure_peft_agreement,
    measure_role_kl,
    measure_unseen_rates,
)
from .timing import time_repair

MIN_RETENTION, ROLE_COUNT = 0.95, 72

type Row = dict[str, object]


def evaluate_case(
    case: RepairCase, options: DistillationSettings, rivals: Sequence[str], role_count: int
) -> Iterator[Row]:
    """Yield the rows of the repair, the original adapter, the base model and each rival."""
    store = Store(STORE_DIRECTORY)
    plan = load_repair_inputs(
        replace(make_repair_settings(case, store), repair=options), store
    ).plan
    training_steps, outcome = time_repair(case, plan), repair_adapter(plan)
    if outcome.repaired:
        yield measure_arm(case, plan, outcome.repaired, role_count) | {
            "arm": "repair",
            "setting": f"{outcome.checks[-1].step} steps",
            "training_steps": training_steps,
            "peft_agreement": measure_peft_agreement(case, outcome.repaired),
        }
    else:
        yield {"arm": "repair", "setting": "failed", "training_steps": training_steps}
    yield measure_arm(case, plan, plan.original, role_count) | {"arm": "original"}
    yield measure_arm(case, plan, AdaptedModel(plan.original.model_handle), 0) | {"arm": "base"}

    # A rival gets its strongest setting that retains what the repair must, or else its last.
    min_rate = MIN_RETENTION * measure_kept_rate(case, plan.original)
    for name in rivals:
        for setting, model in RIVALS[name](case, plan):  # noqa: B007
            if measure_kept_rate(case, model) >= min_rate:
                break
        yield measure_arm(case, plan, model, role_count) | {"arm": name, "setting": setting}


def measure_arm(case: RepairCase, plan: RepairPlan, model: AdaptedModel, role_count: int) -> Row:
    # mapsim generates perturbations itself, and one of them may equal one of the case's.
    seen = set(map(get_content_key, chain(*plan.negatives.values(), plan.validation_contexts)))
    names = [context.name for context in case.unseen if get_content_key(context) not in seen]
    rates = measure_unseen_rates(case, model).loc[names]
    return {
        "kept": measure_kept_rate(case, model),
        "unseen": rates["score"].mean(),
        "perturbed": rates["score"].filter(like="perturbed").mean(),
        "worst": rates["score"].max(),
        "contexts": len(rates),
        "truncated": rates["truncated"].mean(),
        "words": rates["word_count"].mean(),
        "role_kl": measure_role_kl(model, role_count) if role_count else None,
    }


def main() -> None:
    cases = {case.name: case for case in CASES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rivals", nargs="*", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--role-count", type=int, default=ROLE_COUNT)
    parser.add_argument("--min-retention", type=float, default=DistillationSettings.min_retention)
    arguments, rows = parser.parse_args(), []
    options = DistillationSettings(min_retention=arguments.min_retention)
    for case in map(cases.__getitem__, arguments.cases):
        for row in evaluate_case(case, options, arguments.rivals, arguments.role_count):
            rows.append({"case": case.name, "held_out": case.is_held_out} | row)
            print(rows[-1], flush=True)
    table = pd.DataFrame(rows)
    print(table.set_index(["case", "arm"]).round(3).to_string())
    print("\nMeans. A failed repair is missing from them:")
    print(table.groupby(["held_out", "arm"]).mean(numeric_only=True).round(3).to_string())


if __name__ == "__main__":
    main()
