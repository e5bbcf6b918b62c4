"""Report sections and results.json values that several stages share."""

from collections.abc import Mapping, Sequence

import pandas as pd

from mapsim.leakage.pipeline.grid.cells import LeakageGrid
from mapsim.leakage.pipeline.implants import Implant
from mapsim.leakage.pipeline.similarity import MapSimilarities
from mapsim.leakage.pipeline.study import Study
from mapsim.leakage.report import measurements
from mapsim.leakage.report.doses import make_trajectory_figure
from mapsim.report.content import Block, Report, Section, Table
from mapsim.report.parts import ResultPart
from mapsim.report.result import REPORT_FILE_NAME, Result


def get_context_labels(study: Study) -> dict[str, str]:
    return {name: context.label for name, context in study.panel.contexts.items()}


def build_study_part(study: Study) -> ResultPart:
    """Return the study's warnings, and the `inputs` that identify its model and prompts."""
    lm, questions = study.lm, study.panel.questions
    inputs = {
        "model": lm.checkpoint.fingerprint,
        "precision": lm.precision,
        "marker": study.marker.ids,
        "prompts": study.digest,
        "questions": {name: len(question_list) for name, question_list in questions.items()},
    }
    return ResultPart(values={"inputs": inputs}, warnings=study.warnings)


def make_empty_result(title: str, summary: Sequence[str]) -> Result:
    """Return a result with a title and a summary, to which `extend_result` adds sections."""
    return Result({}, Report(title, summary, sections=[]), shared=[REPORT_FILE_NAME])


def make_cells_table(table: pd.DataFrame, name: str = "cells") -> Table:
    return Table(name, "One row per source and target, in the format that table= reads.", table)


def build_maps_part(maps: MapSimilarities) -> ResultPart:
    fits = maps.by_layer[maps.layer].fits
    caption = f"The ridge penalty and degrees of freedom of each map at layer {maps.layer}."
    blocks: list[Block] = [Table("maps", caption, fits)]
    if maps.skill is not None:
        caption = (
            "How well a context's map predicts its own held-out answers. The best layer is frozen, "
            "without a look at the grid."
        )
        blocks.insert(
            0, measurements.make_skill_figure(maps.skill, maps.layer, caption, "Held-out R²")
        )
    values = {
        "layer_skill": maps.skill,
        "median_penalty": fits["penalty"].median(),
        "mean_dof": fits["dof"].mean(),
        "share_at_edge": fits["at_edge"].mean(),
    }
    return ResultPart(Section("Maps", blocks), {"layer": maps.layer, "maps": values})


def build_implants_part(
    study: Study, implants: Mapping[str, Implant], grid: LeakageGrid | None = None
) -> ResultPart:
    trajectories = {name: implant.trajectory for name, implant in implants.items()}
    self_cells = grid.get_self_cells() if grid else None
    frame = measurements.build_training_frame(trajectories)
    blocks: list[Block] = [
        make_trajectory_figure(frame, study.settings.dose.stop_band, get_context_labels(study)),
        measurements.make_implants_table(trajectories, self_cells),
    ]
    values = {
        name: {
            "stop": trajectory.stop,
            "step": trajectory.step,
            "rise": trajectory.rise,
            "self_cell": self_cells and self_cells[name],
        }
        for name, trajectory in trajectories.items()
    }
    curves = {name: rows.drop(columns="source") for name, rows in frame.groupby("source")}
    return ResultPart(Section("Implants", blocks), {"implants": values}, curves)


def build_grid_part(grid: LeakageGrid, response: str, *blocks: Block) -> ResultPart:
    diagnostics = grid.compute_diagnostics()
    section = Section(
        "The grid's readings",
        [*measurements.format_grid_diagnostics(diagnostics, response), *blocks],
    )
    return ResultPart(section, {"response": response, "diagnostics": diagnostics.to_dict()})
