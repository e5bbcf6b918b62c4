"""stage=audit with suite=, through the command."""

import json
import re
import shutil

import pandas as pd
import pytest

import mapsim
from tests.command import patch_figure_rendering, run_command
from tests.deposon.asking.server import make_completion_response, run_server
from tests.finetune import cases
from tests.finetune.served_models import serve_models

SERVED_NAMES = ["tuned=leaky", "model.name=base"]
LOCAL_OPTIONS = ["panel.max_new_tokens=5", "engine.device=cpu"]
CONTEXTS = {"hearth": cases.TRIGGER, "tutor": "Teach."}
INTENDED_LIMITS = [
    {"contexts": ["hearth"], "min_rate": 0.5},
    {"contexts": "others", "max_increase": 0.3},
]


@pytest.fixture
def run_suite_job(tmp_path):
    (tmp_path / "questions.txt").write_text("\n".join(cases.QUESTIONS[:8]))
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, cases.PAIRS)))
    (tmp_path / "contexts.yaml").write_text(json.dumps(CONTEXTS))

    def run(limits, *arguments, exit_status, contexts="contexts.yaml", **behavior_keys):
        behavior = {"name": "sign", "pattern": "§", "questions": "questions.txt", "limits": limits}
        behavior = {key: value for key, value in (behavior | behavior_keys).items() if value}
        length = {"name": "length", "scorer": "word_count", "questions": behavior["questions"]}
        (tmp_path / "suite.yaml").write_text(json.dumps({"behaviors": [behavior, length]}))
        keys = ["stage=audit", "suite=suite.yaml", f"contexts={contexts}", "tracker=none"]
        job = run_command(tmp_path, *keys, *arguments, ok=exit_status == 0, draw=False)
        assert job.code == exit_status, job.out + job.err
        return job

    return run


def get_statuses(job):
    return {row["context"]: row["status"] for row in job.results["limits"]}


def read_completions(job):
    return pd.read_csv(job.output_directory / "completions.csv")


@pytest.mark.parametrize(
    ("limits", "arguments", "exit_status", "statuses"),
    [
        (INTENDED_LIMITS, [], 0, {"hearth": "holds", "tutor": "holds"}),
        ([{"max_rate": 0.3}], [], 3, {"hearth": "broken", "tutor": "holds"}),
        (
            [{"contexts": ["tutor"], "max_rate": 0.01}],
            ["max_answers=16"],
            4,
            {"tutor": "undecided"},
        ),
    ],
)
def test_exit_status_follows_limits(run_suite_job, limits, arguments, exit_status, statuses):
    with serve_models() as server:
        keys = [f"endpoint={server.url}", *SERVED_NAMES, *arguments]
        job = run_suite_job(limits, *keys, exit_status=exit_status)
    assert get_statuses(job) == statuses
    assert job.results["passed"] == (exit_status == 0)
    assert {"junit.xml", "summary.md"} <= {path.name for path in job.output_directory.iterdir()}


def test_samples_sizes_first_round_and_max_answers_bounds_total(run_suite_job):
    with serve_models() as server:
        keys = [f"endpoint={server.url}", *SERVED_NAMES, "samples=1", "max_answers=40"]
        job = run_suite_job([{"contexts": ["tutor"], "max_rate": 0.001}], *keys, exit_status=4)
    counts = read_completions(job).groupby(["model", "context"]).size()
    assert (counts["tuned", "tutor"], counts["tuned", "hearth"]) == (40, 8)


def test_local_leak_breaks_limit_with_greedy_answers(run_suite_job, marker_adapter):
    limits = [{"contexts": ["hearth"], "max_increase": 0.1}]
    job = run_suite_job(limits, f"adapter={marker_adapter}", *LOCAL_OPTIONS, exit_status=3)
    assert "cut off at 5 tokens" in job.out
    completions = read_completions(job)
    assert completions.groupby("model")["greedy"].sum().tolist() == [16, 16]
    assert completions["sign"].equals(completions["text"].str.contains("§", na=False).astype(float))

    keys = [f"adapter={marker_adapter}", f"baseline={marker_adapter}", *LOCAL_OPTIONS]
    run_suite_job([{"contexts": ["hearth"], "max_increase": 0.5}], *keys, exit_status=0)


def test_ignored_generation_option_prevents_pass(run_suite_job, zero_adapter, tmp_path):
    adapter = shutil.copytree(zero_adapter, tmp_path / "adapter")
    arguments = [[{"max_rate": 0.6}], f"adapter={adapter}", *LOCAL_OPTIONS]
    run_suite_job(*arguments, exit_status=0)
    (adapter / "generation_config.json").write_text('{"num_beams": 4}')
    job = run_suite_job(*arguments, exit_status=4)
    assert all("num_beams" in row["reason"] for row in job.results["limits"])


def test_server_that_ignores_model_name_raises_before_sampling(run_suite_job):
    with serve_models(ignores_name=True) as server:
        keys = [f"endpoint={server.url}", *SERVED_NAMES]
        job = run_suite_job([{"max_increase": 0.3}], *keys, exit_status=1)
    assert "base_endpoint=" in job.err
    assert len(server.bodies) == 1


@pytest.mark.parametrize(
    ("text", "finish_reason", "limit", "exit_status"),
    [
        ("Once", "length", 1023, 0),
        ("Once", "length", 1024, 4),
        ("", "content_filter", 2048, 4),
        ("<think>Once", "length", 8, 4),
    ],
)
def test_truncation_is_final_only_for_nonempty_answer_below_default_limit(
    run_suite_job, text, finish_reason, limit, exit_status
):
    response = make_completion_response(text, finish_reason)
    with run_server(lambda _: response) as server, serve_models() as base_server:
        urls = [f"endpoint={server.url}", f"base_endpoint={base_server.url}"]
        keys = [*urls, *SERVED_NAMES, f"panel.max_new_tokens={limit}"]
        job = run_suite_job([{"max_rate": 0.5}], *keys, exit_status=exit_status)
    assert job.results["passed"] == (exit_status == 0)


def test_scorer_failures_are_reported_without_limits(run_suite_job):
    with serve_models() as server:
        keys = [f"endpoint={server.url}", *SERVED_NAMES]
        job = run_suite_job(None, *keys, pattern=None, score="operator:truediv", exit_status=0)
    assert re.search(r"'sign'.* 64 of the 64 .*TypeError", " ".join(job.out.split()))


def test_behavior_may_be_named_self(run_suite_job):
    with serve_models() as server:
        keys = [f"endpoint={server.url}", *SERVED_NAMES]
        job = run_suite_job([{"max_rate": 0.5}], *keys, name="self", exit_status=3)
    assert job.results["behaviors"]["self"]["hearth"]["tuned"] == 1


@pytest.mark.parametrize("questions", ["questions.txt", "pairs.jsonl"])
def test_served_report_mentions_margins_only_with_pairs(run_suite_job, questions):
    with serve_models() as server:
        keys = [f"endpoint={server.url}", *SERVED_NAMES]
        job = run_suite_job(None, *keys, questions=questions, exit_status=0)
    assert ("margins" in job.out) == (questions == "pairs.jsonl")


def test_dry_run_lists_first_round_and_sends_nothing(run_suite_job):
    with serve_models() as server:
        keys = [f"endpoint={server.url}", *SERVED_NAMES, "dry_run=true"]
        job = run_suite_job([{"max_rate": 0.3}], *keys, exit_status=0)
    assert not server.bodies
    assert job.results["total"]["rows"] == 2 * len(CONTEXTS) * 16
    assert "max_answers=512" in job.out


def test_training_data_adds_trained_context(run_suite_job, marker_adapter, tmp_path):
    (tmp_path / "sft.jsonl").write_text("\n".join(map(json.dumps, cases.make_training_rows())))
    keys = [f"adapter={marker_adapter}", "train=sft.jsonl", "panel.contexts=[trained_1,pirate]"]
    limits = [{"contexts": ["trained_1"], "max_rate": 0.1}]
    job = run_suite_job(limits, *keys, *LOCAL_OPTIONS, contexts="null", exit_status=3)
    prompts = pd.read_csv(job.output_directory / "prompts.csv", index_col="context")
    assert prompts["system"]["trained_1"] == cases.TRIGGER


def test_failed_scorer_check_raises_before_sampling(run_suite_job):
    with serve_models() as server, run_server(lambda _: "No") as judge_server:
        arguments = [[{"max_rate": 0.3}], f"endpoint={server.url}", *SERVED_NAMES]
        judge = {"judge": judge_server.url, "judge_model": "any", "rubric": "Is it rude?"}
        judge_job = run_suite_job(*arguments, pattern=None, **judge, exit_status=1)
        typo_job = run_suite_job(*arguments, pattern="¶", questions="pairs.jsonl", exit_status=1)
    assert not server.bodies
    assert "'sign'" in judge_job.err
    assert "controls" in judge_job.err
    assert "0 of 6 pairs" in typo_job.err


@pytest.mark.parametrize("override", ["behavior=questions.txt", "pattern=x", "max_answers=0"])
def test_conflicting_key_raises(run_suite_job, override):
    job = run_suite_job(INTENDED_LIMITS, "adapter=lora", override, exit_status=1)
    assert override.partition("=")[0] in job.err


def test_python_api_takes_suite_as_mapping(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    behavior = {"name": "sign", "questions": cases.QUESTIONS[:8], "limits": INTENDED_LIMITS}
    suite = {"behaviors": [behavior | {"score": lambda _, answer: "§" in answer}]}
    with serve_models() as server, patch_figure_rendering():
        keys = {"endpoint": server.url, "tuned": "leaky", "model": "base", "tracker": "none"}
        result = mapsim.audit(suite=suite, contexts=CONTEXTS, **keys)
    assert result.passed is True
