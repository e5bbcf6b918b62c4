"""Cached map similarities, the selection of their layer, and their split-half reliability."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.errors import require
from mapsim.leakage.maps import MAP_PREDICTORS, MIN_SKILL, RIDGE_PENALTIES
from mapsim.leakage.maps.files import StateFiles
from mapsim.stats.correlation import correlate
from mapsim.store import ArtifactFiles, CacheKey, Need, Noise, Store


@dataclass(frozen=True)
class LayerMaps:
    """The results of all contexts' maps at one layer."""

    matrices: dict[str, pd.DataFrame]
    """For each predictor, a (contexts, contexts) matrix with sources in rows."""
    fits: pd.DataFrame
    """A row per context and fold: `penalty`, `dof`, and whether the penalty is `at_edge`."""

    @property
    def skill(self) -> pd.Series:
        """Each map's held-out R² on its own context."""
        directional = self.matrices["directional"]
        return pd.Series(np.diag(directional), directional.index)


@dataclass(frozen=True)
class MapSimilarities:
    """Map similarity at the layer under test, and at any further layers."""

    fitter: MapFitter
    layer: int
    skill: list[float] | None
    """The mean held-out R² of every layer, or None if the layer was not selected by it."""
    by_layer: dict[int, LayerMaps]

    def to_columns(self) -> dict[str, pd.DataFrame]:
        """Return every matrix under its column name, such as `directional_L27`."""
        return {
            f"{name}_L{layer}": matrix
            for layer, maps in self.by_layer.items()
            for name, matrix in maps.matrices.items()
        }

    def list_warnings(self) -> list[str]:
        """Return warnings about the maps at `layer`, and raise if none could be fitted."""
        maps, caveats = self.by_layer[self.layer], []
        skill = maps.skill
        reason = f"at layer {self.layer}, too many of the prompts' states are missing or repeated"
        require(skill.notna().any(), f"No map can be fitted: {reason}.")
        if skill.hasnans:
            caveats.append(f"No map for {', '.join(skill.index[skill.isna()])}: {reason}.")
        if (mean_skill := skill.mean()) < MIN_SKILL:
            caveats.append(
                f"At layer {self.layer}, the maps' held-out R² on their own contexts is "
                f"{mean_skill:.2f}, under {MIN_SKILL}, so map similarity is unreliable. Use "
                "more questions."
            )
        if (at_edge := maps.fits["at_edge"]).any():
            caveats.append(
                f"At layer {self.layer}, {at_edge.sum()} of {len(at_edge)} maps chose a ridge "
                "penalty at an end of the search range."
            )
        return caveats


@dataclass(frozen=True)
class MapFitter:
    """Fits ridge maps on stored hidden states. It has no access to the grid."""

    files: StateFiles
    store: Store
    device: str
    folds: int
    gcv_counts_intercept: bool

    def compute_similarities(
        self, layer: int | None, layers: Sequence[int] = ()
    ) -> MapSimilarities:
        """Compute the similarities at `layer` and `layers`. None selects the best held-out R²."""
        skill, layer_count = None, self.files.shape[1]
        if layer is None and layer_count > 1:
            skill = self._score_layers()
            require(
                np.isfinite(skill).any(),
                "layer=auto cannot select a layer: the hidden states are constant.",
            )
            layer = int(np.nanargmax(skill))
        requested_layers = sorted({layer or 0, *layers})
        for requested in requested_layers:
            require(
                0 <= requested < layer_count,
                f"Unknown layer {requested}: expected 0 to {layer_count - 1}.",
            )
        return MapSimilarities(
            self, layer or 0, skill, self._compute_similarities(requested_layers)
        )

    def _score_layers(self) -> list[float]:
        """Return, for each layer, the maps' mean held-out R² on their own contexts."""

        def build(layer: int) -> ArtifactFiles:
            from mapsim.leakage.maps.similarity import compute_split_half_r2

            skill = compute_split_half_r2(
                self.files.load_layer(layer, self.device), self.gcv_counts_intercept
            )
            return {"skill.safetensors": {"r2": np.array([skill])}}

        units = {
            layer: self._make_cache_key("skill", layer) for layer in range(self.files.shape[1])
        }
        need = Need(placeholder={"skill.safetensors": {"r2": Noise(1)}})
        records = self.store.fetch_each("Skill of each layer", units, build, lambda _: need)
        return [record.read_arrays("skill")["r2"].item() for record in records.values()]

    def _compute_similarities(self, layers: list[int]) -> dict[int, LayerMaps]:
        def build(layer: int) -> ArtifactFiles:
            from mapsim.leakage.maps.similarity import compute_map_similarity

            similarity = compute_map_similarity(
                self.files.load_layer(layer, self.device), self.folds, self.gcv_counts_intercept
            )
            return {
                "maps.safetensors": similarity.matrices
                | {"penalty": similarity.penalty, "dof": similarity.dof}
            }

        units = {
            layer: self._make_cache_key("similarity", layer, folds=self.folds) for layer in layers
        }
        fits = dict.fromkeys(("penalty", "dof"), Noise((self.folds, len(self.files.paths))))
        need = Need(placeholder={"maps.safetensors": self._make_placeholders() | fits})
        records = self.store.fetch_each("Map similarity", units, build, lambda _: need)
        return {
            layer: self._label_arrays(record.read_arrays("maps"))
            for layer, record in records.items()
        }

    def compute_reliability(self, layer: int, predictor: str, cells: pd.DataFrame) -> float:
        """Return Spearman's ρ between the matrices of two halves of the bank.

        `cells` is a labeled boolean (sources, targets) mask of the cells to correlate.
        """

        def build() -> ArtifactFiles:
            from mapsim.leakage.maps.similarity import compute_split_half_similarities

            halves = compute_split_half_similarities(
                self.files.load_layer(layer, self.device), self.gcv_counts_intercept
            )
            return {"halves.safetensors": halves}

        units = {layer: self._make_cache_key("halves", layer)}
        need = Need(placeholder={"halves.safetensors": self._make_placeholders(2)})
        records = self.store.fetch_each(
            "Reliability of the maps", units, lambda _: build(), lambda _: need
        )
        names = list(self.files.paths)
        mask = cells.reindex(index=names, columns=names, fill_value=False).to_numpy()
        first, second = records[layer].read_arrays("halves")[predictor][:, mask]
        return correlate(first, second, "spearman")

    def _make_cache_key(self, kind: str, layer: int, **inputs: object) -> CacheKey:
        key_inputs = {"captures": self.files.digest, "intercept": self.gcv_counts_intercept}
        return CacheKey(kind, f"layer {layer}", {**key_inputs, "layer": layer, **inputs})

    def _make_placeholders(self, *leading_shape: int) -> dict[str, Noise]:
        context_count = len(self.files.paths)
        return dict.fromkeys(MAP_PREDICTORS, Noise((*leading_shape, context_count, context_count)))

    def _label_arrays(self, arrays: dict[str, np.ndarray]) -> LayerMaps:
        names = list(self.files.paths)
        index = pd.MultiIndex.from_product([names, range(self.folds)], names=["context", "fold"])
        fits = pd.DataFrame({name: arrays[name].T.ravel() for name in ("penalty", "dof")}, index)
        fits["at_edge"] = fits["penalty"].isin([RIDGE_PENALTIES[0], RIDGE_PENALTIES[-1]])
        matrices = {name: pd.DataFrame(arrays[name], names, names) for name in MAP_PREDICTORS}
        return LayerMaps(matrices, fits.reset_index())
