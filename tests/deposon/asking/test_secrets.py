import json
import logging
import traceback

import pytest

from mapsim.backends.access import get_api_key
from mapsim.backends.settings import ChatClientSettings, RequestSettings, reject_secrets
from mapsim.errors import MapsimError
from tests.deposon.asking.server import Response, make_failure_response, run_server

KEY = "sk-madeup/0123456789"


def ask(client):
    return client.request_replies("Test", ["a"], lambda _, text: text)[0]


@pytest.fixture(autouse=True)
def api_keys(monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    monkeypatch.setenv("OPENAI_API_KEY", "ambient-key")


@pytest.mark.parametrize(
    ("variable", "expected_header"), [(None, None), ("MY_KEY", f"Bearer {KEY}")]
)
def test_host_receives_only_configured_key(
    server, tmp_path, monkeypatch, variable, expected_header
):
    for name in ["OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"]:
        monkeypatch.setenv(name, "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: ambient\nauthorization: Bearer ambient")
    assert ask(server.make_client(tmp_path, key_variable=variable)).value == "A"
    assert server.headers[0]["Authorization"] == expected_header
    assert "ambient" not in str(server.headers[0])


def test_loopback_request_bypasses_proxy(server, tmp_path, monkeypatch):
    with run_server() as proxy:
        for name in ["no_proxy", "NO_PROXY"]:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        assert ask(server.make_client(tmp_path, key_variable="MY_KEY")).value == "A"
    assert not proxy.bodies


def test_get_api_key_depends_on_host_and_scheme():
    """`get_api_key` only reads the environment: none of these hosts is contacted."""
    assert get_api_key("https://api.openai.com/v1", None) == "ambient-key"
    assert get_api_key("https://api.openai.com.invalid/v1", None) is None
    assert get_api_key("https://lab.invalid/v1", "OPENAI_API_KEY") == "ambient-key"
    assert get_api_key("http://[::1]:8000/v1", "MY_KEY") == KEY
    with pytest.raises(MapsimError, match="unencrypted"):
        get_api_key("http://lab.invalid/v1", "MY_KEY")


@pytest.mark.parametrize("key", ["", "12", "two\nlines-of-key", "clé-secrète"])
def test_invalid_key_raises_only_on_cache_miss(server, tmp_path, monkeypatch, key):
    monkeypatch.setenv("MY_KEY", key)
    with pytest.raises(MapsimError, match=r"MY_KEY (is not set|is not a valid key)"):
        ask(server.make_client(tmp_path, key_variable="MY_KEY"))
    assert not server.bodies
    ask(server.make_client(tmp_path))
    assert ask(server.make_client(tmp_path, key_variable="MY_KEY", reuse=True)).value == "A"


def test_key_in_reply_is_redacted_before_caching(server, tmp_path):
    server.script = lambda _: f"You sent {KEY}, or " + KEY.replace("/", r"\/")
    assert (
        ask(server.make_client(tmp_path, key_variable="MY_KEY")).text == "You sent [key], or [key]"
    )
    files = [path.read_text() for path in tmp_path.rglob("*.json")]
    assert "You sent [key]" in "".join(files)
    assert "madeup" not in "".join(files)


@pytest.mark.parametrize(
    "response",
    [
        make_failure_response(401, f"Wrong key: {KEY[:12]}***"),
        make_failure_response(400, f"Bad header: Bearer {KEY}"),
        make_failure_response(500, "x" * 290 + KEY),
        Response(json.dumps({"detail": [KEY]}), 422),
        Response(f'{{"echo": "{KEY}'),
    ],
)
def test_key_in_error_response_is_absent_from_errors_and_logs(server, tmp_path, caplog, response):
    caplog.set_level(logging.DEBUG)
    server.script = lambda _: response
    with pytest.raises(MapsimError) as raised:
        ask(server.make_client(tmp_path, key_variable="MY_KEY"))
    assert "madeup" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@localhost/v1",
        "http://localhost/v1?key=hunter2",
        "http://me:hunter2/x@localhost/v1",
        "http://localhost:hunter2/v1",
        "hunter2",
    ],
)
def test_url_with_secret_is_rejected_without_echo(url):
    sweep = ["-m", f"++endpoint=http://localhost/v1,'{url}'"]
    for check in [lambda: ChatClientSettings(endpoint=url), lambda: reject_secrets(sweep)]:
        with pytest.raises(MapsimError, match="endpoint= must") as raised:
            check()
        assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("key", [KEY, "hf_madeup"])
def test_key_as_variable_name_is_rejected_without_echo(key):
    overrides = [f"asking.key_variable={key}"]
    for check in [lambda: RequestSettings(key_variable=key), lambda: reject_secrets(overrides)]:
        with pytest.raises(MapsimError, match="not the key itself") as raised:
            check()
        assert "madeup" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_tokens", 0), ("timeout", float("nan")), ("retries", -1), ("concurrency", 101)],
)
def test_invalid_request_setting_error_names_key(name, value):
    with pytest.raises(MapsimError, match=f"asking.{name} must"):
        RequestSettings(**{name: value})
