"""Reproduce the paper's audit values, and check the verdicts that change under the defaults."""

import numpy as np
import pandas as pd
import pytest

from mapsim.deposon.audit import comparisons, verdicts
from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.inputs import AuditInputs, partition_graphs
from mapsim.deposon.audit.run import run_audit
from mapsim.deposon.audit.table import CLAIMS
from mapsim.deposon.field.reading import read_graphs
from mapsim.deposon.field.settings import FieldOptions, FieldRules
from tests.deposon.field.graphs import load_reference_graph, load_reference_json
from tests.reference import get_reference_path

DEFAULT, PUBLISHED = FieldRules(), FieldRules.as_published()


def run_single_test(test, inputs, rules):
    claims = [claim for claim in CLAIMS if claim.test == test]
    return run_audit(AuditData(inputs, FieldOptions(), rules), claims)[test]


def load_published_hits():
    table = pd.DataFrame(load_reference_json("published")["graphs"]).T.astype(float)
    return table.rename(columns={"field_mean": "field"}).assign(
        graph=table.index,
        family=table.index.str[0],
        density=table["n_edges"] / (table["N"] * (table["N"] - 1)),
    )


@pytest.mark.parametrize(
    ("test", "key", "expected", "status"),
    [
        ("P1a", "graphs", "61", "killed"),
        ("P1a", "tasks", "338", "killed"),
        ("P1a", "distance", "0.8569", "killed"),
        ("P1b", "cosine", "-1.000000", "killed"),
        ("P1b", "gain", "-0.012424", "killed"),
        ("P1c-strong", "cosine", "-1.000000", "killed"),
        ("P1c-weak", "cosine", "-1.000000", "killed"),
        ("P2-cyclic", "median", "0.669", "killed"),
        ("P2-cyclic", "share", "0.924", "killed"),
        ("P3-residual", "change", "0.1585", "killed"),
        ("P3-residual", "skipped", "72", "killed"),
        ("P3-equilibria", "distance", "0.8442", "killed"),
        ("GT-1", "uniform", "0.400", "passed"),
    ],
)
def test_audit_value_matches_paper_to_last_digit(published_audit, test, key, expected, status):
    result = published_audit[test]
    value = {**result.evidence.arguments, **result.evidence.figures}[key]
    assert f"{value:.{len(expected.partition('.')[2])}f}" == expected
    assert result.verdict.status == status


def test_smaller_steps_do_not_align_with_best_response(published_audit):
    assert (published_audit["P1a"].evidence.table["mean_deviation"] > 0.05).all()


def test_s6_dynamics_match_published_means(published_audit):
    assert np.mean(published_audit["GT-1"].evidence.arguments["runs"]) == pytest.approx(0.1)
    assert published_audit["GT-5"].evidence.arguments["gaps"][0] == pytest.approx(-0.31, abs=5e-3)
    assert published_audit["GT-7"].evidence.arguments["heated"][0][0][0] == pytest.approx(0.08)
    assert published_audit["GT-5b"].evidence.arguments["rates"] == [1] * 22


def test_s6_dynamics_match_published_runs(published_audit):
    expected = load_reference_json("S6")["published"]
    assert published_audit["GT-1"].evidence.arguments["runs"] == pytest.approx(expected["gt1_runs"])
    frontier = published_audit["GT-7"].evidence.arguments
    assert frontier["uniform"][0][1] == pytest.approx(expected["gt5_field_mean_final_phi"])
    assert frontier["heated"][0][0] == pytest.approx(list(expected["gt7_alpha_0_3"].values()))


def test_gt6_residuals_match_paper_on_synthetic_graphs(published_audit):
    residuals = (
        published_audit["GT-6"].evidence.table.set_index("graph")["residual"].filter(regex="^S")
    )
    assert len(residuals) == 16
    assert residuals.tolist() == pytest.approx(
        load_published_hits()["gt6"][residuals.index].tolist(), abs=1e-12
    )


def test_concept_graph_audit_matches_paper():
    inputs = AuditInputs([load_reference_graph("L_historical_causality")])
    assert run_single_test("GT-6", inputs, PUBLISHED).evidence.figures["median"] == pytest.approx(
        0.036855, abs=5e-7
    )
    assert run_single_test("GT-5b", inputs, PUBLISHED).evidence.arguments["rates"] == [1]
    decoys = run_single_test("GT-2", inputs, PUBLISHED)
    assert decoys.evidence.table.iloc[0, 2:].tolist() == pytest.approx([0, 0, 0.2, 0.1])
    assert decoys.evidence.arguments == pytest.approx({"field_drop": 0, "rule_drop": 0.1})
    assert verdicts.field_defends(**decoys.evidence.arguments).finding == "no separation"


def test_gt8_passes_only_with_index_tie_breaking():
    inputs = partition_graphs(read_graphs(get_reference_path("deposon/gt8.json")))
    published, default = (run_single_test("GT-8", inputs, rules) for rules in (PUBLISHED, DEFAULT))
    differences = published.evidence.table["lead"].tolist()
    assert differences == pytest.approx([0.7917, 0.1333, 0.0526, -0.0833], abs=5e-5)
    assert (published.verdict.status, default.verdict.status) == ("passed", "inconclusive")
    assert default.evidence.table["field"][0] == pytest.approx(0.1375)
    assert default.evidence.arguments["high"][1] < default.evidence.arguments["low"][1]


def test_sign_tests_match_published_table():
    hits = load_published_hits()
    random, degree = (
        comparisons.run_sign_test(hits, baseline) for baseline in ("random", "degree")
    )
    assert list(random.figures.values()) == pytest.approx([16, 4, 2, 0.0118], abs=5e-5)
    assert list(degree.figures.values()) == pytest.approx([19, 1, 2, 4.0e-5], abs=5e-7)
    assert verdicts.beats_random(**random.arguments).status == "killed"
    assert verdicts.beats_degree(**degree.arguments).status == "passed"
    assert hits["gt6"].median() == pytest.approx(1.594e-29, rel=1e-3, abs=0)
    assert verdicts.flow_is_gradient(hits["gt6"].tolist()).status == "passed"


def test_comparison_statistics_match_published_subset():
    hits = load_published_hits().dropna(subset="hub")
    assert comparisons.compute_coordination_ratios(hits).figures["median"] == pytest.approx(
        1.333, abs=5e-4
    )
    assert comparisons.run_wilcoxon_test(hits).figures["p"] == pytest.approx(0.00305, abs=5e-6)
    assert comparisons.compute_effect_size(hits).arguments["effect"] == pytest.approx(
        2.05, abs=5e-3
    )
    fit = comparisons.fit_hub_regression(hits).figures
    slopes = [fit["coefficients"][name] for name in ("hub", "concepts")]
    assert slopes == pytest.approx([2.12, -0.16], abs=5e-3)
    assert fit["r2"] == pytest.approx(0.628, abs=5e-4)


def test_gt6_passes_only_with_vacuous_tasks_or_squared_residual(published_audit):
    assert published_audit["GT-6"].verdict.status == "passed"
    default = run_single_test("GT-6", partition_graphs(None), DEFAULT)
    assert default.verdict.status == "inconclusive"
    assert len(default.evidence.arguments["residuals"]) == 11
