"""Test graphs: the paper's reference files, if available, and random digraphs."""

import json

import numpy as np
from hypothesis import strategies as st

from mapsim.deposon.field.graph import Graph, make_index_labels
from mapsim.deposon.field.reading import read_graphs
from tests.reference import get_reference_path


def load_reference_json(name):
    return json.loads(get_reference_path(f"deposon/{name}.json").read_text(encoding="utf-8"))


def load_reference_graph(name):
    (graph,) = read_graphs(get_reference_path(f"deposon/{name}.json")).graphs
    return graph


@st.composite
def digraphs(draw, acyclic=False):
    """Generate sparse or dense digraphs, whose target may be unreachable from the source."""
    size = draw(st.integers(3, 9))
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    adjacency = rng.random((size, size)) < draw(st.sampled_from([0.15, 0.35, 1]))
    adjacency[0, 1] = True
    order = rng.permutation(size).tolist()
    pairs = [(u, v) for u, v in np.argwhere(adjacency) if u < v or (u > v and not acyclic)]
    edges = sorted((order[u], order[v]) for u, v in pairs)
    return Graph("random", make_index_labels(size), edges, edges, 0, size - 1)
