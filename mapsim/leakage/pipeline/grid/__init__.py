"""Measure every cell of the grid, starting with each source's self-cell."""

from collections.abc import Iterator, Mapping

import numpy as np

from mapsim.leakage.settings import OUTCOMES, Dose
from mapsim.store import ArtifactFiles

from ..implants import Implant
from ..slots import MarkerScores, compute_rise
from ..study import Study
from .cells import LeakageGrid, check_gate
from .scorer import Cell, CellScorer, load_scores


def measure_grid(
    study: Study, implants: Mapping[str, Implant], dose: Dose | None = None
) -> LeakageGrid:
    """Score each implant under each target. Self-cells must meet `dose`, by default the study's."""
    sources, targets = study.panel.sources, study.panel.targets
    scorer = CellScorer.from_study(study)
    base = scorer.score_base_model()

    def check_self_cell(source: str, self_cell: MarkerScores) -> None:
        mean_rise = compute_rise(self_cell, base[source, source]).mean()
        check_gate(source, mean_rise, dose or study.settings.dose, implants[source].advice)

    def build(cells: list[Cell]) -> Iterator[ArtifactFiles]:
        source = cells[0][0]
        with implants[source].get_model(study).attach_adapter():
            # Recompute the self-cell even if it is cached, to verify that the adapter is applied.
            check_self_cell(source, self_cell := scorer.score_cell((source, source)))
            for cell in cells:
                yield scorer.serialize_scores(
                    cell, self_cell if cell[1] == source else scorer.score_cell(cell)
                )

    units = {
        (source, target): scorer.make_cache_key(
            implants[source].get_model(study), "cells", f"{source} → {target}", (source, target)
        )
        for source, target in scorer.slots
    }
    records = study.store.get_or_build_batched(
        "Grid cells",
        units,
        build,
        lambda cell: cell[0],
        lambda cell: scorer.estimate_cost(cell, base[cell]),
    )
    trained = {cell: load_scores(record) for cell, record in records.items()}
    for source in sources:  # The limits are in no cache key, so check cached cells too.
        check_self_cell(source, trained[source, source])

    def to_grid_array(values: list) -> np.ndarray:
        return np.array(values).reshape(len(sources), len(targets), -1)

    return LeakageGrid(
        sources,
        targets,
        {
            outcome: to_grid_array(
                [compute_rise(scores, base[cell], outcome) for cell, scores in trained.items()]
            )
            for outcome in OUTCOMES
        },
        is_self=to_grid_array(
            [
                study.canonical_names[source] == study.canonical_names[target]
                for source, target in trained
            ]
        )[..., 0],
        saturated=to_grid_array(
            [scores.argmax == study.marker.ids[0] for scores in trained.values()]
        ),
        slot_kinds=to_grid_array([[slot.kind for slot in scorer.slots[cell]] for cell in trained]),
    )
