"""Reasoning paths with a ledger that others can check, and a field over concept graphs.

python run.py study=deposon                       the two synthetic sets, with no model
python run.py study=deposon problems=test.jsonl   GSM8K or StrategyQA
python run.py study=deposon stage=verify ledger=ledger.jsonl
python run.py study=deposon stage=field graph=graph.json
"""

from dataclasses import dataclass, field

from mapsim.backends.settings import ChatClientSettings
from mapsim.deposon.field.settings import FieldRules, FieldSettings
from mapsim.deposon.paths.settings import PathRules, PathSettings
from mapsim.errors import require
from mapsim.stage import StageSettings, get_field_names


@dataclass
class Inference(PathRules, FieldRules):
    """The flags on which mapsim's defaults and the paper differ."""

    name: str = "default"
    """A label for reports."""


@dataclass
class AskingStage(ChatClientSettings, StageSettings):
    needs_gpu = False  # Most jobs use no model, or a remote endpoint.
    has_dry_run = False

    inference: Inference = field(default_factory=Inference)

    def get_unused_model_keys(self, uses_model: object, condition: str) -> dict[str, str]:
        """Return a reason for each model key that is unused; none is unused if `uses_model`."""
        return (
            {}
            if uses_model
            else dict.fromkeys(
                get_field_names(ChatClientSettings), f"A model is used only {condition}."
            )
        )


@dataclass
class PathsStage(PathSettings, AskingStage):
    """Score each problem's paths, compare the variants, and write the ledger."""

    def __post_init__(self) -> None:
        PathSettings.__post_init__(self)
        AskingStage.__post_init__(self)

    def get_unused_keys(self) -> dict[str, str]:
        uses_model = self.decompose != "steps" or self.chain_of_thought
        return self.get_unused_model_keys(
            uses_model, "for decompositions, or with chain_of_thought=true"
        )


@dataclass
class VerifyStage(StageSettings):
    """Recompute a ledger, and report its first invalid record."""

    needs_gpu = has_dry_run = False

    ledger: str | None = None
    """The file to check."""
    digest: str | None = None
    """The expected digest, obtained independently of the file."""

    def __post_init__(self) -> None:
        require(self.ledger, "stage=verify requires ledger=FILE.")


@dataclass
class GraphStage(FieldSettings, AskingStage):
    def __post_init__(self) -> None:
        FieldSettings.__post_init__(self)
        AskingStage.__post_init__(self)


@dataclass
class FieldStage(GraphStage):
    """Rank the missing edges of graphs."""

    unused_keys = ("priors", "decoy_labels", "field.traced", "field.new_graphs", "field.registered")

    def get_unused_keys(self) -> dict[str, str]:
        return self.get_unused_model_keys(self.prior == "model", "with prior=model")


@dataclass
class AuditStage(GraphStage):
    """Run the paper's pre-registered tests of the field."""

    unused_keys = ("fusion",)

    def get_unused_keys(self) -> dict[str, str]:
        uses_model = self.priors or "model" in (self.prior, self.decoy_labels)
        return self.get_unused_model_keys(
            uses_model, "with prior=model, priors= or decoy_labels=model"
        )
