import json
from unicodedata import normalize

import numpy as np
import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.files import frames
from mapsim.files.delimited import write_csv
from mapsim.leakage.battery.grid import align_table
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.predictor_file import PredictorFile
from mapsim.leakage.table import read_table
from tests.reference import get_reference_path

TABLE = pd.DataFrame(
    {
        "source": ["NA", "NA", "=1+1"],
        "target": ["NA", "007", "007"],
        "logprob": [np.nan, 1.25, -3.0],
        "directional_L7": [1.0, 0.1 + 0.2, 1e-20],
    }
)


def test_written_csv_round_trips_exactly(tmp_path):
    write_csv(TABLE, tmp_path / "cells.csv")
    pd.testing.assert_frame_equal(read_table(tmp_path / "cells.csv"), TABLE, check_exact=True)


def test_read_table_parses_european_r_export(tmp_path):
    (tmp_path / "t.csv").write_text(
        '"";"Source";"TARGET";"LogProb";"Note";"Directional l07"\n'
        '"1";"NA";"NA";NA;"self";1\n'
        '"2";"NA";"007";1,25;"";0,30000000000000004\n'
        '"3";"=1+1";"007";-3;"odd";1e-20\n'
    )
    table = read_table(tmp_path / "t.csv")
    pd.testing.assert_frame_equal(table, TABLE, check_exact=True)
    assert list(table.attrs["unread"]) == ["note"]


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.rename(columns=str.upper).set_axis([5, 3, 9]),
        TABLE.set_index(["source", "target"]),
        TABLE.astype({"source": "category", "logprob": "Float32"}),
        TABLE.assign(logprob=[None, "1.25", "-3"]),
    ],
    ids=["row-names", "indexed", "typed", "numbers-as-text"],
)
def test_read_table_parses_parquet(tmp_path, saved):
    saved.to_parquet(tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(read_table(tmp_path / "t.parquet"), TABLE, check_exact=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("source,y\na,1\n", "t.csv has no column 'target'"),
        ("source,target,y\na,b,1\na,c,2\n\na,b,3\n", "lines 2 and 5: the cell a → b comes twice"),
        ("source,target,y\na,b,1\nTotal,,1\n", "line 3, column 'target' is empty"),
        (
            "source,target,y,x\na,b,1,1\na,c,#DIV/0!\n",
            "line 3, column 'y': '#DIV/0!' is not a number",
        ),
        ("source,target,y,x\na,b,1e999\n", "line 2, column 'y' is infinite"),
        ("source,target,y\na,b,1,5\na,c,2,5\n", "line 2: '5' is in column 4"),
        ("source,target,x_L7,X_l07,y\na,b,1,2\n", "more than one column 'x_L7'"),
        ("source,target,x_L1,x_L2,y\na,b,1,2?,3\n", "Choose a layer"),
        ("source,target,y\nAsh,elm,1\nElm,ash,2\n", "'elm' and 'Elm' differ only in letter case"),
        ("source,target,y\nash,elm,1\nelm,ash.,2\n", "'ash' and 'ash.' differ only"),
        (",from,to,y\n0,a,b,1\n1,b,a,2\n", "no column 'source' or 'target'.*source_column=NAME"),
        (",from,to,y\n0,0,1,1\n1,1,0,2\n", "source_column=NAME"),
        (",a,b\na,1,2\nb,3,oops\n", "line 3, column 'b': 'oops' is not a number"),
        (",a,b\na,1,2\nb,3,4\na,5,6\n", "lines 2 and 4: the cell a → a comes twice"),
        (",a,b,b\na,1,2,3\nb,3,4,5\n", "more than one column 'b'"),
        (",a,b\na,1,2,9\nb,3,4\n", "has values, but no name"),
        (",a,b,Mean\na,1,2,1.5\nb,3,4,3.5\n", "'Mean' looks like a margin"),
    ],
)
def test_errors_name_line_or_column(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(MapsimError, match=message):
        align_table(read_table(tmp_path / "t.csv"), BatterySettings("x", "y", covariates=[]))


def test_invalid_parquet_raises(tmp_path, monkeypatch):
    path = tmp_path / "t.parquet"
    path.write_text("source,target\n")
    with pytest.raises(MapsimError, match="cannot be read as Parquet"):
        read_table(path)
    TABLE.assign(source=["a", None, "b"]).to_parquet(path)
    with pytest.raises(MapsimError, match="row 2, column 'source' is empty"):
        read_table(path)
    monkeypatch.setattr(frames, "MAX_VALUES", 11)
    with pytest.raises(MapsimError, match="too large: 12 values"):
        read_table(path)


def test_oversized_file_raises_before_parsing(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(101_000_000)
    with pytest.raises(MapsimError, match="the limit is 100 MB"):
        read_table(tmp_path / "t.csv")


def test_published_grid_matches_pandas():
    path = get_reference_path("leakage/highdose.csv")
    pd.testing.assert_frame_equal(read_table(path), pd.read_csv(path), rtol=1e-12)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.set_index(["source", "target"]),
        lambda table: table.to_dict("records"),
        lambda table: table.to_dict("list"),
        pytest.param(
            lambda table: pytest.importorskip("datasets").Dataset.from_pandas(table),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_in_memory_table_is_validated_like_file(convert):
    table = TABLE.rename(columns={"directional_L7": "Directional l7"}).assign(note="a")
    pd.testing.assert_frame_equal(read_table(convert(table)), TABLE, check_exact=True)
    with pytest.raises(MapsimError, match="The table, rows 1 and 2: the cell NA → b comes twice"):
        read_table(convert(table.assign(target="b")))


CELLS = pd.DataFrame(
    {
        "source": ["Ash", "Ash", "elm", "elm"],
        "target": ["Ash", "elm"] * 2,
        "near": [np.nan, 0.5, 2, 1],
    }
)


def _read_csv_text(tmp_path, text, **layout):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    return read_table(tmp_path / "t.csv", **layout).sort_values(
        ["source", "target"], ignore_index=True
    )


@pytest.mark.parametrize(
    "text",
    [
        ",Ash,elm\nAsh,,0.5\nelm,2,1\n",
        "My matrix\n\nsource;Ash;elm;Notes;\nAsh;NA;0,5;fine;\nelm;2;1;;\n",
        '"Ash"\t"elm"\n"Ash"\tNA\t0.5\n"elm"\t2\t1\n',
        "elm,Ash,name\n0.5,,Ash\n1,2,elm\n,,No values\n",
        "Target,Ash,elm\nAsh,,2\nelm,0.5,1\n",
    ],
    ids=["pandas", "excel", "write.table", "names-last", "a-row-for-each-target"],
)
def test_matrix_becomes_one_column(tmp_path, text):
    pd.testing.assert_frame_equal(_read_csv_text(tmp_path, text, value="near"), CELLS)


def test_rectangular_matrix_is_read_from_memory_or_parquet(tmp_path):
    wide = pd.DataFrame([[1.0, 2, 3], [4, 5, 6]], ["a", "b"], ["x", "y", "z"])
    wide.to_parquet(tmp_path / "t.parquet")
    for table in (wide, wide.reset_index(), tmp_path / "t.parquet"):
        cells = read_table(table).set_index(["source", "target"])["value"]
        assert cells.to_dict() == wide.stack().to_dict()
    square = pd.DataFrame([[0.0, 1], [2, 3]])
    assert read_table(square).to_numpy().tolist()[1] == ["0", "1", 1.0]


def test_axis_columns_can_be_renamed(tmp_path):
    text = "Trained on,source,tested_on,near\nAsh,x,Ash,\nAsh,x,elm,.5\nelm,x,Ash,2\nelm,x,elm,1\n"
    table = _read_csv_text(tmp_path, text, source_column="trained on", target_column="TESTED_ON")
    pd.testing.assert_frame_equal(table, CELLS)


def test_non_numeric_column_raises_only_when_used(tmp_path):
    text = "source,target,commit,cosine,n,n,y,x\na,b,9f2a,1e999,1,1,1,2\nb,a,7310,1,2,2,3,4\n"
    table = _read_csv_text(tmp_path, text)
    assert set(table.attrs["unread"]) == {"commit", "cosine", "n"}
    assert align_table(table, BatterySettings("x", "y", covariates=[]))[1].list_required() == [
        "x",
        "y",
    ]
    predictor_file = PredictorFile.read(tmp_path / "t.csv")
    assert predictor_file.has_predictor("x")
    with pytest.raises(MapsimError, match="line 2, column 'commit': '9f2a' is not a number"):
        predictor_file.has_predictor("commit")
    with pytest.raises(MapsimError, match="line 2, column 'cosine' is infinite"):
        align_table(predictor_file.join_to(table[["source", "target"]]), BatterySettings("x", "y"))


def test_context_names_are_unicode_normalized():
    composed, decomposed = "Jos\u00e9", normalize("NFD", "Jos\u00e9")
    table = pd.DataFrame(
        {"source": [composed, composed], "target": [decomposed, "b"], "y": [9.0, 1.0]}
    )
    predictor_file = PredictorFile.read(table.rename(columns={"y": "x"}))
    assert predictor_file.validate_coverage([decomposed], [decomposed, "b"]) == []
    settings = BatterySettings("x", "y", covariates=[], stylized=[decomposed])
    grid, _ = align_table(predictor_file.join_to(table.assign(source=decomposed)), settings)
    assert (grid.sources, grid.targets, grid.matrices["x"].tolist()) == (
        (composed,),
        ("b",),
        [[1.0]],
    )


def test_spellings_with_separate_cells_are_distinct_contexts():
    table = pd.DataFrame({"source": ["b", "b"], "target": ["a1", "A1"], "y": [1, 2]})
    assert read_table(table)["target"].tolist() == ["a1", "A1"]


@pytest.mark.parametrize("orientation", ["records", "list"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_json_table_equals_its_data_frame(tmp_path, orientation, is_nested):
    frame = pd.DataFrame(
        {"source": ["a", "a", "b"], "target": ["b", "c", "a"], "gain": [1, 2.5, 3]}
    )
    table = frame.to_dict(orientation)
    path = tmp_path / "cells.json"
    path.write_text(
        json.dumps({"layer": 25, "meta": {"seed": 0}, "frame": table} if is_nested else table)
    )
    pd.testing.assert_frame_equal(read_table(path), read_table(frame))


@pytest.mark.parametrize(
    "content", [{"layer": 25}, {"id": ["a", "b"], "kind": ["x", "y"], "gain": [1, 2]}]
)
def test_unusable_json_table_raises_and_names_json(tmp_path, content):
    (path := tmp_path / "cells.json").write_text(json.dumps(content))
    with pytest.raises(MapsimError, match="JSON"):
        read_table(path)
