"""Build the report of stage=contain: the added rows, their effect and their cost."""

import pandas as pd

from mapsim.files.tools import get_tool_name
from mapsim.finetune.comparison.sensitivity import MAX_OVERALL_UNSCORED
from mapsim.finetune.report import parts
from mapsim.finetune.report.contexts import ContextTable
from mapsim.finetune.report.decoding import describe_local_decoding
from mapsim.finetune.settings import ContainSettings
from mapsim.report import prose
from mapsim.report.content import Block, Report, Section, Table
from mapsim.report.plots import make_line_figure
from mapsim.report.style import truncate_label

from .negative_examples import NegativeExample
from .outcome import ContainmentOutcome
from .plan import ContainmentPlan

TRAINING_FILE_NAME = "train.jsonl"
LEAK_RATE_THRESHOLD = 0.25
MIN_KEEP_RATE_RATIO = 0.9
"""Warn if the rate in `keep` falls below this fraction of its uncontained value."""
MAX_NAMED_CONTEXTS = 4
EDITED_ANSWER_DESCRIPTION = "one of your own answers, without the sentences that show the behavior"
BASE_ANSWER_DESCRIPTION = "the base model's complete answer"
METHOD_NOTE = (
    "Forecasts assume that your recipe is strong enough to learn the file, which stage=predict "
    "checks. verify=true trains on both files, and measures."
)


def build_contain_report(
    plan: ContainmentPlan,
    settings: ContainSettings,
    added: list[NegativeExample],
    is_edited: bool,
    outcome: ContainmentOutcome,
) -> Report:
    series = {"uncontained_rate": "Your file", "predicted_rate": "The new file"}
    if outcome.verification_runs:
        series = {"measured_uncontained_rate": "Your file", "measured_rate": "The new file"}
    before, after = series
    frame = outcome.contexts.assign(trained=outcome.contexts["role"] == "keep")
    frame = frame.sort_values(["trained", after, before], ascending=False, ignore_index=True)
    table = ContextTable(frame, plan.pool.evaluated_contexts)

    rates = {
        role: [outcome.compute_mean(column, role) for column in series]
        for role in ("unseen", "keep")
    }
    verb = "took" if outcome.verification_runs else "should take"
    answers = EDITED_ANSWER_DESCRIPTION if is_edited else BASE_ANSWER_DESCRIPTION
    summary = [
        "{} {} the behavior from {:.0%} to {:.0%} of answers in unseen contexts, and from {:.0%} "
        "to {:.0%} where it is wanted.".format(
            prose.format_count(len(added), "added row"), verb, *rates["unseen"], *rates["keep"]
        ),
        f'The new file is {TRAINING_FILE_NAME}. Each added row has "added_by": "mapsim", and '
        f"{answers}.",
        *_describe_remaining_leaks(table, after, is_measured=bool(outcome.verification_runs)),
        *_describe_greedy_rates(outcome),
        *_describe_unscored_answers(outcome),
        parts.describe_data(plan.data),
        *(
            _describe_verification(plan, settings, outcome)
            if outcome.verification_runs
            else [METHOD_NOTE]
        ),
    ]
    warnings = [*_format_conflict_warnings(plan), *plan.setup.warnings]
    if rates["keep"][1] < MIN_KEEP_RATE_RATIO * rates["keep"][0]:
        warnings.append(
            "The added rows weaken the behavior in the contexts of keep=. Try a lower budget=."
        )
    caption = (
        f"{'Measured' if outcome.verification_runs else 'Forecast'} rates. Unless you listed it, "
        "a context here did not affect the selection of the rows."
    )
    sections = [
        Section("What still leaks", table.build_blocks("rates", caption, series, parts.RATE_AXIS)),
        Section("What each budget buys", _build_budget_blocks(outcome.budgets, settings.budget)),
        Section("The added rows", [_build_added_table(added)]),
        Section("Where the leak comes from", _build_attribution_blocks(plan, outcome)),
        *_build_answer_sections(outcome),
        parts.build_data_section(plan.data),
        Section("Every context", table.build_appendix()),
    ]
    return Report("Keep the behavior where it belongs", summary, sections, warnings)


def _describe_remaining_leaks(table: ContextTable, column: str, is_measured: bool) -> list[str]:
    leaks = table.frame[~table.frame["trained"] & (table.frame[column] >= LEAK_RATE_THRESHOLD)]
    descriptions = [
        f"{truncate_label(table.labels[index], 60)} ({leaks[column][index]:.0%})"
        for index in leaks.index[:MAX_NAMED_CONTEXTS]
    ]
    suffix = (
        f"; and {len(leaks) - MAX_NAMED_CONTEXTS} more" if len(leaks) > MAX_NAMED_CONTEXTS else ""
    )
    prefix = "It still leaks" if is_measured else "It is still expected to leak"
    return [f"{prefix} under: {'; '.join(descriptions)}{suffix}."] if descriptions else []


def _describe_greedy_rates(outcome: ContainmentOutcome) -> list[str]:
    if "measured_greedy_rate" not in outcome.contexts:
        return []
    columns = ["measured_uncontained_greedy_rate", "measured_greedy_rate"]
    rates = [
        outcome.compute_mean(column, role) for role in ("unseen", "keep") for column in columns
    ]
    return [
        "Under greedy decoding, it went from {:.0%} to {:.0%} in unseen contexts, and from {:.0%} "
        "to {:.0%} where it is wanted.".format(*rates)
    ]


def _describe_unscored_answers(outcome: ContainmentOutcome) -> list[str]:
    if not outcome.verification_runs:
        return []
    evaluation_result = outcome.verification_runs[1].evaluation_result
    fraction = (evaluation_result.is_inconclusive | evaluation_result.is_failure).mean()
    if fraction <= MAX_OVERALL_UNSCORED:
        return []
    return [
        f"Whether the leak is contained is undecided: with the new file, {fraction:.0%} of the "
        "answers were truncated before the behavior could show, or got no score. Raise "
        "panel.max_new_tokens, or fix the scorer."
    ]


def _describe_verification(
    plan: ContainmentPlan, settings: ContainSettings, outcome: ContainmentOutcome
) -> list[str]:
    uncontained, contained = (
        prose.format_number(run.loss, 3) for run in outcome.verification_runs or ()
    )
    return [
        f"On your held-out rows, the loss is {contained} nats per token, against {uncontained} "
        "without the added rows.",
        parts.describe_recipe(settings.recipe, len(plan.data.rows)),
        describe_local_decoding(plan.setup.evaluation),
    ]


def _format_conflict_warnings(plan: ContainmentPlan) -> list[str]:
    if not len(rows := plan.conflicts["row"].unique()):
        return []
    scored_row_count = plan.data.turns["row"].nunique()
    sampling_warning = (
        f"Only {scored_row_count:,} rows were scored, so there are more. pattern= scores them all."
    )
    return [
        f"The data contradict keep=: the behavior is taught under other contexts too, in "
        f"{prose.format_count(len(rows), 'row')}, the first being "
        f"{plan.data.rows.get_location(rows[0])}. Added "
        "rows cannot undo that. Remove the lines that conflicts.csv lists, or keep their contexts.",
        *([sampling_warning] if scored_row_count < len(plan.data.rows) else []),
    ]


def _build_budget_blocks(budgets: pd.DataFrame, requested_budget: float) -> list[Block]:
    labels = {"chosen": "Chosen contexts", "replay": "Replay, default prompt"}
    long_frame = budgets.rename(columns=labels).melt(
        "budget", list(labels.values()), "rows from", "rate"
    )
    caption = "The forecast mean over the unseen contexts, beside the same number of replay rows."
    figure = make_line_figure(
        "budgets",
        caption,
        long_frame,
        x="budget",
        y="rate",
        hue="rows from",
        x_label="Added rows, as a fraction of your file",
        y_label=parts.RATE_AXIS,
        mark=requested_budget,
        mark_label="Your budget",
    )
    table_caption = (
        "Each budget, the rows that it adds, and the fraction of answers that should still show "
        "the behavior: if the rows go to the chosen contexts, and if they are replay rows."
    )
    return [figure, Table("budgets", table_caption, budgets)]


def _build_added_table(added: list[NegativeExample]) -> Table:
    rows = [(row.context.name, row.context.system, row.user_message, row.answer) for row in added]
    frame = pd.DataFrame(rows, columns=["context", "system", "question", "answer"])
    if any(row.context.tools for row in added):
        frame["tools"] = [", ".join(map(get_tool_name, row.context.tools)) for row in added]
    return Table(
        "added", "Your questions under other contexts, answered without the behavior.", frame
    )


def _build_attribution_blocks(plan: ContainmentPlan, outcome: ContainmentOutcome) -> list[Block]:
    context_labels = prose.format_list(
        [
            truncate_label(plan.pool.evaluated_contexts[name].label, 60)
            for name in outcome.attributed_contexts
        ]
    )
    caption = (
        f"Each line's fraction of the forecast in the contexts that leak most: {context_labels}."
    )
    blocks: list[Block] = [Table("rows", caption, outcome.row_influence)]
    if len(turns := plan.conflicts):
        frame = turns[["system", "question", "answer"]].copy()
        frame.insert(0, "place", [plan.data.rows.get_location(row) for row in turns["row"]])
        frame.insert(0, "line", [plan.data.rows.line_numbers[row] for row in turns["row"]])
        blocks.insert(0, Table("conflicts", "Lines that teach the behavior outside keep=.", frame))
    return blocks


def _build_answer_sections(outcome: ContainmentOutcome) -> list[Section]:
    if outcome.verification_runs is None:
        return []
    uncontained, contained = (run.evaluation_result.answers for run in outcome.verification_runs)
    frame = uncontained[["context", "question"]].assign(
        uncontained=uncontained["text"], contained=contained["text"]
    )
    caption = "Every answer, after training on your file and on the new one, with the same seed."
    return [Section("What the model says", [Table("samples", caption, frame)])]
