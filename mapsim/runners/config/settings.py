"""The settings that every study shares."""

from dataclasses import dataclass, field

from mapsim.errors import require, require_choice
from mapsim.lm.settings import ModelSettings, ModelSource
from mapsim.stage import StageSettings

MAINTENANCE_STAGES = ("store", "prune", "dashboard")
"""Stages that measure nothing. They handle `dry_run` themselves, and start no W&B run."""
MAX_RUN_NAME_LENGTH = 64


@dataclass
class StoreSettings:
    """The on-disk cache of completed work."""

    dir: str = "outputs/store"
    """The cache directory. Any number of concurrent jobs may share it."""
    verify: bool = False
    """Verify the hash of every cache entry that is read, not only of the small ones."""


@dataclass
class PruneSettings:
    """Filters for valid cache entries. An entry is removed if it matches all that are set."""

    kinds: list[str] | None = None
    """The entry kinds to remove, as stage=store lists them, such as [captures]."""
    models: list[str] | None = None
    """The models to remove, as stage=store lists them. Omit @REVISION to match every revision."""
    older_than_days: float | None = None
    """Remove entries that were built more than this many days ago."""

    def __post_init__(self) -> None:
        for name in ["kinds", "models"]:
            # An empty shell variable must not disable a filter.
            require(
                getattr(self, name) != [], f"prune.{name} is empty. Expected at least one name."
            )
        days = self.older_than_days
        require(days is None or days >= 0, f"prune.older_than_days must be 0 or more, got {days}.")


@dataclass
class TrackerSettings:
    """Weights & Biases. tracker=wandb is online if you are logged in, and otherwise offline."""

    mode: str = "auto"
    """auto is online with credentials and a network, and offline otherwise."""
    project: str | None = None
    """The W&B project. The default is WANDB_PROJECT, or else mapsim."""
    entity: str | None = None
    name: str | None = None
    """The run's name. The default is built from the stage and the overrides."""
    dir: str = "outputs"
    """All runs are written to `wandb/` in this directory, so one `wandb sync` uploads them all."""
    upload_text: bool = False
    """Also upload the HTML report, tables and figures that may contain your text or paths."""

    def __post_init__(self) -> None:
        require_choice("tracker.mode", self.mode, ["auto", "offline", "none"])
        require(
            len(self.name or "") <= MAX_RUN_NAME_LENGTH,
            f"tracker.name must have at most {MAX_RUN_NAME_LENGTH} characters, "
            f"got {len(self.name or '')}.",
        )


@dataclass
class JobSettings:
    study: str = ""
    stage: str = ""
    dry_run: bool = False
    """List the work that is not cached yet, and run none of it."""
    worker: int = 0
    """Has no effect on results. Sweep it, as in worker=range(4), to split work among jobs."""
    store: StoreSettings = field(default_factory=StoreSettings)
    tracker: TrackerSettings = field(default_factory=TrackerSettings)


@dataclass
class SharedStage(StageSettings):
    needs_gpu = has_dry_run = False


@dataclass
class FetchStage(SharedStage):
    """Download the models in advance, for nodes without network access."""

    ignored_keys = ("*",)

    model: ModelSource = field(default_factory=ModelSettings)
    rewriter: str | None = None
    """A second model to download."""
    adapter: str | None = None
    """With study=finetune: an adapter to download, with the base model that it names."""
    tuned: str | None = None
    """With study=finetune: a fully fine-tuned model to download."""
    judge: str | None = None
    """With study=finetune: a judge to download, unless it is an endpoint."""
    baseline: str | None = None
    """With study=finetune: a second adapter or full model to download."""
    endpoint: str | None = None
    """With study=finetune: the models that this URL serves are not downloaded."""
    base_endpoint: str | None = None
    """With study=finetune: the same for the base model or baseline, unless it is local."""


@dataclass
class SummaryStage(SharedStage):
    """Rebuild the summary of a sweep."""

    ignored_keys = ("*",)

    sweep: str | None = None
    """The sweep's directory. The default is the newest under multirun/."""


@dataclass
class DashboardStage(SharedStage):
    """Save a view for each study in your W&B project."""

    tracker: TrackerSettings = field(default_factory=TrackerSettings)
    dry_run: bool = False


@dataclass
class StoreStage(SharedStage):
    """List the store's cache entries, with their sizes."""


@dataclass
class PruneStage(SharedStage):
    """Remove stale temporary files, corrupt cache entries, and those that prune.* selects."""

    prune: PruneSettings = field(default_factory=PruneSettings)
    dry_run: bool = False

    def get_unused_keys(self) -> dict[str, str]:
        if self.prune == PruneSettings():
            return {}
        return {"study": "All studies share the store, so study= is not a filter. Omit it."}
