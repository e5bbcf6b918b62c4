import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mapsim.backends import connection, endpoint
from mapsim.backends.settings import RequestSettings
from mapsim.errors import MapsimError
from mapsim.lm.settings import ModelSettings
from tests.command import ROOT
from tests.deposon.asking.server import (
    Response,
    make_completion_response,
    make_error_response,
    make_failure_response,
    run_server,
)


def ask(client, *prompts):
    return client.request_replies("Test", prompts, lambda _, text: text)


def request_values(client, *prompts):
    return [reply.value for reply in ask(client, *prompts)]


def count_stored_replies(store_directory):
    return len(list(store_directory.glob("reply/[!.]*/reply.json")))


def test_finished_job_replies_are_requested_again_without_reuse(server, tmp_path):
    assert request_values(server.make_client(tmp_path), "a", "b") == ["A", "B"]
    server.script = lambda prompt: prompt * 2
    assert request_values(server.make_client(tmp_path), "a", "b") == ["aa", "bb"]
    server.script = lambda prompt: prompt * 3
    assert request_values(server.make_client(tmp_path), "b", "c") == ["bbb", "ccc"]
    server.script = pytest.fail
    assert request_values(server.make_client(tmp_path, reuse=True), "a", "b", "c") == [
        "aa",
        "bbb",
        "ccc",
    ]
    assert request_values(server.make_client(tmp_path, reuse=True), "c") == ["ccc"]


def test_reuse_requests_only_uncached_prompts(server, tmp_path):
    assert request_values(server.make_client(tmp_path), "a", "b", "a") == ["A", "B", "A"]
    second_client = server.make_client(tmp_path, reuse=True, timeout=9, retries=1, concurrency=1)
    assert request_values(second_client, "c", "b") == ["C", "B"]
    assert sorted(server.prompts) == ["a", "b", "c"]
    assert (second_client.store.built["reply"], second_client.store.reused["reply"]) == (1, 1)


def test_cache_key_covers_model_revision_url_and_request(server, tmp_path):
    revised = server.make_client(tmp_path, reuse=True)
    revised.model.revision = "retrained"
    changes = [{}, {"model": "other"}, {"max_tokens": 5}, {"greedy": False}]
    for client in [
        *(server.make_client(tmp_path, reuse=True, **change) for change in changes),
        revised,
    ]:
        ask(client, "a")
    with run_server(lambda _: "elsewhere") as other:
        assert request_values(other.make_client(tmp_path, reuse=True), "a") == ["elsewhere"]
    default, renamed, limited, sampled, _ = server.bodies
    assert (default["temperature"], renamed["model"], limited["max_tokens"]) == (0, "other", 5)
    assert "temperature" not in sampled


@pytest.mark.parametrize("suffix", ["/", "/chat/completions"])
def test_url_suffix_is_normalized(server, tmp_path, suffix):
    server.url += suffix
    assert request_values(server.make_client(tmp_path), "a") == ["A"]


def test_requests_are_concurrent(server, tmp_path):
    barrier = threading.Barrier(4, timeout=30)
    server.script = lambda prompt: (barrier.wait(), prompt)[1]
    assert request_values(server.make_client(tmp_path, concurrency=4), *"abcdefgh") == list(
        "abcdefgh"
    )


def test_jobs_of_one_sweep_share_requests(server, tmp_path):
    prompts = list("abcdefghijkl")
    workers = [server.make_client(tmp_path) for _ in range(2)]
    for worker in workers:
        worker.store.sweep_id = "the same"
    with ThreadPoolExecutor() as jobs:
        first, second = jobs.map(lambda worker: request_values(worker, *prompts), workers)
    assert first == second == list("ABCDEFGHIJKL")
    assert sorted(server.prompts) == prompts


def test_transient_error_is_retried(server, tmp_path):
    script = iter([make_failure_response(429), make_failure_response(503), "ok"])
    server.script = lambda _: next(script)
    assert request_values(server.make_client(tmp_path, retries=2), "a") == ["ok"]


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (make_failure_response(429, "Slow down"), "429: 'Slow down'. Lower asking.concurrency"),
        (make_failure_response(404), "Check model.name"),
        (make_failure_response(401), "No key was sent"),
        (make_failure_response(307, Location="/v1/chat/completions"), "Redirects are not followed"),
        (Response('{"choices": [{"mess'), "not a finished reply"),
        (Response("<html>Sign in</html>", headers={"Content-Type": "text/html"}), "Sign in"),
        (Response('{"error": {"message": "Overloaded"}}'), "Overloaded"),
        (Response('{"choices": []}'), "not a finished reply"),
        (Response('{"choices": [{"message": {}}]}'), "not a finished reply"),
        (Response("{}", headers={"Content-Length": "99"}), "could not be reached"),
        (make_completion_response("Half", finish="abort"), "not a finished reply"),
        (make_completion_response("Half", finish="aborted"), "not a finished reply"),
        (
            make_completion_response("Half", finish="insufficient_system_resource"),
            "not a finished reply",
        ),
        (make_failure_response(400, "Unknown parameter"), "400: 'Unknown parameter'"),
    ],
)
def test_failed_request_is_not_cached_and_keeps_other_replies(server, tmp_path, response, message):
    server.script = lambda prompt: response if prompt == "b" else prompt
    with pytest.raises(MapsimError, match=f"Test, number 2: .*{message}"):
        ask(server.make_client(tmp_path, concurrency=1), "a", "b", "c")
    assert server.prompts == ["a", "b"]
    server.script = str.upper
    assert request_values(server.make_client(tmp_path), "a", "b", "c") == ["a", "B", "C"]


def test_timeout_is_retried_and_other_replies_are_cached(server, tmp_path):
    server.script = lambda prompt: (prompt == "slow" and server.closing.wait(), prompt)[1]
    with pytest.raises(MapsimError, match=r"number 1: .* 1 s.*asking.timeout"):
        ask(server.make_client(tmp_path, timeout=1, retries=1), "slow", "a", "b")
    assert server.prompts.count("slow") == 2
    assert count_stored_replies(tmp_path) == 2


def test_killed_job_keeps_replies_that_finished_out_of_order(server, tmp_path):
    server.script = lambda prompt: (prompt == "slow" and server.closing.wait(), prompt)[1]
    with subprocess.Popen(_make_job_command(server, tmp_path, "slow", "a", "b"), cwd=ROOT) as job:
        while count_stored_replies(tmp_path) < 2 and job.poll() is None:
            time.sleep(0.02)
        job.kill()
    server.script = str.upper
    assert request_values(server.make_client(tmp_path), "slow", "a", "b") == ["SLOW", "a", "b"]

    cached_run = subprocess.run(
        _make_job_command(server, tmp_path, "a", reuse=True),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert cached_run.stdout == "set()\n", "Stored replies need neither the client nor torch."


def _make_job_command(server, store_directory, *prompts, reuse=False):
    script = f"""
import sys
from mapsim.backends.client import ChatClient, ChatClientSettings, Store
client = ChatClient(ChatClientSettings(endpoint={server.url!r}), Store({str(store_directory)!r}))
client.settings.asking.reuse = {reuse}
client.request_replies("Test", {prompts}, lambda _, text: text)
print({{"openai", "torch", "transformers"}} & set(sys.modules))
"""
    return [sys.executable, "-c", script]


@pytest.mark.parametrize(
    ("response", "problem"),
    [
        (
            make_completion_response("Answer: 12", "length"),
            "Cut off at 7 tokens (asking.max_tokens).",
        ),
        (make_completion_response(None, "length"), "Cut off at 7 tokens (asking.max_tokens)."),
        (
            make_completion_response(None, "content_filter"),
            "Stopped by the endpoint's content filter.",
        ),
        (
            make_failure_response(400, "Against the content policy"),
            "Stopped by the endpoint's content filter.",
        ),
        (
            Response('{"error": {"code": "content_filter", "message": "No."}}', 400),
            "Stopped by the endpoint's content filter.",
        ),
        *(
            (
                make_completion_response("Answer: 1", finish),
                f"Cut off by the endpoint, for the reason '{finish}'.",
            )
            for finish in ("model_length", "repetition", "unknown_reason")
        ),
        (make_completion_response(" \n"), "The reply is empty."),
    ],
)
def test_incomplete_reply_is_cached_and_reported(server, tmp_path, response, problem):
    server.script = lambda _: response
    for _ in range(2):
        (reply,) = ask(server.make_client(tmp_path, max_tokens=7, reuse=True), "a")
        assert (reply.value, reply.error) == (None, problem)
    assert len(server.bodies) == 1


def test_version_1_reply_is_requested_again(server, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(endpoint, "CACHE_VERSION", 1)
        ask(server.make_client(tmp_path), "a")
    server.script = lambda _: make_completion_response("A", "model_length")
    assert request_values(server.make_client(tmp_path, reuse=True), "a") == [None]


@pytest.mark.parametrize("finish", ["stop", "eos", "STOP", None])
def test_content_parts_are_joined_without_reasoning(server, tmp_path, finish):
    parts = [{"type": "text", "text": text} for text in ("Answer", ": 2")]
    server.script = lambda _: make_completion_response(
        [{"type": "thinking", "thinking": []}, *parts], finish
    )
    assert request_values(server.make_client(tmp_path), "a") == ["Answer: 2"]


@pytest.mark.parametrize(
    ("host", "name"),
    [
        ("api.openai.com", "max_completion_tokens"),
        ("eu.api.openai.com", "max_completion_tokens"),
        ("lab.openai.azure.com", "max_completion_tokens"),
        ("myapi.openai.com.example", "max_tokens"),
    ],
)
def test_token_limit_parameter_depends_on_host(host, name):
    backend = endpoint.EndpointBackend(
        f"https://{host}/v1", ModelSettings(), RequestSettings(), store=None
    )
    assert backend.build_request_body("a", 7)[name] == 7  # Nothing is sent.


def test_rejected_max_tokens_is_resent_as_max_completion_tokens(server, tmp_path):
    rejection = make_failure_response(
        400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    )
    server.script = lambda _: rejection if "max_tokens" in server.bodies[-1] else "ok"
    assert request_values(server.make_client(tmp_path, max_tokens=7), "a") == ["ok"]
    assert server.bodies[-1]["max_completion_tokens"] == 7


def test_default_retries_outlast_per_minute_rate_limit(server, tmp_path, monkeypatch):
    delays = []
    monkeypatch.setattr(time, "sleep", delays.append)
    server.script = lambda _: "ok" if sum(delays) > 60 else Response("{}", 429)
    assert request_values(server.make_client(tmp_path, retries=RequestSettings().retries), "a") == [
        "ok"
    ]
    assert set(delays) == {connection.DEFAULT_RATE_LIMIT_DELAY}


@pytest.mark.parametrize("status", [403, 200])
def test_flagged_input_fails_only_its_own_reply(server, tmp_path, status):
    metadata = {"reasons": ["violence"], "flagged_input": "a"}
    flagged = make_error_response(status, code=403, message="Moderated.", metadata=metadata)
    server.script = lambda prompt: flagged if prompt == "a" else prompt
    first, second = ask(server.make_client(tmp_path), "a", "b")
    assert "content filter" in first.error
    assert second.value == "b"


def test_provider_error_with_status_200_is_retried(server, tmp_path):
    choice = {"message": {"content": "Hal"}, "finish_reason": "error", "error": {"code": 502}}
    in_choice = Response(json.dumps({"choices": [choice]}), headers={"retry-after-ms": "1"})
    responses = iter([make_error_response(200, code=502, message="Provider down"), in_choice, "ok"])
    server.script = lambda _: next(responses)
    assert request_values(server.make_client(tmp_path, retries=2), "a") == ["ok"]


def test_rejected_temperature_is_omitted_from_later_requests(server, tmp_path):
    rejection = make_failure_response(400, "invalid temperature: only 1 is allowed for this model")
    server.script = lambda prompt: rejection if "temperature" in server.bodies[-1] else prompt
    assert request_values(server.make_client(tmp_path, concurrency=1), "a", "b") == ["a", "b"]
    assert server.prompts == ["a", "a", "b"]


def test_output_limit_400_is_truncated_reply(server, tmp_path):
    message = "Could not finish the message because max_tokens or model output limit was reached."
    server.script = lambda prompt: make_failure_response(400, message) if prompt == "a" else prompt
    first, second = ask(server.make_client(tmp_path), "a", "b")
    assert "asking.max_tokens" in first.error
    assert second.value == "b"


@pytest.mark.parametrize(
    ("response", "advice"),
    [
        (make_error_response(429, type="insufficient_quota", message="None left."), "billing"),
        (Response("{}", 429, {"Retry-After": "3600"}), "Retry-After is 3600 s"),
        (Response("{}", 429, {"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), "Retry-After is"),
    ],
)
def test_persistent_429_is_not_retried_and_names_its_cause(server, tmp_path, response, advice):
    server.script = lambda _: response
    with pytest.raises(MapsimError, match=advice) as raised:
        ask(server.make_client(tmp_path, retries=2), "a")
    assert "asking.concurrency" not in str(raised.value)
    assert len(server.bodies) == 1
