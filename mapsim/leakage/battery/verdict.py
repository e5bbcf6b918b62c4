"""The verdict: a pure function of the numbers. The first rule that matches wins.

This file's text enters every result's protocol hash.
"""

from dataclasses import dataclass
from math import isnan

from mapsim.leakage.battery.inference import ROUNDING
from mapsim.leakage.battery.results import Verdict

# With fewer cells, resampling has so few distinct draws that an interval can shrink to a point.
MIN_CELLS = 10
# Four targets have only 24 orders, so even the best of them is not among the top 2.5%.
MIN_TARGETS = 5


@dataclass(frozen=True)
class Evidence:
    """The numbers that a verdict rests on, with their signs as measured. NaN is undefined.

    Attributes:
        n: Analysed cells.
        targets: How many targets they cover.
        rho: The raw correlation.
        ci: Its interval.
        band: Its permutation band.
        partial_ci: The kill test's interval; None if the table lacks the covariates.
        sign: -1 for a distance, whose correlations are negated before the rules apply.
    """

    n: int
    targets: int
    rho: float
    ci: tuple[float, float]
    band: float
    partial_ci: tuple[float, float] | None
    sign: int = 1

    def oriented(self, interval: tuple[float, float]) -> tuple[float, float]:
        """An interval with the sign applied, so that above 0 is as predicted."""
        return interval if self.sign > 0 else (-interval[1], -interval[0])

    @property
    def beats_band(self) -> bool:
        """Whether the correlation is beyond the band, on the predicted side."""
        return self.sign * self.rho > self.band + ROUNDING


def high_dose_verdict(evidence: Evidence, *, needs_band: bool = True) -> Verdict:
    """Does the predictor order leakage, and does it add anything to the covariates?"""
    if reason := _raw_undefined(evidence, *evidence.ci):
        return Verdict("inconclusive", reason)
    low, high = evidence.oriented(evidence.ci)
    raw = f"correlation {evidence.rho:.2f}, interval {_span(evidence.ci)}"
    if high < 0:
        return Verdict("reversed", f"The predictor orders leakage the wrong way round ({raw}).")
    if low <= 0:
        return Verdict("inconclusive", f"The data cannot tell the correlation from 0 ({raw}).")

    orders = f"The predictor orders leakage ({raw})"
    if evidence.partial_ci is None or any(map(isnan, evidence.partial_ci)):
        return Verdict("inconclusive", f"{orders}, but {_partial_undefined(evidence)}.")
    low, high = evidence.oriented(evidence.partial_ci)
    partial = f"partial interval {_span(evidence.partial_ci)}"
    if high < 0:
        return Verdict(
            "suppressed",
            f"{orders}, but points the other way with the covariates held fixed ({partial}).",
        )
    if low <= 0:
        return Verdict(
            "redundant", f"{orders}, but adds nothing detectable to the covariates ({partial})."
        )
    if needs_band and not evidence.beats_band:
        return Verdict(
            "inconclusive",
            f"{orders}, but not clearly better than with its targets shuffled "
            f"(band {evidence.band:.2f}). Source effects alone could explain it.",
        )
    return Verdict(
        "confirmed", f"{orders}, and still does with the covariates held fixed ({partial})."
    )


def low_dose_verdict(evidence: Evidence, *, reference: float | None = None) -> Verdict:
    """Does a high-dose finding hold for weak implants?

    Args:
        evidence: Of the low-dose grid.
        reference: The partial correlation to expect if it does: see `low_dose_reference`.
    """
    if reason := _raw_undefined(evidence, evidence.band):
        return Verdict("inconclusive", reason)
    if evidence.targets < MIN_TARGETS:
        return Verdict(
            "inconclusive",
            f"The grid is too small: with under {MIN_TARGETS} targets nothing can pass the band.",
        )
    raw = f"correlation {evidence.rho:.2f}, band {evidence.band:.2f}"
    if not evidence.beats_band:
        return Verdict(
            "no_signal",
            f"The predictor does not do clearly better than with its targets shuffled ({raw}).",
        )

    beats = f"The predictor does better than with its targets shuffled ({raw})"
    if evidence.partial_ci is None or any(map(isnan, evidence.partial_ci)):
        return Verdict("inconclusive", f"{beats}, but {_partial_undefined(evidence)}.")
    low, high = evidence.oriented(evidence.partial_ci)
    held = f"with the covariates held fixed (partial interval {_span(evidence.partial_ci)})"
    if low > 0:
        return Verdict("replicated", f"{beats}, and still orders leakage {held}.")
    if high < 0:
        return Verdict("killed", f"{beats}, but points the other way {held}.")
    if reference is not None and high < reference:
        return Verdict(
            "killed", f"{beats}, but falls short of the reference {reference:.2f} {held}."
        )
    return Verdict("inconclusive", f"{beats}, but cannot be told from 0 {held}.")


def low_dose_reference(high_partial: float, low_ceiling: float, high_ceiling: float) -> float:
    """The high-dose partial correlation, scaled to the noise of the low-dose grid."""
    return high_partial * low_ceiling / high_ceiling if high_ceiling > 0 else float("nan")


def _raw_undefined(evidence: Evidence, *needed: float) -> str | None:
    if evidence.n < MIN_CELLS:
        return f"The grid is too small: a verdict needs {MIN_CELLS} cells, and it has {evidence.n}."
    if isnan(evidence.rho):
        return "The correlation is undefined, because the predictor or the outcome is constant."
    if any(map(isnan, needed)):
        return "The correlation was undefined in every resample, so its uncertainty is unknown."
    return None


def _partial_undefined(evidence: Evidence) -> str:
    if evidence.partial_ci is None:
        return "the table lacks the covariates that the kill test needs"
    return (
        "the kill test is undefined: the covariates duplicate the predictor or the outcome, "
        "or too few cells have them"
    )


def _span(interval: tuple[float, float]) -> str:
    return f"{interval[0]:.2f} to {interval[1]:.2f}"
