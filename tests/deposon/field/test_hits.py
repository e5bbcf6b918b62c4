from dataclasses import replace
from itertools import permutations

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from mapsim.deposon.field import arms as arms_module
from mapsim.deposon.field.arms import ARM_LABELS, EdgeRanker, normalize_min_max
from mapsim.deposon.field.corpus import load_built_in_corpus
from mapsim.deposon.field.fusion import (
    build_fusion_table,
    sample_random_edges,
    scan_fusion_weights,
    shuffle_confidences,
)
from mapsim.deposon.field.hits import compare_candidates, compute_hits_at_k
from mapsim.deposon.field.reading import parse_graph
from mapsim.deposon.field.schema import GraphFile
from mapsim.deposon.field.scoring import score_corpus
from mapsim.deposon.field.settings import FieldOptions, FieldRules
from mapsim.deposon.keywords import has_keyword
from tests.deposon.field import naive
from tests.deposon.field.graphs import digraphs

OPTIONS, DEFAULT, PUBLISHED = FieldOptions(null_draws=19), FieldRules(), FieldRules.as_published()
CORPUS = {graph.id: graph for graph in load_built_in_corpus().graphs}


@hypothesis.given(st.lists(st.integers(0, 2), min_size=5, max_size=5), st.integers(1, 4))
def test_fair_hit_equals_mean_over_node_permutations(values, top_k):
    orders = np.array(list(permutations(range(5))))
    scores = np.column_stack([np.array(values, float)[orders], np.full(len(orders), 9)])
    edges = np.column_stack([np.full(len(orders), 5), orders.argmin(axis=1)])
    by_index = compute_hits_at_k(scores, edges, top_k, fair_ties=False)
    ranked = np.argsort(-scores[:, :5], kind="stable")[:, :top_k]
    assert (by_index == (ranked == edges[:, 1:]).any(axis=1)).all()
    assert compute_hits_at_k(scores, edges, top_k, fair_ties=True) == pytest.approx(by_index.mean())


@hypothesis.given(digraphs())
def test_field_hits_match_naive_implementation(graph):
    hits = EdgeRanker(graph, OPTIONS, DEFAULT).compute_hits(graph.named, ["field"])["field"]
    assert hits == pytest.approx(naive.compute_field_hits(graph))


@hypothesis.given(digraphs(), st.randoms())
def test_default_hits_are_invariant_to_node_order(graph, random):
    permutation = random.sample(range(graph.size), graph.size)
    edges = sorted((permutation[u], permutation[v]) for u, v in graph.edges)
    permuted_graph = replace(
        graph, edges=edges, named=edges, source=permutation[0], target=permutation[graph.target]
    )
    arms = ["field", "unannealed", "degree", "random", "rule"]
    before, after = (
        EdgeRanker(g, OPTIONS, DEFAULT).compute_named_hit_rates(arms)
        for g in (graph, permuted_graph)
    )
    assert after == pytest.approx(before)


def test_block_size_does_not_change_scores(monkeypatch):
    def score_graph():
        return score_corpus([CORPUS["L_physics_concepts"]], OPTIONS, PUBLISHED, [0.5, 2])

    single_block = score_graph()
    monkeypatch.setattr(arms_module, "BLOCK_SIZE", 250)
    small_blocks = score_graph()
    assert small_blocks.edges.equals(single_block.edges)
    assert small_blocks.fusion.to_numpy() == pytest.approx(single_block.fusion.to_numpy())


def test_field_is_at_chance_on_chains_and_equals_unannealed():
    scored = score_corpus(list(CORPUS.values()), OPTIONS, DEFAULT)
    chains = scored.graphs[scored.graphs["graph"].str.startswith("S1")]
    assert chains["field"].tolist() == pytest.approx([3 / 19, 3 / 34, 3 / 44, 3 / 59])
    assert scored.graphs["random"].tolist() == pytest.approx(3 / (scored.graphs["nodes"] - 1))
    named = scored.edges[scored.edges["named"]]
    assert (named["field"] == named["unannealed"]).all()
    assert set(ARM_LABELS) <= set(scored.graphs)


def make_chain_ranker(size):
    return EdgeRanker(
        parse_graph(GraphFile(edges=[[u, u + 1] for u in range(size - 1)]), "", ""),
        OPTIONS,
        DEFAULT,
    )


def test_long_chain_hit_rate_does_not_exceed_chance():
    ranker = make_chain_ranker(400)
    assert list(ranker.compute_named_hit_rates(["field", "unannealed"]).values()) == pytest.approx(
        [3 / 399] * 2
    )
    assert normalize_min_max(ranker.field[[398]], np.array([398])).max() == 1
    # At this length, the scores of the last rows differ only by rounding error.
    assert make_chain_ranker(560).compute_named_hit_rates(["field"])["field"] < 3 / 559


def test_corpus_ties_match_published_tolerance():
    for graph in CORPUS.values():
        edges = np.array(graph.edges)
        scores = EdgeRanker(graph, OPTIONS, DEFAULT).field[edges[:, 0]]
        better, tied = (mask.sum(axis=1) for mask in compare_candidates(scores, edges, 1e-9))
        assert (
            compute_hits_at_k(scores, edges, 3, fair_ties=True)
            == np.clip((3 - better) / tied, 0, 1)
        ).all()


def test_concept_graphs_have_published_sizes():
    concepts = [graph for graph in CORPUS.values() if graph.is_concept_graph]
    assert len(concepts) == 6
    assert all(30 <= graph.size <= 45 and graph.has_leaked_prior for graph in concepts)
    assert sorted(CORPUS).index("S1") == 6


def test_has_keyword_matches_substrings_only_without_whole_words():
    assert [has_keyword("Spending", whole_words) for whole_words in (True, False)] == [False, True]
    assert has_keyword("Dead-code elimination", True)


def test_normalize_min_max_ignores_parent_and_rounding_error():
    scores = np.array([[0, 2, 3, 4], [0.25, 0.25 + 1e-16, 0.25, 0]])
    assert normalize_min_max(scores, np.array([0, 3]))[:, 1:].tolist() == [[0, 0.5, 1], [0, 0, 0]]


@pytest.mark.parametrize("rules", [DEFAULT, PUBLISHED])
def test_fusion_scan_matches_field_hybrid_and_prior(rules):
    ranker = EdgeRanker(CORPUS["L_project_management"], OPTIONS, rules)
    fusion_scan = scan_fusion_weights(ranker, [0, 0.5, 1])
    expected = ranker.compute_named_hit_rates(["field", "hybrid", "prior"])
    assert fusion_scan.hybrid == pytest.approx(list(expected.values()))


def test_true_prior_beats_random_edges_but_random_prior_does_not():
    graph = CORPUS["L_physics_concepts"]
    random_prior = sample_random_edges(graph.prior, graph.size, np.random.default_rng(7))
    true_table, random_table = (
        build_fusion_table(
            [scan_fusion_weights(EdgeRanker(replace(graph, prior=prior), OPTIONS, DEFAULT), [0.5])],
            [0.5],
        )
        for prior in (graph.prior, random_prior)
    )
    assert true_table["random_edges_p"][0] == 1 / 20
    assert random_table["random_edges_p"][0] > 0.1


def test_empty_prior_reverses_field_above_weight_one():
    chain = CORPUS["S1"]
    graph = replace(chain, named=chain.edges[:3], prior=[(9, 4, 1.0)])
    table = build_fusion_table(
        [scan_fusion_weights(EdgeRanker(graph, OPTIONS, DEFAULT), [0.5, 2])], [0.5, 2]
    )
    assert table["gain"][0] == 0 < table["gain"][1]
    assert table["empty_prior"].tolist() == table["hybrid"].tolist()


def test_null_priors_preserve_confidences_and_edge_count():
    prior, rng = CORPUS["L_physics_concepts"].prior, np.random.default_rng(0)
    shuffled, random = shuffle_confidences(prior, rng), sample_random_edges(prior, 8, rng)
    assert [triple[:2] for triple in shuffled] == [triple[:2] for triple in prior]
    assert shuffled != prior
    for null in (shuffled, random):
        assert sorted(triple[2] for triple in null) == sorted(triple[2] for triple in prior)
        assert len({(u, v) for u, v, _ in null if u != v}) == len(prior)
