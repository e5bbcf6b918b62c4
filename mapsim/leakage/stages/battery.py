"""stage=battery: test a predictor against the grid, measured here or read from a table."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

import pandas as pd

from mapsim.errors import require, require_choice
from mapsim.files.frames import has_columns
from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.names import split_layer
from mapsim.leakage.pipeline.battery import add_high_dose_reference, measure_leakage
from mapsim.leakage.pipeline.custom import get_column_name
from mapsim.leakage.pipeline.panel import load_contexts
from mapsim.leakage.pipeline.predictors import predictions, validate_predictor_names
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.predictor_file import PredictorFile
from mapsim.leakage.report.battery import build_battery_report
from mapsim.leakage.settings import OUTCOMES, PanelSettings
from mapsim.leakage.table import KEYS, format_table_warnings, read_table
from mapsim.panel.contexts import Context
from mapsim.report.content import Section
from mapsim.report.parts import ResultPart, extend_result
from mapsim.report.result import REPORT_FILE_NAME, Result
from mapsim.stage import Input
from mapsim.store import Store, compute_digest
from mapsim.store.cache_key import compute_file_digest

from .parts import (
    build_grid_part,
    build_implants_part,
    build_maps_part,
    build_study_part,
    make_cells_table,
)
from .settings import BatteryStage


def run(settings: BatteryStage, store: Store) -> Result:
    predictor_file = None
    table_layout, file_layout = _resolve_layouts(settings)
    if settings.predictor_file is not None:
        settings, predictor_file = settings.load_predictor_file(file_layout)
    if settings.table is None:
        return _run_on_model(settings, store, predictor_file)
    table = read_table(settings.table, **table_layout, value=settings.outcome)
    return _run_on_table(settings, table, predictor_file)


def _resolve_layouts(settings: BatteryStage) -> list[dict[str, str]]:
    """Return the axis column names for table= and for predictor_file=.

    If only one of the two has `source_column` and `target_column`, the other uses the defaults.
    """
    tables, axes = [settings.table, settings.predictor_file], list(settings.layout.values())
    if axes != KEYS and all(table is not None for table in tables):
        has_axes = [has_columns(table, axes) for table in tables]
        if any(has_axes):
            return [settings.layout if has_axis_columns else {} for has_axis_columns in has_axes]
    return [settings.layout] * 2


def _run_on_model(
    settings: BatteryStage, store: Store, predictor_file: PredictorFile | None
) -> Result:
    names = [
        name
        for name in settings.required_predictors
        if not (predictor_file and predictor_file.has_predictor(name))
    ]
    validate_predictor_names(names)
    require_choice("outcome", settings.outcome.lower(), OUTCOMES)
    study = Study(settings, store)
    panel = study.panel
    battery_settings = _build_battery_settings(settings, panel.contexts)
    for name in battery_settings.stylized:
        require_choice("context in stylized:", name, panel.contexts)
    file_part = _build_file_part(settings, predictor_file, panel.sources, panel.targets)

    predicted = predictions(
        study,
        names,
        battery_settings.layer,
        battery_settings.layers,
        settings.tested_predictor in names,
    )
    tested = predicted.tested or battery_settings.predictor
    battery_settings = replace(battery_settings, layer=predicted.layer, predictor=tested)
    measurement = measure_leakage(study, predicted, predictor_file, battery_settings)
    if settings.reference == "highdose" and battery_settings.dose == "lowdose":
        battery_settings = add_high_dose_reference(
            study, predicted, predictor_file, battery_settings, measurement
        )

    if settings.fixed_layer is not None and not _has_layers(measurement.table):
        study.warn(f"layer={settings.layer} is ignored: no selected predictor depends on it.")

    parts = [
        build_grid_part(measurement.grid, settings.response),
        build_implants_part(study, measurement.implants, measurement.grid),
        *([build_maps_part(predicted.maps)] if predicted.maps else []),
    ]
    result = _build_result(
        measurement.run_battery(battery_settings), measurement.table, panel.contexts
    )
    return extend_result(result, *parts, file_part, build_study_part(study))


def _run_on_table(
    settings: BatteryStage, table: pd.DataFrame, predictor_file: PredictorFile | None
) -> Result:
    require(
        settings.reference != "highdose", "With table=, reference must be a number, not 'highdose'."
    )
    inputs = {"table": _hash_table(settings.table, table)}
    table_part = ResultPart(
        values={"inputs": inputs}, warnings=format_table_warnings(table, "table")
    )
    file_part = _build_file_part(
        settings, predictor_file, list(table["source"].unique()), list(table["target"].unique())
    )
    table = predictor_file.join_to(table) if predictor_file else table

    # Restore labels and stylized flags if contexts= is set, or every name is a built-in context.
    known_contexts = load_contexts(replace(settings, panel=PanelSettings()))
    names = {*table["source"], *table["target"]}
    uses_known_contexts = settings.contexts is not None or names <= known_contexts.keys()
    contexts = {
        name: context
        for name, context in known_contexts.items()
        if uses_known_contexts and name in names
    }
    require(
        settings.fixed_layer is None or _has_layers(table),
        f"The table has no layers, so layer={settings.layer} would not be read. A column at a "
        f"layer is named like {settings.tested_predictor}_L{settings.layer}.",
    )
    result = _build_result(
        run_battery(table, _build_battery_settings(settings, contexts)), table, contexts
    )
    return extend_result(result, table_part, file_part)


def _hash_table(table: Input, frame: pd.DataFrame) -> str:
    """Return the hash of the file's bytes, or of `frame` if the table was passed in memory."""
    is_file = isinstance(table, str | PathLike)
    return compute_file_digest(Path(table)) if is_file else compute_digest(frame.to_csv())


def _has_layers(table: pd.DataFrame) -> bool:
    return any(split_layer(column)[1] is not None for column in table.columns)


def _build_file_part(
    settings: BatteryStage,
    predictor_file: PredictorFile | None,
    sources: list[str],
    targets: list[str],
) -> ResultPart:
    if predictor_file is None:
        return ResultPart()
    inputs = {"predictor_file": _hash_table(settings.predictor_file, predictor_file.values)}
    return ResultPart(
        values={"inputs": inputs}, warnings=predictor_file.validate_coverage(sources, targets)
    )


def _build_battery_settings(
    settings: BatteryStage, contexts: Mapping[str, Context]
) -> BatterySettings:
    def to_column_names(names: list[str]) -> list[str]:
        return names if settings.table is not None else list(map(get_column_name, names))

    stylized = [name for name, context in contexts.items() if context.stylized]
    return BatterySettings(
        predictor=to_column_names([settings.tested_predictor])[0],
        outcome=settings.outcome,
        layer=settings.fixed_layer,
        covariates=to_column_names(settings.covariates.columns),
        statistic=settings.statistic,
        inference=settings.inference,
        dose=settings.dose.name,
        stylized=stylized if settings.stylized is None else settings.stylized,
        compare=to_column_names(settings.compared_predictors),
        layers=settings.layers,
        baselines=settings.baselines and to_column_names(settings.baselines),
        sign=settings.sign,
        reference=None if isinstance(settings.reference, str) else settings.reference,
    )


def _build_result(
    result: BatteryResult, table: pd.DataFrame, contexts: Mapping[str, Context]
) -> Result:
    labels = {name: context.label for name, context in contexts.items()}
    report = build_battery_report(
        result, labels=labels, extra=[Section("Cells", [make_cells_table(table)])]
    )
    return Result(result.to_dict(), report, shared=[REPORT_FILE_NAME, *report.names])
