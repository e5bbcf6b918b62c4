"""The fine-tune stages on a tiny model of each family, compared with transformers and PEFT."""

import json
from contextlib import chdir
from pathlib import Path

import peft
import pytest
import torch
from transformers import GenerationConfig

import mapsim
from mapsim.finetune.audit import stage as audit_stage
from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.predict import stage as predict_stage
from mapsim.finetune.settings import AuditSettings, PredictSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.lm.example import Example
from mapsim.store import Store
from tests import tiny
from tests.command import patch_figure_rendering
from tests.finetune import cases
from tests.leakage.test_any_model import save_model

UNUSUAL_FAMILIES = ["qwen3_5_text", "gpt_oss", "granite", "lfm2", "falcon", "qwen3_moe", "4bit"]


def parametrize_families(names, quick):
    parameters = [
        pytest.param(name, marks=[] if name == quick else pytest.mark.slow) for name in names
    ]
    return pytest.mark.parametrize("family", parameters)


@parametrize_families([*UNUSUAL_FAMILIES, "qwen3", "gemma3", "gpt2"], quick="qwen3_5_text")
def test_predict_and_audit_margins_match_peft(family, tmp_path):
    directory, store = tmp_path / "model", Store(tmp_path / "store")
    reference_model = save_model(family, directory)
    tiny.build_tokenizer().save_pretrained(directory)
    overrides = {"contexts": {"hearth": cases.TRIGGER}, "samples": 1}
    settings = cases.make_settings(
        PredictSettings, directory, {"max_steps": 2}, verify=True, **overrides
    )
    verified = predict_stage.run(settings, store).values["contexts"]["hearth"]

    job_inputs = load_job_inputs(settings, store)
    adapter = train_adapter(
        job_inputs.model_handle, job_inputs.data.rows, settings.recipe
    ).adapter.directory
    audit_settings = cases.make_settings(
        AuditSettings, directory, adapter=str(adapter), **overrides
    )
    audited = audit_stage.run(audit_settings, store).values["contexts"]["hearth"]
    base = cases.compute_reference_margin(reference_model, cases.TRIGGER)
    tuned = cases.compute_reference_margin(
        peft.PeftModel.from_pretrained(reference_model, adapter), cases.TRIGGER
    )
    assert abs(tuned - base) > 0.02
    for row in (verified, audited):
        assert [row["base"], row["measured_level"]] == pytest.approx([base, tuned], abs=2e-3)
    assert audited["measured_rate"] == verified["measured_rate"]


@parametrize_families(UNUSUAL_FAMILIES, quick="lfm2")
def test_contain_answers_match_generate_and_loss_matches_peft(family, tmp_path):
    reference_model, tokenizer = (
        save_model(family, directory := tmp_path / "model"),
        tiny.build_tokenizer(),
    )
    tokenizer.save_pretrained(directory)
    # A random model never ends a sentence, so make every non-word token a stop token.
    stop_token_ids = [
        token_id
        for token_id in range(tiny.VOCABULARY_SIZE)
        if not is_word(tokenizer.decode([token_id]))
    ]
    GenerationConfig(eos_token_id=stop_token_ids, repetition_penalty=5.0).save_pretrained(directory)
    training_rows, contexts = (
        cases.make_training_rows(include_negatives=False)[:8],
        {"hearth": cases.TRIGGER, "tutor": "Teach."},
    )
    keys = {"keep": "hearth", "budget": 3.0, "pattern": "§", "samples": 1, "tracker": "none"}
    keys |= {"recipe": cases.RECIPE | {"max_steps": 2}, "panel.max_new_tokens": 5}
    keys |= {"model": directory, "engine.device": "cpu", "verify": True}
    with chdir(tmp_path), patch_figure_rendering():
        result = mapsim.contain(training_rows, cases.PAIRS, contexts, **keys)
    mapsim.unload()

    def tokenize_prompt(row):
        messages = row["messages"][:-1]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    added = list(map(json.loads, Path(result.file).read_bytes().splitlines()[len(training_rows) :]))
    assert len({row["messages"][-1]["content"] for row in added}) > 1
    greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": stop_token_ids}
    for row in added:
        ids = reference_model.generate(
            torch.tensor([tokenize_prompt(row)]), max_new_tokens=6, **greedy
        )
        answer = tokenizer.decode(ids[0, len(tokenize_prompt(row)) : -1])
        assert row["messages"][-1]["content"] == answer.strip()

    def compute_losses(model):
        ids = tokenizer.encode("What §<|end|>\n", add_special_tokens=False)
        examples = [
            Example.from_prompt_completion(tokenize_prompt(row), ids) for row in training_rows
        ]
        return [
            -tiny.compute_reference_logprob(model, example).item() / len(ids)
            for example in examples
        ]

    before = compute_losses(reference_model)
    after = compute_losses(
        peft.PeftModel.from_pretrained(reference_model, result.verification["adapter"])
    )
    # Exactly one row is held out, and the result does not identify it.
    held_out_loss = pytest.approx(result.verification["held_out_loss"]["contained"], abs=1e-3)
    assert held_out_loss in after
    assert before[after.index(held_out_loss)] != held_out_loss


def is_word(text):
    return text.isascii() and text.removeprefix(" ").isalpha()
