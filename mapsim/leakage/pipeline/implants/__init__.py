"""Train one implant (a LoRA adapter for the marker) per source, and cache it."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

from mapsim.leakage.settings import Dose
from mapsim.lm.training.schedule import count_steps_per_epoch
from mapsim.measure.adapters import AdaptedModel, Adapter
from mapsim.store import ArtifactFiles, Need

from ..study import Study
from . import learning_rate
from .training_data import TrainingData
from .trajectory import STOP_REASONS, Trajectory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Implant:
    adapter: Adapter
    trajectory: Trajectory
    advice: str | None = None
    """A recommended change of settings, if the training missed its dose or diverged."""

    def get_model(self, study: Study) -> AdaptedModel:
        return AdaptedModel(study.lm, self.adapter, "implant")


def train_implants(study: Study, dose: Dose | None = None) -> dict[str, Implant]:
    """Return each source's implant at `dose` (by default the study's), training missing ones."""
    lm, recipe, training_data = study.lm, study.settings.recipe, TrainingData.from_study(study)
    dose = dose or study.settings.dose

    def format_advice(trajectories: Collection[Trajectory]) -> str:
        panel = study.settings.panel
        return learning_rate.recommend_learning_rate(
            trajectories, panel.positives + panel.negatives, recipe, dose
        )

    def build(source: str) -> ArtifactFiles:
        from mapsim.lm.training.adapters import attach_new_lora

        from .training import train_implant

        examples = training_data.build_examples(source)
        monitored_slots = training_data.get_monitored_slots(source)
        with attach_new_lora(lm.model, recipe) as adapter:
            trajectory = train_implant(
                lm.model, adapter, examples, monitored_slots, study.marker.ids, recipe, dose
            )
            # Warn before the next source trains.
            if problem := _diagnose_training(source, trajectory, dose):
                log.warning("%s %s", problem, format_advice([trajectory]))
            return adapter.export_files() | {"trajectory.json": trajectory.to_dict()}

    def estimate_cost(source: str) -> Need:
        epoch_rows = [example.ids for example in training_data.build_examples(source)]
        has_band = bool(dose.stop_band)
        monitored_slots = [
            [*ids, *study.marker.ids] for ids in training_data.get_monitored_slots(source)
        ]
        # The rise is measured before training, and after the epoch or, with a band, each step.
        epochs = int(recipe.epochs) if has_band else 1
        evaluation_count = 1 + (
            epochs * count_steps_per_epoch(len(epoch_rows), recipe) if has_band else 1
        )
        placeholder = {"trajectory.json": Trajectory([1.0], [1.0], 1, "one_epoch").to_dict()}
        rows = epoch_rows * epochs + monitored_slots * evaluation_count
        return Need(
            rows, placeholder, lm.sizes.estimate_adapter_bytes(recipe), has_max_lengths=has_band
        )

    stop_rule = dose.stop_band and [dose.stop_band, dose.first_step]
    units = {
        source: lm.make_training_cache_key(
            "implants", source, stop=stop_rule, **training_data.get_cache_inputs(source)
        )
        for source in study.panel.sources
    }
    records = study.store.fetch_each(f"Implants ({dose.name})", units, build, estimate_cost)
    trajectories = {
        name: Trajectory.from_dict(record.read_json("trajectory"))
        for name, record in records.items()
    }
    problems = {
        name: problem
        for name, trajectory in trajectories.items()
        if (problem := _diagnose_training(name, trajectory, dose))
    }
    advice = format_advice(trajectories.values()) if problems else None
    for warning in filter(None, [*problems.values(), advice]):
        study.warn(warning)
    return {
        name: Implant(
            Adapter.from_cache_entry(records[name]),
            trajectory,
            advice if name in problems else None,
        )
        for name, trajectory in trajectories.items()
    }


def _diagnose_training(source: str, trajectory: Trajectory, dose: Dose) -> str | None:
    """Return a warning if the training diverged, missed the band or was too weak."""
    subject = f"The implant of '{source}'"
    checkpoint = f"using step {trajectory.step}, with a rise of {trajectory.rise:.1f} nats"
    if trajectory.is_unstable:
        return f"{subject} trained unstably, which damages the model; {checkpoint}."
    if trajectory.missed_band:
        band = f"{dose.band[0]:g} to {dose.band[1]:g} nats"
        return f"{subject} {STOP_REASONS[trajectory.stop]} of {band}; {checkpoint}."
    if dose.stop_band is None and trajectory.measured_rises[-1] < 2 * dose.gate_min:
        return f"{subject} is weak after its epoch; {checkpoint}."
    return None
