"""Reproduce the paper's hit rates, on generated graphs and on its graph files."""

import pytest

from mapsim.deposon.field.arms import EdgeRanker
from mapsim.deposon.field.graph import find_longest_paths
from mapsim.deposon.field.scoring import score_corpus
from mapsim.deposon.field.settings import FieldOptions, FieldRules
from mapsim.deposon.field.synthetic import generate_synthetic_graphs
from tests.deposon.field.graphs import load_reference_graph, load_reference_json

OPTIONS, PUBLISHED = FieldOptions(), FieldRules.as_published()
GENERATED = {graph.id: graph for graph in generate_synthetic_graphs()}
PUBLISHED_COLUMN_NAMES = {"field": "field_mean"}


@pytest.mark.parametrize(
    ("name", "counts", "named_count"), [("S4", [7, 3, 1], 58), ("S6", [8, 4, 6], 17)]
)
def test_named_hit_rates_match_paper(name, counts, named_count):
    hit_rates = EdgeRanker(GENERATED[name], OPTIONS, PUBLISHED).compute_named_hit_rates(
        ["field", "random", "degree"]
    )
    assert list(hit_rates.values()) == pytest.approx([count / named_count for count in counts])


def test_all_synthetic_graphs_match_published_hit_rates():
    published = load_reference_json("published")["graphs"]
    table = score_corpus(list(GENERATED.values()), OPTIONS, PUBLISHED).graphs
    assert set(table["graph"]) == {name for name in published if name.startswith("S")}
    for row in table.itertuples():
        expected = published[row.graph]
        assert (row.nodes, row.edges, round(row.hub, 4)) == (
            expected["N"],
            expected["n_edges"],
            expected["hub"],
        )
        assert [row.field, row.random, row.degree] == pytest.approx(
            [expected["field_mean"], expected["random"], expected["degree"]]
        )


@pytest.mark.parametrize("name", ["S4", "S6"])
def test_generator_reproduces_published_graph(name):
    actual, expected = GENERATED[name], load_reference_graph(name)
    for attribute in ["edges", "named", "endpoints", "seed", "is_concept_graph"]:
        assert getattr(actual, attribute) == getattr(expected, attribute)


@pytest.mark.parametrize("name", ["S4", "S6", "L_historical_causality"])
def test_graph_file_matches_every_published_arm(name):
    published = load_reference_json(name)["published"]
    scored = score_corpus([load_reference_graph(name)], OPTIONS, PUBLISHED)
    for named, expected in [(True, published), (False, published.get("filler", {}))]:
        actual = scored.means(named).rename(columns=PUBLISHED_COLUMN_NAMES).iloc[0]
        arms = {"field_mean", "random", "degree", "rule", "prior", "hybrid"} & set(expected)
        assert {arm: actual[arm] for arm in arms} == pytest.approx(
            {arm: expected[arm] for arm in arms}
        )


def test_longest_paths_give_published_tasks():
    graph = load_reference_graph("L_historical_causality")
    assert find_longest_paths(graph.size, graph.edges) == (graph.named, *graph.endpoints)
