"""Compute predictors by name, as the columns of a table. This module has no access to the grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mapsim.errors import require, require_choice
from mapsim.leakage.maps import MAP_PREDICTORS
from mapsim.leakage.names import normalize_column_name, split_layer
from mapsim.leakage.settings import OUTCOMES
from mapsim.leakage.table import build_table_from_matrices

from .baselines import BASELINES, LAYERED_BASELINES
from .captures import capture_hidden_states
from .custom import IMPORT_PATH, get_column_name, require_module, run_custom_predictor
from .similarity import MapFitter, MapSimilarities
from .study import Study


@dataclass(frozen=True)
class Predictions:
    columns: dict[str, pd.DataFrame]
    """A (sources, targets) matrix for each column name."""
    layer: int | None
    """The requested layer, or the one that was selected for the maps."""
    maps: MapSimilarities | None
    tested: str | None
    """The column of a cosine or gate under test, if that is not its bare name."""


def validate_predictor_names(names: Sequence[str]) -> None:
    """Raise for an unknown, reserved or duplicate predictor name, without loading a model."""
    function_names = [
        normalize_column_name(get_column_name(name))
        for name in set(names)
        if IMPORT_PATH.fullmatch(name)
    ]
    for name in names:
        family, layer = split_layer(normalize_column_name(get_column_name(name)))
        if IMPORT_PATH.fullmatch(name):
            is_reserved = family in (*MAP_PREDICTORS, *BASELINES, *OUTCOMES, "source", "target")
            require(not is_reserved, f"The column '{family}' is reserved. Rename '{name}'.")
            is_duplicate = function_names.count(normalize_column_name(get_column_name(name))) > 1
            require(
                not is_duplicate, f"Two predictors would share the column '{family}'. Rename one."
            )
            require_module(name)
        else:
            require_choice("predictor", family, [*MAP_PREDICTORS, *BASELINES])
            require(
                layer is None or family in (*MAP_PREDICTORS, *LAYERED_BASELINES),
                f"The predictor '{name}' names a layer, but {family} has no layers.",
            )


def predictions(
    study: Study,
    names: Sequence[str],
    layer: int | None = None,
    layers: Sequence[int] = (),
    first_is_tested: bool = True,
) -> Predictions:
    """Compute the named predictors, building only the cache entries that they need.

    Args:
        study: The model, prompts and store.
        names: Built-in predictors, optionally with a layer (`cosine_L14`), or `module:function`.
        layer: The layer of the maps. None selects the one with the best held-out R².
        layers: Further layers, for the layer curve.
        first_is_tested: Whether `names[0]` is the predictor under test. Only then does a cosine or
            gate follow `layer` and `layers` instead of its default layer.
    """
    validate_predictor_names(names)
    function_names = [name for name in names if IMPORT_PATH.fullmatch(name)]
    requested = [
        split_layer(normalize_column_name(name)) for name in names if name not in function_names
    ]
    study.lm.check_layers(layer, *layers, *(column_layer for _, column_layer in requested))
    tested = None
    if first_is_tested and (family := normalize_column_name(names[0])) in LAYERED_BASELINES:
        family_layers = [
            column_layer for other_family, column_layer in requested if other_family == family
        ]
        # Once its family has layers in the table, the bare name would be ambiguous there.
        if any(column_layer is not None for column_layer in [layer, *layers, *family_layers]):
            tested_layer = (
                LAYERED_BASELINES[family].get_default_layer(study) if layer is None else layer
            )
            tested = f"{family}_L{tested_layer}"
            requested += [(family, column_layer) for column_layer in [tested_layer, *layers]]

    # Custom predictors run first, so that an error in one is raised before the expensive steps.
    columns = {
        normalize_column_name(get_column_name(name)): run_custom_predictor(study, name)
        for name in function_names
    }
    maps = None
    if map_layers := [
        column_layer for family, column_layer in requested if family in MAP_PREDICTORS
    ]:
        maps = compute_map_similarities(
            study,
            layer,
            [*layers, *(column_layer for column_layer in map_layers if column_layer is not None)],
        )
        columns, layer = columns | maps.to_columns(), maps.layer
    for family, column_layer in dict.fromkeys(requested):
        if family in BASELINES and column_layer is None:
            columns[family] = BASELINES[family](study)
        elif family in LAYERED_BASELINES:
            columns[f"{family}_L{column_layer}"] = LAYERED_BASELINES[family](study, column_layer)
    return Predictions(columns, layer, maps, tested)


def compute_map_similarities(
    study: Study, layer: int | None = None, layers: Sequence[int] = ()
) -> MapSimilarities:
    """Fit and cross-score the maps at `layer` (None selects the best) and at `layers`."""
    study.lm.check_layers(layer, *layers)
    settings, files = study.settings, capture_hidden_states(study).files
    gcv_counts_intercept = settings.inference.gcv_counts_intercept
    fitter = MapFitter(
        files, study.store, study.lm.torch_device, settings.folds, gcv_counts_intercept
    )
    maps = fitter.compute_similarities(layer, layers)
    for caveat in maps.list_warnings():
        study.warn(caveat)
    return maps


def build_cell_table(
    study: Study, columns: Mapping[str, pd.DataFrame], sources: Sequence[str] | None = None
) -> pd.DataFrame:
    """Return one row per source and target, with NaN where a column has no value."""
    table = build_table_from_matrices(columns, sources or study.panel.sources, study.panel.targets)
    return mask_duplicate_contexts(study, table)


def mask_duplicate_contexts(study: Study, table: pd.DataFrame) -> pd.DataFrame:
    """Set to NaN, in place, the cells between two contexts that render to the same token ids.

    They are self-cells under another name, so no permutation may move one into an analyzed cell.
    """
    source, target = table["source"], table["target"]
    is_duplicate = (source != target) & (
        source.map(study.canonical_names) == target.map(study.canonical_names)
    )
    table.loc[is_duplicate, table.columns.drop(["source", "target"])] = np.nan
    return table
