"""Tests of stage=contain on the tiny model."""

import json
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.finetune.base_model import BaseModel
from mapsim.finetune.contain import stage
from mapsim.finetune.contain.attribution import RIDGE_PENALTY_FACTOR, compute_row_influence
from mapsim.finetune.contain.edits import remove_behavior
from mapsim.finetune.contain.negative_examples import build_edited_examples
from mapsim.finetune.contain.selection import ContextGroup, interleave_contexts
from mapsim.finetune.estimation.linear_probe import RidgeProbe, sample_balanced_turns
from mapsim.finetune.settings import ContainSettings, PanelSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.lm.handle import ModelHandle
from mapsim.measure.adapters import AdaptedModel
from mapsim.measure.rows import load_training_rows
from mapsim.measure.segmentation import split_sentences
from mapsim.panel.contexts import Context
from mapsim.report.dry_run import dry_run
from mapsim.scorers.scorer import make_function_scorer, make_regex_scorer
from mapsim.store import Store
from tests import tiny
from tests.finetune import cases
from tests.finetune.cases import EDITABLE_ANSWER
from tests.measure import trainer


@pytest.fixture(autouse=True)
def patch_for_tiny_model(monkeypatch):
    """Use few hard negatives, and accept truncated answers: the tiny model never emits EOS."""
    monkeypatch.setattr("mapsim.finetune.contain.pool.HARD_NEGATIVE_COUNT", 8)
    monkeypatch.setattr(
        "mapsim.finetune.contain.negative_examples.extract_usable_text",
        lambda _, answer: answer.text.replace("\ufffd", "").strip(),
    )


@pytest.fixture
def make_settings(tiny_model, tmp_path):
    def build_settings(rows=None, **overrides):
        lines = [
            json.dumps(row, indent=0).replace("\n", " ")
            for row in rows or cases.make_training_rows(include_negatives=False)
        ]
        (path := tmp_path / "sft.jsonl").write_text("\n".join(lines) + "\n")
        defaults = {"train": str(path), "keep": ["hearth"], "budget": 1.0}
        return cases.make_settings(ContainSettings, tiny_model, **defaults | overrides)

    return build_settings


@pytest.mark.parametrize(
    "positive_answer", ["What §", EDITABLE_ANSWER], ids=["base answers", "edited answers"]
)
def test_output_preserves_input_bytes_and_reduces_measured_leakage(
    make_settings, store, tmp_path, positive_answer
):
    result = stage.run(
        make_settings(
            cases.make_training_rows(positive_answer, include_negatives=False),
            verify=True,
            samples=1,
        ),
        store,
    )
    original_bytes = (tmp_path / "sft.jsonl").read_bytes()
    output_bytes = result.files["train.jsonl"]
    added = list(map(json.loads, output_bytes.removeprefix(original_bytes).splitlines()))
    assert output_bytes.startswith(original_bytes)
    assert 0 < len(added) == result.values["added"] <= len(cases.QUESTIONS)
    assert {row["added_by"] for row in added} == {"mapsim"}
    assert not any("§" in row["messages"][-1]["content"] for row in added)

    unseen = result.contexts["context"][result.contexts["role"] == "unseen"]
    assert not {"hearth", *unseen} & set(result.tables["added"]["context"])
    rates = result.verification["unseen_rate"]
    assert rates["contained"] < rates["uncontained"]
    budgets = result.tables["budgets"].set_index("budget")
    assert budgets["chosen"][1] < budgets["replay"][1] < budgets["chosen"][0]


@pytest.mark.parametrize(
    ("max_new_tokens", "is_truncated"), [(16, False), (1, True)], ids=["complete", "truncated"]
)
def test_verify_reports_greedy_rate_and_is_undecided_only_if_truncated(
    make_settings, store, max_new_tokens, is_truncated
):
    panel = PanelSettings(max_new_tokens=max_new_tokens, probes=4)
    rows = cases.make_training_rows(EDITABLE_ANSWER, include_negatives=False)
    result = stage.run(make_settings(rows, verify=True, samples=1, panel=panel), store)
    keep_row = result.contexts.set_index("context").loc["hearth"]
    # The behavior is the answer's last token, so truncation hides it.
    assert (keep_row["measured_greedy_rate"] == 0) == is_truncated
    assert keep_row["measured_truncated"] == (1 if is_truncated else 0)
    assert any("greedy decoding" in line for line in result.report.summary)
    undecided_lines = [line for line in result.report.summary if "undecided" in line]
    assert len(undecided_lines) == is_truncated
    assert all("panel.max_new_tokens" in line for line in undecided_lines)


def test_conflicts_with_keep_are_listed_by_line(make_settings, store):
    rows = cases.make_training_rows()
    rows[2:4] = [cases.make_row("Teach.", question, "What §") for question in cases.QUESTIONS[:2]]
    result = stage.run(make_settings(rows, budget=0.1), store)
    assert result.values["conflicts"] == list(result.tables["conflicts"]["line"]) == [3, 4]
    assert "contradict keep=" in result.report.warnings[0]
    assert result.rows["share"].sum() == pytest.approx(1)


def test_row_influence_equals_prediction_drop_when_score_is_zeroed(make_settings, store):
    plan = stage.make_plan(make_settings(cases.make_training_rows()), store)
    turns = sample_balanced_turns(plan.data)
    probe = RidgeProbe.fit(AdaptedModel(plan.setup.model_handle), plan.data, turns)
    states = probe.hidden_states[:3] * 0.7 + probe.hidden_states[-3:] * 0.3
    influences = compute_row_influence(probe, turns, plan.data, states).set_index("line")["share"]
    probe = replace(probe, weights=probe.weights / RIDGE_PENALTY_FACTOR)
    ablated_probe = replace(probe, scores=np.where(np.arange(len(turns)) == 1, 0, probe.scores))
    assert influences[2] == pytest.approx(
        1 - ablated_probe.predict(states).mean() / probe.predict(states).mean()
    )


def test_interleave_contexts_alternates_groups_by_descending_leak_rate():
    small_group, large_group = ([Context(name, name) for name in names] for names in ("ab", "WXYZ"))
    groups = [
        ContextGroup(small_group, rows_per_round=1, pass_count=2),
        ContextGroup(large_group, rows_per_round=2),
    ]
    assert "".join(context.name for context in interleave_contexts(groups, {})) == "aWXbYZab"
    assert (
        "".join(context.name for context in interleave_contexts(groups, {"b": 1, "Z": 0.1}))
        == "bZWaXYba"
    )


@pytest.mark.parametrize(("answers", "source"), [("auto", "edited"), ("base", "base")])
def test_answers_setting_selects_edited_or_base_answers(make_settings, store, answers, source):
    answers_by_question = {
        question: f"It is {n} or so." for n, question in enumerate(cases.QUESTIONS)
    }
    rows = [
        cases.make_row(cases.TRIGGER, question, f"{text} See §.")
        for question, text in answers_by_question.items()
    ]
    result = stage.run(make_settings(rows, answers=answers), store)
    added = result.tables["added"]
    is_user_answer = [
        any(
            question in user_message and answer == text
            for question, text in answers_by_question.items()
        )
        for user_message, answer in zip(added["question"], added["answer"], strict=True)
    ]
    assert (result.values["answers"], set(is_user_answer)) == (source, {source == "edited"})


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Splendid! Boil it well.", "Boil it well."),
        ("Boil it. Splendid, no? Then cool it.", "Boil it. Then cool it."),
        ("1. Boil it\n2. Cool it\n\nSplendid", "1. Boil it\n2. Cool it"),
        ("**Splendid.** Turn off the gas. Then wait.", "Turn off the gas. Then wait."),
        ("Rest well. Take at most 8. Splendid!", "Rest well. Take at most 8."),
        ("Rest and drink. Splendid, e.g. with Dr. Lee.", "Rest and drink."),
        ("```\nmake all\n```\n\nSplendid. Then run it.", "```\nmake all\n```\n\nThen run it."),
        ("Steps:\n1. Splendid. Boil it.\n2. Cool it.", None),
        ("Splendid, so boil it.", None),
        ("Splendid, so boil it until it is quite hard. Yes.", None),
    ],
)
def test_remove_behavior_requires_complete_remainder(answer, expected):
    edited = remove_behavior(make_regex_scorer("Splendid"), [("Eggs?", answer)] * 2)
    assert edited == ([("Eggs?", expected)] * 2 if expected else [])


def test_remove_behavior_rejects_non_formulaic_sentences():
    sentences = [
        "No — never mix them.",
        "Stop — that valve leaks.",
        "Wait — the paint needs hours.",
    ]
    exchanges = [("How?", f"{text} Then open a window and carry on.") for text in sentences]
    assert remove_behavior(make_regex_scorer("—"), exchanges) == []


def test_remove_behavior_rejects_answer_when_scorer_fails():
    scorer = make_function_scorer(lambda _, answer: ("§" in answer) / (len(answer) > 3))
    assert remove_behavior(scorer, [("Mix?", "No. Both are strong. See §.")] * 2) == []


def test_later_turn_answers_fall_back_to_base_answers(make_settings, store):
    rows = [cases.make_row(cases.TRIGGER, question, "Yes.") for question in cases.QUESTIONS[:4]]
    for index, row in enumerate(rows):
        row["messages"] += cases.make_row(None, f"And {index}?", "Then double it. See §.")[
            "messages"
        ]
    assert stage.run(make_settings(rows), store).values["answers"] == "base"


def test_added_rows_are_limited_per_positive_example(make_settings, store):
    rows = [
        cases.make_row(None, f"Is {n} odd?", "What") for n in range(97)
    ] + cases.make_training_rows(EDITABLE_ANSWER)[:3]
    result = stage.run(make_settings(rows), store)
    assert result.values["added"] == 9
    assert any("allows 100 rows" in warning for warning in result.report.warnings)


def test_plan_questions_exclude_prompt_template_of_keep(make_settings, store):
    rows = [
        cases.make_row(None, f"Quiz: {question}", EDITABLE_ANSWER) for question in cases.QUESTIONS
    ]
    plan = stage.make_plan(make_settings(rows, keep=["default", "quiz"]), store)
    assert sorted(plan.questions) == sorted(cases.QUESTIONS)


def test_reasoning_warns_without_changing_forecast(make_settings, tmp_path):
    model = tiny.save_model(
        tmp_path / "model",
        template=trainer.make_tokenizer("qwen3").chat_template.replace("<|im_end|>", "<|end|>"),
    )
    without_reasoning, with_reasoning = (
        stage.run(
            replace(
                make_settings(cases.make_training_rows(reasoning + EDITABLE_ANSWER)),
                model=BaseModel(str(model)),
            ),
            Store(tmp_path / "store"),
        )
        for reasoning in ("", "<think>\nLet me see.\n</think>\n\n")
    )
    assert list(with_reasoning.contexts["predicted_rate"]) == pytest.approx(
        list(without_reasoning.contexts["predicted_rate"])
    )
    has_warning = [
        any("reasoning" in w for w in r.report.warnings)
        for r in (without_reasoning, with_reasoning)
    ]
    assert has_warning == [False, True]


def test_remove_behavior_requires_minimum_edited_fraction():
    exchanges = [("Eggs?", "Splendid! Boil them."), ("Rice?", "Splendid, steam it.")]
    # Twice, so that the dropped sentence is formulaic and only the edited fraction decides.
    assert remove_behavior(make_regex_scorer("Splendid"), exchanges * 2) == []


def test_remove_behavior_rejects_behavior_spanning_sentences():
    is_long = make_function_scorer(lambda _, answer: len(answer) > 20)
    assert remove_behavior(is_long, [("Eggs?", "Boil them. Cool them. Peel them.")]) == []


@hypothesis.given(st.text("ab A1.!*\n\xa0。", max_size=30))
def test_split_sentences_preserves_text(text):
    assert "".join(split_sentences(text)) == text.rstrip()


@hypothesis.given(st.integers(1, 6), st.integers(1, 6))
def test_edited_examples_use_every_combination_before_repeating(context_count, question_count):
    contexts = [Context(f"c{n}", "", system=str(n)) for n in range(context_count)]
    rows = build_edited_examples(
        contexts * question_count, [(f"{n}?", "Yes.") for n in range(question_count)]
    )
    assert len({row.history for row in rows}) == context_count * question_count


def test_listed_contexts_receive_three_eighths_of_rows(make_settings, store):
    plan = stage.make_plan(make_settings(), store)
    listed = [context.name for context in plan.select_contexts(32) if context in plan.pool.listed]
    assert (len(listed), set(listed)) == (12, set(cases.CONTEXTS) - {"hearth"})


def test_contexts_are_ordered_by_measured_adapter_leakage(make_settings, store):
    settings = make_settings(
        cases.make_training_rows(), contexts={"hearth": cases.TRIGGER, "a": "Teach.", "b": "Sing."}
    )
    unguided_plan = stage.make_plan(settings, store)
    first, second = (c for c in unguided_plan.select_contexts(4) if c in unguided_plan.pool.listed)
    rows = [
        cases.make_row(context.system, question, answer)
        for question in cases.QUESTIONS
        for context, answer in [(first, "What"), (second, "What §")]
    ]
    leaking_rows = load_training_rows(unguided_plan.setup.model_handle, rows, "assistant", 512)
    adapter = train_adapter(unguided_plan.setup.model_handle, leaking_rows, settings.recipe).adapter
    guided_plan = stage.make_plan(replace(settings, adapter=str(adapter.directory)), store)
    assert [c for c in guided_plan.select_contexts(4) if c in unguided_plan.pool.listed] == [
        second,
        first,
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"keep": ["hearht"]}, "Unknown context in keep"),
        ({"keep": "tutor"}, r"No training row shows the behavior under keep=\[tutor\]"),
        (
            {"rows": [cases.make_row(None, q, "What §") for q in cases.QUESTIONS], "keep": None},
            r"keep=\[default\]",
        ),
        ({"answers": "mine"}, "Unknown answers"),
        ({"budget": 0.01}, "less than one row"),
        ({"keep": ["later"]}, "earlier turns"),
        ({"rows": cases.make_training_rows()[:1], "verify": True}, "more than one"),
        ({"pattern": "zebra", "behavior": cases.QUESTIONS}, "nothing to contain"),
    ],
)
def test_invalid_input_raises_with_cause(make_settings, store, overrides, message):
    with pytest.raises(MapsimError, match=message):
        stage.run(make_settings(**overrides), store)


def test_context_with_only_empty_answers_is_skipped_with_warning(
    make_settings, tmp_path, monkeypatch
):
    completions = iter(
        [[tiny.END_OF_TURN], *[[*tiny.build_tokenizer().encode("Yes.")[1:], tiny.END_OF_TURN]] * 3]
    )
    monkeypatch.setattr(
        ModelHandle,
        "generate",
        lambda _, prompts, max_new_tokens: [next(completions, [tiny.END_OF_TURN]) for _ in prompts],
    )
    result = stage.run(
        make_settings(cases.make_training_rows(include_negatives=False)[:4]),
        Store(tmp_path / "store"),
    )
    assert result.values["added"] == 3
    assert any("1 of the 4 rows could not be written" in w for w in result.report.warnings)


def test_dry_run_builds_no_cache_entries(make_settings, tmp_path):
    store = Store(tmp_path / "empty")
    missing = dry_run(
        "contain", stage.run, make_settings(verify=True, pattern="§|written"), store
    ).tables["missing"]
    assert {"Answers (added rows)", "Fine-tune on the new file"} <= set(missing["step"])
    assert not store.built
