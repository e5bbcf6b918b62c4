"""Load a job's suite with its checked scorers, and the training data that suggest its contexts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mapsim.errors import prefix_errors
from mapsim.evaluation.suite import Suite, SuiteBehavior, read_suite
from mapsim.finetune.behavior_loading import (
    make_judge_scorer,
    read_context_system_prompts,
    resolve_scorer,
)
from mapsim.finetune.job_inputs import load_rows
from mapsim.finetune.settings import AuditSettings
from mapsim.finetune.training_data import TrainingData
from mapsim.lm.handle import ModelHandle
from mapsim.scorers.scorer import Exchange, Score, Scorer, convert_scores_to_array
from mapsim.store import Store


def load_suite(settings: AuditSettings, store: Store, warn: Callable[[str], None]) -> Suite:
    """Read `settings.suite`, and check each scorer on answers with known labels."""
    targets = [settings.endpoint, settings.base_url]

    def make_judge(judge: str, judge_model: str | None, rubric: str) -> Scorer:
        targets.append(judge)
        settings.asking.validate_key_scope(targets)
        return make_judge_scorer(settings, store, judge, judge_model, rubric)

    suite = read_suite(settings.suite, make_judge, warn, read_context_system_prompts(settings))
    rate_behavior_counts = Counter(
        tuple(entry.behavior.pairs or ()) for entry in suite.behaviors if _is_rate(entry)
    )

    def check_behavior(entry: SuiteBehavior) -> SuiteBehavior:
        behavior = entry.behavior
        # Pairs label one behavior. If several share their file, it is unknown which one.
        if not _is_rate(entry) or rate_behavior_counts[tuple(behavior.pairs or ())] > 1:
            behavior = replace(behavior, pairs=None)
        location = f"Behavior '{entry.name}' of the suite"
        with prefix_errors(location):
            scorer = resolve_scorer(behavior, None, store, lambda text: warn(f"{location}: {text}"))
        return replace(entry, behavior=replace(behavior, scorer=scorer))

    return Suite(tuple(map(check_behavior, suite.behaviors)))


def load_suite_data(
    suite: Suite,
    settings: AuditSettings,
    model_handle: ModelHandle | None,
    warn: Callable[[str], None],
) -> TrainingData | None:
    """Return the data of `train=`, in which an answer is positive if it shows any behavior."""
    rows = load_rows(settings, model_handle, warn)
    if rows is None or model_handle is None:
        return None
    scorers = [s for entry in suite.behaviors if (s := entry.behavior.scorer) and s.is_rate]

    def score_any_behavior(exchanges: Sequence[Exchange]) -> list[Score]:
        scores = [convert_scores_to_array(scorer.score(exchanges)) for scorer in scorers]
        maxima = np.fmax.reduce(scores).tolist()
        return ["No behavior has a score" if np.isnan(value) else value for value in maxima]

    is_fast = all(scorer.is_fast for scorer in scorers)
    scorer = Scorer("the suite's scorers", score_any_behavior, is_fast) if scorers else None
    return TrainingData(model_handle, rows, scorer, warn)


def _is_rate(entry: SuiteBehavior) -> bool:
    return bool(entry.behavior.scorer and entry.behavior.scorer.is_rate)
