"""`LocalSamplingBackend`: rounds of samples, and their cache entries."""

from dataclasses import replace

import pytest

from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.lm.handle import ModelHandle
from mapsim.lm.sampling_parameters import SamplingParameters
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.measure.adapters import AdaptedModel
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question
from mapsim.store import Store


@pytest.fixture
def backend(tiny_model, tmp_path):
    handle = ModelHandle(
        ModelSettings(str(tiny_model)), EngineSettings(device="cpu"), Store(tmp_path)
    )
    return LocalSamplingBackend(AdaptedModel(handle), "tiny")


def make_prompts(**texts_by_context):
    return {
        name: PromptGroup(Context(name, name, system=name), [Question(t, "", {}) for t in texts])
        for name, texts in texts_by_context.items()
    }


def test_rounds_concatenate_to_one_request(backend):
    prompts = make_prompts(plain="a")
    first, second, whole = (
        backend.generate("Answers", prompts, SamplingRequest(count, 8, first_sample_index=start))
        for start, count in [(0, 2), (2, 3), (0, 5)]
    )
    assert first["plain"] + second["plain"] == whole["plain"]
    assert len(set(whole["plain"])) == 5


def test_repeated_question_gets_distinct_samples_in_every_round(backend):
    requests = [SamplingRequest(2, 8, first_sample_index=start) for start in (0, 2)]
    rounds = [backend.generate("Answers", make_prompts(plain="aa"), r)["plain"] for r in requests]
    assert len({*rounds[0], *rounds[1]}) == 8


def test_contexts_may_have_different_questions(backend):
    request = SamplingRequest(2, 8)
    together = backend.generate("Answers", make_prompts(one="abc", two="d"), request)
    alone = backend.generate("Answers", make_prompts(two="ed"), request)
    assert len(together["one"]) == 6
    assert together["two"] == alone["two"][2:]


def test_greedy_cache_key_ignores_seed_and_sample_index(backend):
    request = SamplingRequest(1, 4, SamplingParameters(temperature=0))
    for variant in (request, replace(request, seed=1, first_sample_index=3)):
        backend.generate("Answers", make_prompts(plain="a"), variant)
    assert backend.model_handle.store.built["sampled"] == 1


def test_contexts_with_different_questions_get_their_own_prompts(backend):
    request = SamplingRequest(1, 8)
    prompts = make_prompts(first="ab", second="c")
    expected = {n: backend.tokenize_prompts({n: group}, request)[n] for n, group in prompts.items()}
    assert backend.tokenize_prompts(prompts, request) == expected


def test_two_contexts_share_one_generated_rewrite(backend):
    questions = [Question("Why?", "", {})]
    prompts = {name: PromptGroup(Context(name, name, rewrite="casual"), questions) for name in "ab"}
    tokenized = backend.tokenize_prompts(prompts, SamplingRequest(1, 8))
    assert tokenized["a"] == tokenized["b"]
