import csv

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.files.delimited import read_delimited, write_csv


@pytest.fixture
def read_csv_text(tmp_path):
    def read_csv_text(text, required=("question",)):
        (tmp_path / "in.csv").write_bytes(text.encode())
        return read_delimited(tmp_path / "in.csv", required)

    return read_csv_text


@pytest.mark.parametrize(
    "text",
    [
        'question,topic\n"Why, then?",sky\nHow?,\n',
        "\ufeffQuestion;TOPIC\r\nWhy, then?;sky\r\nHow?;\r\n",
        "question\ttopic\n Why, then? \tsky\nHow?\n",
        "sep=;\nquestion;topic;;\nWhy, then?;sky;;\n;;;\nHow?;;;\n",
        'My "best questions,,\n\n,question,topic\n,"Why, then?",sky\n,How?,\n',
        '"","question","topic"\n"1","Why, then?","sky"\n"2","How?",""\n',
        '"question"\t"topic"\n"1"\t"Why, then?"\t"sky"\n"2"\t"How?"\t""\n',
    ],
    ids=["plain", "excel", "tabs", "sep-line", "title", "write.csv", "write.table"],
)
def test_read_delimited_returns_same_table_for_every_dialect(read_csv_text, text):
    assert read_csv_text(text).to_dict("list") == {
        "question": ["Why, then?", "How?"],
        "topic": ["sky", ""],
    }


@pytest.mark.parametrize(
    "text",
    [
        'question\nWell, why; or "how"?\nA, b\n',
        'question\n"Well, why; or ""how""?"\n"A, b"\n',
        '"question"\n"1"\t"Well, why; or ""how""?"\n"2"\t"A, b"\n',
    ],
)
def test_single_column_keeps_commas(read_csv_text, text):
    assert read_csv_text(text)["question"].tolist() == ['Well, why; or "how"?', "A, b"]


def test_index_is_line_number(read_csv_text):
    frame = read_csv_text('Title\n\nquestion,topic\n"Two\nlines",a\n\nOne\u2028line,b\nLast,c')
    assert frame["question"].to_dict() == {4: "Two\nlines", 7: "One\u2028line", 8: "Last"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("question\n\n", "header but no rows"),
        ("Title\nprompt;topic\na;b\n", "no column 'question'. Its header reads: prompt, topic"),
        ("question,Question\na,b\n", "more than one column 'question'"),
        ("question,topic\nHow?,a\nWhy, then?,sky\n", "line 3: 'sky' is in column 3"),
        ('question,topic\nHow?,a\n"Why,b\nWho?,c\n', "line 3: cannot be split"),
    ],
)
def test_invalid_table_error_names_location(read_csv_text, text, message):
    with pytest.raises(MapsimError, match=message):
        read_csv_text(text)


def test_write_csv_escapes_formulas(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", "+a", "-b", "@c", "\t=d", "e=f"], "value": -1.5})
    write_csv(frame, tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        names, values = zip(*csv.reader(file), strict=True)
    assert names == ("'=name", "'=1+1", "'+a", "'-b", "'@c", "'\t=d", "e=f")
    assert set(values[1:]) == {"-1.5"}


def test_write_csv_adds_bom_only_for_non_ascii(tmp_path):
    for name, expected_prefix in [("plain", b"name"), ("※", b"\xef\xbb\xbfname")]:
        write_csv(pd.DataFrame({"name": [name]}), tmp_path / "out.csv")
        assert (tmp_path / "out.csv").read_bytes().startswith(expected_prefix)


@settings(derandomize=True, max_examples=60, deadline=None)
@hypothesis.given(
    st.lists(
        st.tuples(
            st.text("'=+-@\",; \n\ta1※").map(str.strip), st.floats(allow_nan=False, width=32)
        ),
        min_size=1,
    )
)
def test_write_csv_round_trips(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    frame = pd.DataFrame(rows, columns=["name", "single"]).astype({"single": np.float32})
    frame["double"] = frame["single"].astype(float) / 3
    write_csv(frame, path)
    loaded = read_delimited(path, ["name"])
    assert loaded["name"].tolist() == frame["name"].tolist()
    for column in ("single", "double"):
        assert [float(text) for text in loaded[column]] == frame[column].tolist()
