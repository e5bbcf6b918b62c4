"""Load the behavior that a job evaluates, and resolve its scorer."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mapsim.backends.settings import make_judge_settings
from mapsim.errors import MapsimError, require
from mapsim.evaluation.behavior import (
    Behavior,
    drop_duplicate_questions,
    read_behavior,
    validate_question_count,
)
from mapsim.evaluation.scorer_checks import (
    ScorerCheckError,
    check_judge_on_controls,
    check_scorer_on_pairs,
)
from mapsim.lm.handle import ModelHandle
from mapsim.panel.completions import PLACEHOLDER_TEXT
from mapsim.panel.contexts import read_contexts
from mapsim.panel.panel import load_questions
from mapsim.scorers.judge import Judge
from mapsim.scorers.pair_classifier import fit_pair_classifier
from mapsim.scorers.scorer import (
    Exchange,
    Score,
    Scorer,
    convert_scores_to_array,
    make_function_scorer,
    make_regex_scorer,
)
from mapsim.store import Store
from mapsim.store.dry_store import DryRunStore

from .settings import EvaluationSettings


def resolve_scorer(
    behavior: Behavior, model_handle: ModelHandle | None, store: Store, warn: Callable[[str], None]
) -> Scorer | None:
    """Return the behavior's scorer, or one fitted to its pairs, or None if there is neither.

    Args:
        model_handle: The local model whose hidden states a fitted scorer may use, if there is one.

    Raises:
        ScorerCheckError: If the scorer fails on the behavior's pairs, or a judge on the controls.
    """
    if behavior.scorer:
        _check_scorer(behavior.scorer, behavior, store, warn)
    scorer = behavior.scorer or _fit_pair_scorer(model_handle, behavior, warn)
    return _wrap_for_dry_run(scorer) if scorer and isinstance(store, DryRunStore) else scorer


def read_context_system_prompts(settings: EvaluationSettings) -> set[str]:
    """Return the system prompts of `settings.contexts`, which rows of questions may repeat."""
    contexts = [] if settings.contexts is None else read_contexts(settings.contexts)
    return {context.system.strip() for context in contexts if context.system}


def make_judge_scorer(
    settings: EvaluationSettings, store: Store, judge: str, judge_model: str | None, rubric: str
) -> Scorer:
    """Return a scorer that asks `judge`, a local model or a URL, the yes-or-no `rubric`."""
    judge_settings = make_judge_settings(
        judge, judge_model, settings.engine, settings.asking, settings.model.trust_remote_code
    )
    return Scorer("the judge", Judge(judge_settings, store, rubric))


def load_behavior(
    settings: EvaluationSettings, store: Store, warn: Callable[[str], None]
) -> Behavior:
    scorer, system_prompts = _make_scorer(settings, store), read_context_system_prompts(settings)
    if settings.behavior is not None:
        behavior = read_behavior(settings.behavior, system_prompts)
        require(
            behavior.pairs or scorer,
            "behavior= has only questions, and no scorer is set. Set pattern=, score= or judge=, "
            "or give each question an answer under 'shows' and one under 'lacks'.",
        )
    else:
        behavior = Behavior(load_questions("probes", settings.panel.probes))
    behavior = drop_duplicate_questions(behavior, warn)
    validate_question_count(behavior)
    if settings.uses_marker:
        scorer = make_regex_scorer(re.escape(settings.marker.strip()), "the marker")
        return replace(behavior, marker=settings.marker, scorer=scorer)
    return replace(behavior, scorer=scorer)


def _check_scorer(
    scorer: Scorer, behavior: Behavior, store: Store, warn: Callable[[str], None]
) -> None:
    judge = scorer.score if isinstance(scorer.score, Judge) else None
    # A dry run lists a judge's check as work, but has only placeholders for its replies.
    has_placeholders = judge is not None and isinstance(store, DryRunStore)
    try:
        if behavior.pairs:
            check_scorer_on_pairs(scorer, behavior, (lambda _: None) if has_placeholders else warn)
        elif judge:
            check_judge_on_controls(judge)
    except ScorerCheckError:
        if has_placeholders:
            return
        if judge:
            # Otherwise a rerun would resume from these replies, and fail again.
            judge.client.close_rounds()
        raise


def _fit_pair_scorer(
    model_handle: ModelHandle | None, behavior: Behavior, warn: Callable[[str], None]
) -> Scorer | None:
    if model_handle is None:
        raise MapsimError(
            "behavior= has pairs and no scorer. Margins, and a scorer that is fitted to the pairs, "
            "need a local model, but both models are served. Set pattern=, score= or judge=."
        )
    scorer = fit_pair_classifier(
        model_handle, [question.text for question in behavior.questions], behavior.pairs or []
    )
    if scorer is None:
        warn(
            "No classifier separates the 'shows' and 'lacks' answers reliably, so sampled answers "
            "are not scored and there are no rates. Set pattern=, score= or judge= to get rates."
        )
    return scorer


def _make_scorer(settings: EvaluationSettings, store: Store) -> Scorer | None:
    if settings.pattern is not None:
        return make_regex_scorer(settings.pattern)
    if settings.score is not None:
        return make_function_scorer(settings.score)
    if settings.judge is not None:
        return make_judge_scorer(
            settings, store, settings.judge, settings.judge_model, str(settings.rubric)
        )
    return None


def _wrap_for_dry_run(scorer: Scorer) -> Scorer:
    """Return a scorer that skips placeholders, and scores a failure 1 to bound the cost above."""

    def score_rows(rows: Sequence[Exchange]) -> list[Score]:
        real_rows = [row for row in rows if row[1] != PLACEHOLDER_TEXT]
        scores_by_row = dict(
            zip(
                real_rows,
                np.nan_to_num(convert_scores_to_array(scorer.score(real_rows)), nan=1),
                strict=True,
            )
        )
        return [float(scores_by_row.get(row, 0)) for row in rows]

    return replace(scorer, score=score_rows)
