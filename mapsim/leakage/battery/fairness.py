"""Whether a test was a fair trial: it had the power to find an effect, and its maps had skill.

With `inference.fair_trial`, this file's text enters a result's protocol hash.
"""

import numpy as np
import pandas as pd

from mapsim.leakage.battery.inference import ROUNDING
from mapsim.leakage.battery.results import Null, Verdict
from mapsim.leakage.battery.verdict import Evidence
from mapsim.leakage.maps import MIN_SKILL

EFFECT = 0.5
"""The correlation within sources that a test should be able to find."""
MIN_POWER = 0.8


def fair_verdict(
    verdict: Verdict, evidence: Evidence, chance: float, skill: float | None
) -> Verdict:
    """The rule's verdict, unless the trial was not fair. `chance` is the test's power."""
    if skill is not None and skill < MIN_SKILL:
        return Verdict(
            "no_skill",
            f"The maps hardly predict their own contexts' answers (R² {skill:.2f}, under "
            f"{MIN_SKILL}), so their similarity has not had a trial. Use more bank questions.",
        )
    # An interval on the wrong side of 0 speaks against the predictor, however low the power.
    is_reversed = evidence.oriented(evidence.ci)[1] < 0
    if verdict.label != "no_signal" or chance >= MIN_POWER or is_reversed:
        return verdict
    return Verdict(
        "underpowered",
        f"The correlation of {evidence.rho:.2f} does not pass the band of {evidence.band:.2f}, but "
        f"a predictor that correlates at {EFFECT} within sources would pass it only {chance:.0%} "
        "of the time. Use more targets.",
    )


def power(x: np.ndarray, y: np.ndarray, null: Null, sign: int, ceiling: float = 1) -> float:
    """How often a predictor that correlates at `EFFECT` within sources would pass the band.

    Source effects give the null's mean. A correlation within sources adds to that in proportion to
    the share of the ranks' variance that lies within sources. The null's draws are moved to the
    effect in Fisher's z, where a correlation's spread hardly depends on its size.

    Args:
        x, y: (sources, targets), with NaN outside the analysed cells.
        ceiling: The effect is no larger than this.
    """
    if not null.draws.size:
        return np.nan
    share = np.sqrt(_within_share(x) * _within_share(y))
    if share < ROUNDING:
        return 0.0
    draws = _fisher(sign * (null.draws - null.mean) / share)
    needed = _fisher((null.band - sign * null.mean) / share)
    return float(np.mean(draws + _fisher(min(EFFECT, ceiling)) > needed))


def _within_share(matrix: np.ndarray) -> float:
    ranks = pd.DataFrame(matrix).stack().dropna().rank()
    return float((ranks - ranks.groupby(level=0).transform("mean")).var() / ranks.var())


def _fisher(rho: float | np.ndarray) -> np.ndarray:
    return np.arctanh(np.clip(rho, -0.999, 0.999))
