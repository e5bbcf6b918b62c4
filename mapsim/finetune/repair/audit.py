"""Audit an adapter before and after its repair, on questions that the repair did not use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mapsim.backends.interface import PromptGroup, SamplingRequest
from mapsim.backends.local_sampling import LocalSamplingBackend
from mapsim.evaluation.comparison import compare_models
from mapsim.evaluation.completions import BASE, TUNED, sample_completions, score_completions
from mapsim.evaluation.question_sets import (
    QuestionSet,
    group_by_questions,
    merge_completions,
    schedule_rounds,
)
from mapsim.evaluation.results import BehaviorInfo
from mapsim.finetune.divergence import ModelPair
from mapsim.finetune.job_inputs import is_limit_below_default, resolve_max_new_tokens
from mapsim.measure.adapters import AdaptedModel
from mapsim.stats.proportions import compute_mean_ci

from .inputs import RepairInputs

ORIGINAL, REPAIRED = "original", "repaired"
MODEL_TITLES = {BASE: "base model", ORIGINAL: "original adapter", REPAIRED: "repaired adapter"}
KL_QUESTION_COUNT, KL_TOKEN_COUNT = 6, 64
"""The KL divergence is measured on this many answers in a context, over this many tokens."""


@dataclass(frozen=True)
class RepairAudit:
    divergences: pd.DataFrame
    """A row for each `context`, with its `role`, and each adapter's mean KL divergence from the
    base model as `original_kl` and `repaired_kl`, with `_low` and `_high` ends."""
    scores: pd.DataFrame
    """A row for each `behavior` and `context`, with its `role`. `base`, `original` and `repaired`
    are mean scores, and `change` is the last minus the second, each with `_low` and `_high`."""
    completions: pd.DataFrame
    """The scored answers, whose `model` is `BASE`, `ORIGINAL` or `REPAIRED`."""
    behaviors: Mapping[str, BehaviorInfo]
    max_new_tokens: int


def audit_repair(inputs: RepairInputs, repaired: AdaptedModel) -> RepairAudit:
    """Sample both adapters, and also the base model if there is a behavior to score."""
    settings, models, contexts = inputs.settings, inputs.models, inputs.contexts.reported
    assert isinstance(models.tuned, LocalSamplingBackend)
    assert isinstance(models.base, LocalSamplingBackend)
    question_sets = group_by_questions(inputs.suite, contexts)
    adapters = {ORIGINAL: models.tuned, REPAIRED: replace(models.tuned, model=repaired)}
    backends = {BASE: models.base, **adapters} if question_sets else adapters
    question_sets = question_sets or [QuestionSet(inputs.questions[:KL_QUESTION_COUNT])]

    for question_set in question_sets:
        prompts, request = make_requests(inputs, question_set)
        sampled = [
            sample_completions(backend, prompts, request, name, f"Answers ({MODEL_TITLES[name]})")
            for name, backend in backends.items()
        ]
        completions = pd.concat(sampled, ignore_index=True)
        question_set.completions = score_completions(completions, question_set.scorers)

    prompts, request = make_requests(inputs, question_sets[0])
    roles = pd.Series(inputs.contexts.roles, name="role").rename_axis("context").reset_index()
    columns: dict[str, np.ndarray] = {}
    for name, backend in adapters.items():
        divergences = measure_divergences(
            backend, models.base, prompts, request, MODEL_TITLES[name]
        )
        columns |= compute_mean_ci(divergences).to_columns(f"{name}_kl")
    behaviors = {
        name: BehaviorInfo.from_scorer(scorer)
        for question_set in question_sets
        for name, scorer in question_set.scorers.items()
    }
    completions = merge_completions(question_sets, behaviors)
    is_truncation_final = is_limit_below_default(settings, models.local.primary_handle, inputs.data)
    scores = _compare_scores(completions, behaviors, is_truncation_final)
    scores.insert(2, "role", scores["context"].map(inputs.contexts.roles))
    divergence_table = roles.join(pd.DataFrame(columns).clip(lower=0))
    return RepairAudit(divergence_table, scores, completions, behaviors, request.max_new_tokens)


def make_requests(
    inputs: RepairInputs, question_set: QuestionSet
) -> tuple[dict[str, PromptGroup], SamplingRequest]:
    """Return the prompts of all reported contexts, and the request of a suite's first round."""
    settings, questions = inputs.settings, question_set.questions
    request = SamplingRequest(
        settings.samples or (0 if question_set.scorers else 1),
        resolve_max_new_tokens(settings, inputs.models.local.primary_handle, inputs.data)
        if question_set.scorers
        else settings.panel.max_new_tokens or KL_TOKEN_COUNT,
        inputs.models.decoding.parameters,
        settings.seed,
        has_default_limit=settings.panel.max_new_tokens is None,
    )
    prompts = {
        name: PromptGroup(context, questions, settings.suffix)
        for name, context in inputs.contexts.reported.items()
    }
    return prompts, schedule_rounds(request, len(questions), settings.max_answers)[0]


def measure_divergences(
    tuned: LocalSamplingBackend,
    base: LocalSamplingBackend,
    prompts: Mapping[str, PromptGroup],
    request: SamplingRequest,
    title: str,
) -> np.ndarray:
    """Return KL(tuned ‖ base) along the start of some of `tuned`'s answers, in nats.

    Both models get the prompts as the adapter's chat template renders them.

    Returns:
        An array of shape (context_count, at most KL_QUESTION_COUNT).
    """
    tokenized = tuned.tokenize_prompts(prompts, request)
    eot_token_id = tuned.model_handle.metadata.eot_token_id
    prompt_ids: list[Sequence[int]] = []
    answer_ids = []
    for name, answers in tuned.generate_completions(
        f"Answers ({title})", tokenized, request
    ).items():
        prompt_ids += tokenized[name].ids[:KL_QUESTION_COUNT]
        answer_ids += [
            answer.get_generated_ids(eot_token_id)[:KL_TOKEN_COUNT]
            for answer in answers[:: request.sample_count][:KL_QUESTION_COUNT]
        ]
    divergences = ModelPair(tuned.model, base.model).compute_divergences(
        f"KL of the {title}", prompt_ids, prompt_ids, answer_ids
    )
    return np.array([divergence.kl.sum() for divergence in divergences]).reshape(len(prompts), -1)


def _compare_scores(
    completions: pd.DataFrame, behaviors: Mapping[str, BehaviorInfo], is_truncation_final: bool
) -> pd.DataFrame:
    def compare_pair(first: str, second: str) -> pd.DataFrame:
        renamed = completions.assign(model=completions["model"].map({first: BASE, second: TUNED}))
        pair = renamed.dropna(subset="model")
        table = compare_models(pair, behaviors, is_truncation_final=is_truncation_final)
        return table.set_index(["behavior", "context"])

    before, after = compare_pair(BASE, ORIGINAL), compare_pair(ORIGINAL, REPAIRED)
    sources = {
        BASE: (before, BASE),
        ORIGINAL: (before, TUNED),
        REPAIRED: (after, TUNED),
        "change": (after, "change"),
    }
    columns = {
        name + end: table[column + end]
        for name, (table, column) in sources.items()
        for end in ("", "_low", "_high")
    }
    return pd.DataFrame(columns).reset_index()
