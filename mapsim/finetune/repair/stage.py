"""stage=repair: keep a trained LoRA in the contexts of `keep`, and the base model elsewhere."""

from dataclasses import replace
from pathlib import Path

from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.finetune.audit.suite_audit import evaluate_suite
from mapsim.finetune.decoding_config import GENERATION_CONFIG
from mapsim.lm.loading.checkpoint import TOKENIZER_PATTERNS
from mapsim.measure.adapters import AdaptedModel
from mapsim.report.result import Result
from mapsim.store import Store

from .audit import audit_repair
from .findings import list_lost_behaviors
from .inputs import RepairInputs, load_repair_inputs
from .report import ADAPTER_DIRECTORY, build_failure_result, build_repair_result
from .settings import RepairSettings
from .training import repair_adapter


def run(settings: RepairSettings, store: Store) -> Result:
    inputs = load_repair_inputs(settings, store)
    outcome = repair_adapter(inputs.plan)
    if outcome.repaired is None:
        return build_failure_result(
            inputs, outcome, outcome.checks[-1].list_failures(settings.repair)
        )

    audit = audit_repair(inputs, outcome.repaired)
    if losses := list_lost_behaviors(audit, settings.repair.min_retention):
        return build_failure_result(inputs, outcome, losses, audit)
    suite_result = None if settings.suite is None else _check_suite(inputs, outcome.repaired, store)
    store.stop_dry_run()
    result = build_repair_result(inputs, outcome, audit, suite_result)
    return replace(result, files={**result.files, **_export_adapter(inputs, outcome.repaired)})


def _check_suite(inputs: RepairInputs, repaired: AdaptedModel, store: Store) -> Result:
    """Return what stage=audit would, for the repaired adapter and the job's suite."""
    models = inputs.models
    assert isinstance(models.tuned, LocalSamplingBackend)
    models = replace(
        models,
        tuned=replace(models.tuned, model=repaired, name="the repaired adapter"),
        local=replace(models.local, tuned=repaired),
    )
    return evaluate_suite(
        inputs.settings,
        store,
        models,
        inputs.suite,
        inputs.data,
        inputs.suite_contexts,
        inputs.warnings,
    )


def _export_adapter(inputs: RepairInputs, repaired: AdaptedModel) -> dict[str, bytes | Path]:
    """Return the repaired adapter's files, with the original's tokenizer and generation config."""
    assert inputs.plan.original.adapter
    assert repaired.adapter
    directory = inputs.plan.original.adapter.directory
    copies = {
        f"{ADAPTER_DIRECTORY}/{path.relative_to(directory).as_posix()}": path
        for pattern in [*TOKENIZER_PATTERNS, GENERATION_CONFIG]
        for path in sorted(directory.glob(pattern))
    }
    checkpoint = repaired.model_handle.checkpoint
    return copies | repaired.adapter.export_files(checkpoint, ADAPTER_DIRECTORY)
