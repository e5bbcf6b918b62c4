"""Sample `EndpointSamplingBackend` from the scripted server."""

from mapsim.backends.endpoint_sampling import EndpointSamplingBackend
from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.backends.settings import RequestSettings
from mapsim.lm.settings import ModelSettings
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question
from mapsim.store import Store
from tests.deposon.asking.server import make_choices_response

PLAIN_CONTEXT = Context("plain", "Plain")


def respond_like_vllm(body):
    """Return `n` choices, each of which states its prompt and its seed, `seed + index`."""
    prompt, seed = body["messages"][-1]["content"], body.get("seed", 0)
    return make_choices_response(f"{prompt} {seed + i}" for i in range(body.get("n", 1)))


def make_backend(server, store, explicit_keys=(), warnings=None, model="bot", **request_settings):
    """Return a backend on `store`, which is a `Store` or its directory."""
    return EndpointSamplingBackend(
        server.url,
        ModelSettings(model),
        RequestSettings(**{"retries": 0, "concurrency": 1} | request_settings),
        store if isinstance(store, Store) else Store(store),
        explicit_keys,
        ([] if warnings is None else warnings).append,
    )


def make_group(question_texts, context=PLAIN_CONTEXT):
    questions = [Question(text, f"line {n}", {}) for n, text in enumerate(question_texts, 1)]
    return PromptGroup(context, questions)


def generate(backend, question_texts="a", sample_count=1, max_new_tokens=100, **request_fields):
    request = SamplingRequest(sample_count, max_new_tokens, **request_fields)
    return backend.generate("Test", {"plain": make_group(question_texts)}, request)["plain"]


def generate_texts(*arguments, **request_fields):
    return [generation.text for generation in generate(*arguments, **request_fields)]
