"""stage=predict: before a fine-tune, forecast in which contexts its behavior will appear."""

from pathlib import PurePath
from typing import Any

from mapsim.finetune.comparison.degeneration import get_degeneration_warnings
from mapsim.finetune.comparison.findings import compare_evaluations
from mapsim.finetune.comparison.metrics import compute_measured_columns, evaluate_model
from mapsim.finetune.estimation.question_split import split_questions
from mapsim.finetune.job_inputs import load_job_inputs
from mapsim.finetune.report.contexts import ContextTable
from mapsim.finetune.report.parts import get_loggable_names
from mapsim.finetune.settings import PredictSettings
from mapsim.finetune.training_data import train_adapter
from mapsim.measure.adapters import AdaptedModel
from mapsim.report.result import Result
from mapsim.store import Store

from .forecast import forecast_with_proxy_run
from .rankings import rank_contexts
from .report import build_forecast_report, build_verified_report
from .verification import verify_forecast


def run(settings: PredictSettings, store: Store) -> Result:
    job_inputs = load_job_inputs(settings, store)
    assert job_inputs.data
    predict_contexts = (
        forecast_with_proxy_run if settings.predictor == "rehearsal" else rank_contexts
    )
    prediction = predict_contexts(job_inputs, settings)
    sort_values = prediction.order if prediction.finding.has_ranking else None
    values: dict[str, Any] = {
        "predictor": settings.predictor,
        "finding": prediction.finding.label,
        "sampling": job_inputs.get_sampling_values(),
        "inputs": job_inputs.get_input_digests(),
    }
    if not settings.verify:
        table = ContextTable.from_setup(job_inputs, prediction.columns, sort_values)
        report = build_forecast_report(job_inputs, settings, prediction, table)
        return Result(values | table.to_dict(), report, get_loggable_names(job_inputs, "ranking"))

    evaluation, model_handle = job_inputs.evaluation, job_inputs.model_handle
    trained = train_adapter(model_handle, job_inputs.data.rows, settings.recipe)
    before = evaluate_model(
        evaluation, AdaptedModel(model_handle), job_inputs.sample_count, "before training"
    )
    after = evaluate_model(
        evaluation,
        AdaptedModel(model_handle, trained.adapter),
        job_inputs.sample_count,
        "after training",
    )
    job_inputs.warnings.extend(
        get_degeneration_warnings(before.answers, after.answers, evaluation.max_new_tokens)
    )

    _, held_out_indices = split_questions(len(evaluation.behavior.questions))
    verification, finding = (
        verify_forecast(prediction, before, after, held_out_indices),
        compare_evaluations(before, after),
    )
    columns = prediction.columns | compute_measured_columns(before, after)
    table = ContextTable.from_setup(job_inputs, columns, sort_values)
    verification_values = {
        "failed": bool(verification.faults),
        **finding.to_dict(),
        "adapter": PurePath("adapter"),
    }
    values |= table.to_dict() | {"verification": vars(verification) | verification_values}
    return Result(
        values,
        build_verified_report(
            job_inputs, settings, prediction, table, verification, finding, before, after
        ),
        get_loggable_names(job_inputs, "ranking", "verification"),
        curves={"finetune": trained.loss_curve},
        files=trained.adapter.export_files(model_handle.checkpoint, "adapter"),
    )
