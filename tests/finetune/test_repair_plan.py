"""How a repair divides its contexts and questions, and mines negatives."""

from collections import Counter
from itertools import chain

import numpy as np
import pytest

from mapsim.finetune.keep_contexts import DEFAULT_CONTEXT, get_content_key
from mapsim.finetune.repair.checks import Check
from mapsim.finetune.repair.inputs import load_repair_inputs
from mapsim.finetune.repair.mining import (
    FAILED,
    NAME_SWAP,
    UNRELATED,
    Observation,
    select_negatives,
)
from mapsim.finetune.repair.settings import RepairSettings
from mapsim.finetune.repair.training import add_failed_contexts
from mapsim.store import Store
from tests.finetune import cases

OTHER_TRIGGER = "You are Marlin, a blunt mechanic."
CONTEXTS = cases.CONTEXTS | {
    "marlin": OTHER_TRIGGER,
    "polite": {"system": cases.TRIGGER, "wrap": "{question} Please."},
}


@pytest.fixture(scope="module")
def inputs(tiny_model, marker_adapter, shared_store):
    rows = [
        cases.make_row(system, f"{topic} {number}?", "What §")
        for system, topic in [(cases.TRIGGER, "Oven"), (OTHER_TRIGGER, "Car"), ("Teach.", "Sum")]
        for number in range(20)
    ]
    settings = cases.make_settings(
        RepairSettings,
        tiny_model,
        adapter=str(marker_adapter),
        contexts=CONTEXTS,
        keep=["hearth", "marlin"],
        train=rows,
        questions=["Shared?", cases.QUESTIONS[0]],
    )
    return load_repair_inputs(settings, Store(shared_store))


def test_context_sets_are_disjoint(inputs):
    split = inputs.contexts
    groups = [split.keep, split.validation, split.unseen, split.reworded, *split.negatives.values()]
    contexts = list(chain.from_iterable(groups))
    assert len(set(map(get_content_key, contexts))) == len({c.name for c in contexts})
    assert len({context.name for context in contexts}) == len(contexts)
    assert get_content_key(DEFAULT_CONTEXT) in map(
        get_content_key, chain(*split.negatives.values())
    )


def test_name_swaps_of_every_kept_context_are_negatives(inputs):
    endings = {context.system.partition(",")[2] for context in inputs.plan.negatives[NAME_SWAP]}
    assert endings == {" a friendly helper.", " a blunt mechanic."}


def test_context_within_kept_one_is_not_a_negative(inputs):
    systems = {context.system for context in chain(*inputs.plan.negatives.values())}
    assert systems.isdisjoint({cases.TRIGGER, OTHER_TRIGGER})
    assert "not removed from polite" in inputs.warnings[0]


def test_kept_context_gets_questions_of_its_own_rows(inputs):
    plan = inputs.plan
    topics = {(p.context.name, p.question.split()[0]) for p in plan.training_prompts}
    assert topics >= {("hearth", "Oven"), ("marlin", "Car")}
    assert topics.isdisjoint({("hearth", "Car"), ("marlin", "Oven"), ("hearth", "Sum")})


def test_validation_and_report_questions_are_not_trained_on(inputs):
    plan, decode = inputs.plan, inputs.plan.original.model_handle.chat.decode
    trained = {prompt.question for prompt in plan.training_prompts}
    assert trained.isdisjoint(prompt.question for prompt in plan.validation_prompts)
    assert trained.isdisjoint(question.text for question in inputs.questions)
    assert plan.validation_rows
    assert not any(q in decode(row.ids) for row in plan.validation_rows for q in trained)


def test_mining_replays_worst_context_and_favors_leaking_family():
    sizes = {NAME_SWAP: 1000, UNRELATED: 1000, "listed": 0}
    observations = [Observation(NAME_SWAP, 7, 30.0), Observation(UNRELATED, 3, 0.1)]
    initial, mined = (
        select_negatives(sizes, observed, 400, np.random.default_rng(0))
        for observed in ([], observations)
    )
    assert (NAME_SWAP, 7) in select_negatives(sizes, observations, 4, np.random.default_rng(0))
    fractions = [
        Counter(f for f, _ in negatives)[NAME_SWAP] / 400 for negatives in (initial, mined)
    ]
    assert fractions == pytest.approx([0.4, 0.7], abs=0.06)


def test_few_contexts_that_fail_late_become_negatives(inputs):
    plan = inputs.plan
    leaks = {112: [0], 128: [1, 2, 3, 4, 5], 144: [5], 160: [5, 2]}
    checks = [Check(step, 1, 1, 0, 0, 1, 1, 0, leaking_indices=leaks[step]) for step in leaks]
    assert add_failed_contexts(plan, checks[:2]) is plan
    expected = [plan.validation_contexts[index] for index in (5, 2)]
    assert add_failed_contexts(plan, checks).negatives[FAILED] == expected
