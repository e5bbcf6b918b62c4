import json
import re

import hypothesis
import networkx as nx
import pytest

from mapsim.deposon.field.arms import EdgeRanker
from mapsim.deposon.field.graph import find_longest_paths
from mapsim.deposon.field.priors import read_priors
from mapsim.deposon.field.reading import read_graphs
from mapsim.deposon.field.scoring import score_corpus
from mapsim.deposon.field.settings import FieldOptions, FieldRules, FieldSettings
from mapsim.deposon.report.field import collect_graph_notes
from mapsim.errors import MapsimError
from tests.deposon.field.graphs import digraphs

GRAPH = {"nodes": ["a", "b", "c", "d"], "edges": [[0, 1], [0, 3], [1, 2]]}
CYCLE = [[0, 1], [1, 2], [2, 0]]


def write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8-sig")
    return path


def write_and_read_graphs(directory, value):
    return read_graphs(write_json(directory / "g.json", value))


@hypothesis.given(digraphs(acyclic=True))
def test_find_longest_paths_matches_exhaustive_enumeration(graph):
    digraph = nx.DiGraph(graph.edges)
    paths = [p for u in digraph for p in nx.all_simple_paths(digraph, u, set(digraph) - {u})]
    length = max(map(len, paths))
    longest = [path for path in paths if len(path) == length]
    named = sorted({edge for path in longest for edge in nx.utils.pairwise(path)})
    assert find_longest_paths(graph.size, graph.edges) == (
        named,
        *min((p[0], p[-1]) for p in longest),
    )


@pytest.mark.parametrize(
    "value",
    [
        {"Labels": [" a", "b", "c", "d "], " EDGES": [[1, 2], [0, 3], [0, 1], [0, 1.0]], "N": 4},
        {"edges": [["a", "b"], ["b", "c"], ["a", "d"]], "named": None},
        GRAPH | {"named": [["b", "c"], [0, 1]], "source": "a", "target": 2},
        {"graphs": [GRAPH | {"id": "g"}]},
        [GRAPH | {"id": "g"}],
        {"graph_id": "g", "nodes": [0, 1, 2, 3], "labels": list("abcd"), "edges": GRAPH["edges"]},
        {"nodes": [4, 3, 2, 1], "labels": list("abcd"), "edges": [[4, 3], [4, 1], [3, 2]]},
        {
            "nodes": [{"name": name} for name in "abcd"],
            "links": [{"source": u, "target": v} for u, v in GRAPH["edges"]],
        },
    ],
)
def test_equivalent_json_layouts_give_same_graph(tmp_path, value):
    (graph,) = write_and_read_graphs(tmp_path, GRAPH).graphs
    assert (graph.named, graph.endpoints, graph.is_concept_graph) == (
        [(0, 1), (1, 2)],
        (0, 2),
        True,
    )
    assert write_and_read_graphs(tmp_path, value).graphs == [graph]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edges": []}, "edges is empty"),
        ({"edges": {"a": "b"}}, "edges: expected a list"),
        ({"edges": [[0, 1], [1, 4]]}, "edges, item 2: there is no node 4"),
        ({"edges": [[0, -1]]}, "there is no node -1"),
        ({"edges": [[0, True]]}, "expected a node's label or number, got True"),
        ({"edges": [[0, 1, 0.5]]}, "expected [parent, child]"),
        ({"edges": [[1, 1]]}, "self-loop on 'b'"),
        ({"edges": CYCLE}, "has a cycle, through a → b → c"),
        ({"edges": [[0, 1]] * 100_001}, "at most 100000 items"),
        ({"nodes": None, "N": 10**12}, "the limit is 3,000"),
        ({"nodes": None, "edges": [["a", "b"], ["b", 0]]}, "there is no node 'a'"),
        ({"nodes": ["a", "b", "c", "a "]}, "2 nodes have the label 'a'"),
        ({"nodes": ["a", " ", "c", "d"]}, "nodes, item 2: expected a node's label"),
        ({"nodes": [0, 1], "labels": ["a", "b", "c"]}, "has 2 ids of nodes for 3 labels"),
        ({"nodes": [{}] * 4}, "neither an id nor a label"),
        ({"directed": False}, "is undirected"),
        ({"N": 5}, "N is 5, but there are 4 labels"),
        ({"named": [[2, 3]]}, "c → d is named, but is not among the edges"),
        ({"named": []}, "named must list some edges"),
        ({"nodes": None, "edges": [["a", "b"], ["B", "c"]]}, "have both 'b' and 'B'"),
        ({"nodes": ["1", "2", "3", "4"]}, "there is no node 0. The nodes are [1, 2, 3, 4]"),
        ({"nodes": ["1", "b", "c", "d"]}, "1 is one node's label and another's index"),
        ({"source": "c"}, "'c' is both source and target"),
        ({"seed": -1}, "seed: expected greater than or equal to 0"),
        ({"family": "X"}, "Choose one of: L, S"),
        ({"prior": [[0, 1, 80]]}, "prior, item 1: expected less than or equal to 1, not 80"),
        ({"prior": [[0, 1, float("nan")]]}, "prior, item 1: expected a finite number"),
        (
            {"prior": [[0, 1, 0.5], [0, 1, 0.6]]},
            "item 2: duplicate edge with a different confidence, 0.6",
        ),
    ],
)
def test_invalid_graph_raises_with_location(tmp_path, change, message):
    with pytest.raises(MapsimError, match=f"g.json.*{re.escape(message)}"):
        write_and_read_graphs(tmp_path, GRAPH | change)


PLANT_EDGES = [
    tuple(edge.split()) for edge in ["seed sprout", "sprout stem", "stem leaf", "stem bud"]
]
PLANT_EDGES += [("leaf", "fruit"), ("bud", "flower"), ("flower", "fruit")]


def make_edge_list_writer(line_format, header=""):
    return lambda _, path: path.write_text(
        header + "".join(line_format.format(*edge) + "\n" for edge in PLANT_EDGES)
    )


def convert_to_integer_nodes(graph):
    return nx.convert_node_labels_to_integers(graph, 1, label_attribute="label")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("g.json", lambda graph, path: write_json(path, nx.node_link_data(graph, edges="edges"))),
        (
            "g.json",
            lambda graph, path: write_json(
                path, nx.node_link_data(convert_to_integer_nodes(graph), edges="links")
            ),
        ),
        ("g.graphml", nx.write_graphml),
        ("g.graphml", lambda graph, path: nx.write_graphml(convert_to_integer_nodes(graph), path)),
        ("g.edgelist", nx.write_edgelist),
        ("g.txt", nx.write_weighted_edgelist),
        ("g.csv", lambda graph, path: nx.write_edgelist(graph, path, delimiter=",", data=False)),
        ("g.csv", lambda graph, path: nx.to_pandas_edgelist(graph).to_csv(path)),
        ("g.csv", make_edge_list_writer("{1};is a;{0}", "My graph\nChild;Kind;Parent\n")),
        ("g.tsv", make_edge_list_writer("{0}\t{1}\t0.5", "# Two names, and a weight\n")),
        ("g.txt", make_edge_list_writer("{0} {1}", "from to\n")),
    ],
)
def test_read_graphs_accepts_networkx_and_edge_list_formats(tmp_path, name, save):
    plant = nx.DiGraph()
    plant.add_edges_from(PLANT_EDGES, weight=0.5, length=2)
    save(plant, tmp_path / name)
    corpus = read_graphs(tmp_path / name)
    assert (corpus.graphs, corpus.notes) == (
        write_and_read_graphs(tmp_path, {"edges": PLANT_EDGES}).graphs,
        [],
    )
    hits = score_corpus(corpus.graphs, FieldOptions(), FieldRules()).means()["field"]
    assert (len(corpus.graphs[0].named), hits.item()) == (5, pytest.approx(0.4))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("g.csv", "concept,needs\na,b\nb,c\n", "line 1: no other edge has 'concept'"),
        ("g.csv", "a,b\nb,\n", "line 2 needs a parent and a child"),
        ("g.txt", "a b\nb seed pod\n", "line 2 has over two names"),
        ("g.txt", "# Nothing\n", "has no edges"),
        ("g.graphml", "<graphml>", "cannot be read as GraphML"),
        ("g.graphml", "\n".join(nx.generate_graphml(nx.path_graph(3))), "is undirected"),
    ],
)
def test_ambiguous_or_malformed_graph_file_raises(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(MapsimError, match=message):
        read_graphs(tmp_path / name)


def test_named_edges_load_from_paper_and_networkx_keys(tmp_path):
    for keys in [{"named_edges": [[0, 3]]}, {"graph": {"named": [["a", "d"]]}}]:
        assert write_and_read_graphs(tmp_path, GRAPH | keys).graphs[0].named == [(0, 3)]


@hypothesis.given(digraphs())
def test_shared_parents_exclude_masked_edges(graph):
    scores = EdgeRanker(graph, FieldOptions(), FieldRules()).shared_parents
    for masked_parent, _ in graph.edges:
        visible_edges = [edge for edge in graph.edges if edge[0] != masked_parent]
        parents = [{u for u, v in visible_edges if v == node} for node in range(graph.size)]
        assert scores[masked_parent].tolist() == [
            len(parents[masked_parent] & other) for other in parents
        ]


def test_cyclic_graph_loads_with_explicit_tasks(tmp_path):
    (graph,) = write_and_read_graphs(
        tmp_path, {"edges": CYCLE, "named": "All", "source": 0, "target": 2}
    ).graphs
    assert (len(graph.named), graph.is_concept_graph) == (3, False)


def test_skipped_files_unknown_keys_and_unreachable_target_are_noted(tmp_path):
    write_json(tmp_path / "a.JSON", GRAPH | {"nammed": [], "source": "d"})
    write_json(tmp_path / "b.json", [GRAPH, GRAPH])
    write_json(tmp_path / "notes.json", {"about": "graphs"})
    corpus = read_graphs(tmp_path)
    assert [graph.id for graph in corpus.graphs] == ["a", "b_1", "b_2"]
    assert "notes.json" in corpus.notes[0]
    assert "nammed" in corpus.notes[1]
    assert collect_graph_notes(corpus.graphs) == [
        "No path leads from the source to the target in: a."
    ]
    write_json(tmp_path / "c.json", GRAPH | {"id": "a"})
    with pytest.raises(MapsimError, match="2 graphs have the id 'a'"):
        read_graphs(tmp_path)


@pytest.mark.parametrize("ids", [[0, 1, 2, 3], [1, 2, 3, 4], [0, 2, 10, 10**12]])
def test_numeric_nodes_are_inferred_from_edges(tmp_path, ids):
    a, b, c, d = ids
    value = {"edges": [[b, c], [a, d], [a, b]], "prior": [[c, d, 1]]}
    (graph,) = write_and_read_graphs(tmp_path, value).graphs
    assert (graph.labels, graph.endpoints) == (list(map(str, ids)), (0, 2))
    assert graph.edges == [(0, 1), (0, 3), (1, 2)]
    quoted = [list(map(str, edge)) for edge in value["edges"]]
    assert write_and_read_graphs(tmp_path, value | {"edges": quoted}).graphs == [graph]
    assert write_and_read_graphs(tmp_path, value | {"source": b, "target": d}).graphs[
        0
    ].endpoints == (1, 3)
    priors = read_priors(write_json(tmp_path / "p.json", {"g": value["prior"]}), [graph])
    assert priors.apply_to(graph).prior == graph.prior == [(2, 3, 1)]


def test_node_count_includes_isolated_nodes(tmp_path):
    assert write_and_read_graphs(tmp_path, {"edges": [[1, 2]], "N": 9}).graphs[0].size == 9


def test_prior_file_replaces_all_graph_priors(tmp_path):
    graphs = write_and_read_graphs(
        tmp_path, [GRAPH | {"id": name, "prior": [[0, 1, 1]]} for name in "AB"]
    ).graphs
    triple = {"Parent": "b", "child": 2, "confidence": 0.5}
    priors = read_priors(write_json(tmp_path / "p.json", {"a": [triple]}), graphs)
    assert [priors.apply_to(graph).prior for graph in graphs] == [[(1, 2, 0.5)], None]
    with pytest.raises(MapsimError, match=r"no graph has the id 'c'\. The ids are: A, B"):
        read_priors(write_json(tmp_path / "p.json", {"C": []}), graphs)


@pytest.mark.parametrize(
    "options", [{"top": 0}, {"dissipation": 0}, {"step_size": float("nan")}, {"new_graphs": ["a"]}]
)
def test_invalid_field_option_raises_with_key_and_value(options):
    ((key, value),) = options.items()
    with pytest.raises(MapsimError, match=f"field.{key}.*got {re.escape(str(value))}"):
        FieldOptions(**options)


def test_negative_fusion_weight_raises():
    with pytest.raises(MapsimError, match=r"fusion.*got \[-1\]"):
        FieldSettings(fusion=[-1])
