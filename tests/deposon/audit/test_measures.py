import json
from dataclasses import replace

import hypothesis
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.stats import friedmanchisquare

from mapsim.deposon.audit import comparisons, decoys, transfer
from mapsim.deposon.audit.best_response import compute_best_response
from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.evidence import MissingInputsError
from mapsim.deposon.audit.inputs import AuditInputs, partition_graphs
from mapsim.deposon.audit.residual import compute_gradient_residual, is_forest
from mapsim.deposon.audit.run import run_audit
from mapsim.deposon.audit.small_graphs import generate_small_graphs
from mapsim.deposon.audit.table import CLAIMS
from mapsim.deposon.field.corpus import load_built_in_corpus
from mapsim.deposon.field.potential import mask_each_row
from mapsim.deposon.field.priors import Priors
from mapsim.deposon.field.reading import Corpus, parse_graph
from mapsim.deposon.field.schema import GraphFile
from mapsim.deposon.field.settings import FieldOptions, FieldRules
from mapsim.errors import MapsimError
from tests.deposon.field import naive
from tests.deposon.field.graphs import digraphs

CORPUS = {graph.id: graph for graph in load_built_in_corpus().graphs}
CONCEPT_GRAPHS = [graph for graph in CORPUS.values() if graph.is_concept_graph]
CORPUS_CLAIMS = [claim for claim in CLAIMS if not claim.test.startswith("P")]


def make_audit_data(corpus=CONCEPT_GRAPHS, **inputs):
    return AuditData(AuditInputs(corpus, **inputs), FieldOptions(), FieldRules())


@pytest.mark.parametrize("graph", generate_small_graphs()[3::12], ids=lambda graph: graph.id)
def test_batched_best_response_matches_naive_loop(graph):
    tasks = mask_each_row(graph, FieldOptions())
    responses = compute_best_response(tasks, tasks.make_uniform_rows())
    for node, is_candidate in enumerate(tasks.candidates):
        expected = naive.compute_best_response(
            naive.make_row_potential(graph, node), tasks.make_uniform_rows()[node, is_candidate]
        )
        assert responses[node, is_candidate] == pytest.approx(expected, abs=1e-6)


@hypothesis.given(digraphs())
def test_gradient_residual_matches_naive_least_squares(graph):
    weights = graph.compute_weights()
    residual = compute_gradient_residual(weights, graph.endpoints, 0.1)
    assert is_forest(weights) == nx.is_forest(nx.MultiGraph(graph.edges))
    if nx.has_path(graph.to_networkx(), *graph.endpoints):
        assert residual == pytest.approx(
            naive.compute_gradient_residual(weights, *graph.endpoints), abs=1e-10
        )
    else:
        assert residual is None


@hypothesis.given(digraphs())
def test_single_small_graph_gives_only_inputs_missing(graph):
    inputs = AuditInputs([replace(graph, is_concept_graph=True)])
    audit = run_audit(AuditData(inputs, FieldOptions(steps=5), FieldRules()), CORPUS_CLAIMS)
    assert {result.verdict.status for result in audit.values()} == {"inputs missing"}
    assert "lacks S6" in audit["GT-1"].verdict.finding
    assert "3 eligible graphs, got 1" in audit["GT-5b"].verdict.finding
    assert bool(audit["GT-2"].evidence) == bool(audit["GT-4"].evidence) == (graph.size > 4)


@pytest.mark.parametrize("rules", [FieldRules(), FieldRules.as_published()])
def test_hit_tests_exclude_graphs_with_chance_of_one(rules):
    entry = {"edges": [["a", "b"], ["b", "c"], ["a", "d"]], "prior": []}
    graphs = [parse_graph(GraphFile(**entry), name, "") for name in "ABCDEFGH"]
    priors = [Priors(name, {graph.id: [] for graph in graphs}) for name in "xy"]
    inputs = AuditInputs(graphs, [tuple(graphs[:2])] * 2, graphs[:2], priors)
    audit = run_audit(
        AuditData(inputs, FieldOptions(steps=5, traced=list("ABC")), rules), CORPUS_CLAIMS
    )
    for test in audit.keys() - {"GT-5", "GT-5b", "GT-6"}:
        assert "5 nodes or more" in audit[test].verdict.finding
    hit_rates = make_audit_data([*graphs, CORPUS["S6"]]).nontrivial_hits
    assert hit_rates["graph"].tolist() == ["S6"]


def test_gt7_skips_graphs_without_hits_by_default():
    graph = CORPUS["L_algorithm_process"]
    hits = make_audit_data().make_ranker(graph).compute_hits(graph.named, ["field"])["field"]
    missed_edges = [edge for edge, hit in zip(graph.named, hits, strict=True) if not hit]
    inputs = AuditInputs([replace(graph, id=name, named=missed_edges) for name in "ABCD"])
    options = FieldOptions(traced=list("ABCD"))
    claims = [claim for claim in CLAIMS if claim.test == "GT-7"]
    statuses = [
        run_audit(AuditData(inputs, options, rules), claims)["GT-7"].verdict.status
        for rules in (FieldRules.as_published(), FieldRules())
    ]
    assert statuses == ["passed", "inputs missing"]


def test_identical_graphs_raise_missing_inputs_for_statistics():
    chains = make_audit_data([replace(CORPUS["S1"], id=str(number)) for number in range(8)]).hits
    assert comparisons.run_sign_test(chains, "random").figures["ties"] == 8
    for measure in [
        comparisons.run_wilcoxon_test,
        comparisons.compute_effect_size,
        comparisons.fit_hub_regression,
    ]:
        with pytest.raises(MissingInputsError):
            measure(chains)


def test_coordination_ratio_counts_zero_denominators_separately():
    hits = pd.DataFrame({"field": [0.3, 0.2, 0], "random": [0.1, 0, 0], "degree": [0.2, 0, 0]})
    statistics = comparisons.compute_coordination_ratios(
        hits.assign(graph=list("abc"), family="S")
    ).figures
    assert statistics == pytest.approx({"median": 1.5, "infinite": 1, "undefined": 1})


def test_kendall_w_equals_rescaled_friedman_statistic():
    scores = np.random.default_rng(0).random((6, 3))
    expected = friedmanchisquare(*scores).statistic / (3 * 5)
    assert transfer.compute_kendall_w(pd.DataFrame(scores)) == pytest.approx(expected)


def test_gt3_distinguishes_loss_from_missing_prior():
    accurate_priors = {graph.id: graph.prior for graph in CONCEPT_GRAPHS}
    partial_priors = dict(list(accurate_priors.items())[:3])
    for other_priors, wins, fails, status in [
        (accurate_priors, 6, 0, "passed"),
        (partial_priors, 3, 0, "inconclusive"),
        ({name: partial_priors.get(name, []) for name in accurate_priors}, 3, 3, "killed"),
    ]:
        sources = [Priors("a", accurate_priors), Priors("b", other_priors)]
        result = run_audit(
            make_audit_data(other_priors=sources),
            [claim for claim in CLAIMS if claim.test == "GT-3"],
        )
        arguments = result["GT-3"].evidence.arguments
        assert (arguments["wins"], arguments["fails"]) == ([6, wins], [0, fails])
        assert result["GT-3"].verdict.status == status
    with pytest.raises(MissingInputsError, match="no usable prior from b"):
        transfer.compare_model_priors(
            make_audit_data(other_priors=[Priors("a", accurate_priors), Priors("b", {})])
        )


def test_gt8b_uses_graph_priors_and_gt8c_other_model_priors():
    held_out = CONCEPT_GRAPHS[1:3]
    audit_data = make_audit_data(
        held_out=held_out, other_priors=[Priors("empty", {graph.id: [] for graph in held_out})]
    )
    assert transfer.compare_on_held_out_graphs(audit_data, use_other_model=False).arguments[
        "prior"
    ] == [1, 1]
    chance = [3 / (graph.size - 1) for graph in held_out]
    assert transfer.compare_on_held_out_graphs(audit_data, use_other_model=True).arguments[
        "prior"
    ] == pytest.approx(chance)


def test_partition_graphs_assigns_and_validates_roles():
    names = {"A_high": "S6", "A_low": "S1_n45", "B_high": "S6", "x": "S2", "y": "S3"}
    graphs = [replace(CORPUS[corpus_id], id=graph_id) for graph_id, corpus_id in names.items()]
    inputs = partition_graphs(Corpus(graphs, []), ["x", "y"])
    assert (inputs.corpus, inputs.pairs, inputs.held_out) == (
        [graphs[2]],
        [tuple(graphs[:2])],
        graphs[3:],
    )
    assert len(partition_graphs(Corpus(graphs[:2], [])).corpus) == 22
    with pytest.raises(MapsimError, match=r"A_high and A_low.*45 and 20"):
        partition_graphs(Corpus([graphs[0], replace(CORPUS["S1"], id="A_low")], []))
    with pytest.raises(MapsimError, match="no graph 'S1'"):
        partition_graphs(None, ["S1", "S2"])


def test_keyword_decoys_raise_rule_accuracy_and_unusable_decoys_are_skipped():
    graph = CONCEPT_GRAPHS[2]
    default_arguments = decoys.measure_multiple_choice(make_audit_data([graph])).arguments
    assert (default_arguments["rule"], default_arguments["field"][2]) == ([0.25] * 3, 1)
    audit_data = make_audit_data([graph], decoys={graph.id: ["A wrong turn"] * 8 + [None, None]})
    assert decoys.measure_multiple_choice(audit_data).arguments["rule"] == pytest.approx(
        [1 / 3, 1 / 2, 1]
    )
    evidence = decoys.measure_hit_drops(audit_data)
    assert (evidence.table["decoys"][0], evidence.figures["evading"]) == (8, 0)
    assert evidence.arguments["rule_drop"] == pytest.approx(0)
    with pytest.raises(MissingInputsError, match="usable decoy label"):
        decoys.measure_hit_drops(make_audit_data([graph], decoys={graph.id: [None] * 10}))


def test_read_decoys_requires_one_label_per_attacked_edge(tmp_path):
    path, name = tmp_path / "decoys.json", CONCEPT_GRAPHS[0].id
    path.write_text(json.dumps({name: ["x"] * 10}))
    assert decoys.read_decoys(path, CONCEPT_GRAPHS) == {name: ["x"] * 10}
    path.write_text(json.dumps({name: ["x"]}))
    with pytest.raises(MapsimError, match=f"{name}: expected 10 labels"):
        decoys.read_decoys(path, CONCEPT_GRAPHS)
