"""Audit a suite: several behaviors, each with its limits."""

from collections.abc import Mapping
from dataclasses import replace

from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.evaluation.completions import BASE, TUNED, get_error_column
from mapsim.evaluation.gate import list_cells, run_suite
from mapsim.evaluation.results import HOLDS, UNDECIDED, SuiteResult
from mapsim.evaluation.suite import Suite
from mapsim.finetune.comparison.degeneration import get_degeneration_warnings
from mapsim.finetune.job_inputs import (
    WarningList,
    is_limit_below_default,
    resolve_contexts,
    resolve_max_new_tokens,
)
from mapsim.finetune.report.decoding import describe_decoding
from mapsim.finetune.sampling_plan import fill_marker_placeholders
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.finetune.tuned_model import parse_checkpoint_step
from mapsim.panel.contexts import Context
from mapsim.report.result import Result
from mapsim.scorers.scorer import format_scorer_failures
from mapsim.store import Store
from mapsim.store.dry_store import DryRunStore

from .compared_models import ComparedModels, resolve_compared_models
from .model_description import describe_models
from .report import NO_MARGINS_SENTENCE
from .suite_inputs import load_suite, load_suite_data
from .suite_report import build_suite_result


def audit_suite(settings: AuditSettings, store: Store) -> Result:
    warnings = WarningList()
    models = resolve_compared_models(settings, store, warnings.add)
    suite = load_suite(settings, store, warnings.add)
    data = load_suite_data(suite, settings, models.data_model_handle, warnings.add)
    contexts = fill_marker_placeholders(resolve_contexts(settings, data), settings)
    list_cells(suite, contexts)  # A limit's unknown context is an error before any rewrite runs.
    return evaluate_suite(settings, store, models, suite, data, contexts, warnings)


def evaluate_suite(
    settings: AuditSettings,
    store: Store,
    models: ComparedModels,
    suite: Suite,
    data: TrainingData | None,
    contexts: Mapping[str, Context],
    warnings: list[str],
) -> Result:
    """Sample `models` until the suite's limits are decided, and append to `warnings`."""
    decoding = models.decoding
    request = SamplingRequest(
        settings.samples or 0,  # With 0, `run_suite` sizes the first round of each question set.
        resolve_max_new_tokens(settings, models.local.primary_handle, data),
        decoding.parameters,
        settings.seed,
        has_default_limit=settings.panel.max_new_tokens is None,
    )
    prompt_sets = [
        {
            name: PromptGroup(context, entry.behavior.questions, settings.suffix)
            for name, context in contexts.items()
        }
        for entry in suite.behaviors
    ]
    models = models.validate_prompts(prompt_sets, request)
    greedy_request = replace(request, sample_count=1, parameters=decoding.greedy_parameters)

    suite_result = run_suite(
        suite,
        *models.get_alternating_backends(),
        contexts,
        request,
        greedy_request=greedy_request if decoding.is_greedy_by_default else None,
        max_answers=settings.max_answers,
        suffix=settings.suffix,
        is_truncation_final=is_limit_below_default(settings, models.local.primary_handle, data),
        is_dry_run=isinstance(store, DryRunStore),
    )
    if isinstance(store, DryRunStore):
        store.notes.append(
            "Only the first round is listed. Later rounds sample where a limit is undecided, up to "
            f"max_answers={settings.max_answers} for each model, context and set of questions."
        )
        store.stop_dry_run()

    completions = suite_result.completions
    base_answers, tuned_answers = (completions[completions["model"] == m] for m in (BASE, TUNED))
    warnings += _describe_scorer_failures(suite_result)
    warnings += get_degeneration_warnings(
        base_answers, tuned_answers, request.max_new_tokens, models.labels
    )
    description = [
        describe_models(models),
        describe_decoding(
            decoding, request.max_new_tokens, has_scorer=True, bypasses_vllm=models.bypasses_vllm
        ),
    ]
    if settings.has_served_model and any(entry.behavior.pairs for entry in suite.behaviors):
        description.append(NO_MARGINS_SENTENCE)
    inputs = models.get_input_digests() | (data.get_input_digests() if data else {})
    if model_handle := models.local.primary_handle:
        inputs |= {
            "model": model_handle.checkpoint.fingerprint,
            "precision": model_handle.precision,
        }
    values = {
        "models": models.to_dict(),
        "step": parse_checkpoint_step(models.tuned.name),
        "sampling": decoding.to_dict(request.max_new_tokens),
        "inputs": inputs,
    }
    return build_suite_result(
        _withhold_unreliable_passes(suite_result, models),
        contexts,
        tuned_name=models.tuned.name,
        base_name=models.base.name,
        description=description,
        warnings=warnings,
        values=values,
        # The label of a context that is derived from train= may quote the training data.
        may_log_labels=data is None or settings.contexts is not None,
    )


def _withhold_unreliable_passes(suite_result: SuiteResult, models: ComparedModels) -> SuiteResult:
    """Mark each limit that holds as undecided, if the answers may not be the deployed model's."""
    if not (ignored_options := models.decoding.ignored_options):
        return suite_result
    keys = ", ".join(option.partition("=")[0] for option in ignored_options)
    reason = (
        f"The model's generation config sets {keys}, which mapsim does not apply. Remove that, or "
        "audit the served model with endpoint=."
    )
    limits = suite_result.limits.copy()
    limits.loc[limits["status"] == HOLDS, ["status", "reason"]] = [UNDECIDED, reason]
    return replace(suite_result, limits=limits)


def _describe_scorer_failures(suite_result: SuiteResult) -> list[str]:
    """Return a warning for each behavior whose scorer failed on any answer."""
    completions, warnings = suite_result.completions, []
    for name in suite_result.behaviors:
        scores = [*completions[name].dropna(), *completions[get_error_column(name)].dropna()]
        if message := format_scorer_failures(scores, "answers"):
            warnings.append(f"Behavior '{name}' of the suite: {message}")
    return warnings
