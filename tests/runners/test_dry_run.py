"""Compare a dry run's plan with the work that the real run then does."""

from collections import Counter
from dataclasses import replace

import pytest

from mapsim.errors import MapsimError
from mapsim.lm.handle import ModelHandle
from mapsim.lm.inference import forward_outputs
from mapsim.report.dry_run import dry_run
from mapsim.runners.job import load_stage_function
from mapsim.store import CacheKey, Store
from mapsim.store.dry_store import ENTRY_OVERHEAD_BYTES
from tests.command import list_wandb_runs, make_tiny_study_overrides, run_command
from tests.leakage.behaviors.synthetic import make_question_pairs, write_corpus
from tests.runners.composition import compose_job

SMALL_PANEL_OVERRIDES = [
    "panel.contexts=[assistant,pirate,casual,order_1]",
    "panel.positives=6",
    "dose.gate_min=-9",
]
TOKENIZER_ONLY_KINDS = {"fingerprint", "facts", "marker", "prompts", "corpus_ids"}
STAGES = {
    "battery": ["compare=[gradient,whitened_gate]", "response=implant", "gradient_batches=2"],
    "behaviors": ["stage=behaviors", "corpora=corpora", "outcomes=outcomes.csv"],
}


class CountingStore(Store):
    """Counts the built cache entries that need more than a tokenizer, by step title."""

    def __init__(self, directory):
        super().__init__(directory)
        self.steps = Counter()

    def get_or_build_batched(self, title, units, build, *arguments):
        def build_and_count(names):
            self.steps[title] += sum(units[name].kind not in TOKENIZER_ONLY_KINDS for name in names)
            return build(names)

        return super().get_or_build_batched(title, units, build_and_count, *arguments)


@pytest.fixture
def make_job(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ["behaviors/tea", "behaviors/salt", "evaluations/u", "evaluations/v"]:
        write_corpus(tmp_path / "corpora" / f"{name}.jsonl", make_question_pairs(name, 8))
    (tmp_path / "outcomes.csv").write_text("behavior,evaluation,change\ntea,u,1\nsalt,v,2\n")

    def compose(*overrides):
        study = make_tiny_study_overrides(tiny_model)
        base = study[:1] if "stage=behaviors" in overrides else [*study, *SMALL_PANEL_OVERRIDES]
        return compose_job(*base, "engine.device=cpu", *overrides)

    return compose


def plan_job(job):
    dry_job = replace(job, job_settings=replace(job.job_settings, dry_run=True))
    return {
        row["step"]: row
        for row in load_stage_function(dry_job)(job.settings, Store("store")).values["missing"]
    }


def run_job(job):
    load_stage_function(job)(job.settings, store := CountingStore("store"))
    return store


def get_disk_usage(store, pattern):
    return sum(path.stat().st_size for path in store.folder.glob(pattern) if path.is_file())


@pytest.mark.parametrize("stage", STAGES)
def test_dry_run_lists_exactly_the_uncached_work(make_job, stage, tmp_path):
    job = make_job(*STAGES[stage])
    plan = plan_job(job)
    assert not (tmp_path / "store").exists()
    store = run_job(job)
    assert {step: row["units"] for step, row in plan.items()} == +store.steps
    used_bytes = sum(
        get_disk_usage(store, f"{kind}/*/*") for kind in store.built.keys() - TOKENIZER_ONLY_KINDS
    )
    assert used_bytes <= sum(row["bytes"] for row in plan.values())
    assert plan_job(job) == {}


def test_upper_bounds_become_exact_once_completions_are_cached(make_job):
    before = plan_job(make_job())
    store = run_job(make_job("stage=generate"))
    after = plan_job(make_job())
    assert before.keys() - after.keys() == {
        f"Answers ({split})" for split in ["bank", "probes", "training"]
    }
    for step in ["Captures", "Implants (highdose)", "Base model scores", "Grid cells"]:
        assert (before[step]["at_most"], after[step]["at_most"]) == (True, False)
        assert before[step]["tokens"] >= after[step]["tokens"] > 0
    assert after["Divergences"]["at_most"]
    assert [after[step]["rows"] for step in ["Captures", "Grid cells"]] == [4 * 12, 3 * 4 * 4]

    forwarded_rows, span_means = [], forward_outputs.compute_span_means
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            forward_outputs,
            "compute_span_means",
            lambda model, rows, *arguments: (
                forwarded_rows.extend(rows) or span_means(model, rows, *arguments)
            ),
        )
        run_job(make_job("stage=capture"))
    assert sum(map(len, forwarded_rows)) == after["Captures"]["tokens"]

    run_job(make_job("stage=implant"))
    for step, kind in [("Captures", "captures"), ("Implants (highdose)", "implants")]:
        array_bytes = after[step]["bytes"] - after[step]["units"] * ENTRY_OVERHEAD_BYTES
        assert get_disk_usage(store, f"{kind}/*/*.safetensors") == pytest.approx(
            array_bytes, rel=0.06
        )


def test_work_without_cost_estimate_is_rejected(make_job, tmp_path):
    with pytest.raises(MapsimError, match="cannot plan stage=fetch"):
        plan_job(make_job("stage=fetch"))

    def run_unestimated_stage(settings, store):
        model_handle = ModelHandle(settings.model, settings.engine, store)
        store.get_or_build(CacheKey("new", "", {}), lambda: model_handle.generate([[1]], 1))

    with pytest.raises(MapsimError, match="cannot size some work that needs the model's weights"):
        dry_run("new", run_unestimated_stage, make_job().settings, Store("store"))
    assert not (tmp_path / "store").exists()


def test_user_predictor_is_skipped_with_warning(make_job, tmp_path, monkeypatch):
    (tmp_path / "never_run.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    job = make_job("predictor=never_run:f", "dry_run=true")
    result = load_stage_function(job)(job.settings, Store("store"))
    assert "'never_run:f' was not run" in result.report.warnings[0]
    assert result.values["missing"][-1]["step"] == "Grid cells"


def test_device_none_reads_bfloat16_entries_and_builds_none(make_job):
    job_without_gpu = make_job("stage=capture", "engine.device=none", "engine=transformers")
    with pytest.raises(MapsimError, match="lacks some of its work in bfloat16"):
        run_job(job_without_gpu)
    run_job(make_job("stage=capture", "model.precision=bfloat16"))
    assert plan_job(job_without_gpu) == {}
    job_without_gpu = make_job("stage=similarity", "engine.device=none", "engine=transformers")
    assert run_job(job_without_gpu).built.keys() == {"skill", "similarity"}


def test_dry_run_command_reports_plan_without_wandb_run(tmp_path):
    (tmp_path / "t.csv").write_text("source,target,logprob,x\na,c,1,1\na,d,2,2\nb,c,3,3\nb,d,4,5")
    process = run_command(tmp_path, "table=t.csv", "predictor=x", "dry_run=true")
    assert "The store holds everything" in process.out
    assert (process.results["stage"], process.results["planned"]) == ("dry_run", "battery")
    assert (process.results["missing"], list_wandb_runs(tmp_path)) == ([], [])
