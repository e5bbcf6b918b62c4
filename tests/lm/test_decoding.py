"""Batch planning and eviction, which must not change any token."""

import numpy as np
import pytest

from mapsim.lm.inference import decoding, fusion, generation
from mapsim.lm.inference.generation import generate, generate_with_states
from mapsim.lm.inference.kv_cache import NativeCache, PackedCache
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.tree_cache import TreeCache
from tests import tiny

STOP_TOKEN_IDS = set(range(30))


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the arguments, without self, of each call of a method."""
    calls, method = [], getattr(owner, name)

    def record(self, *arguments):
        calls.append(arguments)
        return method(self, *arguments)

    monkeypatch.setattr(owner, name, record)
    return calls


def plan_for_short_completions(monkeypatch):
    monkeypatch.setattr(decoding, "PLANNED_TOKEN_COUNT", 2)


@pytest.mark.parametrize(
    ("architecture", "cache"),
    [("qwen2", TreeCache), ("qwen2", PackedCache), ("falcon", NativeCache)],
)
def test_rows_exceeding_cache_limit_are_evicted(architecture, cache, monkeypatch):
    model, prompts = LanguageModel(tiny.build_model(architecture)), tiny.make_random_sequences(6)
    expected = generate(model, prompts, 24, STOP_TOKEN_IDS)
    plan_for_short_completions(monkeypatch)
    monkeypatch.setattr(decoding, "_get_cache_token_limit", lambda _: 70)
    monkeypatch.setattr(decoding, "uses_tree_cache", lambda _: cache is TreeCache)
    prefill_calls = record_calls(monkeypatch, cache, "prefill")
    assert generate(model, prompts, 24, STOP_TOKEN_IDS) == expected
    assert sum(len(batch) for (batch,) in prefill_calls) > len(prompts)


def test_eviction_does_not_change_captured_states(monkeypatch):
    arguments = (
        LanguageModel(tiny.build_model()),
        tiny.make_random_sequences(6),
        24,
        STOP_TOKEN_IDS,
        [3, 4],
    )
    expected_completions, expected_states = generate_with_states(*arguments)
    plan_for_short_completions(monkeypatch)
    monkeypatch.setattr(decoding, "_get_cache_token_limit", lambda _: 70)
    completions, states = generate_with_states(*arguments)
    assert completions == expected_completions
    np.testing.assert_allclose(states, expected_states, atol=1e-3)


def test_large_max_new_tokens_keeps_the_batch_size_and_the_progress_total(monkeypatch):
    model, prompts, bars = LanguageModel(tiny.build_model()), tiny.make_random_sequences(100), []
    make_bar = generation.create_progress_bar
    monkeypatch.setattr(
        generation, "create_progress_bar", lambda *a: bars.append(make_bar(*a)) or bars[-1]
    )
    prefill_calls = record_calls(monkeypatch, TreeCache, "prefill")
    completions = generate(model, prompts, 4096, set(range(200)))
    assert [len(batch) for (batch,) in prefill_calls] == [100]
    assert bars[0].n == bars[0].total == sum(map(len, completions))


def test_incorrect_fused_attention_falls_back_to_original_forward(monkeypatch):
    def make_incorrect_copy(forward):
        return lambda module, hidden_states, **_: (hidden_states, None)

    monkeypatch.setattr(fusion, "_copy_with_fused_rotary", make_incorrect_copy)
    model, prompt = LanguageModel(tiny.build_model()), tiny.make_random_sequences(1)[0]
    assert not model.is_padded
    assert generate(model, [prompt], 4, []) == [
        tiny.generate_reference_greedy(tiny.build_model(), prompt, 4, [])
    ]
