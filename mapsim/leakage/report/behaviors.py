"""The HTML report of stage=behaviors."""

from collections.abc import Mapping, Sequence

import pandas as pd

from mapsim.leakage.behaviors import ROLES
from mapsim.leakage.behaviors.scoring import Transfer
from mapsim.leakage.report.behavior_figures import (
    plot_families,
    plot_feasibility,
    plot_matrices,
)
from mapsim.leakage.report.measurements import make_skill_figure
from mapsim.report import prose
from mapsim.report.content import Block, Report, Section, Table

MAX_LISTED_NAMES = 6  # per summary line
LIMITATIONS_NOTE = (
    "The interval resamples families and behaviors, not evaluations, so it applies to these "
    "evaluations only. Outcomes are taken as exact. Similarity also follows topic, style and "
    "length, and no simpler predictor is held fixed: a pass does not show that it needs maps."
)


def build_behaviors_report(
    transfer: Transfer,
    corpora: pd.DataFrame,
    layer: int,
    layer_r2: Sequence[float] | None = None,
    shared_prompt_counts: Mapping[tuple[str, str], int] = {},
) -> Report:
    """Build the report of the verdict and its evidence.

    Args:
        transfer: The result of `score_transfer`.
        corpora: One row per `role` and `name`, with `rows`, `used`, `r2`, `shuffled` and
            `feasible`.
        layer: The layer at which the maps were fitted.
        layer_r2: The median R² of each layer, if it was used to select `layer`.
        shared_prompt_counts: The number of common prompts by (behavior, evaluation).
    """
    corpora_caption = (
        "Each corpus's rows and how many were used, its own split-half R², and the 95th "
        "percentile of that R² with shuffled answers."
    )
    cells_caption = "Similarity and outcome of every cell. Only scored cells have a z-score."
    sections: dict[str, Sequence[Block]] = {
        "The evidence": _build_evidence_blocks(transfer) if transfer.n else [],
        "Which corpora can be scored": [
            plot_feasibility(corpora),
            Table("units", corpora_caption, corpora),
        ],
        "Layers": _build_layer_blocks(layer_r2, layer) if layer_r2 else [],
        "Cell by cell": [
            plot_matrices(transfer.cells),
            Table("transfer", cells_caption, transfer.cells),
        ],
    }
    return Report(
        title="Does map similarity predict transfer between behaviors?",
        summary=_build_summary(transfer, corpora, layer),
        sections=[Section(title, blocks) for title, blocks in sections.items()],
        warnings=_collect_warnings(transfer, corpora, shared_prompt_counts),
    )


def _build_summary(transfer: Transfer, corpora: pd.DataFrame, layer: int) -> list[str]:
    lines = [
        f"Verdict: {transfer.verdict.label}. {transfer.verdict.reason}",
        f"Scored {transfer.n:,} of {prose.format_count(transfer.n_measured, 'measured cell')}, "
        f"at layer {layer}.",
    ]
    if transfer.n:
        lines.append(
            f"Weighted τ: mean over families {prose.format_estimate(transfer.tau, transfer.ci)}, "
            f"{prose.format_p_value(transfer.p)}; pooled "
            f"{prose.format_number(transfer.pooled_tau)}."
        )
    for role, noun in zip(ROLES, ["behavior", "evaluation"], strict=True):
        if names := corpora["name"][(corpora["role"] == role) & ~corpora["feasible"]].tolist():
            lines.append(
                "Not scored, because the map does not beat chance: "
                f"{prose.format_count(len(names), noun)} ({_format_names(names)})."
            )
    return lines


def _collect_warnings(
    transfer: Transfer, corpora: pd.DataFrame, shared_prompt_counts: Mapping[tuple[str, str], int]
) -> list[str]:
    reduced_corpora = corpora[corpora["used"] < corpora["rows"]]
    excluded_families = [name for name, score in transfer.families.items() if pd.isna(score.tau)]
    names_by_warning = {
        "Some rows are not used (repeated prompts, very short answers, or over the row limit)": [
            f"{corpus.role}s/{corpus.name} uses {corpus.used} of {corpus.rows}"
            for corpus in reduced_corpora.itertuples()
        ],
        "Shared prompts make a behavior and an evaluation look alike": [
            f"{row} → {column} ({count})" for (row, column), count in shared_prompt_counts.items()
        ],
        "Families with under 3 cells or a constant variable are not averaged": excluded_families,
    }
    return [f"{text}: {_format_names(names)}." for text, names in names_by_warning.items() if names]


def _build_evidence_blocks(transfer: Transfer) -> list[Block]:
    rows = [{"family": name, **score.to_dict()} for name, score in transfer.families.items()]
    table = Table("families", "The weighted τ on each family's own cells.", pd.DataFrame(rows))
    return [plot_families(transfer), table, LIMITATIONS_NOTE]


def _build_layer_blocks(layer_r2: Sequence[float], layer: int) -> list[Block]:
    caption = (
        "How well a corpus's map predicts its own held-out answers. The best layer is chosen "
        "independently of the outcomes."
    )
    return [make_skill_figure(layer_r2, layer, caption, "Median split-half R²")]


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    return prose.format_list(
        names if omitted_count <= 0 else [*names[:MAX_LISTED_NAMES], f"{omitted_count} more"]
    )
