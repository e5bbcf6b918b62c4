import numpy as np
import pandas as pd
import pytest

from mapsim.files.numbers import parse_numbers


def parse_cells(cells, separator):
    frame = pd.DataFrame({"x": cells}, index=pd.RangeIndex(2, len(cells) + 2, name="line"))
    return parse_numbers("t.csv", frame, separator)


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1.234", "-2", "+.5", "1E-3", "−4."], ",", [1.234, -2, 0.5, 0.001, -4]),
        (["1,234", "2"], ";", [1.234, 2]),
        (["1,234", "0,500", "1,5e-2"], "\t", [1.234, 0.5, 0.015]),
        (["1.234", "2.5"], ";", [1.234, 2.5]),
        (["", "NA", "#N/A", "NaN", "1"], ",", [np.nan] * 4 + [1]),
        (["", "NA"], ",", [np.nan] * 2),
    ],
)
def test_parse_numbers_accepts_both_decimal_marks(cells, separator, expected):
    np.testing.assert_array_equal(parse_cells(cells, separator)[0]["x"], expected)


@pytest.mark.parametrize(
    ("cells", "separator", "message"),
    [
        (["1", "about 2"], ",", "line 3, column 'x': 'about 2' is not a number"),
        (["1", "1_000"], ",", "'1_000' is not a number"),
        (["12%", "15%"], ",", "'12%' is not a number"),
        (["1.234,5"], ";", "'1.234,5' is not a number"),
        (["12", "1,234"], ",", "line 3, column 'x': '1,234' could mean 1234 or 1.2340"),
        (["12", "1,234"], "\t", "could mean"),
        (["12", "1.234"], ";", "could mean"),
        (["1.234", "0,5", "0,7"], ";", "line 2, column 'x': '1.234' has '.' where other numbers"),
    ],
)
def test_parse_numbers_reports_ambiguous_or_invalid_cells(cells, separator, message):
    numbers, errors = parse_cells(cells, separator)
    assert "x" not in numbers
    assert message in errors["x"]


def test_other_columns_resolve_only_ambiguous_decimal_marks():
    def parse_columns(**columns):
        return parse_numbers("t.csv", pd.DataFrame(columns), ",")[0].to_dict("list")

    assert parse_columns(x=["1,234"], y=["0,5"]) == {"x": [1.234], "y": [0.5]}
    assert parse_columns(x=["1.234"], y=["0,5"]) == {"y": [0.5]}
    assert parse_columns(x=["0,5"], version=["2.1"], note=["run 1, again."]) == {
        "x": [0.5],
        "version": [2.1],
    }
