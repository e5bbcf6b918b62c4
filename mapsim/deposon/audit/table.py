"""The audit's tests: each claim, its measurement function and its verdict rule."""

from collections.abc import Callable
from dataclasses import dataclass

from mapsim.deposon.audit import comparisons, decoys, dynamics, transfer, verdicts
from mapsim.deposon.audit.data import AuditData
from mapsim.deposon.audit.evidence import Evidence

MIN_MEDIAN_GRAPH_COUNT = 3  # the smallest sample whose median is robust to one outlier


@dataclass(frozen=True)
class Claim:
    test: str
    text: str
    measure: Callable[[AuditData], Evidence]
    rule: Callable[..., verdicts.Verdict]
    caption: str = ""
    """The caption of the evidence table, if there is one."""
    min_graph_count: int = 0
    """With fewer graphs, the evidence is reported but the rule is not applied."""


CLAIMS = (
    Claim(
        "H-A1",
        "The field beats random ranking",
        lambda data: comparisons.run_sign_test(data.nontrivial_hits, "random"),
        verdicts.beats_random,
    ),
    Claim(
        "H-A2",
        "The field beats in-degree",
        lambda data: comparisons.run_sign_test(data.nontrivial_hits, "degree"),
        verdicts.beats_degree,
    ),
    Claim(
        "Wilcoxon",
        "The field leads random by signed ranks",
        lambda data: comparisons.run_wilcoxon_test(data.nontrivial_hits),
        verdicts.direction_only,
    ),
    Claim(
        "Effect",
        "The field leads in-degree on average",
        lambda data: comparisons.compute_effect_size(data.nontrivial_hits),
        verdicts.direction_only,
    ),
    Claim(
        "Hub",
        "The field's hits rise with the hub's share",
        lambda data: comparisons.fit_hub_regression(data.nontrivial_hits),
        verdicts.direction_only,
    ),
    Claim(
        "GT-1",
        "The uniform start beats random starts",
        dynamics.compare_initializations,
        verdicts.uniform_start_wins,
    ),
    Claim(
        "GT-2",
        "Decoys break the keyword rule, but not the field",
        decoys.measure_hit_drops,
        verdicts.field_defends,
        "Hits on the attacked edges, before and after their parents get decoy children.",
        min_graph_count=MIN_MEDIAN_GRAPH_COUNT,
    ),
    Claim(
        "GT-2B",
        "More decoys wear down the rule, but not the field",
        decoys.measure_multiple_choice,
        verdicts.decoys_wear_down_the_rule,
        min_graph_count=MIN_MEDIAN_GRAPH_COUNT,
    ),
    Claim(
        "GT-3",
        "Other models' priors also beat the field",
        transfer.compare_model_priors,
        verdicts.priors_agree,
        "The hits of the field, and of each model's prior.",
        min_graph_count=MIN_MEDIAN_GRAPH_COUNT,
    ),
    Claim(
        "GT-4",
        "The field exceeds its better baseline by a fifth",
        lambda data: comparisons.compute_coordination_ratios(data.nontrivial_hits),
        verdicts.coordination_pays,
        "The field's hits over those of random or in-degree, whichever are higher.",
        min_graph_count=comparisons.MIN_GRAPH_COUNT,
    ),
    Claim(
        "GT-5",
        "Φ rises, and ends highest from the uniform start",
        dynamics.compare_final_potentials,
        verdicts.climbs_highest,
        "The share of steps at which Φ does not fall, and the final Φ from each kind of start.",
    ),
    Claim(
        "GT-5b",
        "Φ rises at every step",
        dynamics.measure_monotonicity,
        verdicts.climbs,
        min_graph_count=MIN_MEDIAN_GRAPH_COUNT,
    ),
    Claim(
        "GT-6",
        "The flow is nearly a gradient",
        dynamics.measure_flow_residuals,
        verdicts.flow_is_gradient,
        "Each graph's mean residual, and its share of vacuous tasks: forests, or without flow.",
        min_graph_count=MIN_MEDIAN_GRAPH_COUNT,
    ),
    Claim(
        "GT-7",
        "A random start can raise Φ and keep the hits",
        dynamics.measure_temperature_frontier,
        verdicts.temperature_helps,
        "Hits and final Φ from Dirichlet starts. An infinite α is the uniform start.",
        min_graph_count=MIN_MEDIAN_GRAPH_COUNT,
    ),
    Claim(
        "GT-8",
        "A hub widens the field's lead on new graphs",
        comparisons.compare_hub_pairs,
        verdicts.hubs_help,
        "The field's lead over random, on pairs of equal size.",
    ),
    Claim(
        "GT-8b",
        "The prior beats the field on new graphs",
        lambda data: transfer.compare_on_held_out_graphs(data, use_other_model=False),
        verdicts.prior_carries_over,
    ),
    Claim(
        "GT-8c",
        "Another model's prior beats it there too",
        lambda data: transfer.compare_on_held_out_graphs(data, use_other_model=True),
        verdicts.prior_carries_over,
    ),
    Claim(
        "P1a",
        "An annealing step is a best response",
        lambda data: data.formal_tests.measure_best_response_distance(),
        verdicts.step_is_best_response,
        "One minus the cosine between a step and the way to the best response, by step size.",
    ),
    Claim(
        "P1b",
        "Each step heads for the best response, and raises Φ",
        lambda data: data.formal_tests.measure_step_improvement(),
        verdicts.step_improves,
    ),
    Claim(
        "P1c-strong",
        "Steps are entropy-regularized ascent, at one τ",
        lambda data: data.formal_tests.measure_entropic_alignment(shared_temperature=True),
        verdicts.one_temperature_fits,
    ),
    Claim(
        "P1c-weak",
        "Each step is such an ascent, at a τ of its own",
        lambda data: data.formal_tests.measure_entropic_alignment(shared_temperature=False),
        verdicts.some_temperature_fits,
    ),
    Claim(
        "P2-forest",
        "On forests the flow is an exact gradient",
        lambda data: data.formal_tests.measure_forest_residuals(),
        verdicts.exact_on_forests,
    ),
    Claim(
        "P2-cyclic",
        "With cycles it is nearly one",
        lambda data: data.formal_tests.measure_cyclic_residuals(),
        verdicts.near_gradient_on_cycles,
    ),
    Claim(
        "P3-residual",
        "Dissipation is a mere reparametrization",
        lambda data: data.formal_tests.measure_residual_change(),
        verdicts.mere_reparametrization,
    ),
    Claim(
        "P3-equilibria",
        "Dissipation leaves best responses where they are",
        lambda data: data.formal_tests.measure_best_response_shift(),
        verdicts.equilibria_stay,
    ),
)
