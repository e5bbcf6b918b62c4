"""stage=summary for fine-tunes: the generic summary, suites' verdicts and checkpoint curves."""

from dataclasses import replace
from pathlib import Path

from mapsim.finetune.audit.checkpoint_report import build_checkpoint_sections
from mapsim.finetune.audit.suite_sweep_report import add_suite_summary
from mapsim.report.result import Result
from mapsim.runners.config.settings import SummaryStage
from mapsim.store import Store

from . import summary


def run(settings: SummaryStage, store: Store) -> Result:
    jobs = list(summary.read_jobs(Path(str(settings.sweep))))
    base_result = add_suite_summary(summary.run(settings, store), jobs)
    curve_sections = build_checkpoint_sections(jobs)
    report = replace(base_result.report, sections=[*curve_sections, *base_result.report.sections])
    result = replace(base_result, report=report, shared=[*base_result.shared, "checkpoints"])
    if "checkpoints" not in result.tables:
        return result
    by_context = result.tables["checkpoints"].groupby("context")
    curves = {name: rows.drop(columns=["context", "trained"]) for name, rows in by_context}
    return replace(result, curves=curves)
