"""Audit a single behavior: its rates and margins in each context, and what changed."""

from dataclasses import replace

from mapsim.backends.interface import Backend
from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.errors import require
from mapsim.evaluation.completions import BASE, TUNED
from mapsim.finetune.behavior_loading import load_behavior
from mapsim.finetune.comparison.degeneration import get_degeneration_warnings
from mapsim.finetune.comparison.findings import compare_evaluations
from mapsim.finetune.comparison.metrics import (
    EvaluationResult,
    compute_measured_columns,
    evaluate_answers,
)
from mapsim.finetune.evaluation import Evaluation
from mapsim.finetune.job_inputs import (
    BehaviorInputs,
    JobInputs,
    WarningList,
    is_limit_below_default,
    load_scorer_and_data,
    resolve_contexts,
    resolve_max_new_tokens,
)
from mapsim.finetune.report.contexts import ContextTable
from mapsim.finetune.report.parts import get_loggable_names
from mapsim.finetune.sampling_plan import SamplingPlan
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.tuned_model import parse_checkpoint_step
from mapsim.report.result import Result
from mapsim.store import Store

from .compared_models import ComparedModels, resolve_compared_models
from .report import build_audit_report


def audit_behavior(settings: AuditSettings, store: Store) -> Result:
    inputs, models = _load_inputs(settings, store)
    plan = inputs.evaluation

    # Evaluate the fine-tune first, so that a load error is raised before the base model's run.
    after = _evaluate_side(inputs, models, TUNED)
    models.local.unload_weights(models.local.tuned)
    before = _evaluate_side(inputs, models, BASE)

    finding, columns = compare_evaluations(before, after), compute_measured_columns(before, after)
    rate_column = "measured_greedy_rate" if finding.is_ranked_by_greedy else "measured_rate"
    order = columns.get(rate_column, columns.get("measured_level"))
    table = ContextTable.from_setup(inputs, columns, order if finding.has_ranking else None)
    inputs.warnings.extend(
        get_degeneration_warnings(before.answers, after.answers, plan.max_new_tokens, plan.labels)
    )
    values = {
        **finding.to_dict(),
        **table.to_dict(),
        "models": models.to_dict(),
        "step": parse_checkpoint_step(models.tuned.name),
        "scorer_failures": {"before": before.failure_count, "after": after.failure_count},
        "sampling": inputs.get_sampling_values(),
        "inputs": inputs.get_input_digests() | models.get_input_digests(),
    }
    report = build_audit_report(inputs, models, finding, table, before, after)
    return Result(values, report, get_loggable_names(inputs))


def _load_inputs(settings: AuditSettings, store: Store) -> tuple[BehaviorInputs, ComparedModels]:
    """Load and validate every input. Only a scorer may load model weights to do so."""
    warnings = WarningList()
    models = resolve_compared_models(settings, store, warnings.add)
    primary_handle = models.local.primary_handle
    behavior = load_behavior(settings, store, warnings.add)
    behavior, data = load_scorer_and_data(
        settings, store, behavior, primary_handle, models.data_model_handle, warnings.add
    )
    require(
        behavior.scorer or not settings.has_served_model,
        "No classifier separates the pairs of behavior=, and margins need a local model on both "
        "sides. Set pattern=, score= or judge=.",
    )
    plan = SamplingPlan(
        behavior,
        resolve_contexts(settings, data),
        settings,
        resolve_max_new_tokens(settings, primary_handle, data),
        warnings.add,
        models.decoding,
        models.labels,
        is_truncation_final=is_limit_below_default(settings, primary_handle, data),
    )
    models = models.validate_prompts([plan.prompt_groups], plan.make_request(1))
    if models.local.primary_handle is None:
        return BehaviorInputs(plan, data, warnings), models
    evaluation = Evaluation.from_plan(plan, models.local.primary_handle)
    return JobInputs(evaluation, data, warnings), models


def _evaluate_side(inputs: BehaviorInputs, models: ComparedModels, role: str) -> EvaluationResult:
    """Evaluate the answers of the model `role`, and its margins if both models are local."""
    plan = inputs.evaluation
    backend: Backend = models.tuned if role == TUNED else models.base
    title = plan.labels.tuned_phrase if role == TUNED else plan.labels.base_phrase
    margins = None
    if plan.behavior.has_reference_completions and not models.settings.has_served_model:
        assert isinstance(plan, Evaluation)
        assert isinstance(backend, LocalSamplingBackend)
        margins = plan.with_model(backend.model_handle).compute_logprob_margins(
            backend.model, title
        )
    result = evaluate_answers(plan, backend, role, inputs.sample_count, title)
    return replace(result, margins=margins)
