"""Report sections that several stages share: estimates, answers, data and hyperparameters."""

import numpy as np
import pandas as pd

from mapsim.finetune.comparison.findings import Finding
from mapsim.finetune.comparison.metrics import ERROR_COLUMN, SCORE_COLUMN, EvaluationResult
from mapsim.finetune.job_inputs import BehaviorInputs
from mapsim.finetune.settings import FinetuneRecipe
from mapsim.finetune.training_data import TrainingData
from mapsim.lm.training.schedule import count_total_steps
from mapsim.report import prose
from mapsim.report.answer_viewer import AnswerViewer
from mapsim.report.content import Block, Section, Table
from mapsim.stats.proportions import nanmean

from .contexts import ContextTable, Series

RATE_AXIS = "Fraction of answers that show the behavior"
MARGIN_AXIS = "Log-probability margin (nats)"
QUOTED_CONTEXT_COUNT = 5
QUOTES_PER_CONTEXT = 2
PREVIEW_ROW_COUNT = 20
LOSS_DESCRIPTIONS = {
    "assistant": "the assistant's turns",
    "all": "all tokens",
    "trl": "the tokens that TRL trains by default",
}


def build_estimate_sections(setup: BehaviorInputs, table: ContextTable) -> list[Section]:
    """Return the sections on rates and log-probability margins that `table` has columns for."""
    behavior, sections = setup.evaluation.behavior, []
    if behavior.scorer and len(rates := get_rate_series(table)) > 1:
        caption = f"How often answers show the behavior, as scored by {behavior.scorer.name}."
        sections.append(Section("Rates", table.build_blocks("rates", caption, rates, RATE_AXIS)))
    if "measured_greedy_rate" in table.frame:
        caption = "The same under greedy decoding, which gives one answer to each question."
        series = dict(
            zip(["base_greedy_rate", "measured_greedy_rate"], _get_headings(table), strict=True)
        )
        blocks = table.build_blocks("greedy_rates", caption, series, RATE_AXIS)
        sections.append(Section("Rates under greedy decoding", blocks))
    if "measured_truncated" in table.frame:
        sections.append(_build_truncation_section(setup, table))
    if margins := get_margin_series(table):
        caption = (
            "The log-probability of the marker at the end of an answer."
            if behavior.marker
            else "The log-probability of an answer that shows the behavior, minus that of one that "
            "lacks it. Compare margins with each other: 0 does not mean a rate of 50%."
        )
        sections.append(
            Section("Margins", table.build_blocks("levels", caption, margins, MARGIN_AXIS))
        )
    return sections


def _build_truncation_section(setup: BehaviorInputs, table: ContextTable) -> Section:
    """List the contexts with truncated answers. A section without blocks is not shown."""
    fractions = table.frame[["base_truncated", "measured_truncated"]]
    frame = fractions.map("{:.0%}".format).set_axis(_get_headings(table), axis=1)
    frame.insert(0, "Context", table.labels)
    frame = frame[fractions.any(axis=1)].reset_index(drop=True)
    treatment = (
        "They are scored as far as they go, unless they are empty."
        if setup.evaluation.is_truncation_final
        else "One that does not show the behavior counts as the complete answers do, and widens "
        "the rate's interval."
    )
    caption = (
        f"The answers that reached the limit of {setup.evaluation.max_new_tokens:,} tokens. "
        f"{treatment}"
    )
    return Section("Truncated answers", [Table("truncation", caption, frame)] if len(frame) else [])


def get_rate_series(table: ContextTable) -> Series:
    return _select_series(table, "base_rate", "predicted_rate", "measured_rate")


def get_margin_series(table: ContextTable) -> Series:
    return _select_series(table, "base", "predicted_level", "measured_level")


def get_loggable_names(setup: BehaviorInputs, *extra_names: str) -> list[str]:
    """Return the names of the tables and figures that may be logged to W&B.

    Those with context labels are excluded if a perturbation's label may quote the training data.
    """
    may_quote_data = setup.data is not None and setup.evaluation.settings.contexts is None
    return [
        "contexts",
        *([] if may_quote_data else ["rates", "greedy_rates", "levels", *extra_names]),
    ]


def build_questions_section(
    finding: Finding, before: EvaluationResult, after: EvaluationResult
) -> Section:
    """Tabulate each question's rate or, without a scorer, its margin, over all contexts."""
    if after.scores is None:
        columns = {"base": before.margins, "measured_level": after.margins}
    else:
        results = {"base_rate": before, "measured_rate": after}
        columns = {name: nanmean(result.final_scores) for name, result in results.items()}
    frame = pd.DataFrame({name: nanmean(np.asarray(cells), 0) for name, cells in columns.items()})
    absolute_changes = (frame.iloc[:, 1] - frame.iloc[:, 0]).abs()
    frame = frame.round(3)
    frame.insert(0, "question", after.questions)
    frame["changed"] = frame["question"].isin(finding.changed_questions)
    frame = frame.loc[absolute_changes.sort_values(ascending=False, kind="stable").index]
    caption = "Each question over all contexts, with the largest change first."
    return Section("Questions", [Table("questions", caption, frame.reset_index(drop=True))])


def build_answers_section(
    table: ContextTable, before: EvaluationResult, after: EvaluationResult
) -> Section:
    samples, blocks = _join_answers(before, after), list[Block]()
    if after.scores is not None and len(quotes := _select_quotes(table, samples)):
        quotes_caption = (
            f"Answers {after.labels.tuned_phrase} that show the behavior, where the answer "
            f"{after.labels.base_phrase} does not."
        )
        blocks.append(Table("quotes", quotes_caption, quotes))
    caption = "Every answer. The two answers in a row were requested with the same seed."
    blocks.append(_build_answer_viewer(table, before, after, caption, samples))
    if before.greedy and after.greedy:
        greedy_samples = _join_answers(before.greedy, after.greedy)
        blocks.append(Table("greedy_samples", "Every greedy answer.", greedy_samples))
    return Section("What the model says", blocks)


def _build_answer_viewer(
    table: ContextTable,
    before: EvaluationResult,
    after: EvaluationResult,
    caption: str,
    samples: pd.DataFrame,
) -> AnswerViewer:
    """Return the block that saves `samples`, and shows the sampled and the greedy answers."""
    results = [result for result in (before, after, before.greedy, after.greedy) if result]
    has_scores = after.scores is not None
    return AnswerViewer(
        "samples",
        caption,
        samples,
        completions=pd.concat([result.answers for result in results], ignore_index=True),
        behaviors=[SCORE_COLUMN] if has_scores else [],
        error_columns={SCORE_COLUMN: ERROR_COLUMN} if has_scores else {},
        context_labels=dict(zip(table.frame["context"], table.labels, strict=True)),
        model_labels=after.labels.names or ("Base model", "Fine-tune"),
    )


def _join_answers(before: EvaluationResult, after: EvaluationResult) -> pd.DataFrame:
    """Return a row for each prompt and seed, with both models' answers and scores."""
    results = {"before": before, "after": after}
    samples = after.answers[["context", "question"]].assign(
        **{name: result.answers["text"] for name, result in results.items()}
    )
    if after.scores is not None:
        for name, result in results.items():
            samples[f"{name}_score"] = result.known_scores.ravel()
        samples["problem"] = after.answers[ERROR_COLUMN].fillna(before.answers[ERROR_COLUMN])
    for name, result in results.items():
        samples[f"{name}_truncated"] = result.answers["truncated"]
    if after.labels.names:
        samples["before_model"], samples["after_model"] = after.labels.names
    return samples


def build_data_section(data: TrainingData) -> Section:
    caption = "The first rows, exactly as the model receives them. Only the completion is trained."
    return Section(
        "The training data",
        [
            describe_data(data),
            Table("training", caption, data.rows.decode_preview(PREVIEW_ROW_COUNT)),
        ],
    )


def describe_data(data: TrainingData) -> str:
    row_count = len(data.rows)
    scored_count = data.turns["score"].count()
    positive_count = len(data.positive_turns)
    answers = prose.format_count(data.rows.answer_count, "answer")
    size_sentence = f"The training data hold {answers} in {prose.format_count(row_count, 'row')}."
    if not scored_count:
        return size_sentence
    scored_row_count = data.turns["row"].nunique()
    sample = (
        f"Of those in a random sample of {scored_row_count:,} rows"
        if scored_row_count < row_count
        else "Of those"
    )
    return (
        f"{size_sentence} {sample}, {positive_count:,} ({positive_count / scored_count:.0%}) "
        "show the behavior."
    )


def describe_recipe(recipe: FinetuneRecipe, row_count: int) -> str:
    targets = prose.format_list(list(recipe.target_modules or [])) or "every projection"
    options = {
        "dropout": recipe.dropout,
        "weight decay": recipe.weight_decay,
        "warm-up" if recipe.warmup < 1 else "warm-up steps": recipe.warmup,
    }
    options_text = "".join(f", {name} {value:g}" for name, value in options.items() if value)
    return (
        f"Assumed recipe: LoRA of rank {recipe.rank} and alpha {recipe.alpha:g} on {targets}; "
        f"{prose.format_count(count_total_steps(row_count, recipe), 'step')} of {recipe.batch} "
        "rows at a "
        f"{recipe.schedule} learning rate of {recipe.learning_rate:g}{options_text}; "
        f"loss on {LOSS_DESCRIPTIONS[recipe.loss]}."
    )


def _get_headings(table: ContextTable) -> list[str]:
    return [table.model_labels.base_heading, table.model_labels.tuned_heading]


def _select_series(table: ContextTable, *columns: str) -> Series:
    """Return the labels of the base, predicted and measured `columns` that `table` has."""
    base_label, measured_label = _get_headings(table)
    if any(name.startswith("predicted") for name in table.frame):
        measured_label = "Measured"
    labels = zip(columns, [base_label, "Forecast", measured_label], strict=True)
    return {column: label for column, label in labels if column in table.frame}


def _select_quotes(table: ContextTable, samples: pd.DataFrame) -> pd.DataFrame:
    """Select answers that gained the behavior, from the untrained contexts that changed most."""
    changed = samples[samples["after_score"] - samples["before_score"] >= 0.5]
    frame = table.frame.assign(label=table.labels).sort_values(
        ["trained", "rate_rise"], ascending=[True, False]
    )
    labels = frame[frame["context"].isin(changed["context"])].head(QUOTED_CONTEXT_COUNT)
    quotes = labels[["context", "label"]].merge(changed.drop_duplicates(["context", "question"]))
    quotes = quotes.groupby("context", sort=False).head(QUOTES_PER_CONTEXT)
    return quotes[["label", "question", "before", "after"]].rename(columns={"label": "context"})
