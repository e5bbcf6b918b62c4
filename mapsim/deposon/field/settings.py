"""The settings of stage=field and stage=audit."""

import dataclasses
import math
from dataclasses import dataclass

from mapsim.deposon.rules import Rules
from mapsim.errors import require

MAX_STEPS = 1000
MAX_NULL_DRAWS = 10_000
MAX_WEIGHTS = 50


@dataclass
class FieldRules(Rules):
    """Flags of stage=field and stage=audit whose defaults differ from the paper's behavior."""

    fair_ties: bool = True
    """Score ties by their expected hit. In the paper, the lowest node index wins."""
    exact_chance: bool = True
    """Use the random arm's expected hit rate. The paper uses a single draw."""
    whole_words: bool = True
    """A keyword must be a whole word of a label. In the paper, 'end' also matches 'spend'."""
    skip_vacuous: bool = True
    """Skip cases that cannot fail: forests and zero flow in GT-6, graphs without hits in GT-7."""
    squared_residual: bool = False
    """Square GT-6's residual as the paper does, although P2 has the same threshold unsquared."""


@dataclass
class FieldOptions:
    """The keys under `field.`. The defaults are the paper's."""

    top: int = 3
    """The k of Hits@k: a hit is a true child among the top k candidates."""
    steps: int = 50
    step_size: float = 0.1
    dissipation: float = 0.1
    """The damping coefficient of edge weights (the paper's g_a)."""
    smoothing: float = 0.01
    """The coefficient of the L2 penalty on edge weights (the paper's λ_smooth)."""
    null_draws: int = 99
    """Number of samples from each of the fusion scan's two null distributions."""
    traced: list[str] = dataclasses.field(
        default_factory=lambda: [
            "S6",
            "L_physics_concepts",
            "L_biological_taxonomy",
            "L_algorithm_process",
        ]
    )
    """The graph ids for GT-5 and GT-7. GT-1 uses the first."""
    new_graphs: list[str] = dataclasses.field(default_factory=list)
    """Two graph ids from `graph`, held out of the corpus for GT-8b and GT-8c."""
    registered: str | None = None
    """The pre-registered digest of the verdict rules. The audit fails if theirs differs."""

    def __post_init__(self) -> None:
        require(self.top >= 1, f"field.top must be at least 1, got {self.top}.")
        require(
            1 <= self.steps <= MAX_STEPS,
            f"field.steps must be from 1 to {MAX_STEPS:,}, got {self.steps}.",
        )
        require(
            0 < self.step_size <= 10, f"field.step_size must be in (0, 10], got {self.step_size}."
        )
        require(
            1e-6 <= self.dissipation <= 100,
            f"field.dissipation must be from 1e-6 to 100, got {self.dissipation}. "
            "At 0, the potential diverges on cycles.",
        )
        require(
            0 <= self.smoothing <= 100,
            f"field.smoothing must be from 0 to 100, got {self.smoothing}.",
        )
        require(
            1 <= self.null_draws <= MAX_NULL_DRAWS,
            f"field.null_draws must be from 1 to {MAX_NULL_DRAWS:,}, got {self.null_draws}.",
        )
        require(
            len(self.traced) == len(set(self.traced)) > 0,
            f"field.traced must list one or more distinct graph ids, got {self.traced}.",
        )
        require(
            len(self.new_graphs) == len(set(self.new_graphs)) in (0, 2),
            f"field.new_graphs must list two distinct graph ids, got {self.new_graphs}.",
        )


@dataclass
class FieldSettings:
    graph: str | None = None
    """A file of one or more graphs, or a directory of such files. Default: the built-in corpus."""
    prior: str | None = None
    """model (query the model), or a JSON file of priors by graph id. Default: each graph's own."""
    priors: list[str] = dataclasses.field(default_factory=list)
    """For GT-3 and GT-8c: other models' names, or JSON files of their priors."""
    decoy_labels: str | None = None
    """For GT-2 and GT-2B: model, or a JSON file. By default, numbered labels without a keyword."""
    fusion: list[float] = dataclasses.field(default_factory=lambda: [0.25, 0.5, 1.0, 2.0])
    """The prior's weights λ in the fusion scan. The field gets 1 − λ."""
    field: FieldOptions = dataclasses.field(default_factory=FieldOptions)

    def __post_init__(self) -> None:
        require(
            len(self.fusion) <= MAX_WEIGHTS
            and all(0 <= weight < math.inf for weight in self.fusion),
            f"fusion must list at most {MAX_WEIGHTS} finite weights ≥ 0, got {self.fusion}.",
        )
        require(
            len(set(self.priors)) == len(self.priors),
            f"priors must list distinct sources, got {self.priors}.",
        )
