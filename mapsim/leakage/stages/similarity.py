"""stage=similarity: score each context's map on every other context's hidden states."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from mapsim.leakage.maps.files import read_activations
from mapsim.leakage.pipeline.predictors import build_cell_table, compute_map_similarities
from mapsim.leakage.pipeline.similarity import MapFitter, MapSimilarities
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.report.measurements import make_matrix_figure
from mapsim.leakage.table import build_table_from_matrices
from mapsim.lm.settings import get_torch_device
from mapsim.report import prose
from mapsim.report.content import Section
from mapsim.report.parts import ResultPart, extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .parts import (
    build_maps_part,
    build_study_part,
    get_context_labels,
    make_cells_table,
    make_empty_result,
)
from .settings import SimilarityStage


def run(settings: SimilarityStage, store: Store) -> Result:
    if settings.activations:
        return _run_on_activations(settings, store, Path(settings.activations).expanduser())
    study = Study(settings, store)
    maps = compute_map_similarities(study, settings.fixed_layer, settings.layers)
    table = build_cell_table(study, maps.to_columns(), sources=study.panel.targets)
    return extend_result(
        _build_result(maps, table, get_context_labels(study)), build_study_part(study)
    )


def _run_on_activations(settings: SimilarityStage, store: Store, directory: Path) -> Result:
    files = read_activations(directory, store, settings.folds)
    device = get_torch_device(settings.engine.find_device())
    fitter = MapFitter(
        files, store, device, settings.folds, settings.inference.gcv_counts_intercept
    )
    maps = fitter.compute_similarities(settings.fixed_layer, settings.layers)
    table = build_table_from_matrices(maps.to_columns(), list(files.paths), list(files.paths))
    inputs_part = ResultPart(
        values={"inputs": {"activations": files.digest}}, warnings=maps.list_warnings()
    )
    return extend_result(_build_result(maps, table, {}), inputs_part)


def _build_result(maps: MapSimilarities, table: pd.DataFrame, labels: Mapping[str, str]) -> Result:
    column = f"directional_L{maps.layer}"
    is_self = table["source"] == table["target"]
    means = {"own_r2": table[column][is_self].mean(), "cross_r2": table[column][~is_self].mean()}
    summary = (
        f"At layer {maps.layer}, a map's mean held-out R² is "
        f"{prose.format_number(means['own_r2'])} on "
        f"its own context and {prose.format_number(means['cross_r2'])} on the others."
    )
    figure = make_matrix_figure(column, maps.to_columns()[column], labels)
    part = ResultPart(Section("Similarity", [figure, make_cells_table(table, "similarity")]), means)
    return extend_result(
        make_empty_result("Map similarity", [summary]), part, build_maps_part(maps)
    )
