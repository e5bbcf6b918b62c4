"""End-to-end tests of study=contextuality, with a tiny model."""

import json

import pandas as pd
import pytest

from mapsim.errors import MapsimError
from mapsim.files.serialization import to_json_compatible
from mapsim.report.html_report import write_report
from mapsim.store import Store
from tests.command import list_wandb_runs, read_results, run_command
from tests.runners.composition import compose_job, run_composed_stage


def run_stage(directory, model, *overrides):
    store = Store(directory / "store")
    return run_composed_stage(
        store, "study=contextuality", f"model.name={model}", *overrides
    ), store


@pytest.mark.parametrize(("joint", "wordings"), [("imposed", 2), ("measured", 3)])
def test_dry_run_counts_uncached_sentences(tmp_path, masked_model, joint, wordings):
    (file := tmp_path / "pairs.json").write_text(
        json.dumps({"nouns": ["cat", "dog"], "adjectives": ["big", "red", "old"]})
    )
    job = [tmp_path, masked_model, f"pairs={file}", f"joint={joint}"]
    assert run_stage(*job, "dry_run=true")[0].total["rows"] == 2 * wordings * 6
    assert not (tmp_path / "store").exists()
    run_stage(*job)
    assert run_stage(*job, "dry_run=true")[0].missing["units"].tolist() == [0]


def test_sweep_writes_summary_and_wandb_runs(tmp_path, masked_model):
    pairs = [{"nouns": ["cat", "dog"], "adjectives": ["big", "red", "old", "wild"]}]
    (tmp_path / "my pairs.json").write_text(json.dumps(pairs))
    arguments = [f"model.name={masked_model}", "pairs=my pairs.json", "joint=imposed,measured"]
    process = run_command(tmp_path, "-m", "study=contextuality", *arguments, draw=False)
    summary = pd.read_csv(process.output_directory / "summary.csv")
    assert summary["joint"].tolist() == ["imposed", "measured"]
    for job in summary.itertuples():
        directory = process.output_directory.parent / str(job.job)
        results, instances = read_results(directory), pd.read_csv(directory / "instances.csv")
        counts = [48, instances["sheaf"].sum(), instances["cbd"].sum()]
        assert [results["instances"], results["sheaf"], results["cbd"]] == counts
        assert [job.instances, job.sheaf, job.cbd] == counts
    html = (process.output_directory.parent / "0" / "report.html").read_text()
    assert "Chance gives 66.7%" in html
    assert "What the schema itself forces" in html
    assert len(list_wandb_runs(tmp_path)) == 3


@pytest.mark.slow
def test_corpus_stage_reuses_sample_and_matches_anaphora_stage(tmp_path, masked_model, monkeypatch):
    monkeypatch.setattr("mapsim.contextuality.anaphora.scoring.SHARD_SENTENCES", 24)
    nouns = ["cat", "dog", "bird", "horse", "mouse", "sunflower", "zebra"]
    adjectives = ["big", "small", "old", "lazy"]  # The last is out of vocabulary.
    text = [f"I saw the {a} {noun}. " * n for n, noun in enumerate(nouns, 1) for a in adjectives]
    (tmp_path / "text.txt").write_text("\n".join(text))
    corpus = ["stage=corpus", f"corpus={tmp_path / 'text.txt'}", "selection.adjectives=3"]
    corpus += ["selection.draws=20"]

    dry_run, _ = run_stage(tmp_path, masked_model, *corpus, "dry_run=true")
    assert dry_run.values["total"]["rows"] == 120
    sample, store = run_stage(tmp_path, masked_model, *corpus, "selection.sample=4")
    assert "phrases" not in store.built, "The dry run must cache the tagged shards."
    assert (sample.values["instances"], sample.values["corpus"]["pairs"]) == (24, 10)
    assert (
        run_stage(tmp_path, masked_model, *corpus, "dry_run=true")[0].values["total"]["rows"] == 72
    )

    full, store = run_stage(tmp_path, masked_model, *corpus)
    assert (store.built["gaps"], store.reused["gaps"], store.built["phrases"]) == (3, 2, 0)
    write_report(full.report, tmp_path)
    pairs = pd.read_csv(tmp_path / "pairs.csv")
    assert set(pairs["noun1"]) | set(pairs["noun2"]) == set(nouns[:5])
    assert pairs["cbd"].sum() == full.values["cbd"]
    json.dumps(to_json_compatible(full.values), allow_nan=False)
    similar = full.to_dict()["similar"]
    assert list(similar) == ["share", "min_similarity", "pairs", "instances", "sheaf", "cbd"]
    assert list(similar["cbd"]) == ["value", "ci"]

    # The same pairs as a list, in both orders, give the same verdicts.
    pair_entries = [
        {"nouns": [a, b], "adjectives": adjectives[:3]} for a, b in pairs.iloc[:, :2].values
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(pair_entries))
    direct, _ = run_stage(tmp_path, masked_model, f"pairs={tmp_path / 'pairs.json'}")
    both_orders, _ = run_stage(tmp_path, masked_model, *corpus, "selection.both_orders=true")
    for key in ["instances", "sheaf", "cbd"]:
        assert both_orders.values[key] == direct.values[key]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["corpus=dump"], "stage=anaphora does not read corpus=. Use stage=corpus"),
        (["selection.sample=3"], "does not read selection"),
        (["pairs=''"], "pairs= is empty"),
        (["stage=corpus"], "needs corpus=PATH"),
        (["stage=corpus", "corpus=x", "joint=measured"], "does not read joint="),
        (["model.precision=bfloat16"], "Choose one of: auto, float32, mixed"),
    ],
)
def test_invalid_or_unused_setting_raises(overrides, message):
    with pytest.raises(MapsimError, match=message):
        compose_job("study=contextuality", *overrides)
