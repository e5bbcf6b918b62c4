"""The inputs of the audit's tests, with cached results that several tests share."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import pandas as pd

from mapsim.deposon.audit.evidence import require_inputs
from mapsim.deposon.audit.formal import FormalTests
from mapsim.deposon.audit.inputs import AuditInputs
from mapsim.deposon.audit.small_graphs import generate_small_graphs
from mapsim.deposon.field.arms import EdgeRanker
from mapsim.deposon.field.graph import Graph
from mapsim.deposon.field.scoring import summarize_graphs
from mapsim.deposon.field.settings import FieldOptions, FieldRules


class AuditData:
    """The audit's inputs and settings, with one `EdgeRanker` per corpus graph, by id."""

    def __init__(self, inputs: AuditInputs, options: FieldOptions, rules: FieldRules) -> None:
        self.inputs, self.options, self.rules = inputs, options, rules
        self.rankers = {graph.id: self.make_ranker(graph) for graph in inputs.corpus}

    def make_ranker(self, graph: Graph) -> EdgeRanker:
        return EdgeRanker(graph, self.options, self.rules)

    def get_graph_index(self, graph: Graph) -> int:
        return sorted(self.rankers).index(graph.id) if graph.index is None else graph.index

    def get_rankers(self, graph_ids: Sequence[str]) -> list[EdgeRanker]:
        missing_ids = ", ".join(graph_id for graph_id in graph_ids if graph_id not in self.rankers)
        require_inputs(
            not missing_ids,
            f"The corpus lacks {missing_ids}. Choose graphs with field.traced=[...].",
        )
        return [self.rankers[graph_id] for graph_id in graph_ids]

    def require_nontrivial_graphs(self, graphs: Iterable[Graph]) -> None:
        """Raise `MissingInputsError` if a graph is so small that every candidate is a hit."""
        small_ids = ", ".join(graph.id for graph in graphs if graph.size < self._min_node_count)
        require_inputs(
            not small_ids,
            f"Requires graphs of {self._min_node_count} nodes or more, got {small_ids}.",
        )

    def get_concept_rankers(self) -> list[EdgeRanker]:
        rankers = [
            ranker
            for ranker in self.rankers.values()
            if ranker.graph.is_concept_graph and ranker.chance < 1
        ]
        require_inputs(
            rankers, f"Requires concept graphs (family L) of {self._min_node_count} nodes or more."
        )
        return rankers

    @property
    def nontrivial_hits(self) -> pd.DataFrame:
        """The rows of `hits` for the graphs whose chance hit rate is below 1."""
        hit_rates = self.hits[self.hits["chance"] < 1]
        require_inputs(len(hit_rates), f"Requires graphs of {self._min_node_count} nodes or more.")
        return hit_rates

    @property
    def _min_node_count(self) -> int:
        """The smallest node count at which the chance hit rate is below 1."""
        return self.options.top + 2

    @cached_property
    def hits(self) -> pd.DataFrame:
        """One row per corpus graph: its size statistics, and hit rates on its named edges."""
        rows = [
            ranker.compute_named_hit_rates(
                ["field", "random", "degree", *([] if ranker.graph.prior is None else ["prior"])]
            )
            | {"chance": ranker.chance}
            for ranker in self.rankers.values()
        ]
        return summarize_graphs(self.inputs.corpus).join(pd.DataFrame(rows))

    @cached_property
    def formal_tests(self) -> FormalTests:
        return FormalTests(generate_small_graphs(), self.options)
