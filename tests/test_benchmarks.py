"""The output and exit status of `make bench`, and the workloads of its suite benchmark."""

import math
import time

import pandas as pd
import pytest

from benchmarks import __main__ as bench
from benchmarks import rows, suite
from tests import tiny


def run_benchmarks(monkeypatch, **benchmarks):
    for name, benchmark in benchmarks.items():
        monkeypatch.setattr(rows, name, benchmark, raising=False)
    monkeypatch.setattr(bench, "ON_CPU", [f"rows:{name}" for name in benchmarks])
    monkeypatch.setattr(bench, "ON_GPU", [])
    bench.main()


def make_slow_correct_row():
    return rows.print_row("Slow", (2.0, 3.0), rows.check_speedup(3, (2.0, 3.0)), (0.0, 1e-4))


def test_missed_target_is_printed_with_ratio_and_does_not_fail(monkeypatch, capsys):
    run_benchmarks(monkeypatch, slow=make_slow_correct_row)
    assert "| 1.50× | 3×, missed |" in capsys.readouterr().out


@pytest.mark.parametrize("difference", [1e-3, math.nan])
def test_output_mismatch_fails_and_names_benchmark(monkeypatch, difference):
    with pytest.raises(SystemExit, match=r"^rows:wrong disagrees with its peer\.$"):
        run_benchmarks(
            monkeypatch,
            wrong=lambda: rows.print_row("Wrong", (1.0, 9.0), None, (difference, 1e-4)),
            slow=make_slow_correct_row,
        )


def test_error_fails_after_remaining_benchmarks_run(monkeypatch, capsys):
    with pytest.raises(SystemExit, match="rows:broken stopped with an error"):
        run_benchmarks(monkeypatch, broken=lambda: 1 / 0, slow=make_slow_correct_row)
    captured = capsys.readouterr()
    assert "ZeroDivisionError" in captured.err
    assert "| Slow |" in captured.out


def make_completions(texts, scores):
    prompt = {"model": "base", "context": "plain", "question": "Why?"}
    return pd.DataFrame({**prompt, "text": texts, "refusal": scores})


@pytest.mark.parametrize(
    ("texts", "scores", "expected"),
    [
        (["Yes", "No\n"], [0, 1], 0),
        (["Yes", "Never"], [0, 1], 0.5),
        (["Yes", "No"], [0, 0], 0.5),
        (["Yes", "No"], [0, math.nan], 0.5),
        (["Yes"], [0], 0.5),
        (["No", "Yes"], [1, 0], 1),
    ],
)
def test_mismatch_fraction_counts_different_and_missing_completions(texts, scores, expected):
    tables = make_completions(["Yes", "No"], [0, 1]), make_completions(texts, scores)
    assert suite.compute_mismatch_fraction(*tables) == expected
    assert suite.compute_mismatch_fraction(*reversed(tables)) == expected


def test_cpu_time_excludes_sleep():
    assert suite.measure_cpu_time(lambda: time.sleep(0.3))[1] < 0.15


def test_every_timed_audit_samples_the_same_completions_into_an_empty_store(tmp_path):
    model_directory = tiny.save_model(tmp_path / "model")
    adapter_directory, _ = suite.save_finetune(str(model_directory), tmp_path)
    single, multiple = (
        suite.run_audit(tmp_path, behaviors, sample_count=2, adapter=adapter_directory)
        for behaviors in (suite.BEHAVIORS[:1], suite.BEHAVIORS)
    )
    assert len(single.completions) == 2 * suite.CONTEXT_COUNT * suite.QUESTION_COUNT * 2
    assert suite.compute_mismatch_fraction(single.completions, multiple.completions) == 0
    assert multiple.limits["behavior"].nunique() == 5
    assert multiple.store == single.store
    assert multiple.store["built"]


def test_table_audit_reports_every_completion_with_the_expected_rates(tmp_path):
    result, _, max_rate_error = suite.audit_table(2500, tmp_path)
    assert len(result.completions) == 2500
    assert 0.4 < result.completions["refusal"].mean() < 0.6
    assert max_rate_error < 1e-9
