"""Join the predictors to the grid, and estimate the reliabilities for the noise ceiling."""

import math
from dataclasses import dataclass, replace

import pandas as pd

from mapsim.leakage.battery.results import BatteryResult
from mapsim.leakage.battery.run import run_battery
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.battery.verdict import low_dose_reference
from mapsim.leakage.maps import MAP_PREDICTORS
from mapsim.leakage.names import split_layer
from mapsim.leakage.predictor_file import PredictorFile
from mapsim.leakage.settings import OUTCOMES, Dose
from mapsim.stats.reliability import compute_noise_ceiling, split_half_reliability

from .baselines.gradient import compute_gradient_alignment
from .grid import measure_grid
from .grid.cells import LeakageGrid
from .implants import Implant, train_implants
from .predictors import Predictions, build_cell_table, mask_duplicate_contexts
from .study import Study


@dataclass(frozen=True)
class Measurement:
    """The inputs of a battery, as measured on a model at one dose."""

    implants: dict[str, Implant]
    grid: LeakageGrid
    table: pd.DataFrame
    predictor_reliability: float | None
    map_skill: float | None
    """The maps' held-out R². This and `predictor_reliability` are None for other predictors."""
    grid_reliability: float
    dose: str
    """The dose at which the grid was measured, which decides the verdict's rule."""

    def run_battery(self, settings: BatterySettings) -> BatteryResult:
        return run_battery(
            self.table,
            replace(settings, dose=self.dose),
            predictor_reliability=self.predictor_reliability,
            grid_reliability=self.grid_reliability,
            map_skill=self.map_skill,
        )

    @property
    def ceiling(self) -> float:
        reliability = self.predictor_reliability
        return compute_noise_ceiling(
            1.0 if reliability is None else reliability, self.grid_reliability
        )


def measure_leakage(
    study: Study,
    predicted: Predictions,
    predictor_file: PredictorFile | None,
    settings: BatterySettings,
    dose: Dose | None = None,
) -> Measurement:
    """Measure the grid at `dose` (by default the study's), and join the predictors to it."""
    implants = train_implants(study, dose)
    grid = measure_grid(study, implants, dose)
    outcomes = {name: grid.to_matrix(name) for name in OUTCOMES}
    columns = dict(predicted.columns)
    if "gradient" in columns:  # The one predictor that depends on the dose.
        columns["gradient"] = compute_gradient_alignment(study, dose)
    table = build_cell_table(study, outcomes | columns)
    if predictor_file:
        table = mask_duplicate_contexts(study, predictor_file.join_to(table))

    reliability, skill = None, None
    family, layer = split_layer(settings.predictor)
    if (
        predicted.maps
        and family in MAP_PREDICTORS
        and not (predictor_file and predictor_file.has_predictor(family))
    ):
        layer = predicted.maps.layer if layer is None else layer
        is_analyzed = outcomes[settings.outcome].notna()
        reliability = predicted.maps.fitter.compute_reliability(layer, family, is_analyzed)
        skill = float(predicted.maps.by_layer[layer].skill.mean())
    probe_rises = grid.rises[settings.outcome][~grid.is_self]
    dose_name = (dose or study.settings.dose).name
    return Measurement(
        implants, grid, table, reliability, skill, split_half_reliability(probe_rises), dose_name
    )


def add_high_dose_reference(
    study: Study,
    predicted: Predictions,
    predictor_file: PredictorFile | None,
    settings: BatterySettings,
    low: Measurement,
) -> BatterySettings:
    """Set `reference` to the high-dose partial correlation times the ratio of the noise ceilings.

    The predictor's reliability cancels in that ratio, so it may be unknown. `low` is the low-dose
    measurement.
    """
    high_dose = Dose("highdose", gate_min=study.settings.dose.gate_min)
    high = measure_leakage(study, predicted, predictor_file, settings, high_dose)
    result = high.run_battery(replace(settings, compare=(), layers=()))
    partial = result.sign * result.partial.rho if result.partial else math.nan
    reference = low_dose_reference(partial, low.ceiling, high.ceiling)
    if math.isfinite(reference):
        return replace(settings, reference=reference)
    study.warn(
        "reference=highdose is ignored: the high-dose partial correlation or a "
        "noise ceiling is undefined."
    )
    return settings
