"""The high-dose rule that a positive correlation must exceed its chance band.

Source effects that predictor and outcome share give a positive correlation by themselves. The
published rule in `verdict.py` reads any positive interval as "the predictor orders leakage".

This file's text enters the protocol hash of every result for which `uses_band_rule` is true.
"""

from mapsim.leakage.battery.results import Verdict
from mapsim.leakage.battery.settings import BatterySettings
from mapsim.leakage.battery.verdict import MIN_CELLS, Evidence


def uses_band_rule(settings: BatterySettings) -> bool:
    """Return whether the rule applies. The low-dose rule has its own test of the band."""
    return settings.dose == "highdose" and settings.inference.confirm_needs_band


def apply_band_rule(verdict: Verdict, evidence: Evidence) -> Verdict:
    """Return `inconclusive` for a positive correlation inside the band, and otherwise `verdict`."""
    is_positive = evidence.n >= MIN_CELLS and evidence.oriented(evidence.ci)[0] > 0
    if not is_positive or evidence.beats_band:
        return verdict
    return Verdict(
        "inconclusive",
        f"The correlation of {evidence.rho:.2f} lies inside the chance band of "
        f"{evidence.band:.2f}, which is reached with the predictor's targets shuffled. Source "
        "effects alone could explain it.",
    )
