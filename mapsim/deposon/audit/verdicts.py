"""The verdict rules. Each is a pure function of a few numbers, with its thresholds in its source.

A rule's hash covers that source, including its name and docstring, so any edit to a rule changes
the digest that audits record. The rules' names are also values in results.json.
"""

from dataclasses import dataclass
from statistics import mean, median

from mapsim.stats.paired import holm, sign_test


@dataclass(frozen=True)
class Verdict:
    status: str
    """passed, killed, inconclusive, or inputs missing."""
    finding: str
    favourable: bool = False
    """For an inconclusive test: whether the effect has the direction that the claim predicts."""


def beats_random(random: list[int], degree: list[int]) -> Verdict:
    """Each argument is the field's wins and losses. Holm's family has two more tests, at p = 1."""
    wins, losses = random
    if losses >= 3:
        return Verdict("killed", "3 or more graphs reverse")
    if not holm([sign_test(*random), sign_test(*degree), 1, 1])[0] or wins < losses:
        return Verdict("killed", "not significant")
    return Verdict("passed", "significant, and fewer than 3 graphs reverse")


def beats_degree(random: list[int], degree: list[int]) -> Verdict:
    wins, losses = degree
    if holm([sign_test(*random), sign_test(*degree), 1, 1])[1] and wins > losses:
        return Verdict("passed", "significant")
    return Verdict("inconclusive", "no significant lead", wins > losses)


def direction_only(effect: float) -> Verdict:
    return Verdict("inconclusive", "no rule was registered", effect > 0)


def uniform_start_wins(uniform: float, runs: list[float]) -> Verdict:
    lower = sum(run < uniform - 1e-9 for run in runs)
    if mean(runs) < uniform - 0.2 - 1e-9 and lower >= 15:
        return Verdict("passed", "random starts are over 0.2 lower, and lower in 15 runs or more")
    return Verdict("killed", "random starts are not clearly lower")


def field_defends(field_drop: float, rule_drop: float) -> Verdict:
    if rule_drop <= 0.2 + 1e-9:
        return Verdict("inconclusive", "no separation", field_drop < rule_drop - 1e-9)
    if field_drop <= 0.2 + 1e-9:
        return Verdict("passed", "the field defends")
    return Verdict("killed", "both collapse")


def decoys_wear_down_the_rule(field: list[float], rule: list[float]) -> Verdict:
    """Accuracy with 1, 2 and 3 decoys."""
    changes = [rule[1] - rule[0], rule[2] - rule[1]]
    if min(changes) > 1e-9:
        return Verdict("killed", "the rule improves with more decoys")
    if max(abs(accuracy - field[0]) for accuracy in field) > 0.05 + 1e-9:
        return Verdict("inconclusive", "the field moves by over 0.05")
    if max(changes) < -1e-9:
        return Verdict("passed", "the rule falls, and the field holds")
    return Verdict("inconclusive", "the rule does not fall steadily", sum(changes) < -1e-9)


def priors_agree(graphs: int, wins: list[int], fails: list[int], w: float | None) -> Verdict:
    """Counts for each model. The paper's 4 and 3 of 6 graphs are kept as shares."""
    if 2 * max(fails) >= graphs:
        return Verdict("killed", "one model fails to beat the field on half the graphs")
    if 3 * min(wins) >= 2 * graphs and w is not None and w >= 0.5:
        return Verdict("passed", "every model beats the field, and they agree")
    return Verdict("inconclusive", "too few wins, or too little agreement", sum(wins) > sum(fails))


def coordination_pays(ratios: list[float]) -> Verdict:
    """The finite ratios only."""
    if median(ratios) > 1.2:
        return Verdict("passed", "the median is above 1.2")
    if median(ratios) <= 1.05:
        return Verdict("killed", "the median is at most 1.05")
    return Verdict("inconclusive", "the median is between 1.05 and 1.2", True)


def climbs_highest(rates: list[float], gaps: list[float]) -> Verdict:
    """For each graph: the share of rising steps, and the uniform start's lead in final Φ."""
    if sum(rate < 0.5 for rate in rates) >= 2:
        return Verdict("killed", "Φ mostly falls on 2 graphs or more")
    if mean(rate == 1 for rate in rates) < 0.8:
        return Verdict("inconclusive", "Φ falls at times", min(gaps) > 0)
    if min(gaps) <= 0:
        return Verdict("inconclusive", "Φ rises, but random starts end higher on some graphs")
    return Verdict("passed", "Φ rises, and ends highest from the uniform start")


def climbs(rates: list[float]) -> Verdict:
    if min(rates) < 0.5:
        return Verdict("killed", "Φ mostly falls on some graph")
    if mean(rate == 1 for rate in rates) >= 0.8:
        return Verdict("passed", "Φ never falls on 80% of graphs or more")
    return Verdict("inconclusive", "Φ falls at times on over 20% of graphs", True)


def flow_is_gradient(residuals: list[float]) -> Verdict:
    if median(residuals) < 0.1:
        return Verdict("passed", "the median is below 0.1")
    if median(residuals) > 0.3:
        return Verdict("killed", "downgraded: the median is above 0.3")
    return Verdict("inconclusive", "the median is between 0.1 and 0.3")


def temperature_helps(uniform: list[list[float]], heated: list[list[list[float]]]) -> Verdict:
    """[hits, final Φ] for each graph: from the uniform start, and for each α."""
    helped, together = 0, True
    for (hits, potential), points in zip(uniform, heated, strict=True):
        helped += any(h >= 0.9 * hits - 1e-12 and phi > potential for h, phi in points)
        together &= all((h - hits) * (phi - potential) >= -1e-12 for h, phi in points)
    if helped >= 3:
        return Verdict("passed", "on 3 graphs or more, some α keeps the hits and raises Φ")
    if together:
        return Verdict("killed", "no trade-off: hits and Φ move together")
    return Verdict("inconclusive", "mixed", 2 * helped > len(uniform))


def hubs_help(high: list[float], low: list[float]) -> Verdict:
    """The field's lead over random, on the two graphs of each pair."""
    changes = [one - other for one, other in zip(high, low, strict=True)]
    if min(changes) > 1e-9:
        return Verdict("passed", "the lead is larger with the hub in every pair")
    if max(changes) < -1e-9:
        return Verdict("killed", "the lead is smaller with the hub in every pair")
    ahead = sum((change > 1e-9) - (change < -1e-9) for change in changes)
    return Verdict("inconclusive", "the pairs do not all point one way", ahead > 0)


def prior_carries_over(prior: list[float], field: list[float]) -> Verdict:
    met = [p >= 0.6 - 1e-9 and p > f + 0.2 + 1e-9 for p, f in zip(prior, field, strict=True)]
    if all(met):
        return Verdict("passed", "the prior reaches 0.6, and leads by over 0.2, on both")
    if any(met):
        return Verdict("inconclusive", "mixed", mean(prior) > mean(field))
    return Verdict("killed", "the prior falls short on both")


def step_is_best_response(distance: float) -> Verdict:
    if distance > 1e-9:
        return Verdict("killed", "they differ")
    return Verdict("passed", "they are equal")


def step_improves(cosine: float, gain: float) -> Verdict:
    if cosine < 0 or gain < -1e-9:
        return Verdict("killed", "some step leads away, or lowers Φ")
    return Verdict("passed", "no counterexample")


def one_temperature_fits(cosine: float) -> Verdict:
    if cosine < 0.999:
        return Verdict("killed", "no τ reaches a cosine of 0.999 in every state")
    return Verdict("passed", "no counterexample")


def some_temperature_fits(cosine: float) -> Verdict:
    if cosine < 0.99:
        return Verdict("killed", "in some state no τ reaches a cosine of 0.99")
    return Verdict("passed", "no counterexample")


def exact_on_forests(residual: float) -> Verdict:
    if residual > 1e-9:
        return Verdict("killed", "some forest leaves a residual")
    return Verdict("passed", "no counterexample, as algebra guarantees")


def near_gradient_on_cycles(share: float) -> Verdict:
    if share > 1 / 3:
        return Verdict("killed", "downgraded: over a third of the residuals exceed 0.3")
    return Verdict("passed", "at most a third of the residuals exceed 0.3")


def mere_reparametrization(change: float) -> Verdict:
    if change > 1e-9:
        return Verdict("killed", "dissipation changes the residual")
    return Verdict("passed", "no counterexample")


def equilibria_stay(distance: float) -> Verdict:
    if distance > 1e-9:
        return Verdict("killed", "best responses move")
    return Verdict("passed", "no counterexample")
