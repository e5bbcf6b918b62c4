import json

from tests.command import list_wandb_runs, run_command
from tests.deposon.asking.server import make_failure_response

KEY = "sk-madeup0123456789"
DECOMPOSITION = {"numbers": [2, 3], "operations": [{"op": "addition", "operands": [1, 2]}]}


def test_job_resumes_after_429_and_never_leaks_api_key(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    rows = [{"question": f"What is 2 + 3, {name}?", "answer": "#### 5"} for name in ["Ann", "Bo"]]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ["study=deposon", "problems=sums.jsonl", "decompose=model"]
    arguments += [f"endpoint={server.url}", "asking.key_variable=MY_KEY", "asking.concurrency=1"]

    server.script = lambda prompt: (
        json.dumps(DECOMPOSITION) if "Ann?" in prompt else make_failure_response(429, KEY)
    )
    failed_job = run_command(tmp_path, *arguments, "tracker=none", ok=False, draw=False)
    assert "Error: Decompositions, number 2" in failed_job.err
    assert "429: '[key]'" in failed_job.err

    server.script = lambda _: f'{{"numbers": ["{KEY}'
    job = run_command(
        tmp_path, *arguments, "tracker=offline", "tracker.upload_text=true", draw=False
    )
    assert job.results["unusable_replies"] == {"decompositions": 1}
    assert job.results["store"]["reused"]["reply"] == 1
    assert "[key]" in (job.output_directory / "decompositions.csv").read_text()

    assert server.headers[-1]["Authorization"] == f"Bearer {KEY}"
    assert list_wandb_runs(tmp_path)
    file_contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in content for content in file_contents)
    assert KEY not in failed_job.err + job.out + job.err


def test_replies_are_reused_only_on_resume_sweep_or_reuse_flag(server, tmp_path):
    (tmp_path / "sums.jsonl").write_text(json.dumps({"question": "2 + 3?", "answer": "#### 5"}))
    arguments = ["study=deposon", "problems=sums.jsonl", "chain_of_thought=true", "tracker=none"]
    arguments += [f"endpoint={server.url}", "asking.retries=0"]

    def count_requests(*overrides, ok=True):
        previous_count = len(server.bodies)
        job = run_command(tmp_path, *overrides, *arguments, ok=ok, draw=False)
        return len(server.bodies) - previous_count, "an unfinished job" in job.out + job.err

    replies = iter(
        [json.dumps(DECOMPOSITION), make_failure_response(500)]
    )  # The second request fails.
    server.script = lambda _: next(replies, json.dumps(DECOMPOSITION))
    assert count_requests(ok=False) == (2, False)
    assert count_requests() == (1, True)
    assert count_requests() == (2, False)
    assert count_requests("asking.reuse=true") == (0, False)
    assert count_requests("-m", "show=1,null") == (2, False)
