"""The registry of studies and stages. A new study needs an entry here and conf/study/NAME.yaml."""

from collections.abc import Mapping
from dataclasses import dataclass

from mapsim.contextuality.stages import settings as contextuality
from mapsim.deposon.stages import settings as deposon
from mapsim.finetune import settings as finetune
from mapsim.finetune.repair.settings import RepairSettings
from mapsim.leakage.stages import settings as leakage
from mapsim.stage import StageSettings

from .settings import DashboardStage, FetchStage, PruneStage, StoreStage, SummaryStage

StageRegistry = Mapping[str, type[StageSettings]]
SHARED_STAGES_PACKAGE = "mapsim.runners.stages"
SHARED_STAGES: StageRegistry = {
    "fetch": FetchStage,
    "summary": SummaryStage,
    "dashboard": DashboardStage,
    "store": StoreStage,
    "prune": PruneStage,
}


@dataclass(frozen=True)
class StudySpec:
    package: str
    """The package that has a module for each stage, with a function `run(settings, store)`."""
    stages: StageRegistry
    """The settings class of each stage. The docstring of their module starts the study's help."""
    default_stage: str
    summary_module: str = f"{SHARED_STAGES_PACKAGE}.summary"
    """The module that implements stage=summary for this study."""
    module_template: str = "{stage}"
    """The name of a stage's module within `package`."""

    @property
    def all_stages(self) -> StageRegistry:
        return {**self.stages, **SHARED_STAGES}

    def get_stage_module_name(self, stage: str) -> str:
        if stage == "summary":
            return self.summary_module
        if stage in SHARED_STAGES:
            return f"{SHARED_STAGES_PACKAGE}.{stage}"
        return f"{self.package}.{self.module_template.format(stage=stage)}"


DEFAULT_STUDY = "leakage"
STUDIES = {
    "finetune": StudySpec(
        "mapsim.finetune",
        {
            "predict": finetune.PredictSettings,
            "audit": finetune.AuditSettings,
            "contain": finetune.ContainSettings,
            "repair": RepairSettings,
        },
        default_stage="predict",
        summary_module=f"{SHARED_STAGES_PACKAGE}.checkpoint_summary",
        module_template="{stage}.stage",
    ),
    "leakage": StudySpec(
        "mapsim.leakage.stages",
        {
            "generate": leakage.GenerateStage,
            "capture": leakage.CaptureStage,
            "similarity": leakage.SimilarityStage,
            "baselines": leakage.BaselinesStage,
            "implant": leakage.ImplantStage,
            "grid": leakage.GridStage,
            "battery": leakage.BatteryStage,
            "behaviors": leakage.BehaviorsStage,
        },
        default_stage="battery",
        summary_module=f"{SHARED_STAGES_PACKAGE}.battery_summary",
    ),
    "contextuality": StudySpec(
        "mapsim.contextuality.stages",
        {
            "anaphora": contextuality.AnaphoraStage,
            "corpus": contextuality.CorpusStage,
            "measures": contextuality.MeasuresStage,
        },
        default_stage="anaphora",
    ),
    "deposon": StudySpec(
        "mapsim.deposon.stages",
        {
            "paths": deposon.PathsStage,
            "verify": deposon.VerifyStage,
            "field": deposon.FieldStage,
            "audit": deposon.AuditStage,
        },
        default_stage="paths",
    ),
}


def resolve_study_name(study: str | None, stages: list[str]) -> str:
    """Return the study that a command selects. A fine-tune stage implies study=finetune."""
    finetune_stages = STUDIES["finetune"].stages
    if study in (None, DEFAULT_STUDY) and any(stage in finetune_stages for stage in stages):
        return "finetune"
    return study or DEFAULT_STUDY
