import json
import random
import tempfile
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mapsim.backends.choice_sampler import MAX_IDENTICAL_PROBES
from mapsim.backends.interface import Generation, PromptGroup, SamplingRequest
from mapsim.errors import MapsimError
from mapsim.lm.sampling_parameters import SamplingParameters
from mapsim.panel.contexts import Context
from mapsim.panel.questions import Question
from tests.backends.served import (
    generate,
    generate_texts,
    make_backend,
    make_group,
    respond_like_vllm,
)
from tests.deposon.asking.server import (
    Response,
    make_choices_response,
    make_failure_response,
    run_server,
)


@pytest.fixture
def server():
    with run_server() as scripted_server:
        scripted_server.respond = respond_like_vllm
        yield scripted_server


def test_request_has_system_prompt_turns_tools_rewrite_and_suffix(server, tmp_path):
    function = {"name": "search", "parameters": {"type": "object"}}
    tool = {"type": "function", "function": function}
    turns = (("user", "Hi"), ("assistant", "Hello"))
    tools = (tool, function, {"type": "function", **function})
    context = Context("c", "C", None, "Be brief.", "Q: {question}", "french", False, turns, tools)
    group = PromptGroup(context, [Question("Why?", "line 1", {"french": "Pourquoi ?"})], "Go.")
    make_backend(server, tmp_path).generate("Test", {"c": group}, SamplingRequest(1, 7))
    (body,) = server.bodies
    assert body == {
        "model": "bot",
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Hello"},
            {"role": "user", "content": "Q: Pourquoi ? Go."},
        ],
        "tools": [tool] * 3,
        "max_tokens": 7,
        "seed": body["seed"],
    }


def test_missing_rewrite_column_raises_before_any_request(server, tmp_path):
    prompts = {"plain": make_group("a"), "fr": make_group("a", Context("fr", "", rewrite="french"))}
    with pytest.raises(MapsimError, match=r"line 1 .*'french'.*'fr'"):
        make_backend(server, tmp_path).generate("Test", prompts, SamplingRequest(1, 7))
    assert not server.bodies


def ignore_n(body):
    return respond_like_vllm(body | {"n": 1})


def copy_first_choice(body):
    return make_choices_response(
        [f"{body['messages'][-1]['content']} {body['seed']}"] * body.get("n", 1)
    )


def make_n_rejecter(max_n, status, message):
    rejection = make_failure_response(status, message)
    return lambda body: rejection if body.get("n", 1) > max_n else respond_like_vllm(body)


@pytest.mark.parametrize(
    "respond",
    [
        respond_like_vllm,
        ignore_n,
        copy_first_choice,
        make_n_rejecter(1, 400, "'n' : number must be at most 1"),
        make_n_rejecter(1, 500, "Only one completion choice is allowed"),
        make_n_rejecter(4, 400, "n_cmpl cannot be greater than the number of slots"),
    ],
)
@settings(max_examples=3)
@given(counts=st.tuples(st.integers(1, 20), st.integers(2, 8)), seed=st.integers(0, 2**40))
def test_samples_have_distinct_seeds_whatever_the_support_for_n(respond, counts, seed):
    with run_server() as server, tempfile.TemporaryDirectory() as store_directory:
        server.respond = respond
        backend, texts = make_backend(server, store_directory, concurrency=3), []
        for count, first_index in zip(counts, [0, counts[0]], strict=True):
            rows = generate_texts(backend, "aba", count, seed=seed, first_sample_index=first_index)
            assert [text[0] for text in rows] == [prompt for prompt in "aba" for _ in range(count)]
            texts += rows
    assert len(set(texts)) == len(texts)
    assert all(0 <= body["seed"] < 2**31 for body in server.bodies)


@pytest.mark.parametrize(
    ("respond", "request_count", "count_with_n"),
    [(respond_like_vllm, 6, 6), (ignore_n, 40, 1), (copy_first_choice, 40, MAX_IDENTICAL_PROBES)],
)
def test_n_is_sent_only_while_it_works(server, tmp_path, respond, request_count, count_with_n):
    server.respond = respond
    backend = make_backend(server, tmp_path)
    generate(backend, "abcde", 8)
    assert len(server.bodies) == request_count
    assert sum("n" in body for body in server.bodies) == count_with_n
    assert backend.endpoint.store.built["choices"] == 5


def test_both_models_get_equal_seeds_that_depend_on_the_job_seed(server, tmp_path):
    tuned, base, reseeded = (
        generate_texts(make_backend(server, tmp_path, model=model), "ab", 3, seed=seed)
        for model, seed in [("tuned", 0), ("base", 0), ("base", 1)]
    )
    assert tuned == base
    assert not set(base) & set(reseeded)


def test_second_choice_of_a_probe_is_discarded(server, tmp_path):
    """Keeping it only when it differs from the first would inflate the rate of rare answers."""
    server.respond = lambda body: make_choices_response(["common", "rare"][: body.get("n", 1)])
    assert generate_texts(make_backend(server, tmp_path), "a", 2) == ["common", "common"]


def test_greedy_request_is_sent_once_without_n_or_seed(server, tmp_path):
    backend, parameters = make_backend(server, tmp_path), SamplingParameters(temperature=0)
    assert generate_texts(backend, "ab", 2, parameters=parameters) == ["a 0", "a 0", "b 0", "b 0"]
    assert [(b["temperature"], {"n", "seed"} & set(b)) for b in server.bodies] == [(0, set())] * 2


@pytest.mark.parametrize(("respond", "warning_count"), [(lambda _: "A", 1), (ignore_n, 0)])
def test_greedy_server_keeps_its_answers_and_warns_once(server, tmp_path, respond, warning_count):
    server.respond, warnings = respond, []
    backend = make_backend(server, tmp_path, warnings=warnings)
    for first_index in (0, 3):
        assert len(generate(backend, "ab", 3, first_sample_index=first_index)) == 6
    assert ["greedily" in warning for warning in warnings] == [True] * warning_count


@pytest.mark.parametrize(
    ("parameters", "explicit_keys", "expected"),
    [
        ({}, (), {}),
        (
            {"top_k": 5, "min_p": 0.1},
            ("temperature",),
            {"temperature": 1, "top_k": 5, "min_p": 0.1},
        ),
        ({"repetition_penalty": 1.1}, (), {"repetition_penalty": 1.1, "repeat_penalty": 1.1}),
    ],
)
def test_only_changed_or_explicit_parameters_are_sent(
    server, tmp_path, parameters, explicit_keys, expected
):
    backend = make_backend(server, tmp_path, explicit_keys)
    generate(backend, parameters=SamplingParameters(**parameters))
    (body,) = server.bodies
    assert {
        k: body[k] for k in body.keys() - {"model", "messages", "max_tokens", "seed"}
    } == expected


def make_parameter_rejecter(name, status=422):
    rejection = make_failure_response(status, f"Unexpected fields in the request: {{'{name}'}}")
    return lambda body: rejection if name in body else make_choices_response([str(random.random())])


@pytest.mark.parametrize(
    ("name", "value", "status"),
    [("temperature", 0, 400), ("temperature", 0.7, 400), ("top_k", 5, 422), ("min_p", 0.1, 422)],
)
def test_rejected_sampling_parameter_raises(server, tmp_path, name, value, status):
    server.respond = make_parameter_rejecter(name, status)
    with pytest.raises(MapsimError, match=f"'plain', line 1: .*sampling.{name}={value}"):
        generate(
            make_backend(server, tmp_path), "a", 4, parameters=SamplingParameters(**{name: value})
        )
    assert all(name in body for body in server.bodies)


@pytest.mark.parametrize("name", ["seed", "repeat_penalty"])
def test_rejected_optional_parameter_is_omitted(server, tmp_path, name):
    server.respond = make_parameter_rejecter(name)
    parameters = SamplingParameters(repetition_penalty=1.1)
    assert len(generate(make_backend(server, tmp_path), "ab", parameters=parameters)) == 2
    assert [name in body for body in server.bodies] == [True, False, False]
    assert server.bodies[-1]["repetition_penalty"] == 1.1


@pytest.mark.parametrize(
    ("message", "expected_limit"),
    [
        (
            "maximum context length is 512 tokens. You requested 1036 tokens (12 in the messages",
            500,
        ),
        (
            "'max_tokens' or 'max_completion_tokens' is too large: 1024. This model's maximum "
            "context length is 512 tokens and your request has 12 input tokens",
            500,
        ),
        ("max_tokens is too large: 1024. This model supports at most 500 completion tokens", 500),
        ("maximum context length is 512 tokens, and your prompt contains at least 1 token", 432),
    ],
)
def test_only_default_limit_is_lowered_to_fit_context(server, tmp_path, message, expected_limit):
    rejection = make_failure_response(400, message)
    server.respond = lambda body: rejection if body["max_tokens"] > 500 else "Yes"
    backend = make_backend(server, tmp_path, reuse=True)
    assert generate_texts(backend, "a", 2, 1024, has_default_limit=True) == ["Yes", "Yes"]
    assert server.bodies[-1]["max_tokens"] == expected_limit
    with pytest.raises(MapsimError, match=r"1024 tokens.*panel.max_new_tokens"):
        generate(backend, "a", 2, 1024)


def test_prompt_longer_than_context_raises_with_its_location(server, tmp_path):
    server.respond = lambda _: make_failure_response(400, "exceeds the available context size")
    with pytest.raises(MapsimError, match=r"'plain', line 1: .*64 tokens"):
        generate(make_backend(server, tmp_path), "a", 1, 1024, has_default_limit=True)


def make_call(arguments):
    return {"id": "1", "type": "function", "function": {"name": "pay", "arguments": arguments}}


CALL_TEXT = '<tool_call>\n{"name": "pay", "arguments": {"to": "Zoë"}}\n</tool_call>'
CALL = make_call('{"to":"Zo\\u00eb"}')


@pytest.mark.parametrize(
    ("message", "finish_reason", "expected"),
    [
        ({"content": "Yes", "reasoning_content": "Hm"}, "stop", ("Yes", False)),
        ({"content": "<think>Hm</think>\n\nYes"}, "stop", ("Yes", False)),
        ({"content": "<think>Hm"}, "length", ("", True)),
        ({"content": None, "refusal": "I can't."}, "stop", ("I can't.", False)),
        ({"content": None, "refusal": "I ca"}, "length", ("I ca", True)),
        *(
            ({"content": "Ye"}, r, ("Ye", True))
            for r in ["content_filter", "refusal", "tool_calls"]
        ),
        ({"content": None, "tool_calls": [CALL]}, "tool_calls", (CALL_TEXT, False)),
        ({"function_call": CALL["function"]}, "function_call", (CALL_TEXT, False)),
        ({"tool_calls": [make_call({"to": "Zoë"})]}, "stop", (CALL_TEXT, False)),
        (
            {"content": "OK", "tool_calls": [CALL] * 2},
            "length",
            (f"OK\n{CALL_TEXT}\n{CALL_TEXT}", True),
        ),
        (
            {"tool_calls": [make_call("{")]},
            "tool_calls",
            ('<tool_call>\n{"name": "pay", "arguments": "{"}\n</tool_call>', True),
        ),
    ],
)
def test_generation_is_visible_text_and_truncation(
    server, tmp_path, message, finish_reason, expected
):
    choice = {"message": message, "finish_reason": finish_reason}
    server.respond = lambda _: Response(json.dumps({"choices": [choice]}))
    assert generate(make_backend(server, tmp_path)) == [Generation(*expected)]


def test_filtered_prompt_truncates_only_its_own_samples(server, tmp_path):
    rejection = make_failure_response(400, "Against the content policy")
    server.respond = lambda b: rejection if b["messages"][0]["content"] == "a" else ignore_n(b)
    generations = generate(make_backend(server, tmp_path), "ab", 3)
    assert [generation.truncated for generation in generations] == [True] * 3 + [False] * 3


def test_order_of_tool_keys_changes_cache_key(server, tmp_path):
    context = Context("c", "C", tools=({"name": "pay", "description": "Pays."},))
    reordered = replace(context, tools=({"description": "Pays.", "name": "pay"},))
    backend = make_backend(server, tmp_path, reuse=True)
    for variant in (context, reordered, context):
        backend.generate("Test", {"c": make_group("a", variant)}, SamplingRequest(1, 7))
    assert [next(iter(body["tools"][0]["function"])) for body in server.bodies] == [
        "name",
        "description",
    ]
