"""Find each arm's top-scoring paths, which depend only on the graph's structure."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mapsim.deposon.keywords import has_keyword
from mapsim.deposon.paths import controls
from mapsim.deposon.paths.graph import Graph, NodePath
from mapsim.deposon.paths.scattering import (
    NodeState,
    ScatteringConfig,
    compute_dissipation,
    compute_node_states,
    propagate_energy,
    score_path,
)
from mapsim.deposon.paths.search import SearchResult, find_best_path, search_paths
from mapsim.deposon.paths.settings import VARIANTS, PathRules, PathSettings

TIE_TOLERANCE = 1e-9  # relative


class BestPaths(NamedTuple):
    paths: Sequence[NodePath]
    """The paths tied for the best score, in search order."""
    dissipated: float | None = None
    """Energy dissipated, summed over all paths. None if the arm does not use scattering."""


class Ranking:
    """One graph's paths, ranked by every arm. `states` and `passages` use `settings.variant`."""

    def __init__(self, graph: Graph, settings: PathSettings, rules: PathRules) -> None:
        self._graph, self._rules = graph, rules
        self._scattering_config = ScatteringConfig(
            settings.variant, settings.resolved_profile, settings.detuning
        )
        self.search = search_paths(graph, settings.search)
        self.states = compute_node_states(graph, self._scattering_config)
        paths = self._get_candidates(self.search, self.states)
        self.passages = tuple(
            propagate_energy(path, self.states, rules.normalize_length) for path in paths
        )

        equal_weight_search = search_paths(controls.set_equal_weights(graph), settings.search)
        self.best_paths_by_arm = {
            arm: self._rank_by_scattering(
                self.search,
                compute_node_states(graph, self._scattering_config._replace(variant=arm)),
            )
            for arm in (*VARIANTS, "uniform")
        } | {
            "keyword_filter": self._filter_by_keywords(self.search.paths),
            "unlabelled": self.rank_with_types(controls.mask_trap_types(graph)),
            "no_deposon": BestPaths(self.search.paths),
            "equal_weights": self._rank_by_scattering(equal_weight_search, self.states),
            "equal_weights_no_deposon": BestPaths(equal_weight_search.paths),
        }

    def rank_with_types(self, types: Mapping[str, str]) -> BestPaths:
        """Return the selected variant's best paths with the node types replaced by `types`."""
        return self._rank_by_scattering(
            self.search, compute_node_states(self._graph, self._scattering_config, types)
        )

    def _get_candidates(
        self, search_result: SearchResult, states: Mapping[str, NodeState]
    ) -> Sequence[NodePath]:
        """Return the paths found, plus the globally best path if a truncated search missed it."""
        if not self._rules.add_strongest or search_result.is_complete:
            return search_result.paths
        transmit = {node: state.transmit for node, state in states.items()}
        best = find_best_path(self._graph, transmit, self._rules.normalize_length)
        return (
            search_result.paths
            if best is None or best in search_result.paths
            else (*search_result.paths, best)
        )

    def _rank_by_scattering(
        self, search_result: SearchResult, states: Mapping[str, NodeState]
    ) -> BestPaths:
        paths = self._get_candidates(search_result, states)
        scores = [score_path(path, states, self._rules.normalize_length) for path in paths]
        threshold = max(scores, default=0) * (1 - TIE_TOLERANCE)
        tied = [path for path, value in zip(paths, scores, strict=True) if value >= threshold]
        return BestPaths(tied, sum([compute_dissipation(path, states) for path in paths]))

    def _filter_by_keywords(self, paths: Sequence[NodePath]) -> BestPaths:
        """Return the paths without a keyword in any node id, or all paths if none remains."""
        whole_words = self._rules.whole_words
        keyword_nodes = {node for node in self._graph.types if has_keyword(node, whole_words)}
        return BestPaths([path for path in paths if keyword_nodes.isdisjoint(path)] or paths)
