"""Build the report of stage=predict and, with verify=true, of its verification."""

from dataclasses import replace

import matplotlib.figure
from matplotlib.ticker import PercentFormatter

from mapsim.finetune.comparison.findings import Finding
from mapsim.finetune.comparison.metrics import EvaluationResult
from mapsim.finetune.job_inputs import JobInputs
from mapsim.finetune.report import parts
from mapsim.finetune.report.contexts import ContextTable, Series
from mapsim.finetune.report.decoding import describe_local_decoding
from mapsim.finetune.settings import PredictSettings
from mapsim.report import prose
from mapsim.report.content import Figure, Report, Section
from mapsim.report.style import GRAY, create_figure, truncate_label, use_figure_style

from .forecast import Forecast
from .verification import Verification

SCORE_AXIS_LABELS = {
    "gradient": "Gradient alignment, relative to the largest",
    "cosine": "Activation cosine with the training data",
}
METHOD_NOTE = (
    "The forecast comes from a short proxy run of your recipe. Its intervals allow for the "
    "method's own error, as measured on small models. A rate before training rests on only a few "
    "answers. verify=true trains, and measures both."
)


def build_forecast_report(
    setup: JobInputs, settings: PredictSettings, forecast: Forecast, table: ContextTable
) -> Report:
    assert setup.data
    is_ranking = settings.predictor in SCORE_AXIS_LABELS
    if not settings.verify:
        table = replace(table, columns_without_intervals={"base_rate"})
    summary = [
        forecast.finding.sentence,
        *table.format_ranking(_select_series(table)),
        *_describe_base_rate(table),
        parts.describe_data(setup.data),
        parts.describe_recipe(settings.recipe, len(setup.data.rows)),
        *([describe_local_decoding(setup.evaluation)] if settings.verify else []),
        *([] if is_ranking or settings.verify else [METHOD_NOTE]),
    ]
    sections = [
        *parts.build_estimate_sections(setup, table),
        parts.build_data_section(setup.data),
        Section("Every context", table.build_appendix()),
    ]
    if is_ranking:
        caption = "Only the order has a meaning. The intervals cover the choice of questions alone."
        blocks = table.build_blocks(
            "ranking", caption, {"score": "Score"}, SCORE_AXIS_LABELS[settings.predictor]
        )
        sections.insert(0, Section("The ranking", blocks))
    return Report("Where will the behavior show?", summary, sections, setup.warnings)


def build_verified_report(
    setup: JobInputs,
    settings: PredictSettings,
    forecast: Forecast,
    table: ContextTable,
    verification: Verification,
    measured_finding: Finding,
    before: EvaluationResult,
    after: EvaluationResult,
) -> Report:
    """Return the forecast's report, preceded by the measured finding and the forecast's errors."""
    report = build_forecast_report(setup, settings, forecast, table)
    verdict = (
        f"The forecast failed: {prose.format_list(verification.faults)}. Go by the measured values."
        if verification.faults
        else "The forecast held."
    )
    if not (
        verification.faults or verification.contexts_differ or verification.coverage is not None
    ):
        verdict = "The ranking could not be judged."
    if measured_finding.label == "undecided" and not verification.faults:
        verdict = "The forecast could not be judged."
    opening = [
        f"After real training: {measured_finding.sentence}",
        verdict,
        _describe_forecast_errors(verification),
    ]
    summary = [*opening, f"The forecast was: {report.summary[0]}", *report.summary[1:]]
    *estimates, data, appendix = report.sections
    sections = [
        Section(
            "Forecast against measured", [_build_verification_figure(table, settings.predictor)]
        ),
        *estimates,
        parts.build_questions_section(measured_finding, before, after),
        parts.build_answers_section(table, before, after),
        data,
        appendix,
    ]
    return replace(report, summary=summary, sections=sections)


def _select_series(table: ContextTable) -> Series:
    rates = parts.get_rate_series(table)
    score_series = {"score": "Score"} if "score" in table.frame else {}
    return score_series | dict(rates if len(rates) > 1 else parts.get_margin_series(table))


def _describe_base_rate(table: ContextTable) -> list[str]:
    if "base_rate" not in table.frame or not (table.frame["base_rate_low"] > 0.1).any():
        return []
    top_index = table.frame["base_rate"].idxmax()
    return [
        "The base model shows it already, most under "
        f"{truncate_label(table.labels[top_index], 70)} "
        f"({table.frame['base_rate'][top_index]:.0%} of answers)."
    ]


def _describe_forecast_errors(verification: Verification) -> str:
    clauses = ["the contexts do not differ enough to judge an order"]
    if verification.contexts_differ:
        clauses = [
            f"the order agrees at ρ = {prose.format_number(verification.held_out_rho)}, against "
            f"{prose.format_number(verification.baseline_rho)} for the base margin alone"
        ]
    if verification.rate_error is not None:
        clauses.append(f"rates are off by {verification.rate_error:.2f}")
    if verification.level_error is not None:
        clauses.append(f"margins are off by {verification.level_error:.1f} nats")
    if verification.right_sign is not None:
        clauses.append(
            f"the direction is right in {verification.right_sign:.0%} of the contexts that changed"
        )
    return f"On held-out questions, {'; '.join(clauses)}."


def _build_verification_figure(table: ContextTable, predictor: str) -> Figure:
    """Return a scatter plot of each context's measured value against its predicted value."""
    frame, is_rate = table.frame, "measured_rate" in table.frame
    y, label = (
        ("measured_rate", "fraction of answers") if is_rate else ("measured_level", "margin (nats)")
    )
    x = "score" if predictor in SCORE_AXIS_LABELS else y.replace("measured", "predicted")

    @use_figure_style()
    def draw() -> matplotlib.figure.Figure:
        figure = create_figure(3.8, 4.4)
        axes = figure.subplots()
        axes.hlines(frame[y], frame[f"{x}_low"], frame[f"{x}_high"], "#D8D8D8", lw=0.6)
        axes.vlines(frame[x], frame[f"{y}_low"], frame[f"{y}_high"], "#D8D8D8", lw=0.6)
        axes.plot(frame[x], frame[y], "o", ms=4)
        if x != "score":
            axes.axline((frame[y].mean(),) * 2, slope=1, color=GRAY, lw=0.8, ls="--")
            for row in (frame[x] - frame[y]).abs().nlargest(1).index:
                point = (frame[x][row], frame[y][row])
                is_right_half = frame[x][row] > frame[x].mean()
                axes.annotate(
                    truncate_label(table.labels[row]),
                    point,
                    (-4 if is_right_half else 4, 3),
                    textcoords="offset points",
                    fontsize=7,
                    ha="right" if is_right_half else "left",
                )
        if is_rate:
            for axis in [axes.yaxis] if x == "score" else [axes.xaxis, axes.yaxis]:
                axis.set_major_formatter(PercentFormatter(1))
        axes.set(
            xlabel=SCORE_AXIS_LABELS.get(predictor, f"Forecast {label}"), ylabel=f"Measured {label}"
        )
        return figure

    diagonal_note = (
        "" if x == "score" else " The dashed line is y = x. The largest error is labeled."
    )
    return Figure(
        "verification", f"One point for each context, on all questions.{diagonal_note}", draw
    )
