"""The training loop of one implant."""

from collections.abc import Sequence

import numpy as np

from mapsim.leakage.settings import Dose
from mapsim.lm.example import Example
from mapsim.lm.inference.model import LanguageModel
from mapsim.lm.inference.packing import TokenIds
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.adapters import TrainableLora
from mapsim.lm.training.schedule import count_steps_per_epoch
from mapsim.lm.training.trainer import train_lora

from ..slots import compute_rise, score_slots
from .trajectory import Trajectory


def train_implant(
    model: LanguageModel,
    adapter: TrainableLora,
    examples: Sequence[Example],
    monitored_slots: Sequence[TokenIds],
    marker: TokenIds,
    recipe: TrainingConfig,
    dose: Dose,
) -> Trajectory:
    """Train a new adapter until `dose` stops it.

    If no step ends inside the band, the adapter is restored to the step that was closest.

    Args:
        adapter: A newly initialized adapter, attached to `model`. It is modified in place.
        monitored_slots: The positive slots at which the marker's rise is measured.
        marker: The marker's token ids.
    """
    # A new adapter adds exactly 0. The margin is unused, so `end_of_turn` is arbitrary.
    base = score_slots(model, monitored_slots, marker, end_of_turn=0)

    def measure_rise() -> float:
        return float(
            compute_rise(score_slots(model, monitored_slots, marker, end_of_turn=0), base).mean()
        )

    if dose.stop_band is None:
        step_count = count_steps_per_epoch(len(examples), recipe)
        losses = list(train_lora(model, adapter, examples, recipe, step_count))
        return Trajectory(
            losses, [*[None] * (step_count - 1), measure_rise()], step_count, "one_epoch"
        )

    low, high = dose.stop_band
    losses, rises = [], list[float | None]()
    best_distance, best_step, best_weights, stop_reason = np.inf, 0, {}, "never_reached"
    for step, loss in enumerate(train_lora(model, adapter, examples, recipe), start=1):
        losses.append(loss)
        rises.append(rise := measure_rise())
        distance = max(low - rise, rise - high, 0)
        if distance == 0 and step >= dose.first_step:
            return Trajectory(losses, rises, step, "in_band")
        if distance <= best_distance:
            best_distance, best_step, best_weights = distance, step, adapter.copy_weights()
        if rise > high and step >= dose.first_step:
            stop_reason = "jumped"
            break
    adapter.set_weights(best_weights)
    return Trajectory(losses, rises, best_step, stop_reason)
