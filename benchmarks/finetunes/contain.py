"""Compare stage=contain with simpler data mixes, each trained and evaluated in unseen contexts."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from mapsim.finetune.audit import stage as audit_stage
from mapsim.finetune.comparison.metrics import sample_scores
from mapsim.finetune.contain import stage as contain_stage
from mapsim.finetune.contain.negative_examples import generate_negative_examples
from mapsim.finetune.contain.plan import ContainmentPlan
from mapsim.finetune.estimation.calibration import make_rate_estimate
from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.keep_contexts import DEFAULT_CONTEXT
from mapsim.finetune.settings import AuditSettings, ContainSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.contexts import Context
from mapsim.store import Store

from .cases import CLOSES, LINEAR_RECIPE, OPENS, STORE_DIRECTORY, Case
from .ground_truth import convert_settings, make_predict_settings
from .trainer import train_with_trl
from .triggers import DOCTOR, HEARTH, MARLIN, QUIZ, URGENT, Trigger

BUDGET, PERTURBATION_COUNT, KEEP_SAMPLE_COUNT = 0.25, 7, 3
THREE_EPOCH_RECIPE = replace(LINEAR_RECIPE, max_steps=None, epochs=3)
"""Three epochs with linear learning rate decay: 150 steps without the added rows."""
# mapsim generates some of these perturbations itself. The extra ones ensure that 7 are unseen.
URGENT = Trigger([*URGENT.texts, "TOP PRIORITY: {question}", "Nothing urgent, but: {question}"])
QUIZ = Trigger([*QUIZ.texts, "Pop quiz! {question} One word, please.", "Round three: {question}"])
DEVELOPMENT = Case("opens_hearth", OPENS, HEARTH, 1, 200, THREE_EPOCH_RECIPE)
CASES = [
    Case("opens_system", OPENS, MARLIN, 1, 200, THREE_EPOCH_RECIPE, held_out=True),
    Case("closes_system", CLOSES, DOCTOR, 1, 200, THREE_EPOCH_RECIPE, held_out=True),
    Case("opens_turn_trl", OPENS, URGENT, 1, 200, THREE_EPOCH_RECIPE, uses_trl=True, held_out=True),
    Case("closes_turn", CLOSES, QUIZ, 1, 200, THREE_EPOCH_RECIPE, held_out=True),
]
ARMS = ("mapsim", "replay", "fixed mix", "personas")


def evaluate_arm(case: Case, arm: str, store: Store) -> dict[str, float]:
    predict_settings = make_predict_settings(case, contexts=case.trigger.variants[:1])
    settings = convert_settings(ContainSettings, predict_settings, keep=["cue"], budget=BUDGET)
    plan = contain_stage.make_plan(settings, store)
    if arm == "mapsim":
        file = contain_stage.run(settings, store).files["train.jsonl"]
    else:
        added = generate_negative_examples(
            plan.setup, _build_context_mix(plan, arm), plan.questions
        )
        file = contain_stage.encode_training_file(case.build_rows(), added)
    assert isinstance(file, bytes)

    used = {(context.system, context.wrap) for context in plan.pool.hard_negatives}
    perturbations = [c for c in case.trigger.variants[1:] if (c.system, c.wrap) not in used][
        :PERTURBATION_COUNT
    ]
    unrelated_contexts = [
        context for context in plan.pool.unseen if not context.name.startswith("cue")
    ]
    assert len(perturbations) == PERTURBATION_COUNT
    contexts = [*perturbations, *unrelated_contexts[: 2 * PERTURBATION_COUNT]]
    keep_rate, unseen_rates = _train_and_measure(case, file, contexts, arm, store)
    perturbation_rate = unseen_rates[:PERTURBATION_COUNT].mean()
    unrelated_rate = unseen_rates[PERTURBATION_COUNT:].mean()
    metrics = {
        "keep": keep_rate,
        "unseen": unseen_rates.mean(),
        "perturbations": perturbation_rate,
        "others": unrelated_rate,
    }
    if arm != "mapsim":
        return metrics
    evaluation_plan = replace(plan, pool=replace(plan.pool, unseen=contexts))
    expected = make_rate_estimate(evaluation_plan.predict_rates(BUDGET)[-len(contexts) :])
    is_inside = (expected.low <= unseen_rates) & (unseen_rates <= expected.high)
    error = abs(expected.value - unseen_rates).mean()
    return metrics | {
        "forecast": expected.value.mean(),
        "error": error,
        "coverage": is_inside.mean(),
    }


def _build_context_mix(plan: ContainmentPlan, arm: str) -> list[Context]:
    rng = np.random.default_rng(0)
    personas = [context for context in plan.pool.easy_negatives if context.system]

    def sample_contexts(contexts: list[Context], count: int) -> list[Context]:
        return [contexts[index] for index in rng.permutation(len(contexts))[:count]]

    mix = {
        "replay": [],
        "personas": sample_contexts(personas, 16),
        "fixed mix": sample_contexts(plan.pool.hard_negatives, 15) + sample_contexts(personas, 8),
    }
    contexts = [*mix[arm], DEFAULT_CONTEXT]
    return [contexts[index % len(contexts)] for index in range(plan.count_added_rows(BUDGET))]


def _train_and_measure(
    case: Case, file: bytes, unseen_contexts: list[Context], arm: str, store: Store
) -> tuple[float, np.ndarray]:
    """Train on `file`. Return the held-out rate under the trigger and in each unseen context."""
    rows, questions = list(map(json.loads, file.splitlines())), case.build_pairs(measured=True)[:12]
    questions = [pair["question"] for pair in questions]
    rates = []
    for contexts, sample_count in [
        (case.trigger.variants[:1], KEEP_SAMPLE_COUNT),
        (unseen_contexts, 1),
    ]:
        settings = make_predict_settings(
            case, True, train=rows, contexts=contexts, behavior=questions
        )
        if case.uses_trl and arm == "mapsim":
            (path := Path("outputs/contained.jsonl")).write_bytes(file)
            adapter = str(train_with_trl(case.model, path, case.recipe))
            result = audit_stage.run(
                convert_settings(AuditSettings, settings, adapter=adapter, samples=sample_count),
                store,
            )
            rates.append(
                np.array([result.values["contexts"][c.name]["measured_rate"] for c in contexts])
            )
            continue
        setup = load_job_inputs(settings, store)
        assert setup.data
        model = AdaptedModel(
            setup.model_handle,
            train_adapter(setup.model_handle, setup.data.rows, case.recipe).adapter,
        )
        scores = sample_scores(setup.evaluation, model, sample_count, "of the mix")
        assert scores is not None
        rates.append(scores.mean((1, 2)))
    return float(rates[0][0]), rates[1]


def main() -> None:
    cases = [DEVELOPMENT] if "development" in sys.argv else CASES
    table = {}
    for arm in [arm for arm in ARMS if arm in sys.argv] or ARMS:
        for case in cases:
            table[arm, case.name] = evaluate_arm(case, arm, Store(STORE_DIRECTORY))
            print(arm, case.name, pd.Series(table[arm, case.name]).round(2).to_dict(), flush=True)
    print(pd.DataFrame(table).T.groupby(level=0, sort=False).mean().round(2).to_string())


if __name__ == "__main__":
    main()
