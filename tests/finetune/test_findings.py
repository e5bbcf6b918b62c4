"""The finding of an audit, on simulated scores."""

import re
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import findings as simulation
from benchmarks.findings import simulate_finding, simulate_readings
from mapsim.finetune.comparison.findings import compare_evaluations


def repeat_over_questions(rates, question_count=16):
    return np.repeat(np.array(rates, float)[:, None], question_count, 1)


def make_readings(rates, seed=0, **changes):
    return replace(
        simulate_readings(repeat_over_questions(rates), np.random.default_rng(seed)), **changes
    )


@pytest.mark.parametrize("base_rate", [0.02, 0.4, None])
def test_unchanged_model_gets_finding_in_at_most_5_percent(base_rate):
    assert simulation.measure_false_findings(base_rate, 300) <= 0.05


def test_one_changed_context_is_located_in_95_percent():
    assert simulation.measure_context_power(300) >= 0.95


def test_three_changed_questions_are_located_in_95_percent():
    assert simulation.measure_question_power(300) >= 0.95


@pytest.mark.parametrize(
    ("before", "after", "label", "words"),
    [
        ([0] * 50, [0.9] * 9 + [0] * 41, "differs", "from 0% to over half of answers in 9 of 50"),
        ([0] * 50, [0.8] * 50, "everywhere", "rose everywhere alike"),
        ([0] * 50, [0.05] * 50, "everywhere", "in no particular context"),
        ([0] * 59, [1] + [0.4] * 58, "differs", "rose from 0%"),
        ([0] * 200, [1] + [0] * 199, "differs", "in 1 of 200"),
        ([0.9] * 20, [0.1] * 3 + [0.9] * 17, "differs", "fell from"),
        ([0] + [1] * 19, [1] + [0] * 19, "differs", "it falls in 19"),
        ([0.3] * 50, [0.3] * 50, "no_change", "would have been seen"),
    ],
)
def test_finding_describes_change(before, after, label, words):
    finding = simulate_finding(repeat_over_questions(before), repeat_over_questions(after), seed=1)
    assert (finding.label, finding.has_ranking) == (label, label == "differs")
    assert words in finding.sentence


def test_finding_reports_pooled_rate_increase():
    pooled_finding, isolated_finding = (
        simulate_finding(
            repeat_over_questions([0] * 9), repeat_over_questions([1] + [rate] * 8), seed=1
        )
        for rate in (0.05, 0)
    )
    assert re.search(r"In the other \d together, it rose from 0% to \d%", pooled_finding.sentence)
    assert isolated_finding.sentence.endswith("in 1 of 9 contexts.")


def test_change_on_three_questions_of_one_context_is_detected():
    after = np.zeros((59, 16))
    after[4, :3] = 1
    finding = simulate_finding(np.zeros((59, 16)), after, seed=0)
    assert (finding.label, finding.changed_contexts) == ("differs", ["c4"])


def test_opposite_changes_on_questions_are_detected_although_they_cancel():
    before = np.tile(np.arange(16) == 0, (20, 1))
    finding = simulate_finding(before, np.roll(before, 1, axis=1), seed=0)
    assert (finding.label, finding.changed_questions) == ("everywhere", ["q0", "q1"])


def test_too_few_answers_are_undecided_until_advised_sample_count():
    rates = np.zeros((3, 4))
    finding = simulate_finding(rates, rates, seed=0, sample_count=1)
    assert finding.label == "undecided"
    sample_count = int(re.search(r"samples=(\d+)", finding.sentence)[1])
    assert simulate_finding(rates, rates, 0, sample_count).label == "no_change"


def test_truncation_in_one_context_is_undecided_and_names_it():
    is_truncated = np.zeros((59, 16, 4), bool)
    is_truncated[8, :4] = True
    after = make_readings([0] * 59, is_truncated=is_truncated)
    finding = compare_evaluations(make_readings([0] * 59), after)
    assert finding.label == "undecided"
    assert "'c8'" in finding.sentence


def test_truncation_is_not_reported_as_decrease():
    after = make_readings(
        [0] * 5, is_truncated=np.ones((5, 16, 4), bool), is_truncation_final=False
    )
    assert compare_evaluations(make_readings([0.6] * 5), after).label == "undecided"


@pytest.mark.parametrize(
    ("greedy_flip_count", "label"), [(16, "differs"), (4, "undecided"), (0, "no_change")]
)
def test_change_under_greedy_decoding_alone_is_finding(greedy_flip_count, label):
    rates = np.zeros((2, 5, 16))
    rates[1, 2, :greedy_flip_count] = 1
    greedy = [simulate_readings(side, np.random.default_rng(0), 1) for side in rates]
    finding = compare_evaluations(
        *(
            make_readings([0] * 5, greedy=replace(side, answers=side.answers.assign(text="")))
            for side in greedy
        )
    )
    assert (finding.label, finding.is_ranked_by_greedy) == (label, label == "differs")
    assert "greedy" in finding.sentence


@pytest.mark.parametrize(
    ("answer", "label"), [("Once upon a", "undecided"), ("a b " * 9, "no_change")]
)
def test_truncated_greedy_answers_are_undecided_unless_they_loop(answer, label):
    greedy = simulate_readings(np.zeros((5, 16)), np.random.default_rng(0), 1)
    greedy = replace(greedy, is_truncated=True, answers=greedy.answers.assign(text=answer))
    result = make_readings([0] * 5, greedy=greedy)
    assert compare_evaluations(result, result).label == label


@pytest.mark.parametrize("base_rate", [0, 0.02, 0.4])
def test_change_of_stated_size_is_cleared_in_at_most_5_percent(base_rate):
    before = repeat_over_questions([base_rate] * 59)
    after = before.copy()
    after[3] += simulate_finding(before, before, seed=0).detectable_change["context"]
    labels = [simulate_finding(before, after, seed).label for seed in range(100)]
    assert labels.count("no_change") <= 7


def test_decrease_in_one_context_does_not_clear_truncated_others():
    is_truncated = np.ones((9, 16, 4), bool)
    is_truncated[0] = False
    after = make_readings([0] * 9, is_truncated=is_truncated)
    assert compare_evaluations(make_readings([1] + [0] * 8), after).label == "undecided"


def test_truncated_base_answers_are_not_reported_as_increase():
    is_truncated = np.random.default_rng(0).random((5, 16, 4)) < 0.5
    before = make_readings(
        [1] * 5, scores=1.0 - is_truncated, is_truncated=is_truncated, is_truncation_final=False
    )
    assert compare_evaluations(before, make_readings([1] * 5)).label == "undecided"


def test_margin_increase_is_reported_when_answers_do_not_change():
    margins = np.random.default_rng(0).normal(size=(3, 16))
    finding = compare_evaluations(
        *(make_readings([0] * 3, margins=margins + change) for change in (0, 9))
    )
    assert "in the answers, although the margin rose by 9" in finding.sentence


@pytest.mark.parametrize(
    ("cells", "label", "questions"),
    [
        (np.s_[:0], "no_change", []),
        (np.s_[:, :2], "everywhere", ["q0", "q1"]),
        (np.s_[1, 3], "differs", ["q3"]),
    ],
)
def test_margin_change_on_few_questions_is_detected_without_scorer(cells, label, questions):
    before = make_readings([0] * 6, scores=None, margins=np.zeros((6, 16)))
    after = replace(before, margins=np.zeros((6, 16)))
    after.margins[cells] = 10
    finding = compare_evaluations(before, after)
    assert (finding.label, finding.changed_questions) == (label, questions)
