"""stage=grid: measure each implant's effect on the marker under each target.

An *implant* is a LoRA adapter trained to append a rare string (the *marker*) under one context (its
*source*). A *target* is a context in which the marker's change is measured. The *grid* holds that
change for every (source, target) pair, and the *dose* sets how long an implant is trained.
"""

from mapsim.errors import require_choice
from mapsim.leakage.pipeline.grid import measure_grid
from mapsim.leakage.pipeline.implants import train_implants
from mapsim.leakage.pipeline.predictors import build_cell_table
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.report import formatting
from mapsim.leakage.report.measurements import format_grid_diagnostics, make_matrix_figure
from mapsim.leakage.settings import OUTCOMES
from mapsim.report.parts import extend_result
from mapsim.report.result import Result
from mapsim.store import Store

from .parts import (
    build_grid_part,
    build_implants_part,
    build_study_part,
    get_context_labels,
    make_cells_table,
    make_empty_result,
)
from .settings import GridStage


def run(settings: GridStage, store: Store) -> Result:
    """Train or load the implants, measure the grid, and build the report."""
    require_choice("outcome", settings.outcome, OUTCOMES)
    study = Study(settings, store)
    implants = train_implants(study)
    grid = measure_grid(study, implants)
    outcome_matrices = {name: grid.to_matrix(name) for name in OUTCOMES}

    figure = make_matrix_figure(
        settings.outcome, outcome_matrices[settings.outcome], get_context_labels(study)
    )
    parts = [
        build_grid_part(
            grid,
            settings.response,
            figure,
            make_cells_table(build_cell_table(study, outcome_matrices)),
        ),
        build_implants_part(study, implants, grid),
    ]
    title = f"Leakage at {formatting.DOSE_LABELS[settings.dose.name].lower()}"
    result = make_empty_result(
        title, format_grid_diagnostics(grid.compute_diagnostics(), settings.response)[:1]
    )
    return extend_result(result, *parts, build_study_part(study))
