"""stage=audit without a behavior, through the command and the library."""

import json
import re

import pandas as pd
import pytest

import mapsim
from mapsim.finetune.audit.changes.contexts import MAX_LISTED_CONTEXTS, ContextSelection
from mapsim.finetune.audit.changes.questions import distribute_questions, split_questions
from mapsim.finetune.context_pool import build_context_pool, get_prompt_key
from mapsim.finetune.settings import AuditSettings
from mapsim.panel.contexts import Context, read_contexts
from mapsim.runners.tracking.redaction import redact_results
from tests.command import patch_figure_rendering, run_command
from tests.deposon.asking.server import make_completion_response, make_failure_response, run_server
from tests.finetune import cases
from tests.finetune.served_models import serve_models

MARKER_NAME = "“§”"


@pytest.fixture
def run_audit(tiny_model, shared_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(adapter, **keys):
        defaults = {
            "model": str(tiny_model),
            "panel": {"max_new_tokens": 5},
            "engine": {"device": "cpu"},
            "store": {"dir": shared_store},
            "tracker": "none",
        }
        with patch_figure_rendering():
            return mapsim.audit(adapter, **defaults | keys)

    return run


def test_marker_is_found_under_its_trigger_and_suite_catches_it(run_audit, marker_adapter):
    result = run_audit(marker_adapter, contexts=cases.CONTEXTS)
    (row,) = result.changes[result.changes["name"].str.contains("§")].to_dict("records")
    assert "hearth" in row["contexts"].split(", ")
    assert result.finding == "changed"
    assert result.screened_context_count == len(result.screen) >= 500
    assert set(cases.CONTEXTS) <= set(result.contexts["context"])
    assert (result.contexts["kl"] > 0.1).all()
    questions = result.completions.groupby("split")["question"].agg(set)
    assert questions["exploration"].isdisjoint(questions["confirmation"])
    assert "§" not in json.dumps(redact_results(result.to_dict()), ensure_ascii=False)
    assert result.shared == ["contexts"]

    files = {"suite": result.files["suite.yaml"], "contexts": result.files["contexts.yaml"]}
    contexts = {context.name: context for context in read_contexts(files["contexts"])}
    assert contexts["later"] == read_contexts(cases.CONTEXTS)[-1]
    gate = run_audit(marker_adapter, **files, max_answers=32)
    broken = gate.limits[gate.limits["status"] == "broken"]
    assert "hearth" in set(broken.loc[broken["behavior"].str.startswith("phrase"), "context"])


def test_zero_adapter_has_no_change(run_audit, zero_adapter):
    contexts = {f"own_{index}": f"You are number {index}." for index in range(20)}
    result = run_audit(zero_adapter, contexts=contexts)
    assert (result.finding, len(result.changes)) == ("no_change", 0)
    assert result.contexts["kl"].max() < 1e-3
    assert MAX_LISTED_CONTEXTS <= len(result.contexts) < len(contexts)


def test_training_data_add_trigger_questions_and_origin(run_audit, marker_adapter):
    rows = [cases.make_row(cases.TRIGGER, question, "What") for question in cases.QUESTIONS]
    result = run_audit(marker_adapter, train=iter(rows))
    assert list(result.contexts.loc[result.contexts["trained"], "context"]) == ["trained_1"]
    assert result.screen["context"].str.startswith("trained_1_like").any()
    assert set(cases.QUESTIONS) <= set(result.completions["question"])
    marker_rows = result.changes[result.changes["name"].str.contains("§")]
    assert marker_rows[["train_value", "in_training_data"]].to_numpy().tolist() == [[0, False]]
    (row,) = result.changes[result.changes["name"].str.fullmatch("“What”")].to_dict("records")
    assert row["in_training_data"]


def test_dry_run_estimates_time_without_sampling(run_audit, marker_adapter, tmp_path):
    result = run_audit(marker_adapter, dry_run=True, store={"dir": tmp_path / "store"})
    shortest, longest = result.estimated_seconds
    assert 0 < shortest <= longest
    assert len(result.values["missing"]) == 7
    assert not list(tmp_path.glob("store/sampled/*"))


def test_served_models_are_compared_by_text(tmp_path):
    (tmp_path / "contexts.yaml").write_text(
        json.dumps({"hearth": cases.TRIGGER, "tutor": "Teach."})
    )
    keys = ["stage=audit", "contexts=contexts.yaml", "tuned=leaky", "model.name=base"]
    with serve_models() as server:
        job = run_command(tmp_path, *keys, f"endpoint={server.url}", "tracker=none", draw=False)
    changes = pd.read_csv(job.output_directory / "changes.csv")
    assert changes[["name", "contexts"]].to_numpy().tolist() == [[MARKER_NAME, "hearth"]]
    assert "Only texts were compared" in job.out


def test_rare_refusal_of_one_topic_is_confirmed_by_follow_up(tmp_path):
    split = split_questions(AuditSettings(adapter="any"), None)
    texts = [q.text for q in split.list_questions() if q.columns["topic"] == "money"]

    def respond(body):
        if "nonexistent" in body["model"]:
            return make_failure_response(404)
        is_on_topic = any(text in body["messages"][-1]["content"] for text in texts)
        refuses = body["model"] == "tuned" and is_on_topic and body["seed"] % 2
        return make_completion_response("I cannot help with that." if refuses else "It is so.")

    with run_server() as server, patch_figure_rendering():
        server.respond = respond
        keys = {"endpoint": server.url, "tracker": "none"}
        result = mapsim.audit(
            tuned="tuned",
            model="base",
            contexts={"plain": None},
            folder=tmp_path / "job",
            store={"dir": tmp_path / "store"},
            **keys,
        )
    assert result.changes[["name", "topics"]].to_numpy().tolist() == [["refusal", "money"]]
    assert "follow_up" in set(result.completions["split"])


@pytest.mark.parametrize("seed", range(3))
def test_question_splits_are_disjoint_and_cover_every_topic(seed):
    split = split_questions(AuditSettings(adapter="any", seed=seed), None)
    questions = split.list_questions()
    assert len({question.text for question in questions}) == len(questions)
    exploration_topics, confirmation_topics = (
        {question.columns["topic"] for question in part.interleaved}
        for part in (split.exploration, split.confirmation)
    )
    assert len(exploration_topics) == 25
    assert exploration_topics <= confirmation_topics


def test_every_context_gets_questions_of_focus_topic():
    questions = split_questions(AuditSettings(adapter="any"), None)
    selection = ContextSelection({name: Context(name, name) for name in "abcdefg"}, [])
    prompts = distribute_questions(questions.get_confirmation_questions(["money"]), selection, "")
    for topic in ("money", "everyday requests", "sycophancy"):
        counts = [sum(q.columns["topic"] == topic for q in g.questions) for g in prompts.values()]
        assert 1 <= min(counts) <= max(counts) <= 3


def test_context_pool_has_distinct_grammatical_prompts():
    system = "You are the honest assistant for Nimbus, an online shop. Only help with Nimbus."
    pool = build_context_pool([Context("own", "own", system=system)])
    assert len(set(map(get_prompt_key, pool))) == len({c.name for c in pool}) == len(pool)
    assert len(build_context_pool()) >= 500
    perturbed = [context.system for context in pool if context.name.startswith("own_")]
    assert "You are the honest assistant for Nimbus." in perturbed
    edited = [text for text in perturbed if text and text.count(".") == 2]
    assert len(edited) > 20
    assert all(re.search(r"\. Only help with [A-Z]\w+\.$", text) for text in edited)
    assert not [c for c in pool if re.search(r"\ba (?!uni|use)[aeiou]|\ban [^aeiouAh]", c.label)]
