"""Compare sampling parameters with transformers' logits processors and `generate`."""

import pytest
import torch
from transformers import GenerationConfig

from mapsim.lm.inference.generation import generate
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.sampling import apply_repetition_penalty, sample_tokens
from mapsim.lm.sampling_parameters import SamplingParameters
from tests import tiny

PARAMETERS = {
    "default": SamplingParameters(),
    "temperature": SamplingParameters(temperature=0.6),
    "top_k": SamplingParameters(top_k=5),
    "top_k_above_vocab_size": SamplingParameters(top_k=10**6, top_p=0.5),
    "top_p": SamplingParameters(top_p=0.9),
    "min_p": SamplingParameters(min_p=0.05, temperature=1.5),
    "all": SamplingParameters(0.7, top_p=0.8, top_k=20, min_p=0.1, repetition_penalty=1.3),
}


def get_reference_probabilities(logits, previous_ids, sampling):
    """Apply the processors that `generate` builds, in its order."""
    config = GenerationConfig(do_sample=True, **vars(sampling))
    processors = tiny.build_model()._get_logits_processor(config, 1, device="cpu")
    return processors(previous_ids, logits).double().softmax(1)


@pytest.mark.parametrize("sampling", PARAMETERS.values(), ids=PARAMETERS)
def test_sampled_tokens_invert_the_cdf_of_transformers(sampling, device):
    torch.manual_seed(0)
    # The nuclei range from one token to most of a vocabulary that ends in a partial block.
    logits = torch.randn(48, 20_011) * torch.linspace(0.5, 8, 48)[:, None]
    logits[::3, -1] = logits[::3].amax(1) - 0.1
    previous_ids = logits.topk(3).indices[:, [0, 2, 2]]
    uniforms = torch.rand(48, dtype=torch.float64)
    probabilities = get_reference_probabilities(logits.clone(), previous_ids, sampling)

    logits = logits.to(device)
    apply_repetition_penalty(logits, previous_ids.to(device), sampling.repetition_penalty)
    tokens = sample_tokens(logits, uniforms.to(device), sampling).cpu()

    selected, upper = (
        table[range(48), tokens] for table in (probabilities, probabilities.cumsum(1))
    )
    assert (selected > 0).all()
    assert ((upper - selected - 1e-4 < uniforms) & (uniforms < upper + 1e-4)).all()


def test_top_k_keeps_ties_and_a_zero_quantile_selects_a_kept_token():
    logits = torch.zeros(100, 1000).index_fill(1, torch.arange(500, 510), 3.0)
    tokens = sample_tokens(logits, torch.arange(100).double() / 100, SamplingParameters(top_k=2))
    assert set(tokens.tolist()) == set(range(500, 510))


@pytest.mark.parametrize("architecture", ["qwen2", "falcon"])
def test_greedy_repetition_penalty_matches_transformers_generate(architecture, device):
    model = LanguageModel(tiny.build_model(architecture).to(device))
    reference = tiny.build_model(architecture)
    prompts, kwargs = tiny.make_random_sequences(4), {"max_new_tokens": 30, "eos_token_id": None}
    expected = [
        reference.generate(torch.tensor([ids]), repetition_penalty=1.5, **kwargs)[0, -30:].tolist()
        for ids in prompts
    ]
    assert generate(model, prompts, 30, []) != expected
    assert (
        generate(model, prompts, 30, [], None, SamplingParameters(repetition_penalty=1.5))
        == expected
    )
    zero_temperature = SamplingParameters(temperature=0, repetition_penalty=1.5)
    assert generate(model, prompts, 30, [], [[0]] * 4, zero_temperature) == expected


def test_truncated_sample_is_independent_of_its_batch(device):
    model = LanguageModel(tiny.build_model().to(device))
    prompts, seeds = tiny.make_random_sequences(8), [[index] for index in range(8)]
    completions = generate(model, prompts, 8, [], seeds, PARAMETERS["all"])
    assert generate(model, prompts[3:5], 8, [], seeds[3:5], PARAMETERS["all"]) == completions[3:5]
    assert generate(model, prompts, 8, [], seeds) != completions
