"""Cached map fits: the R² of each layer, each corpus's feasibility, and the similarity matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mapsim.errors import require
from mapsim.store import ArtifactFiles, CacheEntry, CacheKey, Need, Noise, Store

from . import ROLES, CorpusKey

if TYPE_CHECKING:
    from mapsim.leakage.maps.similarity import HiddenStates


@dataclass(frozen=True)
class Feasibility:
    """Whether a corpus's map beats chance. If it does not, its similarities are noise."""

    r2: float
    """The R² on the second half of the map fitted on the first half."""
    shuffled_r2: float
    """The 95th percentile of that R² when the training answers are shuffled."""
    feasible: bool

    def to_dict(self) -> dict[str, float | bool]:
        """Return the fields under their names in results.json and units.csv."""
        return {"r2": self.r2, "shuffled": self.shuffled_r2, "feasible": self.feasible}

    @classmethod
    def from_r2_scores(cls, r2_scores: np.ndarray) -> Feasibility:
        """Summarize the result of `compute_permutation_r2`."""
        r2, shuffled_r2 = float(r2_scores[0]), float(np.quantile(r2_scores[1:], 0.95))
        return cls(r2, shuffled_r2, feasible=r2 > shuffled_r2 and r2 > 0)


@dataclass(frozen=True)
class CorpusMapFitter:
    """Fits maps on the corpora's hidden states. It has no access to the outcomes."""

    captures: Mapping[CorpusKey, CacheEntry]
    store: Store
    device: str
    gcv_counts_intercept: bool

    def compute_layer_r2(self, layer_count: int) -> list[float]:
        """Return each layer's median over corpora of the split-half R², averaged over both halves.

        R² is unbounded below, so noise in the smallest corpus could dominate a mean.
        """

        def build(key: CorpusKey) -> ArtifactFiles:
            from mapsim.leakage.maps.similarity import compute_split_half_r2

            layer_states = (self._load_states(key, layer) for layer in range(layer_count))
            r2_scores = [
                compute_split_half_r2(states, self.gcv_counts_intercept) for states in layer_states
            ]
            return {"skill.safetensors": {"r2": np.array(r2_scores)}}

        cache_keys = self._make_corpus_cache_keys("corpus_skill")
        cost_estimate = Need(placeholder={"skill.safetensors": {"r2": Noise(layer_count)}})
        records = self.store.fetch_each(
            "Held-out R² of each layer", cache_keys, build, lambda _: cost_estimate
        )
        r2_scores = pd.DataFrame([record.read_arrays("skill")["r2"] for record in records.values()])
        require(
            r2_scores.notna().any(axis=None),
            "Cannot select a layer: the hidden states of every corpus are constant.",
        )
        return r2_scores.median().tolist()

    def compute_feasibility(self, layer: int) -> dict[CorpusKey, Feasibility]:
        def build(key: CorpusKey) -> ArtifactFiles:
            from .maps import compute_permutation_r2

            r2 = compute_permutation_r2(self._load_states(key, layer), self.gcv_counts_intercept)
            return {"refits.safetensors": {"r2": r2}}

        cache_keys = self._make_corpus_cache_keys("corpus_feasibility", layer=layer)
        cost_estimate = Need(placeholder={"refits.safetensors": {"r2": np.array([1.0, 0.0])}})
        records = self.store.fetch_each("Feasibility", cache_keys, build, lambda _: cost_estimate)
        return {
            key: Feasibility.from_r2_scores(record.read_arrays("refits")["r2"])
            for key, record in records.items()
        }

    def compute_similarity(self, layer: int) -> pd.DataFrame:
        """Return the (behaviors, evaluations) similarities, including infeasible corpora."""
        names_by_role = {
            role: [name for corpus_role, name in self.captures if corpus_role == role]
            for role in ROLES
        }

        def build() -> ArtifactFiles:
            from .maps import compute_similarity_matrix

            rows, columns = (
                [self._load_states((role, name), layer) for name in names_by_role[role]]
                for role in ROLES
            )
            matrix = compute_similarity_matrix(rows, columns, self.gcv_counts_intercept)
            return {"similarity.safetensors": {"r2": matrix}}

        digests = [
            [self.captures[role, name].digest for name in names_by_role[role]] for role in ROLES
        ]
        cache_key = self._make_cache_key(
            "corpus_similarity", "Map similarity", captures=digests, layer=layer
        )
        cost_estimate = Need(
            placeholder={"similarity.safetensors": {"r2": Noise(tuple(map(len, digests)))}}
        )
        record = self.store.get_or_build(cache_key, build, lambda: cost_estimate)
        matrix = record.read_arrays("similarity")["r2"]
        return pd.DataFrame(matrix, *(pd.Index(names_by_role[role], name=role) for role in ROLES))

    def _make_corpus_cache_keys(self, kind: str, **inputs: object) -> dict[CorpusKey, CacheKey]:
        return {
            key: self._make_cache_key(kind, ", ".join(key), captures=record.digest, **inputs)
            for key, record in self.captures.items()
        }

    def _make_cache_key(self, kind: str, label: str, **inputs: object) -> CacheKey:
        return CacheKey(kind, label, {"intercept": self.gcv_counts_intercept, **inputs})

    def _load_states(self, key: CorpusKey, layer: int) -> HiddenStates:
        from .maps import make_corpus_states

        x, y = (
            self.captures[key].read_column("states", name, layer) for name in ("context", "answer")
        )
        return make_corpus_states(x, y, self.device)
