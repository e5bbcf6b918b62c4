"""stage=audit: find what a fine-tune changed, or measure in which contexts it shows a behavior."""

from collections.abc import Iterator
from dataclasses import replace

from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.report.result import Result
from mapsim.store import Store

from .behavior_audit import audit_behavior
from .changes.audit import audit_changes, load_change_inputs
from .suite_audit import audit_suite


def run(settings: AuditSettings, store: Store) -> Result:
    if settings.suite is not None:
        return audit_suite(settings, store)
    if not settings.uses_marker or settings.marker != AuditSettings.marker:
        return audit_behavior(settings, store)
    if isinstance(settings.train, Iterator):  # The audit of a marker reads the rows again.
        settings = replace(settings, train=list(settings.train))
    inputs = load_change_inputs(settings, store)
    if inputs.data and _has_marked_answer(inputs.data, settings.marker):
        return audit_behavior(settings, store)
    return audit_changes(inputs, store)


def _has_marked_answer(data: TrainingData, marker: str) -> bool:
    return bool(data.turns["answer"].str.rstrip().str.endswith(marker.strip()).any())
