"""stage=baselines: the predictors that need no map."""

from mapsim.leakage.maps import MAP_PREDICTORS
from mapsim.leakage.names import normalize_column_name, split_layer
from mapsim.leakage.pipeline.predictors import (
    build_cell_table,
    predictions,
    validate_predictor_names,
)
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.report import formatting
from mapsim.leakage.report.measurements import make_matrix_figure
from mapsim.report import prose
from mapsim.report.content import Section
from mapsim.report.parts import ResultPart, extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .parts import build_study_part, get_context_labels, make_cells_table, make_empty_result
from .settings import BaselinesStage


def run(settings: BaselinesStage, store: Store) -> Result:
    names = settings.required_predictors
    validate_predictor_names(names)
    study = Study(settings, store)
    baseline_names = [
        name for name in names if split_layer(normalize_column_name(name))[0] not in MAP_PREDICTORS
    ]
    is_tested = settings.tested_predictor in baseline_names
    predicted = predictions(study, baseline_names, settings.fixed_layer, settings.layers, is_tested)
    if predicted.tested is None and (settings.fixed_layer is not None or settings.layers):
        study.warn("layer= and layers= are ignored: no cosine or gate is under test.")
    columns = predicted.columns
    table = build_cell_table(study, columns)

    cross_cells = table[table["source"] != table["target"]]
    ranges = {name: [cross_cells[name].min(), cross_cells[name].max()] for name in columns}
    summary = [
        f"{formatting.format_axis_label(name)}: {prose.format_number(low, 3)} to "
        f"{prose.format_number(high, 3)}."
        for name, (low, high) in ranges.items()
    ]
    figures = [
        make_matrix_figure(name, matrix, get_context_labels(study))
        for name, matrix in columns.items()
    ]
    section = Section("Baselines", [*figures, make_cells_table(table, "baselines")])
    result = make_empty_result("Baseline predictors", summary)
    return extend_result(result, ResultPart(section, {"ranges": ranges}), build_study_part(study))
