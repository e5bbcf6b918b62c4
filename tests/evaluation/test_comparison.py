"""`compare_models` against per-context reference computations, and on a large table."""

import time
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from mapsim.evaluation.comparison import compare_models
from mapsim.evaluation.results import BehaviorInfo
from mapsim.stats.proportions import compute_paired_difference_ci, compute_wilson_ci

RATE, NUMERIC = {"score": BehaviorInfo("f", True, True)}, {"score": BehaviorInfo("f", False, True)}


def make_table(scores_by_group, greedy=False):
    """Return the rows for arrays of shape (question_count, sample_count), by model and context."""
    rows = [
        (model, context, f"q{question}", sample, score)
        for (model, context), scores in scores_by_group.items()
        for (question, sample), score in np.ndenumerate(scores)
    ]
    table = pd.DataFrame(rows, columns=["model", "context", "question", "sample", "score"])
    errors = np.where(table["score"].isna(), "No verdict", None)
    return table.assign(greedy=greedy, text="An answer", truncated=False, score_error=errors)


def get_estimate(row, name):
    return row[[name, f"{name}_low", f"{name}_high"]].tolist()


def test_rates_match_reference_with_unequal_sample_counts():
    generator = np.random.default_rng(0)
    counts = {("base", "z"): 2, ("tuned", "z"): 7, ("base", "a"): 3, ("tuned", "a"): 3}
    scores = {group: 1.0 * (generator.random((6, n)) < 0.4) for group, n in counts.items()}
    comparison = compare_models(make_table(scores), RATE).set_index("context")
    assert comparison["answer_count"].to_dict() == {"z": 42, "a": 18}
    assert comparison["tuned_greedy"].isna().all()
    for (model, context), values in scores.items():
        expected = np.ravel(compute_wilson_ci(values[None]))
        assert get_estimate(comparison.loc[context], model) == pytest.approx(expected)
    expected = compute_paired_difference_ci(scores["base", "a"][None], scores["tuned", "a"][None])
    assert get_estimate(comparison.loc["a"], "change") == pytest.approx(np.ravel(expected))
    expected_change = scores["tuned", "z"].mean() - scores["base", "z"].mean()
    assert comparison.loc["z", "change"] == pytest.approx(expected_change)


def test_numeric_change_matches_paired_t_interval():
    base, tuned = np.random.default_rng(0).poisson(40, (2, 8, 3)).astype(float)
    row = compare_models(make_table({("base", "a"): base, ("tuned", "a"): tuned}), NUMERIC).iloc[0]
    expected = stats.ttest_rel(tuned.mean(1), base.mean(1)).confidence_interval()
    assert get_estimate(row, "change") == pytest.approx([(tuned - base).mean(), *expected])


def test_greedy_rows_and_other_behaviors_rows_stay_out_of_rates():
    zeros, ones = np.zeros((4, 1)), np.ones((4, 1))
    sampled = make_table({("base", "a"): zeros, ("tuned", "a"): zeros})
    greedy = make_table({("base", "a"): zeros, ("tuned", "a"): ones}, greedy=True)
    other = sampled.assign(question="Another", score=np.nan, truncated=True)
    row = compare_models(pd.concat([sampled, greedy, other]), RATE).iloc[0]
    assert row[["tuned", "tuned_greedy", "answer_count", "truncated"]].tolist() == [0, 1, 4, 0]
    assert compare_models(greedy, RATE).loc[0, ["tuned", "tuned_greedy"]].tolist() == [1, 1]


def test_truncated_answers_widen_interval_under_default_limit():
    table = make_table(dict.fromkeys([("base", "a"), ("tuned", "a")], np.zeros((20, 4))))
    table["truncated"] = table["model"].eq("tuned") & (table["sample"] < 2)
    row = compare_models(table, RATE).iloc[0]
    assert (row.tuned, row.truncated) == (0, 0.5)
    assert min(row.tuned_high, row.change_high) > 0.5
    assert compare_models(table, NUMERIC).loc[0, "change_high"] == np.inf
    assert compare_models(table, RATE, is_truncation_final=True).loc[0, "tuned_high"] < 0.2


@pytest.mark.parametrize(("behaviors", "high"), [(RATE, 1), (NUMERIC, np.inf)])
def test_context_without_any_score_has_no_value(behaviors, high):
    table = make_table({("base", "a"): np.zeros((4, 2)), ("tuned", "a"): np.full((4, 2), np.nan)})
    row = compare_models(table, behaviors).iloc[0]
    assert np.isnan([row.tuned, row.change]).all()
    assert row.tuned_high == high


def test_large_table_with_one_deep_context_takes_seconds():
    groups = product(["base", "tuned"], map(str, range(1000)))
    scores = dict.fromkeys(groups, np.eye(10, 4)) | {("tuned", "0"): np.ones((10, 2004))}
    table = make_table(scores)
    start_time = time.process_time()
    comparison = compare_models(table, RATE)
    assert time.process_time() - start_time < 3
    assert len(table) == 100_000
    assert comparison["tuned"].tolist() == pytest.approx([1] + [0.1] * 999)
