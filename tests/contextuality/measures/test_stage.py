import json

import pandas as pd
import pytest

from mapsim.contextuality.measures import read_models
from mapsim.contextuality.stages import measures
from mapsim.contextuality.stages.settings import MeasuresStage
from mapsim.errors import MapsimError
from mapsim.store import Store
from tests import command
from tests.contextuality.measures.dense_reference import make_cycle_contexts

SAME, OTHER = [0.5, 0, 0, 0.5], [0, 0.5, 0.5, 0]
PRISM = {"contexts": make_cycle_contexts(3), "table": [SAME, SAME, OTHER]}


@pytest.fixture
def write_models(tmp_path):
    def save(value):
        (tmp_path / "mine.json").write_text(json.dumps(value))
        return tmp_path / "mine.json"

    return save


def run_stage(path):
    config = MeasuresStage(models=str(path))
    return measures.run(config, Store(path.parent / "store"))


def test_command_judges_example_models(tmp_path):
    models = f"models={command.ROOT / 'examples' / 'models.json'}"
    arguments = ["study=contextuality", "stage=measures", models, "tracker=none"]
    process = command.run_command(tmp_path, *arguments, command=command.COMMAND)
    assert [process.results[key] for key in ["instances", "sheaf", "cbd", "cycles"]] == [3, 1, 2, 2]
    assert [model["cnt"] for model in process.results["models"]] == pytest.approx([1.2, 0.6, 0])
    assert list(pd.read_csv(process.output_directory / "models.csv")["cf"]) == pytest.approx(
        [0.6, 0.35, 0.1]
    )


@pytest.mark.parametrize(
    ("value", "names"),
    [
        (PRISM, ["mine"]),
        ({"Contexts": PRISM["contexts"], "TABLE": PRISM["table"], "CF": 1}, ["mine"]),
        ([PRISM, PRISM | {"name": "prism"}], ["1", "prism"]),
        ({"about": "two prisms", "A": PRISM, "table": PRISM}, ["A", "table"]),
    ],
)
def test_read_models_accepts_each_json_layout(write_models, value, names):
    models = read_models(write_models(value))
    assert list(models) == names
    assert all(model.vector.tolist() == SAME + SAME + OTHER for model in models.values())


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([], "no model"),
        ({"contexts": make_cycle_contexts(3)}, "has no 'table'"),
        ([PRISM | {"name": "a"}] * 2, "two models named 'a'"),
        ({"p": PRISM | {"table": [SAME]}}, "model 'p': table has 1 rows, expected 3"),
        (PRISM | {"contexts": ["ab", "bc", "ca"]}, "context 1 must be a list"),
        (PRISM | {"contexts": [["a", "a"]]}, "context 1.*duplicate.*'a'"),
        (PRISM | {"outcomes": {"x0": 2}}, "outcomes.*'x1'"),
        (PRISM | {"outcomes": "01"}, "outcomes of 'x0'.*got '01'"),
        (PRISM | {"outcomes": ["y", "y"]}, "'x0'.*duplicate.*'y'"),
        (
            [PRISM, {"contexts": make_cycle_contexts(30), "table": [SAME] * 30}],
            "model '2': .*too large",
        ),
    ],
)
def test_invalid_models_file_raises(write_models, value, message):
    with pytest.raises(MapsimError, match=message):
        run_stage(write_models(value))


def test_undecided_rounded_verdict_warns(write_models):
    # With 1/3 and 1/6 in place of these decimals, CNT is 0.
    same, other = [0.3334, 0.1666, 0.1666, 0.3334], [0.1666, 0.3334, 0.3334, 0.1666]
    rounded = PRISM | {"table": [same, same, other]}
    result = run_stage(write_models({"rounded": rounded, "clear": PRISM}))
    assert [model["cbd"] for model in result.values["models"]] == [None, True]
    (warning,) = result.report.warnings
    assert warning.startswith("rounded: Rounding could change a verdict.")


def test_in_memory_counts_have_intervals():
    counts = {"contexts": make_cycle_contexts(2), "counts": [[90, 10, 10, 90], [50, 50, 50, 50]]}
    result = measures.run(MeasuresStage(models=counts, confidence=0.9), None)
    (model,) = result.to_dict()["models"]
    assert 0 < model["cnt_low"] < model["cnt"] == 0.8 < model["cnt_high"]
    assert (model["basis"], result.cbd, result.undecided["cbd"]) == ("counts", 1, 0)
    assert result.tables["respondents"]["respondents"].tolist() == [200, 200]


def test_misspelled_observable_warns(write_models):
    result = run_stage(write_models(PRISM | {"contexts": [["a", "b"], ["b", "c"], ["c", "A"]]}))
    assert result.values["cycles"] == 0
    assert result.report.warnings[0].endswith("was meant: 'a', 'A'.")
