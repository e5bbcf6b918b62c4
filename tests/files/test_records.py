import json

import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.files.records import read_records

FLAT_ROWS = [
    {"Prompt": "A, b\u2028?", "completion": ' Two\n"lines" '},
    {"Prompt": "é", "note": "n"},
]
NESTED_ROWS = [
    {"messages": [{"role": "user", "content": "Hi"}], "label": True},
    {"messages": [{"role": "user", "content": "Ho"}]},
]


def read_fields(source):
    return [row.fields for row in read_records(source, "train")]


def write_json_lines(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def test_read_records_returns_same_rows_for_every_format(tmp_path):
    frame = pd.DataFrame(FLAT_ROWS)
    frame.to_csv(tmp_path / "a.csv")
    frame.to_csv(tmp_path / "excel.csv", sep=";", index=False, encoding="utf-8-sig")
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "array.json", orient="records", indent=2)
    frame.to_json(tmp_path / "lines.json", orient="records", lines=True)
    for source in [FLAT_ROWS, frame, *tmp_path.iterdir()]:
        assert read_fields(source) == FLAT_ROWS, source


def test_csv_allows_spaces_after_commas_and_blank_lines(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, completion\n  \nHi, "Ho, ho"\n')
    assert read_fields(tmp_path / "a.csv") == [{"prompt": "Hi", "completion": "Ho, ho"}]


@pytest.mark.parametrize("title", ["My data", "My data;;", 'Exported, today\n\n"By, Ann";'])
def test_csv_title_lines_are_skipped(title, tmp_path):
    (path := tmp_path / "a.csv").write_text(f'{title}\n"Prompt";completion;\nHi, you;question;\n')
    (row,) = read_records(path, "train")
    assert row.fields == {"Prompt": "Hi, you", "completion": "question"}
    assert row.line_number == len(path.read_text().splitlines())


def test_nested_lists_round_trip_through_parquet_and_pandas(tmp_path):
    pd.DataFrame(NESTED_ROWS).to_parquet(path := tmp_path / "a.parquet")
    frame = pd.read_parquet(path)
    assert (
        read_fields(path)
        == read_fields(frame)
        == read_fields(frame.to_dict("records"))
        == NESTED_ROWS
    )


def test_dataset_is_read_from_memory_disk_and_name(tmp_path, monkeypatch):
    import datasets

    mixed = [*NESTED_ROWS, {"messages": [{"role": "tool", "content": {"rain": [1, "much"]}}]}]
    dataset = datasets.Dataset.from_list(mixed, on_mixed_types="use_json")
    datasets.DatasetDict(train=dataset, test=dataset.take(1)).save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert (
        read_fields(dataset)
        == read_fields(tmp_path / "saved")
        == read_fields(tmp_path / "a.parquet")
        == mixed
    )

    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, split: calls.append((*a, split)) or FLAT_ROWS
    )
    for name in ["lab/rows-v0.1", "lab/rows:test[:5]", "lab/rows:en:test"]:
        assert read_fields(name) == FLAT_ROWS
    assert calls == [
        ("lab/rows-v0.1", None, None),
        ("lab/rows", None, "test[:5]"),
        ("lab/rows", "en", "test"),
    ]


def test_row_locations_name_their_file(tmp_path):
    first, second = write_json_lines(tmp_path / "a.jsonl", FLAT_ROWS), tmp_path / "b.jsonl"
    second.write_bytes(b'\r\n{"Prompt": "c"}\r\n')
    locations = [f"{first}, line 1", f"{first}, line 2", f"{second}, line 2"]
    for source in [[first, str(second)], str(tmp_path / "*.jsonl")]:
        assert [row.location for row in read_records(source, "train")] == locations
    assert [row.location for row in read_records(FLAT_ROWS, "train")] == [
        "train, row 1",
        "train, row 2",
    ]


@pytest.mark.parametrize("name", ["trian", "dta/train.jsonl", "data/trian", "data/*.jsonl"])
def test_mistyped_path_is_not_requested_from_hub(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("mapsim.files.records._download_dataset")
    (tmp_path / "data").mkdir()
    with pytest.raises(MapsimError, match=r"no such file\.$"):
        read_fields(name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": "\xe9"}', "line 2: not UTF-8"),
        ("a.jsonl", b'{"a": 1}\n{"a"', "line 2, column 5: not valid JSON"),
        ("a.jsonl", b"\n", "no rows"),
        ("a.json", b'[{"a": 1}, 2]', "row 2: expected an object"),
        ("a.csv", b'a,b\n"1\n",2\n1,2,3', "line 4: more cells"),
        ("a.csv", b"a,b,\n1,Yes, it is", "line 2: more cells"),
        ("a.parquet", b"a", "cannot be read as Parquet"),
    ],
)
def test_invalid_file_error_names_location(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MapsimError, match=message):
        read_fields(tmp_path / name)
