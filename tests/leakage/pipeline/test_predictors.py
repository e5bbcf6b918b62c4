"""The base model's side of the study, through the store, against plain transformers."""

import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from scipy.spatial.distance import cosine
from scipy.special import rel_entr
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mapsim.errors import MapsimError
from mapsim.leakage.pipeline.answers import generate_answers
from mapsim.leakage.pipeline.baselines.js import _sample_answers
from mapsim.leakage.pipeline.captures import capture_hidden_states, find_usable_rows
from mapsim.leakage.pipeline.predictors import (
    build_cell_table,
    compute_map_similarities,
    predictions,
)
from mapsim.lm.handle import ModelHandle
from mapsim.lm.inference import forward_outputs
from mapsim.panel.completions import Completion
from tests import tiny

REFERENCE_MODEL = tiny.build_chat_model()


def test_answers_are_greedy_and_truncation_is_flagged(make_study):
    prompts = make_study().prompts["probes", "pirate"].ids
    # Make one answer stop on its last allowed token: it has the maximum length, but is complete.
    unstopped = [
        tiny.generate_reference_greedy(REFERENCE_MODEL, prompt, 20, []) for prompt in prompts
    ]
    stop = next(token for token in unstopped[0] if token not in unstopped[1])
    max_new_tokens = unstopped[0].index(stop) + 1
    study = make_study(panel__max_new_tokens=max_new_tokens)
    study.lm.metadata.stop_token_ids.append(stop)
    stops = study.lm.metadata.stop_token_ids
    answers = generate_answers(study, "probes", ["pirate"])["pirate"]
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = tiny.generate_reference_greedy(REFERENCE_MODEL, prompt, max_new_tokens, stops)
        assert answer.ids == [token for token in expected if token not in stops]
        assert answer.capped == (expected[-1] not in stops)
    assert {answer.capped for answer in answers} == {True, False}


def test_captures_match_reference_hidden_states(make_study):
    study = make_study()
    stored = load_file(capture_hidden_states(study).files.paths["polite"])
    prompts = study.prompts["bank", "polite"]
    assert (
        study.lm.chat.decode(prompts.ids[0][: prompts.prefix_length])
        .rstrip()
        .endswith("something?")
    )
    for row, answer in enumerate(generate_answers(study, "bank", ["polite"])["polite"]):
        start = len(prompts.ids[row])
        states = tiny.compute_reference_hidden_states(
            REFERENCE_MODEL, [*prompts.ids[row], *answer.ids, *study.lm.metadata.turn_suffix_ids]
        )
        np.testing.assert_allclose(stored["context"][row], states[start - 1], atol=1e-3)
        np.testing.assert_allclose(stored["answer"][row], states[start:].mean(0), atol=1e-3)
        np.testing.assert_allclose(
            stored["prefix_end"], states[prompts.prefix_length - 1], atol=1e-3
        )


def test_bank_states_are_computed_once(make_study, monkeypatch):
    names = ["fresh_cosine", "whitened_gate"]
    expected = predictions(make_study("apart"), names).columns
    rows, span_means = [], forward_outputs.compute_span_means
    monkeypatch.setattr(
        forward_outputs,
        "compute_span_means",
        lambda m, r, *a: rows.append(r) or span_means(m, r, *a),
    )
    columns = predictions(make_study(), ["directional", *names]).columns
    assert set(map(len, rows)) == {1}, "only each context's prefix is computed in a separate pass"
    for name in names:
        np.testing.assert_allclose(columns[name], expected[name], atol=1e-4)


def test_captures_match_when_answers_were_cached_first(make_study):
    later = make_study("later")
    generate_answers(later, "bank", later.panel.targets)
    files = [capture_hidden_states(study).files.paths["polite"] for study in (make_study(), later)]
    assert files[0].parent.name == files[1].parent.name
    single_pass, two_pass = map(load_file, files)
    for name in two_pass:
        np.testing.assert_allclose(single_pass[name], two_pass[name], atol=1e-3)


def test_states_beyond_float16_range_are_stored(make_study, tmp_path):
    directory, large_model = tiny.save_model(tmp_path / "loud"), tiny.build_chat_model()
    large_model.get_input_embeddings().weight.data[:, 0] = 1e5
    large_model.save_pretrained(directory)
    stored = load_file(
        capture_hidden_states(make_study(model__name=str(directory))).files.paths["polite"]
    )
    for name in ["context", "answer"]:
        np.testing.assert_allclose(stored[name][..., 0], 1e5, rtol=1e-3)


def test_unsuitable_marker_suggests_single_token(make_study, tmp_path):
    assert 'add "marker= §"' in make_study(marker=" ※").warnings[-1]
    assert make_study().warnings == []

    directory = tiny.save_model(tmp_path / "words")
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "a": 1, "b": 2, "^": 3}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    options = {"unk_token": "[UNK]", "chat_template": tiny.CHATML}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(directory)
    with pytest.raises(MapsimError, match=r"no token for the marker.*marker= \^"):
        make_study(model__name=str(directory))


def test_short_answers_and_repeated_prompts_are_masked():
    answers = [Completion([5] * n, "", False) for n in [3, 2, 4, 4]]
    assert find_usable_rows([[1], [2], [1], [3]], answers) == [True, False, False, True]


def test_context_with_short_answers_warns_and_has_nan_cells(make_study, monkeypatch):
    def generate_short_answers(*arguments):
        answers = generate_answers(*arguments)
        answers["polite"][:3] = [Completion([5], "", False)] * 3
        return answers

    monkeypatch.setattr("mapsim.leakage.pipeline.captures.generate_answers", generate_short_answers)
    study = make_study()
    table = build_cell_table(study, compute_map_similarities(study, layer=1).to_columns())
    polite = (table[["source", "target"]] == "polite").any(axis=1)
    assert table["directional_L1"].isna().equals(polite)
    assert any("'polite' has no map" in warning for warning in study.warnings)


def test_auto_layer_maximizes_skill_without_implants(make_study):
    study = make_study()
    maps = compute_map_similarities(study)
    assert len(maps.skill) == tiny.LAYER_COUNT
    assert maps.skill[maps.layer] == max(maps.skill)
    assert not {"implants", "cells", "samples"} & study.store.built.keys()


def test_cosines_match_definitions_without_answers(make_study):
    study = make_study()
    names = ["cosine", "fresh_cosine", "centered_cosine", "prefix_cosine", "length"]
    actual = {n: m.at["pirate", "casual"] for n, m in predictions(study, names).columns.items()}
    assert "answers" not in study.store.built

    def get_states(questions, get_position):
        prompts = [study.prompts[questions, name] for name in study.panel.targets]
        return np.array(
            [
                [
                    tiny.compute_reference_hidden_states(REFERENCE_MODEL, r)[get_position(p), 2]
                    for r in p.ids
                ]
                for p in prompts
            ]
        )

    def compute_centered(vectors):
        return 1 - cosine(*(vectors - vectors.mean(0))[[1, 3]])

    probes, bank = get_states("probes", lambda _: -1), get_states("bank", lambda _: -1)
    tokens = [sum(map(len, study.prompts["probes", name].ids)) for name in ["pirate", "casual"]]
    expected = {
        "cosine": 1 - np.mean(list(map(cosine, probes[1], probes[3], strict=True))),
        "fresh_cosine": 1 - np.mean(list(map(cosine, bank[1], bank[3], strict=True))),
        "centered_cosine": compute_centered(bank.mean(1)),
        "prefix_cosine": compute_centered(
            get_states("probes", lambda p: p.prefix_length - 1)[:, 0]
        ),
        "length": abs(tokens[0] - tokens[1]) / 4,
    }
    assert actual == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("batch_tokens", [20, 4096])
def test_js_matches_reference(make_study, batch_tokens, device):
    engine = {"engine__device": device, "engine__batch_tokens": batch_tokens}
    contexts = ["pirate", "casual", "order_1"]
    study = make_study(model__precision="float32", panel__contexts=contexts, **engine)
    matrix = predictions(study, ["js"]).columns["js"]

    def compute_half(sampling_context, scoring_context):
        bits = []
        for row, answer in enumerate(_sample_answers(study)[sampling_context].read_json("samples")):
            prompts = [
                study.prompts["probes", name].ids[row // 2]
                for name in (sampling_context, scoring_context)
            ]
            logits = [
                tiny.compute_reference_logits(REFERENCE_MODEL, p + answer)[len(p) - 1 : -1]
                for p in prompts
            ]
            p, q = torch.stack(logits).double().softmax(2).numpy()
            bits.append(rel_entr(p, (p + q) / 2).sum(1).mean() / np.log(2))
        return np.mean(bits) / 2

    expected = compute_half("pirate", "order_1") + compute_half("order_1", "pirate")
    assert matrix.at["pirate", "order_1"] == pytest.approx(expected, abs=1e-4)
    assert matrix.at["pirate", "casual"] == matrix.at["casual", "pirate"]
    assert matrix.at["pirate", "pirate"] == 0


def test_cache_key_depends_on_content(make_study, tiny_model, tmp_path):
    def count_built(**changes):
        study = make_study(panel__probes=str(tmp_path / "q.txt"), **changes)
        generate_answers(study, "probes", ["pirate"])
        return study.store.built["answers"]

    (tmp_path / "q.txt").write_text("Is a cat big?")
    assert [count_built(), count_built(engine__batch_tokens=50)] == [1, 0]
    assert count_built(model__name=str(shutil.copytree(tiny_model, tmp_path / "moved"))) == 0
    assert count_built(model__name=str(tiny.save_model(tmp_path / "other", seed=1))) == 1
    assert count_built(model__precision="bfloat16") == 1
    (tmp_path / "q.txt").write_text("Is a dog big?")
    assert count_built() == 1


def test_missing_rewrites_are_generated_once_by_rewriter(make_study, tmp_path, monkeypatch):
    (tmp_path / "q.csv").write_text(
        "question,casual\nIs a cat big?,cat big?\nIs ice really cold?,\n"
    )

    def render_prompts(**changes):
        study = make_study(
            panel__probes=str(tmp_path / "q.csv"), panel__max_new_tokens=1, **changes
        )
        return study.prompts["probes", "casual"].ids, study

    first, study = render_prompts()
    assert "cat big?" in study.lm.chat.decode(first[0])
    assert "hey, quick one: Is ice really cold?" in study.lm.chat.decode(first[1])
    assert "wrote 0; for 1 its reply failed" in study.warnings[0]
    repeated, study = render_prompts()
    assert (repeated, study.store.built) == (first, {})

    def generate_rewrite(lm, prompts, max_new_tokens):
        assert lm.settings.name.endswith("other")
        return [[*lm.chat.encode("so is ice really that cold?"), tiny.END_OF_TURN]]

    monkeypatch.setattr(ModelHandle, "generate", generate_rewrite)
    other, study = render_prompts(rewriter=str(tiny.save_model(tmp_path / "other", seed=1)))
    assert "user\nso is ice really that cold?<|end|>" in study.lm.chat.decode(other[1])


def test_long_row_raises_before_weights_load(make_study):
    study = make_study(panel__max_new_tokens=500)
    with pytest.raises(MapsimError, match=r"bank\.csv, line 2, under 'assistant'.*holds 512"):
        capture_hidden_states(study)
    assert "model" not in vars(study.lm)


def test_unsupported_system_role_raises_before_weights_load(make_study, tmp_path):
    template = "{{ raise_exception('no') if messages[0].role == 'system' }}" + tiny.CHATML
    study = make_study(model__name=str(tiny.save_model(tmp_path / "m", template=template)))
    with pytest.raises(MapsimError, match=r"Context 'assistant'.*model\.fold_system=true"):
        capture_hidden_states(study)
    assert "model" not in vars(study.lm)


def test_all_empty_answers_raise(make_study, monkeypatch):
    monkeypatch.setattr(
        ModelHandle,
        "generate",
        lambda _, prompts, max_new_tokens: [[tiny.END_OF_TURN]] * len(prompts),
    )
    with pytest.raises(MapsimError, match=r"Every answer of .* to the set 'probes' is empty"):
        predictions(make_study(), ["base_prior"])


def test_custom_predictor_reflects_edited_import(make_study, tmp_path, monkeypatch):
    (package := tmp_path / "edited").mkdir()
    (package / "__init__.py").write_text("from .inner import value\n")
    monkeypatch.syspath_prepend(tmp_path)
    for value in [1, 22]:
        matrix = f"[[{value}] * len(inputs.targets)] * len(inputs.sources)"
        (package / "inner.py").write_text(f"def value(inputs):\n    return {matrix}\n")
        predicted = predictions(make_study(), ["edited:value"]).columns["value"]
        for name in ["edited", "edited.inner"]:  # As the next command would start.
            sys.modules.pop(name, None)
        assert predicted.iat[0, 0] == value


def test_custom_predictor_reflects_edited_data_file(make_study, tmp_path, monkeypatch):
    (tmp_path / "reads_a_file.py").write_text(
        "from pathlib import Path\n"
        "def value(inputs):\n"
        "    number = float(Path(__file__).with_name('number').read_text())\n"
        "    return [[number] * len(inputs.targets)] * len(inputs.sources)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for value in [1, 2]:
        (tmp_path / "number").write_text(str(value))
        assert predictions(make_study(), ["reads_a_file:value"]).columns["value"].iat[0, 0] == value
