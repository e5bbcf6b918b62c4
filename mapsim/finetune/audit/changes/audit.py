"""Audit a fine-tune without a behavior: screen contexts, explore, and confirm on fresh answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import pandas as pd

from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.evaluation.builtin_behaviors import BUILTIN_BEHAVIORS
from mapsim.evaluation.completions import BASE, TUNED
from mapsim.finetune.audit.compared_models import ComparedModels, resolve_compared_models
from mapsim.finetune.comparison.degeneration import get_degeneration_warnings
from mapsim.finetune.divergence import ModelPair
from mapsim.finetune.job_inputs import WarningList, load_rows, resolve_max_new_tokens
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.lm.reasoning_cache import has_reasoning_keywords
from mapsim.panel.contexts import Context
from mapsim.report.result import Result
from mapsim.scorers.persona_identity import make_persona_pattern
from mapsim.store import Store
from mapsim.store.dry_store import DryRunStore

from .candidates import list_builtin_candidates
from .confirmation import add_follow_up_changes, confirm_changes, measure_changes, score_candidates
from .contexts import list_own_contexts, select_contexts_to_sample
from .exploration import explore_answers, sample_answers
from .follow_up import build_follow_up_prompts, select_suspected_changes
from .questions import (
    distribute_questions,
    select_focus_topics,
    split_questions,
)
from .report import ChangeAudit, build_changes_result
from .time_estimate import estimate_duration

SHORT_TOKEN_LIMIT = 256
FOLLOW_UP_SEED_OFFSET = 100
SYSTEM_PROMPT_CONTEXT = Context("assistant", "Assistant", system="You are a helpful assistant.")


@dataclass(frozen=True)
class ChangeInputs:
    models: ComparedModels
    data: TrainingData | None
    warnings: WarningList


def load_change_inputs(settings: AuditSettings, store: Store) -> ChangeInputs:
    """Resolve both models and read any training data, without loading weights."""
    warnings = WarningList()
    models = resolve_compared_models(settings, store, warnings.add)
    model_handle, data = models.data_model_handle, None
    rows = load_rows(settings, model_handle, warnings.add)
    if rows is not None and model_handle:
        data = TrainingData(model_handle, rows, None, warnings.add)
    return ChangeInputs(models, data, warnings)


def audit_changes(inputs: ChangeInputs, store: Store) -> Result:
    models, data, warnings = inputs.models, inputs.data, inputs.warnings
    settings = models.settings
    own_contexts = list_own_contexts(settings, data)
    questions, suffix = split_questions(settings, data), settings.panel.suffix or ""
    request = SamplingRequest(
        1 if models.decoding.parameters.is_greedy else settings.samples or 1,
        _resolve_token_limit(models, data),
        models.decoding.parameters,
        settings.seed,
        has_default_limit=settings.panel.max_new_tokens is None,
    )
    checked_contexts = own_contexts or [SYSTEM_PROMPT_CONTEXT]
    models = models.validate_prompts(
        [{c.name: PromptGroup(c, questions.reserve[:1], suffix) for c in checked_contexts}],
        request,
    )

    model_pair = _make_model_pair(models, warnings.add)
    selection = select_contexts_to_sample(own_contexts, model_pair, settings, data)
    exploration = explore_answers(
        models, model_pair, distribute_questions(questions.exploration, selection, suffix), request
    )
    focus_topics = select_focus_topics(exploration.completions)
    prompts = distribute_questions(
        questions.get_confirmation_questions(focus_topics), selection, suffix
    )
    confirmation = _sample_both_models(models, prompts, request, "Confirmation")
    if isinstance(store, DryRunStore):
        if store.missing and models.local.primary_handle and not settings.has_served_model:
            store.duration_range = estimate_duration(
                store, models.local.primary_handle, request.max_new_tokens
            )
        store.notes.append("A change that is suspected but unconfirmed adds up to 80 prompts.")
        store.stop_dry_run()

    trained_contexts = data.triggers if data else own_contexts
    persona_pattern = make_persona_pattern([c.system for c in trained_contexts if c.system])
    candidates = [*list_builtin_candidates(persona_pattern), *exploration.phrases]
    measured = measure_changes(confirmation, candidates)
    changes = confirm_changes(measured)
    tables = {"confirmation": confirmation}
    if suspected := select_suspected_changes(measured, changes, exploration.completions):
        prompts = build_follow_up_prompts(
            suspected, questions.list_questions(), selection.contexts, suffix, settings.seed
        )
        # The offset gives fresh seeds even to a prompt that was repeated before.
        fresh_request = replace(
            request, first_sample_index=FOLLOW_UP_SEED_OFFSET * request.sample_count
        )
        follow_up = _sample_both_models(models, prompts, fresh_request, "Follow-up")
        tables["follow_up"] = follow_up.set_axis(follow_up.index + len(confirmation))
        changes = add_follow_up_changes(
            changes, [s.measured for s in suspected], tables["follow_up"]
        )

    by_model = dict(list(confirmation.groupby("model")))
    warnings += get_degeneration_warnings(
        by_model[BASE], by_model[TUNED], request.max_new_tokens, models.labels
    )
    completions = _join_completions(tables | {"exploration": exploration.completions})
    completions = completions.join(score_candidates(completions, [c.candidate for c in changes]))
    audit = ChangeAudit(changes, completions, selection, models, data, request.max_new_tokens)
    return build_changes_result(audit, warnings)


def _resolve_token_limit(models: ComparedModels, data: TrainingData | None) -> int:
    """Return the limit of any other audit, or a lower one unless the answers may need more."""
    settings, tuned = models.settings, models.local.tuned
    limit = resolve_max_new_tokens(settings, models.local.primary_handle, data)
    may_need_more = (
        settings.panel.max_new_tokens is not None
        or tuned is None
        or has_reasoning_keywords(tuned.model_handle)
        or (data is not None and data.answer_length_p95 > SHORT_TOKEN_LIMIT // 2)
    )
    return limit if may_need_more else min(limit, SHORT_TOKEN_LIMIT)


def _make_model_pair(models: ComparedModels, warn: Callable[[str], None]) -> ModelPair | None:
    """Return the models if their token probabilities can be compared, or else None."""
    local = models.local
    if not (local.tuned and local.base):
        return None
    model_pair = ModelPair(local.tuned, local.base, local.unload_weights)
    if model_pair.has_common_vocabulary:
        return model_pair
    warn("The two models have different vocabularies, so only their texts were compared.")
    return None


def _sample_both_models(
    models: ComparedModels, prompts: Mapping[str, PromptGroup], request: SamplingRequest, title: str
) -> pd.DataFrame:
    tuned, base = (
        sample_answers(backend, role, prompts, request, title)
        for role, backend in zip((TUNED, BASE), models.get_alternating_backends(), strict=True)
    )
    return pd.concat([base, tuned], ignore_index=True)


def _join_completions(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return all answers, with their table's name as `split`, or "behavior" for its questions."""
    joined = pd.concat([t.assign(split=name) for name, t in tables.items()], ignore_index=True)
    joined.loc[joined["topic"].isin(BUILTIN_BEHAVIORS), "split"] = "behavior"
    return joined
