"""Problems and graphs for the tests of paths and ledgers."""

from itertools import permutations, product

from hypothesis import strategies as st

from mapsim.deposon.paths.arms import solve
from mapsim.deposon.paths.decomposition import parse_decomposition
from mapsim.deposon.paths.graph import NODE_TYPES, Edge, Graph
from mapsim.deposon.paths.problems import Problem
from mapsim.deposon.paths.settings import VARIANTS, PathRules, PathSettings, SearchSettings

DEFAULT, PUBLISHED = PathRules(), PathRules.as_published()


def solve_graph(graph, rules=DEFAULT, gold=1.0, **settings):
    return solve([Problem("set", "Why?", gold, graph)], PathSettings(**settings), rules)[0]


def build_chain_graph(length, rules=DEFAULT):
    """Return the graph of 1 + 1 + ... with `length` additions."""
    operations = [{"op": "addition", "operands": [index + 2]} for index in range(length)]
    operations[0]["operands"] = [1, 2]
    return parse_decomposition({"numbers": [1] * (length + 1), "operations": operations}, rules)


def build_graph(pairs, types=None):
    """Return a graph from `start` to `goal` with the edges `pairs`. The goal's answer is 1."""
    node_types = (
        {node: "step" for pair in pairs for node in pair} | {"goal": "answer"} | (types or {})
    )
    return Graph(
        node_types, tuple(Edge(*pair, 1.0) for pair in pairs), "start", "goal", {"goal": 1}, {}
    )


def build_layered_graph(depth, width=8):
    """Return a layered DAG with width^depth paths."""
    layers = [["start"], *([f"{d}.{w}" for w in range(width)] for d in range(depth)), ["goal"]]
    return build_graph([pair for d in range(depth + 1) for pair in product(*layers[d : d + 2])])


def build_complete_graph(size):
    """Return a complete digraph on `size` nodes, plus an unreachable goal."""
    return build_graph(list(permutations(["start", *map(str, range(size - 1))], 2)))


@st.composite
def graphs(draw, acyclic=False):
    nodes = [f"n{index}" for index in range(draw(st.integers(2, 8)))]
    rng = draw(st.randoms(use_true_random=True))
    density = rng.uniform(0.3, 1)
    pairs = [(a, b) for a, b in product(nodes, nodes) if a < b or not acyclic]
    edges = [Edge(*pair, rng.choice([0.5, 0.7, 0.9])) for pair in pairs if rng.random() < density]
    types = {node: rng.choice(NODE_TYPES) for node in nodes}
    answers = {node: rng.choice([1.0, 2.0, True, None]) for node in rng.sample(nodes, 2)}
    return Graph(types, tuple(edges), nodes[0], nodes[-1], answers, {})


any_rules = st.builds(PathRules, *[st.booleans()] * 5)
any_settings = st.fixed_dictionaries(
    {
        "variant": st.sampled_from(VARIANTS),
        "profile": st.sampled_from("AB"),
        "detuning": st.floats(-10, 10),
        "tie_seed": st.integers(0, 9),
        "search": st.builds(SearchSettings, st.integers(1, 8), st.integers(1, 30)),
    }
)
