import json

import pandas as pd
import pytest
from scipy.stats import spearmanr

from mapsim.leakage.report.sweep import SweepJob, summarize_sweep
from mapsim.report.html_report import write_report


@pytest.fixture(scope="module")
def make_job(make_table, make_result):
    def make(name, dose="highdose", layer=2, covariates="cosine", **settings):
        table = make_table(seed=int(dose == "lowdose"))
        result = make_result(
            table, 0.9, dose=dose, layer=layer, covariates=[covariates], **settings
        )
        swept = {"dose": dose, "layer": str(layer), "covariates": covariates, **settings}
        overrides = {"stage": "battery", **swept}
        return SweepJob(name, overrides, "finished", result.to_dict(), table, result.settings)

    return make


@pytest.fixture(scope="module")
def jobs(make_job):
    grid = [(dose, layer) for dose in ("highdose", "lowdose") for layer in (1, 2)]
    jobs = [make_job(str(index), *point) for index, point in enumerate(grid)]
    return [*jobs, SweepJob("4", {**jobs[0].overrides, "layer": "99"}, "failed")]


def test_summary_lists_every_job_and_failure(jobs, tmp_path):
    summary, report = summarize_sweep(jobs)
    assert json.loads(json.dumps(summary, allow_nan=False))["failed"] == ["4"]
    assert report.summary[0] == "4 of 5 jobs finished."
    assert report.warnings == ["No result from job 4 (dose=highdose, layer=99): failed."]
    write_report(report, tmp_path)
    table = pd.read_csv(tmp_path / "summary.csv")
    assert list(table.columns[:5]) == ["job", "dose", "layer", "status", "verdict"]
    assert table["rho"][:4].tolist() == pytest.approx([job.results["rho"] for job in jobs[:4]])
    assert summary["jobs"][4]["rho"] is None


def test_family_band_is_at_least_each_job_band(jobs):
    summary, report = summarize_sweep(jobs)
    assert summary["family_band"] >= max(job.results["null"]["band"] for job in jobs[:4])
    assert summary["families"] == [{"jobs": ["0", "1", "2", "3"], "band": summary["family_band"]}]
    assert report.summary[-1].endswith("Beyond the family-wise band: 2.")
    assert summarize_sweep(jobs[:1])[0]["family_band"] == jobs[0].results["null"]["band"]


def test_layer_curves_are_grouped_by_dose(jobs, blocks):
    summary, report = summarize_sweep(jobs)
    _, low = blocks(report)["layers"].draw().axes
    curve, band, family, ceiling, _ = (list(line.get_ydata()) for line in low.lines)
    assert low.get_title("left") == "Low dose"
    assert curve == [job.results["rho"] for job in jobs[2:4]]
    assert band == [job.results["null"]["band"] for job in jobs[2:4]]
    assert family == [summary["family_band"]] * 2
    assert ceiling == pytest.approx([0.9, 0.9])


def test_each_swept_statistic_gets_separate_curve(make_job, blocks):
    jobs = [
        make_job(f"{layer}{name}{arm}", layer=layer, covariates=arm, statistic=name)
        for layer in (1, 2)
        for name, arm in [("spearman", "cosine"), ("spearman", "js"), ("pearson", "js")]
    ]
    summary, report = summarize_sweep(jobs)
    legend = blocks(report)["layers"].draw().legends[1]
    assert [text.get_text() for text in legend.texts] == ["statistic=spearman", "statistic=pearson"]
    assert (summary["family_band"], len(summary["families"]), summary["doses"]) == (None, 2, None)


def test_summary_correlates_doses(jobs):
    high, low = (job.table.query("source != target")["logprob"] for job in (jobs[0], jobs[2]))
    assert summarize_sweep(jobs)[0]["doses"] == {
        "n": 48,
        "rho": pytest.approx(spearmanr(high, low)[0]),
    }


def test_other_stages_are_listed_without_statistics(blocks):
    jobs = [SweepJob(str(seed), {"seed": str(seed)}, "finished", {}) for seed in range(2)]
    summary, report = summarize_sweep(jobs)
    assert summary["jobs"][1] == {"job": "1", "seed": "1", "status": "finished"}
    assert report.summary == ["2 of 2 jobs finished."]
    assert list(blocks(report)) == ["summary"]
