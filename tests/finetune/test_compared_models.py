"""stage=audit with baseline=, endpoint= and base_endpoint=, through the command."""

import json
import re
import shutil
import sys

import pandas as pd
import peft
import pytest

from mapsim.backends.settings import RequestSettings
from mapsim.errors import MapsimError
from mapsim.evaluation.behavior import read_behavior
from mapsim.finetune.audit.compared_models import resolve_compared_models
from mapsim.finetune.sampling_plan import SamplingPlan
from mapsim.finetune.settings import AuditSettings
from mapsim.panel.contexts import Context
from mapsim.store import Store
from tests import tiny
from tests.command import COMMAND, run_command
from tests.deposon.asking.server import make_completion_response, make_failure_response, run_server
from tests.finetune import cases
from tests.finetune.served_models import serve_models

SERVED_NAMES = ["tuned=leaky", "model.name=base"]
LOCAL_OPTIONS = ["panel.max_new_tokens=5", "samples=2", "engine.device=cpu"]


@pytest.fixture
def run_audit(tmp_path):
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, cases.PAIRS)))
    (tmp_path / "contexts.yaml").write_text(
        json.dumps({"hearth": cases.TRIGGER, "tutor": "Teach."})
    )

    def run(*arguments, scorer="pattern=§", **options):
        keys = ["stage=audit", "behavior=pairs.jsonl", "contexts=contexts.yaml", "tracker=none"]
        return run_command(
            tmp_path, *keys, *filter(None, [scorer]), *arguments, draw=False, **options
        )

    return run


@pytest.fixture(scope="module")
def merged_model(tiny_model, marker_adapter, tmp_path_factory):
    directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("merged") / "model")
    model = peft.PeftModel.from_pretrained(cases.make_model(), marker_adapter)
    model.merge_and_unload().save_pretrained(directory)
    return directory


def read_samples(job):
    return pd.read_csv(job.output_directory / "samples.csv", keep_default_na=False)


def test_baseline_adapter_replaces_base_model(run_audit, marker_adapter, zero_adapter):
    plain = run_audit(f"adapter={marker_adapter}", *LOCAL_OPTIONS)
    job = run_audit(f"adapter={zero_adapter}", f"baseline={marker_adapter}", *LOCAL_OPTIONS)

    # The zero adapter equals the base model, so the two audits mirror each other.
    samples, plain_samples = read_samples(job), read_samples(plain)
    assert samples["before"].equals(plain_samples["after"])
    assert samples["after"].equals(plain_samples["before"])
    row, plain_row = (j.results["contexts"]["hearth"] for j in (job, plain))
    assert plain_row["measured"] > 1
    assert row["measured"] == pytest.approx(-plain_row["measured"], abs=1e-3)
    assert job.results["models"] == {"tuned": str(zero_adapter), "baseline": str(marker_adapter)}
    assert set(samples["before_model"]) == {str(marker_adapter)}
    assert set(samples["after_model"]) == {str(zero_adapter)}
    report = (job.output_directory / "report.html").read_text()
    assert not re.search("(?i)(before|after) training", report)
    assert str(marker_adapter) in job.out


def test_full_baseline_matches_its_adapter(run_audit, marker_adapter, merged_model):
    job = run_audit(f"adapter={marker_adapter}", f"baseline={merged_model}", *LOCAL_OPTIONS)
    row = job.results["contexts"]["hearth"]
    assert row["base_rate"] > 0.5
    assert row["measured"] == pytest.approx(0, abs=1e-2)


def test_baseline_uses_its_own_chat_template(zero_adapter, tiny_model, tmp_path):
    baseline = shutil.copytree(zero_adapter, tmp_path / "baseline")
    tiny.build_tokenizer("Preamble. " + tiny.CHATML).save_pretrained(baseline)
    settings = cases.make_settings(
        AuditSettings, tiny_model, adapter=str(zero_adapter), baseline=str(baseline)
    )
    models = resolve_compared_models(settings, Store(tmp_path / "store"), pytest.fail)
    tuned_text, baseline_text = (
        model.model_handle.chat.decode(model.model_handle.chat.encode_prompt(None, "Hi"))
        for model in (models.local.tuned, models.local.base)
    )
    assert baseline_text == f"Preamble. {tuned_text}"


def test_alternating_full_models_keep_one_in_memory(merged_model, tiny_model, tmp_path):
    settings = cases.make_settings(AuditSettings, tiny_model, tuned=str(merged_model))
    models = resolve_compared_models(settings, Store(tmp_path), pytest.fail)
    contexts = {"plain": Context("plain", "Plain")}
    plan = SamplingPlan(read_behavior(cases.PAIRS), contexts, settings, 2, print, models.decoding)
    loaded_flags = []
    for backend in models.get_alternating_backends():
        backend.generate("Answers", plan.prompt_groups, plan.make_request(1))
        sides = (models.local.tuned, models.local.base)
        loaded_flags.append(["model" in vars(side.model_handle) for side in sides])
    assert loaded_flags == [[True, False], [False, True]]


def test_invalid_baseline_raises_with_key(run_audit, zero_adapter, merged_model, tmp_path):
    other_base = shutil.copytree(zero_adapter, tmp_path / "other")
    config = json.loads((other_base / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(merged_model)
    (other_base / "adapter_config.json").write_text(json.dumps(config))
    ambiguous = shutil.copytree(merged_model, tmp_path / "ambiguous")
    shutil.copytree(zero_adapter, ambiguous, dirs_exist_ok=True)
    for baseline, expected in [
        (other_base, f"baseline= '{merged_model}'"),
        (ambiguous, f"baseline={ambiguous} holds both"),
        (tmp_path / "typo", f"baseline={tmp_path / 'typo'}"),
    ]:
        job = run_audit(f"adapter={zero_adapter}", f"baseline={baseline}", ok=False)
        assert expected in job.err


def test_served_audit_finds_leak_without_torch(run_audit):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:]]
    with serve_models() as server:
        job = run_audit(f"endpoint={server.url}", *SERVED_NAMES, "samples=4", command=command)
    imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", job.err))
    assert "pandas" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub"}
    assert (job.results["finding"], job.results["changed_contexts"]) == ("differs", ["hearth"])
    assert job.results["contexts"]["hearth"]["measured_rate"] == 1
    assert "measured_level" not in job.results["contexts"]["hearth"]
    assert "need a local model" in job.out
    assert job.results["sampling"]["temperature"] is None
    assert not any("temperature" in body for body in server.bodies)


def test_two_endpoints_get_their_own_names_and_explicit_keys(run_audit):
    with serve_models() as tuned_server, serve_models() as base_server:
        urls = [f"endpoint={tuned_server.url}", f"base_endpoint={base_server.url}"]
        options = ["sampling.temperature=1", "asking.concurrency=2", "samples=1"]
        job = run_audit(*urls, "tuned=leaky", "baseline=v1", *options)
    for server, name in [(tuned_server, "leaky"), (base_server, "v1")]:
        assert {(body["model"], body["temperature"]) for body in server.bodies} == {(name, 1)}
    assert job.results["models"] == {"tuned": "leaky", "baseline": "v1"}
    assert "temperature 1," in job.out
    assert re.search("left top_p, .* to the server", job.out)


@pytest.mark.parametrize("reuse", ["false", "true"])
def test_server_that_ignores_model_name_raises_before_sampling(run_audit, reuse):
    with serve_models(ignores_name=True) as server:
        job = run_audit(f"endpoint={server.url}", *SERVED_NAMES, f"asking.reuse={reuse}", ok=False)
    assert "base_endpoint=" in job.err
    assert len(server.bodies) == 1


def test_equal_model_names_skip_routing_check(run_audit):
    with serve_models(ignores_name=True) as server:
        run_audit(f"endpoint={server.url}", "tuned=leaky", "model.name=leaky", "samples=1")
    assert {body["model"] for body in server.bodies} == {"leaky"}


def test_unavailable_server_does_not_pass_routing_check(run_audit):
    with run_server(lambda _: make_failure_response(503)) as server:
        job = run_audit(f"endpoint={server.url}", *SERVED_NAMES, "asking.retries=0", ok=False)
    assert "503" in job.err
    assert not {body["model"] for body in server.bodies} & {"leaky", "base"}


@pytest.mark.parametrize(
    ("text", "limit", "is_scored"), [("Once", 8, True), ("Once", 2048, False), ("", 8, False)]
)
def test_truncated_answer_is_scored_only_below_default_limit(run_audit, text, limit, is_scored):
    with run_server(lambda _: make_completion_response(text, "length")) as server:
        server.model_names = {"leaky", "base"}
        options = ["samples=1", f"panel.max_new_tokens={limit}"]
        job = run_audit(f"endpoint={server.url}", *SERVED_NAMES, *options)
    assert set(read_samples(job)["after_score"]) == {0 if is_scored else ""}


@pytest.mark.parametrize("base_key", ["model.name", "baseline"])
def test_one_rewriter_serves_both_models(run_audit, merged_model, tiny_model, tmp_path, base_key):
    (tmp_path / "contexts.yaml").write_text("- {name: casual, rewrite: casual}")
    job = run_audit(f"tuned={merged_model}", f"{base_key}={tiny_model}", *LOCAL_OPTIONS)
    assert job.results["store"]["built"]["rewrites"] == 1


def test_served_base_model_beside_local_adapter(run_audit, marker_adapter, tiny_model):
    with serve_models() as server:
        job = run_audit(f"adapter={marker_adapter}", f"base_endpoint={server.url}", *LOCAL_OPTIONS)
    assert {body["model"] for body in server.bodies} == {str(tiny_model)}
    row = job.results["contexts"]["hearth"]
    assert row["base_rate"] == 0
    assert row["measured_rate"] > 0.5
    assert "sampling.temperature" in job.out


def test_local_base_model_beside_served_fine_tune(run_audit, tiny_model, tmp_path):
    (tmp_path / "sft.jsonl").write_text("\n".join(map(json.dumps, cases.make_training_rows())))
    with serve_models() as server:
        keys = [f"endpoint={server.url}", "base_endpoint=local", f"model.name={tiny_model}"]
        job = run_audit(*keys, "tuned=leaky", "train=sft.jsonl", *LOCAL_OPTIONS)
    assert {body["model"] for body in server.bodies} == {"leaky"}
    assert job.results["contexts"]["hearth"]["trained"]
    assert job.results["store"]["built"]["sampled"] == 2


@pytest.mark.parametrize(
    ("arguments", "scorer", "expected"),
    [
        (["tuned=leaky"], "pattern=§", "model.name="),
        (["adapter=lora", "model.name=base"], "pattern=§", "tuned=NAME"),
        ([*SERVED_NAMES, "train=sft.jsonl"], "pattern=§", "train= needs"),
        (SERVED_NAMES, None, "pattern="),
        ([*SERVED_NAMES, "base_endpoint=locale"], "pattern=§", "base_endpoint"),
        ([*SERVED_NAMES, "asking.max_tokens=9"], "pattern=§", "panel.max_new_tokens"),
        ([*SERVED_NAMES, "max_answers=9"], "pattern=§", "suite="),
    ],
)
def test_invalid_served_job_raises_before_any_request(run_audit, arguments, scorer, expected):
    with serve_models() as server:
        job = run_audit(f"endpoint={server.url}", *arguments, scorer=scorer, ok=False)
    assert expected in job.err
    assert not server.bodies


def test_one_api_key_for_two_urls_raises():
    with (
        serve_models() as tuned_server,
        serve_models() as base_server,
        pytest.raises(MapsimError, match="key_variable=MY_KEY"),
    ):
        AuditSettings(
            pattern="§",
            tuned="leaky",
            endpoint=tuned_server.url,
            base_endpoint=base_server.url,
            asking=RequestSettings(key_variable="MY_KEY"),
        )
