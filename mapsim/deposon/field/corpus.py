"""Load the user's graphs, or the 22 built-in ones."""

from dataclasses import replace
from pathlib import Path

from mapsim.deposon.field.reading import Corpus, read_graphs
from mapsim.deposon.field.synthetic import generate_synthetic_graphs

CONCEPT_DIRECTORY = Path(__file__).parents[1] / "data" / "concepts"
BUILT_IN_NOTE = (
    "The 16 S graphs are the paper's. The six L graphs are model-written for mapsim, on the "
    "paper's topics, so figures that include them differ from the published ones."
)


def load_built_in_corpus() -> Corpus:
    concept_graphs = [
        replace(graph, has_leaked_prior=True) for graph in read_graphs(CONCEPT_DIRECTORY).graphs
    ]
    return Corpus([*concept_graphs, *generate_synthetic_graphs()], [BUILT_IN_NOTE])


def load_corpus(path: str | None) -> Corpus:
    return read_graphs(path) if path else load_built_in_corpus()
