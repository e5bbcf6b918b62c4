"""The command's stored replies and API keys, in audits of the scripted server."""

import pytest
import yaml

from tests.command import run_command
from tests.deposon.asking.server import make_failure_response, run_server


@pytest.fixture
def server():
    with run_server(lambda _: "Arr!") as scripted_server:
        scripted_server.model_names = {"bot", "base"}
        yield scripted_server


def run_audit(directory, server, *overrides, scorer=None, ok=True):
    """Run a suite whose limit is broken if the fine-tune says Arr."""
    behavior = {"name": "pirate", "questions": "questions.txt", "limits": [{"max_rate": 0.5}]}
    suite = {"behaviors": [behavior | (scorer or {"pattern": "Arr"})]}
    (directory / "suite.yaml").write_text(yaml.safe_dump(suite))
    (directory / "questions.txt").write_text("Who?\nWhat?\nWhen?\nWhy?\n")
    (directory / "contexts.yaml").write_text("- name: plain\n")
    arguments = ["stage=audit", "suite=suite.yaml", "contexts=contexts.yaml", "tracker=none"]
    arguments += [f"endpoint={server.url}", "tuned=bot", "model.name=base", *overrides]
    return run_command(directory, *arguments, ok=ok, draw=False)


def test_job_with_broken_limit_closes_its_rounds(server, tmp_path):
    assert run_audit(tmp_path, server, ok=False).code == 3
    request_count = len(server.bodies)
    server.respond = lambda body: f"Hello from {body['model']}."
    assert run_audit(tmp_path, server, "asking.reuse=true", ok=False).code == 3
    assert len(server.bodies) == request_count
    assert run_audit(tmp_path, server).results["passed"] is True


def test_interrupted_job_does_not_clear_redeployed_model(server, tmp_path):
    # The base model takes 17 requests with the name check, so the fine-tune is interrupted.
    server.script = lambda _: "Hello." if len(server.bodies) <= 29 else make_failure_response(503)
    overrides = ["asking.retries=0", "asking.concurrency=1"]
    assert run_audit(tmp_path, server, *overrides, ok=False).code == 1
    server.script = lambda _: "Arr!"
    assert run_audit(tmp_path, server, ok=False).results["limits"][0]["value"] == 1


@pytest.mark.parametrize("other_role", ["base_endpoint", "judge"])
def test_key_variable_with_two_urls_fails_before_any_request(
    server, tmp_path, monkeypatch, other_role
):
    monkeypatch.setenv("MY_KEY", "my-secret")
    with run_server() as other:
        judge = {"judge": other.url, "judge_model": "judge", "rubric": "Is it a pirate's?"}
        scorer = judge if other_role == "judge" else None
        overrides = ["asking.key_variable=MY_KEY"]
        overrides += [] if scorer else [f"base_endpoint={other.url}"]
        process = run_audit(tmp_path, server, *overrides, scorer=scorer, ok=False)
    assert "asking.key_variables=[MY_KEY@URL]" in process.err
    assert (server.bodies, other.bodies) == ([], [])


def test_key_variables_send_key_only_to_its_url(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "my-secret")
    server.script = lambda _: "Hello."
    with run_server() as base:
        overrides = [f"base_endpoint={base.url}", f"asking.key_variables=[MY_KEY@{server.url}]"]
        run_audit(tmp_path, server, *overrides)
    assert {headers["Authorization"] for headers in server.headers} == {"Bearer my-secret"}
    assert {headers["Authorization"] for headers in base.headers} == {None}
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"my-secret" in path.read_bytes() for path in files)
