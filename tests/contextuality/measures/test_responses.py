from itertools import product

import pandas as pd
import pytest

from mapsim.contextuality.measures import cycle_measures, read_models
from mapsim.errors import MapsimError

COUNTS = {("p", "q"): [9, 1, 2, 8], ("q", "r"): [7, 2, 1, 10], ("r", "p"): [1, 8, 9, 2]}
EXPECTED_CNT = 0.8  # s_odd is 2.1 and Δ 0.3


def iter_joint_counts(outcomes=("no", "yes")):
    for context, counts in COUNTS.items():
        yield from (
            (context, *row) for row in zip(product(outcomes, outcomes), counts, strict=True)
        )


def make_wide_frame(outcomes=("no", "yes")):
    rows = [
        dict(zip(c, answers, strict=True))
        for c, answers, n in iter_joint_counts(outcomes)
        for _ in range(n)
    ]
    return pd.DataFrame(rows)


def make_paired_frame():
    rows = [
        (c[0], answers[0], c[1], answers[1], count) for c, answers, count in iter_joint_counts()
    ]
    return pd.DataFrame(rows, columns=["Question 1", "Answer 1", "Question 2", "Answer 2", "Count"])


def write_and_read(tmp_path, frame, observables=(), **csv_options):
    frame.to_csv(tmp_path / "survey.csv", **{"index": False} | csv_options)
    return read_models(tmp_path / "survey.csv", observables)["survey"]


@pytest.mark.parametrize(
    "frame",
    [
        make_wide_frame(),
        make_wide_frame(("-", "+")),
        make_wide_frame((-1, 1))
        .sample(frac=1, random_state=0)
        .assign(ID=range(60), gender=["f", "m"] * 30),
        make_wide_frame()
        .replace("yes", "Yes ")
        .assign(context=["A"] * 20 + ["B"] * 20 + ["C"] * 20),
        pd.DataFrame(
            [dict(zip(c, answers, strict=True), n=n) for c, answers, n in iter_joint_counts()]
        ),
        make_paired_frame(),
        pd.DataFrame(
            [(b, a, *n, "a note") for (a, b), n in COUNTS.items()],
            columns=["second", "first", "yy", "yn", "ny", "nn", "notes"],
        ),
        pd.DataFrame(
            [(*c, *n) for c, n in COUNTS.items()], columns=["a", "b", "00", "01", "10", "11"]
        ),
        pd.DataFrame(
            [(f"({a}, {b})", *n) for (a, b), n in COUNTS.items()],
            columns=["context", "++", "+-", "-+", "--"],
        ),
    ],
)
def test_all_layouts_give_same_model(tmp_path, frame):
    saved = [
        write_and_read(tmp_path, frame),
        write_and_read(tmp_path, frame, sep=";", decimal=",", index=True),
    ]
    for model in [*saved, read_models(frame)["model"]]:
        assert model.respondents.tolist() == [20, 20, 20]
        assert cycle_measures(model).cnt == pytest.approx(EXPECTED_CNT)


@pytest.mark.parametrize(
    "names", ["x a y b", "alice_setting alice_outcome bob_setting bob_outcome"]
)
def test_bell_settings_are_distinct_per_party(tmp_path, names):
    rows = [(x, a, y, a ^ (x & y)) for x, y, a in product([0, 1], repeat=3)]
    model = write_and_read(tmp_path, pd.DataFrame(rows, columns=names.split()))
    assert (len(model.scenario.outcome_counts), cycle_measures(model).cnt) == (4, 2)


def test_order_column_defines_contexts(tmp_path):
    rows = [("ab", 0, 0, "f"), ("ab", 1, 1, "m"), ("ba", 0, 1, "f"), ("ba", 1, 0, "m")]
    frame = pd.DataFrame(rows, columns=["order", "a", "b", "gender"])
    assert cycle_measures(write_and_read(tmp_path, frame, ["A", "b"])).cnt == 2
    with pytest.raises(MapsimError, match=r"survey\.csv: expected at least 2 contexts, got 1"):
        write_and_read(tmp_path, frame.drop(columns="order"))
    with pytest.raises(MapsimError, match="Unknown column in observables: 'c'"):
        write_and_read(tmp_path, frame, ["a", "c"])


def test_notes_report_dropped_rows_extra_outcomes_and_ignored_columns(tmp_path):
    frame = pd.concat([make_wide_frame(), pd.DataFrame([{"p": "yes"}, {"p": "yes", "q": "yse"}])])
    notes = " ".join(write_and_read(tmp_path, frame.assign(age=range(62))).notes)
    for expected in ["1 of 62 respondents", "'q' has 3 outcomes: no, yes, yse", "not read: age"]:
        assert expected in notes


def test_sparse_extra_column_raises_instead_of_dropping_context(tmp_path):
    frame = make_wide_frame().assign(remark=["late"] + [None] * 59)
    with pytest.raises(MapsimError, match=r"only p, q than p, q, remark"):
        write_and_read(tmp_path, frame)
    assert write_and_read(tmp_path, frame, ["p", "q", "r"]).respondents.sum() == 60


@pytest.mark.parametrize(("count", "message"), [(0.5, "integer, got 0.5"), (None, "is empty")])
def test_invalid_count_raises_with_location(tmp_path, count, message):
    with pytest.raises(MapsimError, match=f"line 2, column 'count'.*{message}"):
        write_and_read(tmp_path, make_paired_frame().assign(Count=count))
