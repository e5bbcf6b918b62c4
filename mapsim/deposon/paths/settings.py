"""The settings of stage=paths."""

from dataclasses import dataclass, field

from mapsim.deposon.rules import Rules
from mapsim.errors import require, require_choice

VARIANTS = ("unified", "v1_blocking", "v2_tunneling", "high_couple", "high_couple_early")
MAX_PATHS, MAX_DETUNING = 200, 1000


@dataclass
class PathRules(Rules):
    """Flags of stage=paths whose defaults differ from the paper's behavior."""

    normalize_length: bool = True
    """Score a path by its least-transmitting inner node, not its length-dependent final energy."""
    fair_ties: bool = True
    """Break ties at random. In search order, the higher-weight decoys always come first."""
    whole_words: bool = True
    """The keyword filter matches words, so that `end` does not match `spend`."""
    expressions: bool = True
    """Let an operation use any earlier result, and reject an invalid one instead of dropping it."""
    add_strongest: bool = True
    """If the search is truncated, also score the best path over all edges."""


@dataclass
class SearchSettings:
    width: int = 8
    """Number of outgoing edges followed per node, by descending weight."""
    paths: int = 30
    """Maximum number of paths per node. The search stops when this many have reached the goal."""

    def __post_init__(self) -> None:
        require(self.width >= 1, f"search.width must be at least 1, got {self.width}.")
        require(
            1 <= self.paths <= MAX_PATHS,
            f"search.paths must be from 1 to {MAX_PATHS}, got {self.paths}.",
        )


@dataclass
class PathSettings:
    problems: str | None = None
    """GSM8K, StrategyQA or your own decompositions. By default, the two synthetic sets."""
    limit: int | None = None
    """Maximum number of problems taken from the start of each set."""
    decompose: str = "auto"
    """steps (the file's), model, or auto: model if one is configured or the file has no steps."""
    chain_of_thought: bool = False
    """Also let the model answer each problem directly, as a baseline."""
    variant: str = "unified"
    """The variant that the ledger records, and that the other arms are compared with."""
    profile: str = "auto"
    """Parameters of operation nodes: A, B, or auto (A for the synthetic sets, otherwise B)."""
    detuning: float = 0.0
    """The paper's probe energy minus resonance energy. It reduces every node's reflection."""
    tie_seed: int = 0
    search: SearchSettings = field(default_factory=SearchSettings)
    show: int | None = None
    """The 1-based number of the problem that the report draws."""

    def __post_init__(self) -> None:
        require_choice("decompose", self.decompose, ["auto", "steps", "model"])
        require_choice("variant", self.variant, VARIANTS)
        require_choice("profile", self.profile, ["auto", "A", "B"])
        require(
            abs(self.detuning) <= MAX_DETUNING,
            f"detuning must be within ±{MAX_DETUNING}, got {self.detuning}.",
        )
        for name, count in {"limit": self.limit, "show": self.show}.items():
            require(count is None or count >= 1, f"{name} must be at least 1, got {count}.")

    @property
    def resolved_profile(self) -> str:
        return self.profile if self.profile != "auto" else "B" if self.problems else "A"
