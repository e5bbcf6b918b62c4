"""End-to-end tests of stage=field and stage=audit, from the config to the HTML report."""

import json
from dataclasses import asdict
from functools import partial

import pytest

from mapsim.deposon.audit.run import compute_rules_digest, run_audit
from mapsim.deposon.audit.table import CLAIMS
from mapsim.deposon.field.corpus import load_built_in_corpus
from mapsim.deposon.field.settings import FieldRules
from mapsim.deposon.paths.settings import PathRules
from mapsim.deposon.stages import audit, field
from mapsim.errors import MapsimError
from mapsim.report.content import Figure, Table
from mapsim.store import Store
from tests.command import ROOT, run_command
from tests.deposon.asking.server import run_server
from tests.deposon.stages import compose_settings, find_outputs_containing, get_blocks
from tests.reference import get_reference_path

EXAMPLE_GRAPH = ROOT / "examples" / "graph.json"


@pytest.mark.parametrize("rules", [PathRules, FieldRules])
def test_as_published_matches_inference_published_config(rules):
    published, default = asdict(rules.as_published()), asdict(rules())
    assert published.items() <= asdict(compose_settings("inference=published").inference).items()
    assert default.items() <= asdict(compose_settings().inference).items()
    assert all(published[flag] != default[flag] for flag in default)


@pytest.mark.slow
def test_audit_command_writes_verdicts_and_five_figures(tmp_path):
    arguments = ["stage=audit", f"field.registered={compute_rules_digest()}", "tracker=none"]
    job = run_command(tmp_path, "study=deposon", *arguments)
    assert job.results["counts"] == {
        "passed": 6,
        "killed": 7,
        "inconclusive": 7,
        "inputs missing": 5,
    }
    assert "Inputs missing: GT-3, GT-7, GT-8, GT-8b, GT-8c." in job.out
    assert "model-written" in job.out
    assert "no independent evidence" in job.out
    assert {path.stem for path in job.output_directory.glob("figures/*.png")} == {
        "coordination_ratio",
        "field_against_prior",
        "hub_regression",
        "sign_test",
        "temperature_frontier",
    }


def test_field_stage_scores_example_graph(tmp_path):
    result = field.run(compose_settings("stage=field", f"graph={EXAMPLE_GRAPH}"), Store(tmp_path))
    hits, edges = result.values["hits"], get_blocks(result, Table)["edges"].frame
    assert hits["random"] == hits["chance"] == pytest.approx(3 / 17)
    assert hits["field"] == pytest.approx(edges["field"].mean())
    assert edges.set_index(["parent", "child"]).loc[("River", "Estuary"), "ranked_above"] == 0
    assert [row["weight"] for row in result.values["fusion"]] == [0.25, 0.5, 1, 2]
    assert [len(figure.draw().axes) for figure in get_blocks(result, Figure).values()] == [1, 1]


@pytest.mark.parametrize(("stage", "expected_outputs"), [(field, {"edges"}), (audit, set())])
def test_labels_appear_only_in_outputs_excluded_from_wandb(
    tmp_path, monkeypatch, stage, expected_outputs
):
    claims = [claim for claim in CLAIMS if not claim.test.startswith("P")]  # These read no file.
    monkeypatch.setattr(audit, "run_audit", partial(run_audit, claims=claims))
    edges = [[f"Zq{child // 2}", f"Zq{child}"] for child in range(2, 12)]
    graphs = [{"id": f"g{n}", "edges": edges[:n], "prior": [[*edges[0], 1]]} for n in range(3, 11)]
    (file := tmp_path / "g.json").write_text(json.dumps(graphs))
    options = ["field.null_draws=1", "inference=published"]
    options += ["stage=audit", "field.traced=[g8,g9,g10]"] if stage is audit else ["stage=field"]
    result = stage.run(compose_settings(f"graph={file}", *options), Store(tmp_path))
    assert find_outputs_containing(result, "Zq") == expected_outputs
    assert expected_outputs.isdisjoint(result.shared)


def test_field_stage_reproduces_published_hits(tmp_path):
    config = compose_settings(
        "stage=field", f"graph={get_reference_path('deposon/S6.json')}", "inference=published"
    )
    hits = field.run(config, Store(tmp_path)).values["hits"]
    assert [17 * hits[arm] for arm in ("field", "random", "degree")] == pytest.approx([8, 4, 6])


def test_audit_rejects_mismatched_registered_digest(tmp_path):
    with pytest.raises(MapsimError, match=rf"field\.registered.*'abc'.*{compute_rules_digest()}"):
        audit.run(compose_settings("stage=audit", "field.registered=abc"), Store(tmp_path))


def generate_reply(prompt):
    """Mock a model that returns the true edges, but invalid JSON for the physics graph."""
    if "decoy" in prompt:
        return "no idea" if "Earth" in prompt else '{"label": "A wrong turn"}'
    for graph in load_built_in_corpus().graphs:
        if (
            graph.is_concept_graph
            and all(label in prompt for label in graph.labels)
            and "Mass" not in graph.labels
        ):
            pairs = [(graph.labels[u], graph.labels[v]) for u, v in graph.edges]
            return json.dumps([{"parent": u, "child": v, "confidence": 0.9} for u, v in pairs])
    return "{broken"


def test_unusable_prior_is_reported_and_not_replaced(tmp_path):
    with run_server(generate_reply) as server:
        config = compose_settings(
            "stage=field", "prior=model", f"endpoint={server.url}", "fusion=[]"
        )
        result = field.run(config, Store(tmp_path))
    assert result.values["prior_replies"] == {"asked": 6, "unusable": 1}
    hits = get_blocks(result, Table)["hits"].frame.set_index("graph")["prior"].dropna()
    assert (len(hits), "L_physics_concepts" in hits) == (5, False)
    assert get_blocks(result, Table)["prior_replies"].frame["reply"][0] == "{broken"
    assert "prior_replies" not in result.shared
    assert not any("no independent evidence" in note for note in result.report.warnings)


def test_audit_requests_priors_from_other_models_and_decoys_from_main_model(tmp_path):
    with run_server(generate_reply) as server:
        overrides = ["priors=[one,two]", "decoy_labels=model", f"endpoint={server.url}"]
        result = audit.run(
            compose_settings("stage=audit", "model.name=main", *overrides), Store(tmp_path)
        )
    results = result.values
    assert {body["model"] for body in server.bodies} == {"main", "one", "two"}
    assert results["prior_replies"] == {"asked": 12, "unusable": 2}
    assert results["tests"]["GT-3"]["evidence"].arguments["wins"] == [5, 5]
    usable_count = get_blocks(result, Table)["gt2"].frame["decoys"].sum()
    assert 0 < results["decoy_replies"]["unusable"] == 60 - usable_count
    assert results["tests"]["GT-2B"]["status"] == "killed"
    assert set(result.report.names) - set(result.shared) == {"prior_replies", "decoy_replies"}
