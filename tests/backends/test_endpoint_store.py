"""Stored replies, dry runs and API keys of `EndpointSamplingBackend`."""

import json
from unittest import mock

import pytest

from mapsim.backends.rounds import RequestRounds
from mapsim.backends.settings import RequestSettings, reject_secrets
from mapsim.errors import MapsimError
from mapsim.lm.sampling_parameters import SamplingParameters
from mapsim.panel.completions import PLACEHOLDER_TEXT
from mapsim.store import CacheKey, Store
from mapsim.store.dry_store import DryRunStore
from tests.backends.served import generate, generate_texts, make_backend, respond_like_vllm
from tests.deposon.asking.server import Response, make_failure_response, run_server

KEY = "sk-madeup/0123456789"


@pytest.fixture
def server():
    with run_server() as scripted_server:
        yield scripted_server


def test_finished_job_is_requested_again_unless_reused(server, tmp_path):
    assert generate_texts(make_backend(server, tmp_path), "ab") == ["A", "B"]
    server.script = lambda prompt: prompt * 2
    assert generate_texts(make_backend(server, tmp_path), "ab") == ["aa", "bb"]
    server.script = lambda prompt: prompt * 3
    assert generate_texts(make_backend(server, tmp_path, reuse=True), "cb") == ["ccc", "bb"]


@pytest.mark.parametrize(
    ("reuse", "sweep_ids", "expected"),
    [
        (False, [None, None], "ABC"),
        (False, ["first", "second"], "ABC"),
        (False, ["first", "first"], "aBC"),
        (True, [None, None], "aBC"),
    ],
)
def test_failed_job_is_resumed_only_with_reuse_or_in_its_sweep(
    server, tmp_path, reuse, sweep_ids, expected
):
    failed_store, store = Store(tmp_path), Store(tmp_path)
    failed_store.sweep_id, store.sweep_id = sweep_ids
    store.deferred_writes = {}
    server.script = lambda prompt: make_failure_response(503) if prompt == "b" else prompt
    with pytest.raises(MapsimError, match=r"line 2: .*503.*asking.reuse=true"):
        generate(make_backend(server, failed_store), "abc")
    for server.script in (str.upper, lambda _: "A repeated step must not send requests."):
        assert generate_texts(make_backend(server, store, reuse=reuse), "abc") == list(expected)


def test_cache_key_covers_every_request_field(server, tmp_path):
    changes = [
        {},
        {"seed": 1},
        {"first_sample_index": 1},
        {"max_new_tokens": 5},
        {"has_default_limit": True},
        {"parameters": SamplingParameters(top_p=0.5)},
    ]
    for _ in range(2):
        backend = make_backend(server, tmp_path, reuse=True)
        for change in changes:
            generate(backend, **change)
        generate(make_backend(server, tmp_path, ["top_p"], reuse=True))
        generate(make_backend(server, tmp_path, model="other", reuse=True))
        assert len(server.bodies) == len(changes) + 2


def test_dry_run_counts_answers_without_requests_or_writes(server, tmp_path):
    (scratch_directory := tmp_path / "scratch").mkdir()
    store, warnings = DryRunStore(tmp_path / "store", scratch_directory), []
    backend = make_backend(server, store, warnings=warnings, key_variable="UNSET_KEY")
    assert generate_texts(backend, "ab", 20) == [PLACEHOLDER_TEXT] * 40
    assert [entry.row_count for entry in store.missing["Test"]] == [16, 4, 16, 4]
    assert (server.bodies, warnings) == ([], [])
    assert not (tmp_path / "store").exists()


def test_round_lookups_are_linear_in_prompts_plus_rounds(tmp_path):
    cache_keys = [CacheKey("choices", "", {"prompt": index}) for index in range(500)]
    for _ in range(20):
        store = Store(tmp_path)
        with mock.patch.object(store, "get_creation_time", wraps=store.get_creation_time) as lookup:
            rounds = RequestRounds("Test", cache_keys, store)
            current_keys = rounds.get_current_keys()
            rounds.end()
    assert current_keys[0].inputs["round"] == 19
    assert lookup.call_count <= 2 * 500 + 10 * 20


def test_each_key_goes_only_to_its_url(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNED_KEY", "tuned-secret")
    monkeypatch.setenv("JUDGE_KEY", "judge-secret")
    with run_server() as tuned, run_server() as base, run_server() as judge:
        bindings = [f"TUNED_KEY@{tuned.url}/", f"JUDGE_KEY@{judge.url}"]
        for server in (tuned, base):
            server.respond = respond_like_vllm
            generate(make_backend(server, tmp_path, key_variables=bindings))
        client = judge.make_client(tmp_path, key_variables=bindings)
        client.request_replies("Test", ["a"], lambda _, text: text)
    headers = [server.headers[0]["Authorization"] for server in (tuned, base, judge)]
    assert headers == ["Bearer tuned-secret", None, "Bearer judge-secret"]


def test_key_variable_is_rejected_for_several_urls():
    settings = RequestSettings(key_variable="MY_KEY")
    settings.validate_key_scope(["http://localhost/v1", "http://localhost/v1/", "org/judge", None])
    with pytest.raises(MapsimError, match=r"asking.key_variables=\[MY_KEY@URL\]"):
        settings.validate_key_scope(["http://localhost/v1", "http://localhost/other/v1"])


@pytest.mark.parametrize(
    "fields",
    [
        {"key_variables": ["A@http://localhost/v1", "B@http://localhost/v1/"]},
        {"key_variables": ["A@http://localhost/v1"], "key_variable": "B"},
    ],
)
def test_conflicting_key_settings_raise(fields):
    with pytest.raises(MapsimError, match=r"asking\.key_variables"):
        RequestSettings(**fields)


@pytest.mark.parametrize(
    "override",
    [
        "base_endpoint=local,http://me:hunter2@localhost/v1",
        "base_endpoint=hunter2",
        "asking.key_variables=[hunter2]",
        "asking.key_variables=[A@http://localhost/v1,hunter2@http://localhost/v2]",
        "asking.key_variables=['A@http://localhost/v1?key=hunter2']",
    ],
)
def test_secret_in_override_is_rejected_without_echo(override):
    with pytest.raises(MapsimError, match=override.partition("=")[0]) as raised:
        reject_secrets([override])
    assert "hunter2" not in str(raised.value)


def test_key_in_tool_call_or_refusal_is_redacted(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    call = {"function": {"name": "echo", "arguments": json.dumps({"key": KEY})}}
    choice = {"message": {"refusal": KEY, "tool_calls": [call]}, "finish_reason": "stop"}
    server.respond = lambda _: Response(json.dumps({"choices": [choice]}))
    (text,) = generate_texts(make_backend(server, tmp_path, key_variable="MY_KEY"))
    assert text.count("[key]") == 2
    assert not any("madeup" in path.read_text() for path in tmp_path.rglob("*.json"))
