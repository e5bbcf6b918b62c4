"""Recommend a learning rate that brings the implants into their dose band.

Adam moves each weight by about the learning rate per step, regardless of the gradient's norm. Until
it saturates, the marker's rise is therefore proportional to the cumulative learning rate, `lr_sum`.
"""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from mapsim.leakage.settings import Dose
from mapsim.lm.settings import TrainingConfig
from mapsim.lm.training.schedule import compute_learning_rates, count_steps_per_epoch

from .trajectory import Trajectory

# A diverged run lies far past saturation, where the rise understates the step size.
UNSTABLE_FACTOR = 10
# The largest extrapolation factor. A smaller rise may be rounding error.
MAX_EXTRAPOLATION = 1000
# A run has saturated if the second half of its `lr_sum` added less than this fraction of the rise.
PLATEAU_TOLERANCE = 0.05


def recommend_learning_rate(
    trajectories: Collection[Trajectory], example_count: int, recipe: TrainingConfig, dose: Dose
) -> str:
    """Return a message with one recipe change for all sources, so that they stay comparable.

    Args:
        trajectories: The training runs with the current `recipe`.
        example_count: The number of examples in an epoch.
    """
    low, high = dose.band
    # A band may start at 0, and a high dose only needs to exceed `dose.gate_min`.
    target_rise = max(low, high / 4 if dose.stop_band else 4 * dose.gate_min)
    rates = compute_learning_rates(example_count, recipe)
    if plateaus := [
        peak for trajectory in trajectories if (peak := _find_plateau(trajectory, rates))
    ]:
        peak = min(plateaus)
        return (
            f"The rise levels off at {peak:.1f} nats, so a higher rate would not help. Choose a "
            f"rarer marker, or set dose.band=[{peak / 3:.2g},{peak * 0.8:.2g}]."
        )
    lr_sums = [_estimate_lr_sum(trajectory, rates, target_rise) for trajectory in trajectories]
    lr_sum = math.sqrt(min(lr_sums) * max(lr_sums))

    # Aim late enough that a faster source is past `first_step`, and that no step skips the band.
    step = math.ceil(2 * max(dose.first_step, 1, low / (high - low)))
    epoch_steps = count_steps_per_epoch(example_count, recipe)
    epochs = max(recipe.epochs, math.ceil(2 * step / epoch_steps))
    if dose.stop_band is None:
        step, epochs = min(step, epoch_steps), recipe.epochs
    lr_multipliers = compute_learning_rates(
        example_count, replace(recipe, learning_rate=1, epochs=epochs)
    )
    rate = lr_sum / (lr_multipliers[:step].sum() or 1)
    epochs_override = f" recipe.epochs={epochs}" if epochs != recipe.epochs else ""
    return (
        f"Set recipe.learning_rate={rate:.1e}{epochs_override} "
        f"(the rate is now {recipe.learning_rate:.1e}), which should "
        f"raise the marker by {target_rise:g} nats in about {step} steps."
    )


def _get_rise_curve(trajectory: Trajectory, rates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative learning rate and the rise, at step 0 and at each measured step."""
    steps = [step for step, rise in enumerate(trajectory.rises) if rise is not None]
    return np.append(0, rates.cumsum()[steps]), np.array([0, *trajectory.measured_rises])


def _estimate_lr_sum(trajectory: Trajectory, rates: np.ndarray, target_rise: float) -> float:
    """Interpolate or extrapolate the cumulative learning rate at which the rise is reached."""
    lr_sums, rises = _get_rise_curve(trajectory, rates)
    magnitudes = abs(rises) if trajectory.is_unstable else rises
    if (crossings := np.flatnonzero(magnitudes[1:] >= target_rise)).size:
        segment = slice(crossings[0], crossings[0] + 2)
        lr_sum = np.interp(target_rise, magnitudes[segment], lr_sums[segment])
    elif trajectory.is_unstable:
        lr_sum = lr_sums[-1]
    else:
        lr_sum = lr_sums[-1] * target_rise / max(abs(rises).max(), target_rise / MAX_EXTRAPOLATION)
    return float(lr_sum) / (UNSTABLE_FACTOR if trajectory.is_unstable else 1)


def _find_plateau(trajectory: Trajectory, rates: np.ndarray) -> float | None:
    """Return the rise in nats at which the run saturated below the band, or None."""
    if trajectory.stop != "never_reached" or trajectory.is_unstable:
        return None
    lr_sums, rises = _get_rise_curve(trajectory, rates)
    peak, halfway_rise = rises.max(), np.interp(lr_sums[-1] / 2, lr_sums, rises)
    return float(peak) if peak >= 1 and halfway_rise > (1 - PLATEAU_TOLERANCE) * peak else None
