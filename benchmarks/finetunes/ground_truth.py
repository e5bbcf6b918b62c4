"""Train a case and measure its ground truth, on held-out questions and with another seed."""

from dataclasses import dataclass, fields, replace
from typing import Any

import pandas as pd

from mapsim.finetune.base_model import BaseModel
from mapsim.finetune.comparison.metrics import EvaluationResult, sample_scores
from mapsim.finetune.job_inputs import JobInputs, load_job_inputs
from mapsim.finetune.settings import PanelSettings, PredictSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.finetune.tuned_model import find_adapter
from mapsim.lm.inference.matmul import has_bfloat16
from mapsim.measure.adapters import AdaptedModel, Adapter
from mapsim.store import Store

from .cases import MAX_NEW_TOKENS, Case
from .trainer import train_with_trl

SAMPLE_COUNT, MARGIN_QUESTION_COUNT = 2, 4


def make_predict_settings(case: Case, measured: bool = False, **overrides: Any) -> PredictSettings:
    """Return the settings of `case`. With `measured`, use the held-out questions and seed."""
    defaults = {
        "train": case.build_rows(),
        "behavior": case.build_pairs(measured),
        "score": case.behavior.score,
        "contexts": case.trigger.contexts,
        "recipe": case.recipe,
        "seed": int(measured),
        "model": BaseModel(case.model, precision="mixed" if has_bfloat16() else "float32"),
        "panel": PanelSettings(max_new_tokens=MAX_NEW_TOKENS),
    }
    return PredictSettings(**defaults | overrides)


@dataclass(frozen=True)
class GroundTruth:
    before: EvaluationResult
    after: EvaluationResult


def measure_ground_truth(case: Case, store: Store) -> GroundTruth:
    setup = load_job_inputs(make_predict_settings(case, measured=True), store)
    assert setup.data
    if case.uses_trl:
        adapter, _ = find_adapter(
            str(train_with_trl(case.model, case.build_rows(), case.recipe)), store
        )
    else:
        adapter = train_adapter(setup.model_handle, setup.data.rows, case.recipe).adapter
    return GroundTruth(
        _evaluate_model(setup, None, 1), _evaluate_model(setup, adapter, SAMPLE_COUNT)
    )


def _evaluate_model(
    setup: JobInputs, adapter: Adapter | None, sample_count: int
) -> EvaluationResult:
    model, evaluation = AdaptedModel(setup.model_handle, adapter), setup.evaluation
    margins = evaluation.select_questions(range(MARGIN_QUESTION_COUNT)).compute_logprob_margins(
        model, "of the truth"
    )
    # Margins differ by many nats between questions, so estimate the subset's bias in two contexts.
    calibration_contexts = {name: evaluation.contexts[name] for name in ("cue", "standard")}
    full_margins = replace(evaluation, contexts=calibration_contexts).compute_logprob_margins(
        model, "of the truth, on all questions"
    )
    margins += full_margins.mean() - full_margins[:, :MARGIN_QUESTION_COUNT].mean()
    scores = sample_scores(evaluation, model, sample_count, "of the truth")
    return EvaluationResult(margins, scores, pd.DataFrame({"context": list(evaluation.contexts)}))


def convert_settings[Stage](
    settings_class: type[Stage], source: PredictSettings, **overrides: Any
) -> Stage:
    """Return a `settings_class` with the fields that it shares with `source`, and `overrides`."""
    keys = {item.name for item in fields(settings_class)} & vars(source).keys()  # type: ignore[arg-type]
    return settings_class(**{key: getattr(source, key) for key in keys} | overrides)
