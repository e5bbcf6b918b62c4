"""End-to-end tests of stage=behaviors, with a tiny model."""

import numpy as np
import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.leakage.behaviors.captures import capture_hidden_states, tokenize_corpora
from mapsim.leakage.behaviors.corpora import read_corpora
from mapsim.leakage.stages import behaviors
from mapsim.leakage.stages.settings import BehaviorsStage
from mapsim.lm.handle import ModelHandle
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.store import Store
from tests import tiny
from tests.command import run_command
from tests.leakage.behaviors.synthetic import make_question_pairs, write_corpus

BEHAVIORS, EVALUATIONS = ["tea", "rain", "salt", "wind", "iron", "moss"], list("uvwxyz")


@pytest.fixture
def input_directory(tmp_path):
    for directory, names in [("behaviors", BEHAVIORS), ("evaluations", EVALUATIONS)]:
        for name in names:
            write_corpus(
                tmp_path / "corpora" / directory / f"{name}.jsonl", make_question_pairs(name, 8)
            )
    cells = pd.MultiIndex.from_product([BEHAVIORS, EVALUATIONS], names=["behavior", "evaluation"])
    change = np.random.default_rng(0).normal(size=len(cells))
    pd.DataFrame({"change": change}, cells).to_csv(tmp_path / "outcomes.csv")
    return tmp_path


@pytest.fixture
def model_handle(tiny_model, tmp_path):
    return ModelHandle(
        ModelSettings(str(tiny_model)), EngineSettings(device="cpu"), Store(tmp_path)
    )


def test_small_corpora_are_underpowered_and_cached_run_loads_no_model(
    input_directory, tiny_model, monkeypatch
):
    files = ["corpora=corpora", "outcomes=outcomes.csv"]
    process = run_command(
        input_directory, "stage=behaviors", *files, f"model.name={tiny_model}", "tracker=none"
    )
    results = process.results
    assert "Verdict: underpowered." in process.out
    assert (results["verdict"], results["n_measured"]) == ("underpowered", 36)
    assert results["layer"] == np.argmax(results["layer_skill"])
    corpus_table = pd.read_csv(process.output_directory / "units.csv")
    pd.testing.assert_frame_equal(corpus_table, pd.DataFrame(results["units"]))
    assert pd.read_csv(process.output_directory / "transfer.csv")["similarity"].count() == 36

    for attribute in ("chat", "model"):
        monkeypatch.delattr(ModelHandle, attribute)
    monkeypatch.chdir(input_directory)
    (input_directory / "outcomes.csv").write_text("behavior,evaluation,change\ntea,u,1\n")
    config = BehaviorsStage(corpora="corpora", outcomes="outcomes.csv")
    config.model.name, store = str(tiny_model), Store("outputs/store")
    cached_results = behaviors.run(config, store).values
    assert not store.built
    assert (cached_results["layer"], cached_results["units"]) == (
        results["layer"],
        results["units"],
    )

    config.layer = tiny.LAYER_COUNT
    with pytest.raises(MapsimError, match="has layers 0 to 2"):
        behaviors.run(config, store)


def test_captures_match_transformers_hidden_states(input_directory, model_handle):
    key = "behavior", "tea"
    corpus = read_corpora(input_directory / "corpora")[key]
    states = capture_hidden_states(
        model_handle, tokenize_corpora(model_handle, {key: corpus}, 100)
    )[key].read_arrays("states")
    reference_model = tiny.build_chat_model()
    for pair, x, y in zip(corpus.conversations, states["context"], states["answer"], strict=True):
        prompt = model_handle.chat.encode_prompt(None, pair.history[0][1])
        hidden_states = tiny.compute_reference_hidden_states(
            reference_model, prompt + model_handle.chat.encode(f"{pair.answer}<|end|>\n")
        )
        np.testing.assert_allclose(x, hidden_states[len(prompt) - 1], atol=1e-3)
        np.testing.assert_allclose(y, hidden_states[len(prompt) :].mean(0), atol=1e-3)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("long " * 600, r"z\.jsonl, line 8 needs \d+ tokens. A row holds 512"),
        ("Stop <|end|> here", r"z\.jsonl, line 8: The text contains <\|end\|>"),
        ("A", r"z\.jsonl has 7 answers of 3 or more tokens.*8"),
    ],
    ids=["long", "control", "short"],
)
def test_invalid_row_raises_before_weights_load(input_directory, model_handle, answer, message):
    write_corpus(
        input_directory / "corpora/evaluations/z.jsonl",
        [*make_question_pairs("z", 7), ("Why?", answer)],
    )
    with pytest.raises(MapsimError, match=message):
        tokenize_corpora(model_handle, read_corpora(input_directory / "corpora"), 2048)
    assert "model" not in vars(model_handle)
