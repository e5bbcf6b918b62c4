"""The Python API: `mapsim.run` and the stage functions."""

import copy
import logging
import sys

import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from transformers import AutoModelForCausalLM

import mapsim
from mapsim.lm.inference.model import LanguageModel
from tests import tiny
from tests.command import patch_figure_rendering, read_results, run_command

BATTERY_KEYS = {"inference": {"bootstrap_draws": 50, "permutation_draws": 50}, "tracker": "none"}
PANEL_KEYS = {"contexts": ["assistant", "pirate"], "bank": 10, "probes": 2, "training": 2}
GENERATE_KEYS = {
    "stage": "generate",
    "panel": PANEL_KEYS | {"max_new_tokens": 3},
    "tracker": "none",
}


@pytest.fixture(autouse=True)
def isolated_working_directory(table_directory, monkeypatch):
    monkeypatch.chdir(table_directory)
    with patch_figure_rendering():
        yield
    mapsim.unload()


def test_import_loads_no_heavy_dependency(tmp_path):
    code = "import sys, mapsim; print(*sys.modules); mapsim.run; print(*sys.modules)"
    root = str(next(iter(mapsim.__path__)) + "/..")
    stdout = run_command(tmp_path, "-c", code, command=[sys.executable], PYTHONPATH=root).out
    modules_after_import, modules_after_access = (set(line.split()) for line in stdout.splitlines())
    assert "hydra" not in modules_after_import
    assert "hydra" in modules_after_access
    assert not {"numpy", "pandas", "torch", "wandb"} & modules_after_access


def test_in_memory_table_matches_file_and_is_not_saved(table_directory):
    from datasets import Dataset

    frame = pd.read_csv("t.csv")
    expected = mapsim.battery(table_directory / "t.csv", "x", **BATTERY_KEYS)
    for table in [frame, frame.to_dict("records"), Dataset.from_pandas(frame)]:
        result = mapsim.battery(table, predictor="x", folder="job", **BATTERY_KEYS)
        assert (result.rho, result.ci, result.verdict) == (
            expected.rho,
            expected.ci,
            expected.verdict,
        )
        assert "in memory>" in (result.folder / ".hydra" / "config.yaml").read_text()
    assert result.to_dict() == read_results(table_directory / "job")
    assert len(result.cells) == 24
    assert result.report.title in repr(result)
    assert result._repr_html_().startswith('<iframe srcdoc="&lt;!')

    predictor_table = frame[["source", "target"]].assign(value=-frame["x"])
    joined = mapsim.battery(frame, predictor_file=predictor_table, **BATTERY_KEYS)
    assert joined.rho == pytest.approx(-expected.rho)


def test_dotted_and_nested_keys_are_merged_and_text_is_literal(tiny_model):
    text = r"Be ${brief}, 'please' [\d]\ "
    keys = GENERATE_KEYS | {
        "panel.suffix": text,
        "contexts": {"assistant": "Be kind.", "pirate": "Arr."},
    }
    result = mapsim.run(model=tiny_model, dry_run=True, **keys)
    assert result.planned == "generate"
    saved = OmegaConf.load(result.folder / ".hydra" / "config.yaml")
    assert (saved.panel.suffix, saved.panel.bank, saved.model.name) == (text, 10, str(tiny_model))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lyaer": 3}, "Did you mean 'layer'"),
        ({"rank": 4}, "Did you mean 'recipe.rank'"),
        ({"recipe": {"rnak": 4}}, "Did you mean 'recipe.rank'"),
        ({"dose": "low"}, "Unknown dose 'low'"),
        ({"dose": 3}, "dose"),
        ({"dose": ["lowdose", "highdose"]}, "dose takes one choice"),
        ({"folds": "many"}, "'many'"),
        ({"folds": object()}, "folds takes a number"),
        ({"table": print}, "A table is a path"),
        ({"model": 3}, "model= takes a Hub name"),
        ({"study": "leak"}, "Unknown study 'leak'"),
        ({"launcher": "joblib"}, "use a loop"),
        ({"study": "deposon", "endpoint": "http://me:hunter2@localhost"}, "key_variable"),
    ],
)
def test_invalid_argument_raises_mapsim_error(keys, message):
    with pytest.raises(mapsim.MapsimError, match=message):
        mapsim.run(**keys, tracker="none")


def test_caller_hydra_and_logging_state_is_restored(tmp_path):
    def get_global_state():
        loggers = [logging.getLogger(), logging.getLogger("mapsim")]
        return [
            (logger.level, logger.propagate, list(logger.handlers)) for logger in loggers
        ], list(sys.path)

    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        before = get_global_state()
        assert mapsim.battery("t.csv", "x", dry_run=True).planned == "battery"
        assert (compose("theirs").answer, get_global_state()) == (42, before)


def test_model_is_cached_until_unload(tiny_model, monkeypatch):
    loads, load = [], LanguageModel.load
    monkeypatch.setattr(
        LanguageModel, "load", lambda *arguments: loads.append(arguments) or load(*arguments)
    )
    for store, expected in [("a", 1), ("b", 1), ("c", 2)]:
        assert mapsim.run(model=tiny_model, store={"dir": store}, **GENERATE_KEYS).store["built"]
        assert len(loads) == expected
        if store == "b":
            mapsim.unload()


def test_loaded_model_is_unmodified_and_keyed_by_its_weights(tiny_model):
    keys = {
        "stage": "grid",
        "tracker": "none",
        **tiny.STUDY_OVERRIDES,
        "panel.contexts": PANEL_KEYS["contexts"],
    }
    hf_model = AutoModelForCausalLM.from_pretrained(tiny_model).train()
    before = copy.deepcopy(hf_model)
    expected = mapsim.run(model=tiny_model, engine={"device": "cpu"}, **keys)
    pd.testing.assert_frame_equal(mapsim.run(model=hf_model, **keys).cells, expected.cells)

    assert (repr(hf_model), hf_model.training) == (repr(before), True)
    assert hf_model.config._attn_implementation == before.config._attn_implementation
    assert all(weight.requires_grad for weight in hf_model.parameters())
    torch.testing.assert_close(hf_model.state_dict(), before.state_dict(), rtol=0, atol=0)

    assert not mapsim.run(model=hf_model, **keys).store["built"]
    with torch.no_grad():
        hf_model.lm_head.weight[0] += 1
    assert mapsim.run(model=hf_model, **GENERATE_KEYS).store["built"]["answers"]
