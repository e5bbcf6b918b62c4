"""Exact tests and intervals for comparing two methods on the same items."""

from collections.abc import Sequence


def sign_test(wins: int, losses: int) -> float:
    """The exact two-sided p, with ties left out. On discordant pairs it is McNemar's exact test."""
    from scipy.special import bdtr  # The binomial tail, without the second that scipy.stats costs.

    return min(1.0, 2 * float(bdtr(min(wins, losses), wins + losses, 0.5)))


def compute_newcombe_ci(
    first_successes: int, first_total: int, second_successes: int, second_total: int
) -> tuple[float, float]:
    """Return Newcombe's 95% interval for the first proportion minus the second.

    It assumes independent samples, so it is conservative for methods that mostly agree.
    """
    from statsmodels.stats.proportion import confint_proportions_2indep

    low, high = confint_proportions_2indep(
        first_successes,
        first_total,
        second_successes,
        second_total,
        method="newcomb",
        compare="diff",
    )
    return float(low), float(high)


def holm(ps: Sequence[float], alpha: float = 0.05) -> list[bool]:
    """Which of the tests stay significant under Holm's step-down correction."""
    from statsmodels.stats.multitest import multipletests

    # statsmodels also rejects a p that equals its bound; the adjusted p lets the bound be strict.
    return [bool(p < alpha) for p in multipletests(ps, method="holm")[1]] if len(ps) else []
