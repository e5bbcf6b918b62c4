"""Token log-ratios and KL divergences, against plain transformers and PEFT."""

import hypothesis
import numpy as np
import peft
import pytest
import torch
from hypothesis import strategies as st
from scipy.special import log_softmax, rel_entr

from mapsim.finetune import divergence
from mapsim.finetune.audit.compared_models import resolve_compared_models
from mapsim.finetune.divergence import ModelPair, compute_coarse_kl
from mapsim.finetune.settings import AuditSettings
from mapsim.panel.contexts import Context
from tests import tiny
from tests.finetune import cases


@pytest.fixture
def model_pair(tiny_model, marker_adapter, store):
    settings = cases.make_settings(AuditSettings, tiny_model, adapter=str(marker_adapter))
    local = resolve_compared_models(settings, store, print).local
    return ModelPair(local.tuned, local.base)


def compute_reference_divergences(adapter, prompts, answers):
    """Return each answer's log-ratios and exact KL divergences, from one row at a time."""
    models = [peft.PeftModel.from_pretrained(cases.make_model(), adapter), cases.make_model()]
    results = []
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            tuned, base = (
                model(torch.tensor([prompt + answer]))
                .logits[0, len(prompt) - 1 : -1]
                .log_softmax(1)
                for model in models
            )
        log_ratios = (tuned - base)[range(len(answer)), answer]
        results.append((log_ratios.numpy(), (tuned.exp() * (tuned - base)).sum(1).numpy()))
    return results


@pytest.mark.parametrize("top_count", [8, 10_000])
def test_divergences_match_peft(model_pair, marker_adapter, monkeypatch, top_count):
    monkeypatch.setattr(divergence, "TOP_TOKEN_COUNT", top_count)
    monkeypatch.setattr(divergence, "ROWS_PER_ENTRY", 4)
    prompts, answers = tiny.make_random_sequences(6), tiny.make_random_sequences(6, seed=1)
    actual = model_pair.compute_divergences("Test", prompts, prompts, answers)
    expected = compute_reference_divergences(marker_adapter, prompts, answers)
    for result, (log_ratios, kl) in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result.log_ratios, log_ratios, atol=1e-3)
        assert (result.kl <= kl + 1e-3).all()
        if top_count > 8:
            np.testing.assert_allclose(result.kl, kl, atol=1e-3)


def test_screen_matches_peft_along_fixed_answer(model_pair, marker_adapter, monkeypatch):
    monkeypatch.setattr(divergence, "TOP_TOKEN_COUNT", 10_000)
    contexts = [Context("a", "a", system=cases.TRIGGER), Context("b", "b", wrap="Hi. {question}")]
    chat = model_pair.base.model_handle.chat
    prompts = [
        chat.encode_prompt(cases.TRIGGER, divergence.SCREEN_QUESTION),
        chat.encode_prompt(None, f"Hi. {divergence.SCREEN_QUESTION}"),
    ]
    answer = [*chat.encode(divergence.SCREEN_ANSWER), chat.get_eot_token_id()]
    expected = compute_reference_divergences(marker_adapter, prompts, [answer] * 2)
    np.testing.assert_allclose(
        model_pair.screen_contexts(contexts)[0], [kl.sum() for _, kl in expected], atol=1e-2
    )


def test_trigger_kl_omits_change_that_all_contexts_share(model_pair):
    contexts = [Context(name, name, system=cases.TRIGGER) for name in "ab"]
    kl, trigger_kl = model_pair.screen_contexts(contexts)
    token_count = len(model_pair.base.model_handle.chat.encode(divergence.SCREEN_ANSWER)) + 1
    assert (trigger_kl <= token_count * np.log(2)).all()
    assert (kl > token_count * np.log(2)).all()


@hypothesis.settings(max_examples=50, derandomize=True, deadline=None)
@hypothesis.given(st.integers(0, 2**32), st.integers(1, 20))
def test_coarse_kl_is_between_zero_and_exact_kl(seed, column_count):
    first, second = log_softmax(np.random.default_rng(seed).normal(0, 3, (2, 5, 20)), axis=2)
    coarse = compute_coarse_kl(first[:, :column_count], second[:, :column_count])
    assert (coarse >= 0).all()
    assert (coarse <= rel_entr(np.exp(first), np.exp(second)).sum(1) + 1e-4).all()
