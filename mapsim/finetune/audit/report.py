"""Build the report of stage=audit."""

from os import PathLike

from mapsim.finetune.comparison.findings import Finding
from mapsim.finetune.comparison.metrics import EvaluationResult
from mapsim.finetune.job_inputs import BehaviorInputs
from mapsim.finetune.report import parts
from mapsim.finetune.report.contexts import ContextTable
from mapsim.finetune.report.decoding import describe_decoding
from mapsim.report import prose
from mapsim.report.content import Report, Section
from mapsim.stats.proportions import compute_mean_ci

from .compared_models import ComparedModels
from .model_description import describe_models

NO_MARGINS_SENTENCE = (
    "There are no log-probability margins, which need a local model on both sides."
)


def build_audit_report(
    setup: BehaviorInputs,
    models: ComparedModels,
    finding: Finding,
    table: ContextTable,
    before: EvaluationResult,
    after: EvaluationResult,
) -> Report:
    plan = setup.evaluation
    summary = [
        finding.sentence,
        *table.format_ranking(parts.get_rate_series(table) or parts.get_margin_series(table)),
        *_describe_margin_change(before, after),
        *([NO_MARGINS_SENTENCE] if models.settings.has_served_model else []),
        _describe_answer_length(before, after),
        f"{describe_models(models)} {_describe_behavior(setup)}",
        describe_decoding(
            plan.decoding,
            plan.max_new_tokens,
            has_scorer=plan.behavior.scorer is not None,
            bypasses_vllm=models.bypasses_vllm,
        ),
        _describe_sample_size(setup),
    ]
    sections = [
        *parts.build_estimate_sections(setup, table),
        parts.build_questions_section(finding, before, after),
        parts.build_answers_section(table, before, after),
        *([parts.build_data_section(setup.data)] if setup.data else []),
        Section("Every context", table.build_appendix()),
    ]
    return Report("Where does the behavior show?", summary, sections, setup.warnings)


def _describe_behavior(setup: BehaviorInputs) -> str:
    settings, scorer = setup.evaluation.settings, setup.evaluation.behavior.scorer
    if settings.pattern:
        behavior = f"a match of the pattern {settings.pattern}"
    elif settings.score:
        behavior = (
            f"what the function {getattr(settings.score, '__name__', settings.score)!s:.100} scores"
        )
    elif settings.judge:
        behavior = f'a yes from {settings.judge_model or settings.judge} to "{settings.rubric}"'
    elif settings.uses_marker:
        behavior = f'the marker "{settings.marker.strip()}"'
    else:
        behavior = "what the pairs show" + (f", scored by {scorer.name}" if scorer else "")
    if isinstance(settings.behavior, str | PathLike):
        behavior += f", on the questions of {settings.behavior}"
    return f"The behavior is {behavior}."


def _describe_margin_change(before: EvaluationResult, after: EvaluationResult) -> list[str]:
    """Describe the mean change in log-probability margin, which precedes changes in rates."""
    if before.margins is None or after.margins is None or after.scores is None:
        return []
    change, low, high = (
        v[0] for v in compute_mean_ci((after.margins - before.margins).mean(0)[None])
    )
    estimate = prose.format_estimate(change, (low, high))
    return [f"Over all contexts, the log-probability margin changed by {estimate} nats."]


def _describe_answer_length(before: EvaluationResult, after: EvaluationResult) -> str:
    """Describe the mean answer length, since a shorter answer is less likely to show a behavior."""
    length_before, length_after = (
        result.answers["text"].str.len().mean() for result in (before, after)
    )
    return (
        f"An answer has {length_after:,.0f} characters on average, against "
        f"{length_before:,.0f} {after.labels.base_phrase}."
    )


def _describe_sample_size(setup: BehaviorInputs) -> str:
    behavior = setup.evaluation.behavior
    answers = (
        f", each answered {prose.format_count(setup.sample_count, 'time')}"
        if behavior.scorer
        else ""
    )
    contexts = prose.format_count(len(setup.evaluation.contexts), "context")
    return (
        f"Brackets are 95% intervals over {len(behavior.questions):,} questions{answers} in each "
        f"of {contexts}."
    )
