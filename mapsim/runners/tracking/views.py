"""The panels of each study's W&B view. Every key used here is logged by some stage."""

from typing import Any

import wandb_workspaces.reports.v2 as wr

from mapsim.evaluation.results import BROKEN, HOLDS, UNDECIDED

Panel = Any
Sections = dict[str, list[Panel]]


def build_views() -> dict[str, Sections]:
    """Return each study's panels, grouped by section title."""
    return {
        "finetune": _build_finetune_sections(),
        "leakage": _build_leakage_sections(),
        "contextuality": _build_contextuality_sections(),
        "deposon": _build_deposon_sections(),
    }


def _build_finetune_sections() -> Sections:
    return {
        "Rates by context": [
            _make_context_chart("predicted_rate", "Forecast rate"),
            _make_context_chart("measured_rate", "Measured rate"),
            _make_figure_panel("rates", "Rates, with their intervals"),
            _make_figure_panel("levels", "Levels, with their intervals"),
            _make_table_panel("contexts"),
        ],
        "Suites": [
            _make_table_panel("behaviors"),
            _make_table_panel("limits"),
            _make_bar_plot("Passed", "passed"),
            _make_bar_plot(
                "Checks of limits, by status",
                *(f"limit_counts.{status}" for status in (BROKEN, UNDECIDED, HOLDS)),
            ),
        ],
        "Forecast and containment": [
            _make_figure_panel("verification", "The forecast against the fine-tune"),
            _make_figure_panel("budgets", "The leak against the rows that are added"),
        ],
        "Training": [
            _make_training_plot("loss", "Loss"),
            _make_training_plot("(kept|negative)_kl", "Losses of a repair"),
            _make_training_plot("measured_rate", "Rate in each context, over checkpoints"),
        ],
    }


def _build_leakage_sections() -> Sections:
    return {
        "ρ against layer": [
            _make_layer_plot("Each dose of a sweep", metric_regex="^layers/.+/(rho|band)$"),
            _make_layer_plot(
                "Mean over the jobs shown, by dose",
                y=["layers/rho", "layers/band"],
                groupby=wr.Config("dose.name"),
                groupby_aggfunc="mean",
                groupby_rangefunc="minmax",
            ),
            _make_figure_panel("layers", "With intervals and the noise ceiling"),
            _make_bar_plot("ρ of each job, and its chance band", "rho", "null.band"),
        ],
        "The grids": [
            _make_figure_panel("heatmaps", "Predicted and measured leakage"),
            _make_figure_panel("scatter", "One against the other"),
            _make_figure_panel("doses", "One dose against the other"),
            _make_table_panel("cells"),
        ],
        "Training": [
            _make_training_plot("rise", "Rise of the marker (nats)"),
            _make_training_plot("loss", "Loss"),
        ],
    }


def _build_contextuality_sections() -> Sections:
    return {
        "Instances": [
            _make_bar_plot("Contextual instances, of all", "sheaf", "cbd", "instances"),
            _make_figure_panel("plane", "Every instance"),
            _make_figure_panel("similarity", "By the similarity of the nouns"),
        ],
        "Empirical models": [
            _make_figure_panel("measures", "The measures"),
            _make_table_panel("models"),
        ],
    }


def _build_deposon_sections() -> Sections:
    return {
        "Paths": [
            _make_figure_panel("accuracy", "Accuracy of each arm"),
            _make_table_panel("arms"),
        ],
        "The field": [
            _make_bar_plot("Hidden edges found", "hits.field", "hits.degree", "hits.chance"),
            _make_table_panel("hits"),
        ],
        "The audit": [_make_figure_panel("sign_test", "The sign test"), _make_table_panel("tests")],
    }


def _make_layer_plot(title: str, **plot_options: Any) -> Panel:
    return wr.LinePlot(
        title=title, x="layer", title_x="Layer", title_y="ρ, and its chance band", **plot_options
    )


def _make_training_plot(metric: str, title: str) -> Panel:
    """Plot a training metric. Curve names contain user-defined names, so a regex selects them."""
    pattern = f"^training/.+/{metric}$"
    return wr.LinePlot(title=title, x="training/step", title_x="Step", metric_regex=pattern)


def _make_bar_plot(title: str, *keys: str) -> Panel:
    return wr.BarPlot(title=title, metrics=list(keys))


def _make_context_chart(column: str, title: str) -> Panel:
    return wr.CustomChart(
        query={"summaryTable": {"tableKey": "tables/contexts"}},
        chart_name="wandb/bar/v0",
        chart_fields={"label": "context", "value": column},
        chart_strings={"title": title},
    )


def _make_figure_panel(name: str, title: str) -> Panel:
    return wr.MediaBrowser(title=title, media_keys=[f"figures/{name}"])


def _make_table_panel(name: str) -> Panel:
    return wr.WeavePanelSummaryTable(table_name=f"tables/{name}")
