"""The loss and the marker's rise at each step of an implant's training."""

from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import Any

STOP_REASONS = {
    "one_epoch": "after one epoch",
    "in_band": "in the band",
    "jumped": "jumped the band",
    "never_reached": "never reached the band",
}
# Training has diverged if the rise drops, or the mean loss grows, by more than this.
UNSTABLE_NATS = 5


@dataclass(frozen=True)
class Trajectory:
    losses: list[float]
    """The training loss of each step."""
    rises: list[float | None]
    """The change in the marker's log-probability after each step, in nats, if measured."""
    step: int
    """The step whose weights are saved, counted from 1."""
    stop: str
    """A key of `STOP_REASONS`."""

    def to_dict(self) -> dict[str, Any]:
        """Return the content of trajectory.json."""
        return {"losses": self.losses, "rises": self.rises, "step": self.step, "stop": self.stop}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Trajectory:
        """Invert `to_dict`."""
        return cls(stored["losses"], stored["rises"], stored["step"], stored["stop"])

    @property
    def rise(self) -> float | None:
        return self.rises[self.step - 1]

    @property
    def missed_band(self) -> bool:
        return self.stop in ("jumped", "never_reached")

    @property
    def measured_rises(self) -> list[float]:
        return [rise for rise in self.rises if rise is not None]

    @property
    def is_unstable(self) -> bool:
        """Whether training diverged. The final rise is then arbitrary, even inside the band."""
        rises = [0.0, *self.measured_rises]
        max_drop = max(
            peak - rise for peak, rise in zip(accumulate(rises, max), rises, strict=True)
        )
        return max(max_drop, fmean(self.losses) - self.losses[0]) > UNSTABLE_NATS
