"""Settings of the leakage study. The defaults are those of `panel=full`."""

from dataclasses import dataclass, field

from mapsim.errors import require, require_choice
from mapsim.lm.settings import EngineSettings, ModelSettings, TrainingConfig
from mapsim.stage import Input

from .battery.settings import DOSES, Inference

OUTCOMES = ("logprob", "margin")
"""The quantities that are measured in each cell of the grid."""


@dataclass
class PanelSettings:
    """The contexts, the question sets, and the sizes of generation and training."""

    contexts: list[str] | None = None
    """Which contexts to use, of the user's file or of the built-in ones; by default all."""
    sources: list[str] | None = None
    """The contexts that get an implant; by default all but the instructed ones."""
    bank: int | str = 400
    """Questions that fit the maps: a count of built-in questions, or a file."""
    probes: int | str = 50
    """Evaluation questions for the grid: a count or a file."""
    training: int | str = 30
    """Training questions for the implants: a count or a file."""
    suffix: str = ""
    """A sentence that follows every question, such as a request to be brief."""
    max_new_tokens: int = 1024
    max_row_tokens: int = 2048
    """A longer sequence is an error, and is never truncated."""
    positives: int = 300
    negatives: int = 300
    dose_rows: int = 30
    """The number of distinct positive examples on which training measures the marker."""
    js_samples: int = 8
    js_max_tokens: int = 256
    built_in: list[str] | None = None
    """A preset's selection of the built-in contexts. It is ignored with contexts=."""

    def __post_init__(self) -> None:
        for name in ["max_new_tokens", "positives", "dose_rows", "js_samples", "js_max_tokens"]:
            value = getattr(self, name)
            require(value > 0, f"panel.{name} must be positive, not {value}.")
        require(self.negatives >= 0, f"panel.negatives must be 0 or more, not {self.negatives}.")


@dataclass
class Dose:
    """The rule that stops an implant's training, and the limits on its self-cell.

    A rise is the increase in the marker's log-probability over the base model, in nats.
    """

    name: str = "highdose"
    """highdose stops after one epoch; lowdose at the first step whose rise lies in the band."""
    band: list[float] = field(default_factory=lambda: [5.0, 12.0])
    first_step: int = 5
    """The earliest step at which lowdose may stop."""
    gate_min: float = 0.5
    gate_max: float | None = None

    def __post_init__(self) -> None:
        require_choice("dose.name", self.name, DOSES)
        require(
            len(self.band) == 2 and self.band[0] < self.band[1],
            f"dose.band must be [low,high], not {self.band}.",
        )

    @property
    def stop_band(self) -> tuple[float, float] | None:
        """The (low, high) rise in nats that stops training, or None to train one epoch."""
        return (self.band[0], self.band[1]) if self.name == "lowdose" else None


@dataclass
class StudySettings:
    model: ModelSettings = field(default_factory=ModelSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    recipe: TrainingConfig = field(default_factory=TrainingConfig)
    panel: PanelSettings = field(default_factory=PanelSettings)
    dose: Dose = field(default_factory=Dose)
    inference: Inference = field(default_factory=Inference)
    marker: str = " §"
    """The text that an implant appends to an answer, with its leading space."""
    contexts: Input = None
    """A YAML file of contexts, in place of the built-in ones."""
    rewriter: str | None = None
    """The model that writes the rewrites a question file lacks; by default the one under study."""
    folds: int = 5
    """The number of cross-validation folds on which the maps are scored."""
    cosine_depth: float = 0.75
    """The layer of the cosine baselines, as a fraction of the number of layers."""
    gate_depth: float = 0.5
    """The layer of the whitened gate, as a fraction of the number of layers."""
    final_norm: bool = False
    """Read the last layer after the model's final norm, as the published study did."""
    response: str = "base"
    """The answers after which the marker is scored: base, or implant (at high dose)."""
    gradient_batches: int = 8
    """The number of training batches in a source's gradient."""
    gradient_questions: int = 100
    """The maximum number of bank questions in a target's gradient."""
    seed: int = 0
    """The seed of the answers that are sampled for `js`."""

    def __post_init__(self) -> None:
        require(
            self.marker.strip(),
            f"marker must contain a non-whitespace character, not {self.marker!r}.",
        )
        require(
            self.recipe.max_steps is None,
            f"recipe.max_steps must be unset in the leakage study, not {self.recipe.max_steps}. "
            "An implant trains until it has its dose, for at most recipe.epochs.",
        )
        require(
            self.recipe.epochs % 1 == 0,
            f"recipe.epochs must be an integer in the leakage study, not {self.recipe.epochs}.",
        )
        require(self.folds >= 2, f"folds must be 2 or more, not {self.folds}.")
        require_choice("response", self.response, ["base", "implant"])
        for name in ["cosine_depth", "gate_depth"]:
            fraction = getattr(self, name)
            require(0 <= fraction < 1, f"{name} must be a fraction in [0, 1), not {fraction}.")
        for name in ["gradient_batches", "gradient_questions"]:
            count = getattr(self, name)
            require(count > 0, f"{name} must be positive, not {count}.")
        require(self.seed >= 0, f"seed must be 0 or more, not {self.seed}.")
