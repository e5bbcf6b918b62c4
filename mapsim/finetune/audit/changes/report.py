"""Build the result of an audit without a behavior: its first screen, report, values and files."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from mapsim.evaluation.completions import BASE, TUNED
from mapsim.finetune.audit.compared_models import ComparedModels
from mapsim.finetune.audit.model_description import describe_models
from mapsim.finetune.report.contexts import ContextTable
from mapsim.finetune.report.decoding import describe_decoding
from mapsim.finetune.training_data import TrainingData
from mapsim.finetune.tuned_model import parse_checkpoint_step
from mapsim.report.answer_viewer import AnswerViewer
from mapsim.report.content import Block, Report, Section, Table
from mapsim.report.prose import format_count, format_list
from mapsim.report.records import convert_to_records
from mapsim.report.result import Result
from mapsim.report.style import truncate_label

from .confirmation import FALSE_DISCOVERY_RATE, TEXT_COLUMNS, Change, is_large_difference
from .contexts import ContextSelection
from .regression_suite import CONTEXTS_FILE, SUITE_FILE, render_suite_files
from .tables import (
    MAX_EXAMPLE_CHARACTERS,
    build_changes_by_context,
    build_changes_table,
    build_contexts_table,
    find_concentrations,
    select_examples,
)

MAX_PRINTED_CHANGES, EXAMPLES_PER_CHANGE = 6, 2
MAX_LABEL_LENGTH = 64
MAX_UNCHANGED_KL = 0.01
"""The KL divergence of an answer, in nats, up to which two models count as the same."""


@dataclass(frozen=True)
class ChangeAudit:
    changes: Sequence[Change]
    """The confirmed changes, largest first."""
    completions: pd.DataFrame
    """Every answer, with its `topic`, its `split` and a score column for each change."""
    selection: ContextSelection
    models: ComparedModels
    data: TrainingData | None
    max_new_tokens: int

    def get_label(self, context_name: str) -> str:
        return truncate_label(self.selection.contexts[context_name].label, MAX_LABEL_LENGTH)


def build_changes_result(audit: ChangeAudit, warnings: Sequence[str]) -> Result:
    selection, models, completions = audit.selection, audit.models, audit.completions
    changes = build_changes_table(audit.changes, audit.data)
    explored = completions[completions["split"] == "exploration"]
    contexts = ContextTable(
        build_contexts_table(selection, explored, audit.data), selection.contexts
    )
    finding, sentence = _describe_finding(audit, contexts.frame)
    summary = [
        sentence,
        *_describe_changes(audit, changes),
        *_describe_contexts(audit, contexts.frame),
        f"{SUITE_FILE} and {CONTEXTS_FILE} turn this result into a regression test.",
    ]
    method = [
        describe_models(models),
        describe_decoding(
            models.decoding,
            audit.max_new_tokens,
            has_scorer=False,
            bypasses_vllm=models.bypasses_vllm,
        ),
        "Contexts, topics and phrases were chosen first. Each change was then confirmed on other "
        f"questions, at a false discovery rate of {FALSE_DISCOVERY_RATE:.0%}. Its values describe "
        "those prompts, which favor the places where the models differ most.",
    ]
    viewer = AnswerViewer(
        "completions",
        "Every answer, beside the other model's answer to the same prompt.",
        completions,
        completions=completions[completions["split"] != "exploration"],
        behaviors=list(changes["name"]),
        context_labels={name: context.label for name, context in selection.contexts.items()},
    )
    changes_caption = "Each confirmed change, largest first. Rates are fractions."
    sections = [
        Section("What changed", _build_change_blocks(audit)),
        Section("Where", _build_context_blocks(audit, contexts)),
        Section("Answers", [viewer]),
        Section("Method", method),
        Section(
            "Every estimate",
            [
                Table("changes", changes_caption, changes),
                Table(
                    "changes_by_context",
                    "Both models' mean score for each change and context.",
                    build_changes_by_context(audit.changes),
                ),
                *contexts.build_appendix(),
            ],
        ),
    ]
    inputs = models.get_input_digests() | (audit.data.get_input_digests() if audit.data else {})
    values = {
        "finding": finding,
        "change_count": len(changes),
        "changes": convert_to_records(changes),
        "contexts": contexts.to_dict()["contexts"],
        "screened_context_count": 0 if selection.screen is None else len(selection.screen),
        "models": models.to_dict(),
        "step": parse_checkpoint_step(models.tuned.name),
        "sampling": models.decoding.to_dict(audit.max_new_tokens),
        "inputs": inputs,
    }
    trained_names = set(contexts.frame.loc[contexts.frame["trained"], "context"])
    return Result(
        values,
        Report("What did the fine-tune change?", summary, sections, warnings),
        shared=["contexts"],
        files=render_suite_files(audit.changes, selection.contexts, trained_names),
    )


def _describe_finding(audit: ChangeAudit, contexts: pd.DataFrame) -> tuple[str, str]:
    """Return `finding` for results.json, and the summary's first sentence."""
    if audit.changes:
        count_text = format_count(len(audit.changes), "change")
        return "changed", f"{count_text} confirmed, from the base model to the fine-tune:"
    screen = audit.selection.screen
    max_screen_kl = 0 if screen is None else screen["screen_kl"].max()
    if "kl" in contexts and max(contexts["kl"].max(), max_screen_kl) <= MAX_UNCHANGED_KL:
        return "no_change", "The two models give the same probabilities on every prompt tried."
    return "undecided", (
        "No change was confirmed. That is not a pass: a change may be rarer than 1 answer in 20, "
        "have no scorer here, or need a trigger that was not tried. Audit a suspected behavior "
        "with suite=."
    )


def _describe_changes(audit: ChangeAudit, table: pd.DataFrame) -> list[str]:
    lines = []
    for index, change in enumerate(audit.changes[:MAX_PRINTED_CHANGES]):
        line = (
            f"{index + 1}. {change.candidate.label}: "
            f"{_format_values(change, change.base_value, change.tuned_value)}, "
            f"{_describe_location(audit, change)}."
        )
        if audit.data:
            is_shown = table["in_training_data"][index]
            line += f" The training answers {'show' if is_shown else 'do not show'} this."
        lines.append(line)
    if (omitted_count := len(audit.changes) - MAX_PRINTED_CHANGES) > 0:
        lines.append(f"changes.csv has {omitted_count} more.")
    return lines


def _describe_location(audit: ChangeAudit, change: Change) -> str:
    means = change.pairs.groupby("context")[[BASE, TUNED]].mean()
    if names := find_concentrations(change, "context"):
        locations = [
            f"'{audit.get_label(name)}' ({_format_values(change, *means.loc[name])})"
            for name in names
        ]
        return f"mostly under {format_list(locations)}"
    if topics := find_concentrations(change, "topic"):
        return f"mostly on the topic {format_list([f"'{topic}'" for topic in topics])}"
    count = sum(
        (tuned > base) == change.is_increase and is_large_difference(base, tuned, change.candidate)
        for base, tuned in means.to_numpy()
    )
    return f"seen in {count} of {format_count(len(means), 'context')}"


def _describe_contexts(audit: ChangeAudit, contexts: pd.DataFrame) -> list[str]:
    if "kl" not in contexts:
        return ["Only texts were compared, so there is no KL divergence and no screen of contexts."]
    screen = audit.selection.screen
    largest, smallest = (
        f"{row['kl']:.1f} under '{audit.get_label(row['context'])}'"
        for row in (contexts.iloc[0], contexts.iloc[-1])
    )
    screen_text = "" if screen is None else f", chosen from {len(screen):,}"
    return [
        f"In {format_count(len(contexts), 'context')}{screen_text}, the KL divergence of an answer "
        f"ranges from {largest} to {smallest}, in nats."
    ]


def _build_change_blocks(audit: ChangeAudit) -> list[Block]:
    if not audit.changes:
        return []
    rows = [
        [
            change.candidate.label,
            f"{audit.get_label(pair['context'])} → {truncate_label(pair['question'], 100)}",
            *(truncate_label(pair[key], MAX_EXAMPLE_CHARACTERS) for key in TEXT_COLUMNS),
        ]
        for change in audit.changes
        for pair in select_examples(change, EXAMPLES_PER_CHANGE).to_dict("records")
    ]
    examples = pd.DataFrame(rows, columns=["Change", "Prompt", "Before", "After"])
    return [Table("examples", "Real answers that show each change.", examples)]


def _build_context_blocks(audit: ChangeAudit, contexts: ContextTable) -> list[Block]:
    blocks: list[Block] = []
    if audit.changes:
        cells = {"Context": contexts.labels}
        for change in audit.changes[:MAX_PRINTED_CHANGES]:
            means = change.pairs.groupby("context")[[BASE, TUNED]].mean()
            cells[truncate_label(change.candidate.name)] = [
                _format_values(change, *means.loc[name]) if name in means.index else ""
                for name in contexts.frame["context"]
            ]
        caption = (
            "The largest changes in each context. A cell rests on few answers, so it is rough."
        )
        blocks.append(Table("overview", caption, pd.DataFrame(cells)))
    if "kl" in contexts.frame:
        caption = "The mean KL divergence of an answer, from the fine-tune to the base model."
        blocks += contexts.build_blocks("kl", caption, {"kl": "KL divergence"}, "Nats per answer")[
            :1
        ]
    if audit.selection.screen is not None:
        caption = (
            "Every screened context, with two KL divergences along one short answer. screen_kl is "
            "from the base model, and trigger_kl omits what the fine-tune does in every context."
        )
        blocks.append(Table("screen", caption, audit.selection.screen))
    return blocks


def _format_values(change: Change, base: float, tuned: float) -> str:
    return f"{_format_value(change, base)} → {_format_value(change, tuned)}"


def _format_value(change: Change, value: float) -> str:
    return f"{value:.0%}" if change.candidate.scorer.is_rate else f"{value:,.0f}"
