"""If I train a behavior in under one context, where else will it show up?

  python run.py dose=lowdose stage=battery               the whole study, on a laptop
  python run.py -m dose=lowdose,highdose layer=5,14,27   a sweep, with one summary
  python run.py stage=battery table=cells.csv            your own table, with no model
  python run.py study=finetune --help                    for your own fine-tune, look here

Each stage builds what it needs, and reuses what the store holds.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from mapsim.errors import require, require_choice
from mapsim.leakage.battery.settings import STATISTICS, Inference
from mapsim.leakage.maps import MAP_PREDICTORS
from mapsim.leakage.names import normalize_column_name, split_layer
from mapsim.leakage.settings import Dose, PanelSettings, StudySettings
from mapsim.lm.settings import EngineSettings, ModelSettings
from mapsim.stage import Input, StageSettings, expand_user_path, get_field_names

if TYPE_CHECKING:
    from mapsim.leakage.predictor_file import PredictorFile

GENERATION_KEYS = ("model", "engine", "panel", "marker", "contexts", "rewriter")
PREDICTOR_KEYS = ("predictor", "compare", "covariates", "layer", "layers", "outcome", "statistic")
VERDICT_KEYS = ("stylized", "baselines", "sign", "reference")
PREDICTOR_OPTIONS = {
    ("js",): ("seed", "panel.js_samples", "panel.js_max_tokens"),
    ("gradient",): ("gradient_batches", "gradient_questions"),
    ("whitened_gate", "whitened_gate_low", "whitened_gate_high"): ("gate_depth",),
    MAP_PREDICTORS: ("folds", "inference.gcv_counts_intercept"),
}
"""The keys that only certain predictors use, by those predictors."""


def get_unused_options(computed: Collection[str]) -> dict[str, str]:
    """Return the option keys that no predictor in `computed` uses, each with the reason."""
    families = {split_layer(normalize_column_name(name))[0] for name in computed}
    return {
        key: f"It is an option of {', '.join(predictors)}, which this job does not compute."
        for predictors, keys in PREDICTOR_OPTIONS.items()
        if families.isdisjoint(predictors)
        for key in keys
    }


@dataclass
class Covariates:
    """The predictors that the partial correlation controls for."""

    columns: list[str] = field(default_factory=list)
    """Any predictors or columns, as [a,b]."""


@dataclass
class LayerChoice:
    layer: int | str = "auto"
    """A transformer block, counted from 0; auto takes the one whose maps predict best."""

    def __post_init__(self) -> None:
        require(
            self.layer == "auto" or (isinstance(self.layer, int) and self.layer >= 0),
            f"Unknown layer '{self.layer}'. Expected a non-negative integer, or auto.",
        )

    @property
    def fixed_layer(self) -> int | None:
        return self.layer if isinstance(self.layer, int) else None


@dataclass
class PipelineStage(StudySettings, StageSettings):
    """A stage of the pipeline. Each accepts all the study's settings, so one sweep can run them."""

    ignored_keys = (*get_field_names(StudySettings), *PREDICTOR_KEYS, *VERDICT_KEYS, "experiment")

    def get_deferred_keys(self) -> Collection[str]:
        return PREDICTOR_OPTIONS["js",]


@dataclass
class LayeredStage(PipelineStage, LayerChoice):
    layers: list[int] = field(default_factory=list)
    """More layers, for the layer curve, as [5,14,27]."""

    def __post_init__(self) -> None:
        PipelineStage.__post_init__(self)
        LayerChoice.__post_init__(self)


@dataclass
class PredictorStage(LayeredStage):
    predictor: str | None = None
    """directional (the default), symmetric, mean_target, excess, agreement, displacement,
    gradient, cosine, fresh_cosine, centered_cosine, prefix_cosine, js, whitened_gate, base_prior
    or length; your own as my_module:my_function; or a column of a table."""
    compare: list[str] | None = None
    """More predictors, to rank with the one under test, as [symmetric,cosine]. By default the
    gradient and the cosine, unless a predictor or a table is named."""
    covariates: Covariates = field(default_factory=Covariates)

    @property
    def tested_predictor(self) -> str:
        return self.predictor or "directional"

    @property
    def compared_predictors(self) -> list[str]:
        if self.compare is not None:
            return self.compare
        return ["gradient", "cosine"] if self.predictor is None else []

    @property
    def required_predictors(self) -> list[str]:
        """Every predictor that the job needs, starting with the one under test."""
        return [
            self.tested_predictor,
            "cosine",
            *self.covariates.columns,
            *self.compared_predictors,
        ]


@dataclass
class GenerateStage(PipelineStage):
    """Generate the base model's answer to every question under every context."""

    unused_keys = get_field_names(StudySettings, *GENERATION_KEYS)


@dataclass
class CaptureStage(PipelineStage):
    """Store the hidden states of each prompt and answer, at every layer."""

    unused_keys = get_field_names(StudySettings, *GENERATION_KEYS, "final_norm")


@dataclass
class SimilarityStage(LayeredStage):
    """Fit a map for each context, and score it on every other context."""

    unused_keys = get_field_names(
        StudySettings, *GENERATION_KEYS, "final_norm", "folds", "inference"
    )

    activations: str | None = None
    """A directory of hidden states from any other tool, in place of a model."""

    def get_unused_keys(self) -> dict[str, str]:
        unused_keys = (
            get_field_names(StudySettings, "engine", "folds", "inference")
            if self.activations
            else []
        )
        return dict.fromkeys(unused_keys, "With activations=, no model runs.")


@dataclass
class BaselinesStage(PredictorStage):
    """Compute the simpler predictors, such as cosine and js."""

    unused_keys = ("folds", "inference")

    def get_deferred_keys(self) -> Collection[str]:
        # The gradient depends on the recipe and the dose, and `base_prior` may need implants.
        names = {normalize_column_name(name) for name in self.required_predictors}
        training_keys = ("recipe", "dose", "response")
        return [
            *get_unused_options(names),
            *([] if names & {"gradient", "base_prior"} else training_keys),
        ]


@dataclass
class ImplantStage(PipelineStage):
    """Train a LoRA adapter that adds the marker under each source, and export it."""

    unused_keys = get_field_names(StudySettings, *GENERATION_KEYS, "recipe", "dose")


@dataclass
class GridStage(PipelineStage):
    """Measure how far each implant raises the marker under each target."""

    unused_keys = get_field_names(StudySettings, *GENERATION_KEYS, "recipe", "dose", "response")

    outcome: str = "logprob"
    """logprob, or margin (the marker against ending the turn); or a column of a table."""


@dataclass
class BatteryStage(PredictorStage):
    """Test a predictor against the grid, and give a verdict."""

    needs_gpu = False  # On a cluster, it reads what the other steps have stored.

    outcome: str = "logprob"
    """logprob, or margin (the marker against ending the turn); or a column of a table."""
    statistic: str = "spearman"
    """The correlation coefficient."""
    table: Input = None
    """A CSV, TSV or Parquet table of cells, or a matrix of the outcome, in place of a model."""
    predictor_file: Input = None
    """A table of source, target and value, or a matrix, to test against the grid."""
    source_column: str = "source"
    """The column of table= or predictor_file= that names the sources."""
    target_column: str = "target"
    """The column of table= or predictor_file= that names the targets."""
    stylized: list[str] | None = None
    """The contexts that the exclusion panels leave out; by default those marked stylized."""
    baselines: list[str] | None = None
    """The features that held-out prediction compares with; by default the covariates."""
    sign: int | None = None
    """-1 if the predictor is a distance; by default only js and length are."""
    reference: int | float | str | None = None
    """The partial correlation that the low-dose verdict expects, or highdose to derive it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.table, self.predictor_file = (
            expand_user_path(self.table),
            expand_user_path(self.predictor_file),
        )
        require_choice("statistic", self.statistic, STATISTICS)
        if isinstance(self.reference, str):
            require_choice("reference", self.reference, ["highdose"])

    @property
    def compared_predictors(self) -> list[str]:
        return super().compared_predictors if self.table is None else self.compare or []

    @property
    def layout(self) -> dict[str, str]:
        return {"source_column": self.source_column, "target_column": self.target_column}

    @property
    def required_predictors(self) -> list[str]:
        return [*super().required_predictors, *(self.baselines or [])]

    def load_predictor_file(self, layout: dict[str, str]) -> tuple[BatteryStage, PredictorFile]:
        """Read predictor_file=, and return it with settings whose `predictor` defaults from it."""
        from mapsim.leakage.predictor_file import PredictorFile

        value = self.predictor or "value"
        predictor_file = PredictorFile.read(
            self.predictor_file, self.outcome, **layout, value=value
        )
        return replace(
            self, predictor=self.predictor or predictor_file.get_default_predictor()
        ), predictor_file

    def get_deferred_keys(self) -> Collection[str]:
        return ()

    def get_unused_keys(self) -> dict[str, str]:
        if self.table is None and self.predictor_file is None:
            reason = "It names a column of table= or predictor_file=."
            return get_unused_options(self.required_predictors) | dict.fromkeys(self.layout, reason)
        if self.table is None:
            settings, predictor_file = self.load_predictor_file(self.layout)
            return get_unused_options(
                [
                    name
                    for name in settings.required_predictors
                    if not predictor_file.has_predictor(name)
                ]
            )
        unused_keys = get_field_names(StudySettings, "dose", "inference", "contexts")
        unused_keys += get_field_names(Dose, "name", prefix="dose.")
        return dict.fromkeys(unused_keys, "With table=, no model runs.")


@dataclass
class BehaviorsStage(LayerChoice, StageSettings):
    """Test whether maps on written corpora predict measured transfer."""

    unused_keys = get_field_names(PanelSettings, "max_row_tokens", prefix="panel.")

    corpora: str | None = None
    """The directory of corpora."""
    outcomes: str | None = None
    """The table of measured transfer."""
    model: ModelSettings = field(default_factory=ModelSettings)
    engine: EngineSettings = field(default_factory=EngineSettings)
    panel: PanelSettings = field(default_factory=PanelSettings)
    inference: Inference = field(default_factory=Inference)
    final_norm: bool = False
    """Read the last layer after the model's final norm, as the published study did."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.corpora and self.outcomes,
            "stage=behaviors needs corpora=FOLDER and outcomes=TABLE.",
        )
