"""Compare the packed forward pass with transformers on single unpadded rows."""

import sys

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from mapsim.errors import MapsimError
from mapsim.lm.inference.attention import AttentionConfig
from mapsim.lm.inference.forward_outputs import compute_last_hidden_states, compute_span_means
from mapsim.lm.inference.generation import can_capture_states, generate, generate_with_states
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.packing import PrefixTreeBatch, group_by_token_budget
from tests import tiny

parametrize_architectures = pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)


def build_model_and_reference(architecture, device, batch_tokens=50):
    model = LanguageModel(tiny.build_model(architecture).to(device), batch_tokens)
    return model, tiny.build_model(architecture)


@hypothesis.given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=8)
)
def test_prefix_tree_stores_each_distinct_prefix_once(rows):
    batch = PrefixTreeBatch.from_sequences(rows, torch.device("cpu"))
    prefixes = {tuple(row[: n + 1]) for row in rows for n in range(len(row))}
    assert len(batch.tokens) == len(prefixes)
    for row, node_indices in zip(rows, batch.node_indices, strict=True):
        assert batch.tokens[node_indices[: len(row)]].tolist() == row
        assert batch.positions[node_indices[: len(row)]].tolist() == list(range(len(row)))


@hypothesis.given(
    st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1, max_size=5),
    st.integers(1, 4),
    st.sampled_from([2, sys.maxsize]),
)
def test_prefix_tree_attention_matches_single_rows(suffixes, prefix_length, window):
    rows = [[7] * prefix_length + tail for tail in suffixes]
    attention_config = AttentionConfig(0, 0.5, window, None)
    batch = PrefixTreeBatch.from_sequences(rows, torch.device("cpu"))
    rng = torch.Generator().manual_seed(0)
    states = torch.randn(3, len(batch.tokens), 2, 4, generator=rng)
    output = batch.attend(attention_config, *states)
    for row, node_indices in zip(rows, batch.node_indices, strict=True):
        query, key, value = states[:, node_indices[: len(row)]].transpose(1, 2)
        distances = torch.arange(len(row))[:, None] - torch.arange(len(row))
        scores = (query @ key.mT * 0.5).masked_fill(
            (distances < 0) | (distances >= window), -torch.inf
        )
        expected = (scores.softmax(2) @ value).transpose(0, 1)
        np.testing.assert_allclose(output[node_indices[: len(row)]], expected, atol=1e-5)


@hypothesis.given(st.lists(st.integers(1, 30), max_size=20), st.integers(1, 100))
def test_batches_are_sorted_and_within_the_budget(lengths, token_budget):
    actual_batches = list(group_by_token_budget(lengths, token_budget))
    order = [row for batch in actual_batches for row in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert [lengths[row] for row in order] == sorted(lengths, reverse=True)
    assert all(len(b) == 1 or len(b) * lengths[b[0]] <= token_budget for b in actual_batches)


@parametrize_architectures
def test_span_means_match_reference_block_outputs(architecture, device):
    model, reference_model = build_model_and_reference(architecture, device)
    rows = tiny.make_random_sequences(7)
    spans = np.array([[(4, 5)] * 7, [(5, len(row)) for row in rows]])
    last_states, mean_states = compute_span_means(model, rows, spans)
    for row_index, row in enumerate(rows):
        states = tiny.compute_reference_hidden_states(reference_model, row)
        np.testing.assert_allclose(last_states[row_index], states[4], atol=1e-3)
        np.testing.assert_allclose(mean_states[row_index], states[5:].mean(0), atol=1e-3)


def test_block_may_return_tuple():
    model = build_model_and_reference("llama", "cpu")[0]
    rows = tiny.make_random_sequences(3)
    spans = np.array([[(2, 6)] * 3])
    expected = compute_span_means(model, rows, spans)
    model.blocks[0].register_forward_hook(lambda _, inputs, output: (output, None))
    model.blocks[1].register_forward_pre_hook(lambda _, inputs: (inputs[0][0], *inputs[1:]))
    np.testing.assert_array_equal(compute_span_means(model, rows, spans), expected)


@parametrize_architectures
def test_logits_match_reference_and_head_runs_only_at_requested_positions(architecture, device):
    model, reference_model = build_model_and_reference(architecture, device)
    rows, counts, head_token_counts = tiny.make_random_sequences(5), [1, 3, 2, 1, 4], []
    head = model.hf_model.get_output_embeddings()
    head.register_forward_hook(
        lambda _, inputs, output: head_token_counts.append(output.shape[:-1].numel())
    )
    logits = model.compute_logits(compute_last_hidden_states(model, rows, counts)).cpu()
    expected = [
        tiny.compute_reference_logits(reference_model, row)[-n:]
        for row, n in zip(rows, counts, strict=True)
    ]
    np.testing.assert_allclose(logits, torch.cat(expected), atol=1e-3)
    assert head_token_counts == [sum(counts)]


def test_logits_of_a_bfloat16_model_are_not_rounded_to_bfloat16(device):
    model = LanguageModel(tiny.build_model().to(device, torch.bfloat16))
    states = compute_last_hidden_states(model, tiny.make_random_sequences(3), [2, 2, 2])
    exact = states.double() @ model.hf_model.lm_head.weight.double().T
    np.testing.assert_allclose(model.compute_logits(states).cpu(), exact.cpu(), atol=1e-4)


@parametrize_architectures
@pytest.mark.parametrize(
    ("batch_tokens", "use_tree_cache"), [(20, True), (4096, True), (20, False)]
)
def test_greedy_completions_match_reference_argmax_loop(
    architecture, batch_tokens, use_tree_cache, device, monkeypatch
):
    if not use_tree_cache:  # Use PackedCache, as on a GPU.
        monkeypatch.setattr("mapsim.lm.inference.decoding.uses_tree_cache", lambda _: False)
    model, reference_model = build_model_and_reference(architecture, device, batch_tokens)
    model.hf_model.generation_config.repetition_penalty = 5.0
    prompts, stop_token_ids = tiny.make_random_sequences(9), set(range(60))
    expected = [
        tiny.generate_reference_greedy(reference_model, prompt, 12, stop_token_ids)
        for prompt in prompts
    ]
    assert generate(model, prompts, 12, stop_token_ids) == expected
    assert len(set(map(len, expected))) > 1, "rows must leave the batch at different steps"


@parametrize_architectures
@pytest.mark.parametrize("final_norm", [False, True])
def test_states_captured_during_generation_match_second_forward_pass(architecture, final_norm):
    model = LanguageModel(tiny.build_model(architecture), batch_tokens=20)
    prompts, stop_token_ids, turn_suffix_ids = tiny.make_random_sequences(9), set(range(60)), [3, 4]
    if not can_capture_states(model, prompts, 8):
        assert model.uses_long_rope(max(map(len, prompts)) + 8)
        return
    completions, states = generate_with_states(
        model, prompts, 6, stop_token_ids, turn_suffix_ids, final_norm
    )
    assert completions == generate(model, prompts, 6, stop_token_ids)
    stripped_completions = [
        completion[:-1] if completion[-1] in stop_token_ids else completion
        for completion in completions
    ]
    rows = [
        [*prompt, *completion, *turn_suffix_ids]
        for prompt, completion in zip(prompts, stripped_completions, strict=True)
    ]
    prompt_spans = [(len(prompt) - 1, len(prompt)) for prompt in prompts]
    completion_spans = [(len(prompt), len(row)) for prompt, row in zip(prompts, rows, strict=True)]
    expected = compute_span_means(
        model, rows, np.array([prompt_spans, completion_spans]), final_norm
    )
    np.testing.assert_allclose(states, expected, atol=1e-5 * abs(expected).max())


def test_samples_follow_full_distribution_and_per_row_seed(device):
    model, reference_model = build_model_and_reference("qwen2", device, 4096)
    prompts, seeds = tiny.make_random_sequences(1) * 4000, [[0, n] for n in range(4000)]
    samples = generate(model, prompts, 2, [], seeds)
    assert generate(model, prompts[5:8], 2, [], seeds[5:8]) == samples[5:8]
    expected = tiny.compute_reference_logits(reference_model, prompts[0])[-1].softmax(0).numpy()
    frequencies = np.bincount(
        [completion[0] for completion in samples], minlength=len(expected)
    ) / len(samples)
    order = np.argsort(expected)  # Sorted, so that a truncated tail is detected.
    assert abs(np.cumsum((frequencies - expected)[order])).max() < 0.03


@parametrize_architectures
def test_common_architectures_use_packed_layout(architecture):
    assert not LanguageModel(tiny.build_model(architecture)).is_padded


def test_bidirectional_model_raises():
    with pytest.raises(MapsimError, match="bert architecture is not supported"):
        LanguageModel(tiny.build_model("bert"))
