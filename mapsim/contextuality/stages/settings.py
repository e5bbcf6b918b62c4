"""Are a masked language model's choices of referent contextual?

python run.py study=contextuality                    the 11 published noun pairs, with BERT
python run.py study=contextuality pairs=pairs.json   your own pairs
python run.py study=contextuality stage=corpus corpus=wiki/ selection.sample=1000
"""

from dataclasses import dataclass, field

from mapsim.contextuality.corpus.settings import Selection
from mapsim.errors import require, require_choice
from mapsim.lm.settings import DeviceSettings, MaskedModelSettings
from mapsim.stage import Input, StageSettings


@dataclass
class MaskedStage(StageSettings):
    model: MaskedModelSettings = field(default_factory=MaskedModelSettings)
    engine: DeviceSettings = field(default_factory=DeviceSettings)


@dataclass
class AnaphoraStage(MaskedStage):
    """Score a list of noun pairs in both orders."""

    pairs: str | None = None
    """A JSON list of {"nouns": [a, b], "adjectives": [...]}; by default the 11 published pairs."""
    first_piece: bool | None = None
    """Score a multi-token noun by its first token; by default true only for the 11 pairs."""
    joint: str = "imposed"
    """imposed is the published schema; measured masks both referents, and imposes no zero."""

    def __post_init__(self) -> None:
        require_choice("joint", self.joint, ["imposed", "measured"])
        require(self.pairs != "", "pairs= is empty. Pass the path of a JSON file, or omit the key.")
        if self.first_piece is None:
            self.first_piece = self.pairs is None


@dataclass
class CorpusStage(MaskedStage):
    """Find the pairs in a corpus, score them, and relate the verdicts to the words."""

    corpus: str | None = None
    """A directory, or one file of text, JSON Lines or Parquet."""
    selection: Selection = field(default_factory=Selection)
    """How the noun pairs are selected and analyzed."""

    def __post_init__(self) -> None:
        require(
            self.corpus,
            "stage=corpus needs corpus=PATH: a directory, or a text, JSON Lines or Parquet file.",
        )


@dataclass
class MeasuresStage(StageSettings):
    """Judge any empirical models, with no language model."""

    needs_gpu = has_dry_run = False

    models: Input = None
    """JSON with empirical models, as counts or probabilities; or a CSV table of responses."""
    observables: list[str] = field(default_factory=list)
    """In a table with a row for each respondent, the columns that hold the answers."""
    confidence: float = 0.95
    """The confidence level of the bootstrap intervals, from 0.5 to 0.9999."""
    seed: int = 0
    """The seed of the bootstrap."""

    def __post_init__(self) -> None:
        require(
            self.models is not None and not (isinstance(self.models, str) and not self.models),
            "stage=measures needs models=FILE: empirical models in JSON, or a table of responses.",
        )
