"""The decision rule of stage=behaviors: pass, fail or underpowered."""

from mapsim.leakage.battery.results import Verdict
from mapsim.report import prose

MIN_TAU, SIGNIFICANCE_LEVEL = 0.10, 0.05
# Under the null, four families are all positive with probability 1/16, which exceeds 5%.
MIN_FAMILIES, MIN_CELLS = 5, 30


def judge_transfer(
    cell_count: int, family_count: int, tau: float, ci_low: float, p_value: float
) -> Verdict:
    """Return the verdict from the scored counts and the mean τ with its lower bound and p-value."""
    if family_count < MIN_FAMILIES or cell_count < MIN_CELLS:
        return Verdict(
            "underpowered",
            f"The test needs {MIN_FAMILIES} families and {MIN_CELLS} cells that can be scored, and "
            f"has {family_count} and {cell_count}. This says nothing against map similarity.",
        )
    conditions = {
        f"the mean τ is under {MIN_TAU:.2f}": tau >= MIN_TAU,
        "its interval is not above 0": ci_low > 0,
        f"p is not under {SIGNIFICANCE_LEVEL}": p_value < SIGNIFICANCE_LEVEL,
    }
    if failures := [message for message, is_met in conditions.items() if not is_met]:
        return Verdict(
            "fail", f"Similarity is not shown to order transfer: {prose.format_list(failures)}."
        )
    return Verdict("pass", "Map similarity orders transfer, across families of behaviors.")
