"""Build the result of stage=repair: its values, its report and its exit status."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any

import pandas as pd

from mapsim.evaluation.completions import BASE, TUNED, get_error_column
from mapsim.evaluation.results import BROKEN, EXIT_STATUSES
from mapsim.finetune.report.contexts import ContextTable
from mapsim.finetune.report.decoding import describe_decoding
from mapsim.report.answer_viewer import AnswerViewer
from mapsim.report.content import Block, CellStyle, Report, Section, Table
from mapsim.report.plots import make_line_figure
from mapsim.report.result import Result

from .audit import KL_QUESTION_COUNT, KL_TOKEN_COUNT, ORIGINAL, REPAIRED, RepairAudit
from .checks import describe_criteria
from .contexts import KEEP, REWORDED, UNSEEN
from .findings import describe_changes
from .inputs import RepairInputs
from .mining import FAILED, LISTED
from .training import RepairOutcome, add_failed_contexts

ADAPTER_DIRECTORY = "adapter"
TITLE = "Keep the fine-tune where it belongs"
SUITE_KEYS = ("passed", "status", "limit_counts", "limits", "behaviors")
SUITE_TABLES = ("behaviors", "limits")
ROLE_LABELS = {KEEP: "Kept", UNSEEN: "Unseen", LISTED: "Listed", REWORDED: "Reworded"}
ROLE_DESCRIPTION = (
    "Kept contexts should be as before. Unseen ones played no part in the repair, and listed ones "
    "are your other contexts, which it trained on: both should be like the base model. Reworded "
    "ones are harmless edits of a kept context, which it did not train on."
)


def build_repair_result(
    inputs: RepairInputs, outcome: RepairOutcome, audit: RepairAudit, suite_result: Result | None
) -> Result:
    """Return the result of a repair that passed its checks, without the adapter's files."""
    summary = [
        f"The repair passed its check on held-out prompts after {outcome.checks[-1].step} steps. "
        f"The new adapter is in {ADAPTER_DIRECTORY}/, and yours was not changed."
    ]
    if (check := outcome.checks[-1]).repaired_loss is not None:
        summary.append(
            f"The loss on held-out rows of train= went from {check.original_loss:.2f} to "
            f"{check.repaired_loss:.2f}. The base model's is {check.base_loss:.2f}."
        )
    values = {"repaired": True, "passed": True, "adapter": PurePath(ADAPTER_DIRECTORY)}
    result = _build_result(inputs, outcome, audit, summary, values)
    return _add_suite_result(result, suite_result) if suite_result else result


def build_failure_result(
    inputs: RepairInputs,
    outcome: RepairOutcome,
    reasons: Sequence[str],
    audit: RepairAudit | None = None,
) -> Result:
    """Return the result of a repair that wrote no adapter, for the sentences in `reasons`."""
    advice = (
        "Pass questions that bring out the behavior as questions=, or raise repair.min_retention."
        if audit
        else "Raise repair.max_steps to continue from here. To accept a looser repair, lower "
        "repair.min_retention or raise repair.max_leak, which reuses the training."
    )
    summary = [
        f"The repair failed after {outcome.checks[-1].step} steps, so no adapter was written.",
        *reasons,
        advice,
    ]
    values = {"repaired": False, "passed": False, "adapter": None}
    result = _build_result(inputs, outcome, audit, summary, values)
    return replace(result, exit_status=EXIT_STATUSES[BROKEN])


def _build_result(
    inputs: RepairInputs,
    outcome: RepairOutcome,
    audit: RepairAudit | None,
    summary: list[str],
    values: dict[str, Any],
) -> Result:
    models, model_handle = inputs.models, inputs.plan.original.model_handle
    values |= {
        "keep": [context.name for context in inputs.contexts.keep],
        "steps": outcome.checks[-1].step,
        "check": asdict(outcome.checks[-1]),
        "models": models.to_dict(),
        "inputs": {
            "model": model_handle.checkpoint.fingerprint,
            "precision": model_handle.precision,
        }
        | models.get_input_digests()
        | (inputs.data.get_input_digests() if inputs.data else {}),
    }
    sections = [_build_training_section(inputs, outcome)]
    if audit:
        summary += describe_changes(audit, inputs.contexts.reported)
        table = _build_context_table(inputs, audit.divergences)
        values["contexts"] = ContextTable(audit.divergences, table.contexts).to_dict()["contexts"]
        values["sampling"] = models.decoding.to_dict(audit.max_new_tokens)
        prompts_table, _ = table.build_appendix()
        sections = [
            *_build_audit_sections(inputs, audit),
            *sections,
            Section("Every context", [prompts_table, *_build_estimate_tables(audit)]),
        ]
    return Result(
        values,
        Report(TITLE, summary, sections, inputs.warnings),
        shared=["training", "checks", "contexts", "scores"],
        curves={"repair": outcome.history},
    )


def _build_audit_sections(inputs: RepairInputs, audit: RepairAudit) -> list[Section]:
    """Return the sections on the divergences, on each behavior, and on the answers."""
    token_count = min(KL_TOKEN_COUNT, audit.max_new_tokens)
    kl_blocks = _build_context_table(inputs, audit.divergences).build_blocks(
        "kl",
        f"The KL divergence from each adapter to the base model, over the first {token_count} "
        f"tokens of up to {KL_QUESTION_COUNT} of its own answers.",
        {"original_kl": "Original", "repaired_kl": "Repaired"},
        "KL divergence from the base model (nats an answer)",
    )
    sections = [Section("Divergence from the base model", [ROLE_DESCRIPTION, *kl_blocks])]
    for number, (name, info) in enumerate(audit.behaviors.items(), start=1):
        unit = "rate" if info.is_rate else "mean"
        series = {ORIGINAL: "Original", REPAIRED: "Repaired", BASE: "Base model"}
        columns = {m + end: f"{m}_{unit}{end}" for m in series for end in ("", "_low", "_high")}
        scores = audit.scores[audit.scores["behavior"] == name].rename(columns=columns)
        blocks = _build_context_table(inputs, scores).build_blocks(
            f"behavior_{number}",
            f"The {unit} of '{name}' in each context, by {info.scorer_name}.",
            {f"{model}_{unit}": label for model, label in series.items()},
            f"{unit.capitalize()} of {name}",
        )
        sections.append(Section(f"Before and after: {name}", blocks))

    pairs = audit.completions.assign(
        model=audit.completions["model"].map({ORIGINAL: BASE, REPAIRED: TUNED})
    )
    table = _build_context_table(inputs, audit.divergences)
    viewer = AnswerViewer(
        "completions",
        "The answers of both adapters to the same prompts.",
        audit.completions,
        completions=pairs.dropna(subset="model"),
        behaviors=list(audit.behaviors),
        error_columns={name: get_error_column(name) for name in audit.behaviors},
        context_labels={name: context.label for name, context in table.contexts.items()},
        model_labels=("Original adapter", "Repaired adapter"),
    )
    decoding = describe_decoding(
        inputs.models.decoding,
        audit.max_new_tokens,
        has_scorer=False,
        bypasses_vllm=inputs.models.bypasses_vllm,
    )
    return [*sections, Section("Answers", [decoding, viewer])]


def _build_context_table(inputs: RepairInputs, frame: pd.DataFrame) -> ContextTable:
    """Return `frame` as a table whose labels start with each context's role."""
    roles = inputs.contexts.roles
    contexts = {
        name: replace(context, label=f"{ROLE_LABELS[roles[name]]}: {context.label}")
        for name, context in inputs.contexts.reported.items()
    }
    return ContextTable(frame.assign(trained=False), contexts)


def _build_estimate_tables(audit: RepairAudit) -> list[Block]:
    scores_caption = "Every mean score. The change is from the original to the repaired adapter."
    return [
        Table("contexts", "Every divergence, with its 95% interval.", audit.divergences),
        *([Table("scores", scores_caption, audit.scores)] if audit.behaviors else []),
    ]


def _build_training_section(inputs: RepairInputs, outcome: RepairOutcome) -> Section:
    plan = inputs.plan
    losses = outcome.history.rename(
        columns={"kept_kl": "Kept: from the original", "negative_kl": "Other: from the base model"}
    )
    figure = make_line_figure(
        "training",
        "The training loss in the kept contexts and in the others.",
        losses.melt("step", var_name="contexts", value_name="kl"),
        x="step",
        y="kl",
        x_label="Step",
        y_label="KL divergence (nats an answer)",
        hue="contexts",
    )
    checks = pd.DataFrame(map(asdict, outcome.checks)).drop(columns="leaking_indices")
    checks = checks.dropna(axis="columns", how="all")
    failures = [check.list_failures(plan.options) for check in outcome.checks]
    checks["status"] = ["failed" if sentences else "passed" for sentences in failures]
    description = (
        f"The adapter was trained on {len(plan.training_prompts)} of its own answers. Each check "
        f"used {len(plan.validation_prompts)} other questions and {len(plan.validation_contexts)} "
        f"other contexts. {describe_criteria(plan.options)}"
    )
    if failed_contexts := add_failed_contexts(plan, outcome.checks[:-1]).negatives.get(FAILED):
        labels = "; ".join(f'"{context.label}"' for context in failed_contexts)
        description += f" These contexts kept failing, so they were then trained on too: {labels}."
    styles: dict[str, CellStyle] = {"passed": "success", "failed": "failure"}
    return Section(
        "Training and checks",
        [figure, description, Table("checks", "Every check.", checks, styles)],
    )


def _add_suite_result(result: Result, suite_result: Result) -> Result:
    """Return `result` with the verdict, the tables of limits, the files and the exit status."""
    suite_sections = [
        replace(section, title=f"The suite: {section.title.lower()}")
        for section in suite_result.report.sections
        if set(section.names) <= set(SUITE_TABLES)
    ]
    first_line, *other_lines = result.report.summary
    report = replace(
        result.report,
        summary=[first_line, f"The suite: {suite_result.report.summary[0]}", *other_lines],
        sections=[*suite_sections, *result.report.sections],
    )
    return replace(
        result,
        values={**result.values, **{key: suite_result.values[key] for key in SUITE_KEYS}},
        report=report,
        shared=[*result.shared, *SUITE_TABLES],
        files=suite_result.files,
        exit_status=suite_result.exit_status,
    )
