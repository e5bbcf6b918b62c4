"""Compare the fine-tune with the base model, by behavior and context."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from mapsim.stats.proportions import (
    Estimate,
    compute_mean_ci,
    compute_paired_difference_ci,
    compute_wilson_ci,
    nanmean,
)

from .completions import BASE, TUNED, get_error_column
from .results import BehaviorInfo
from .score_ranges import compute_score_ranges

COMPARISON_COLUMNS = [
    *("behavior", "context"),
    *(f"{name}{end}" for name in (BASE, TUNED, "change") for end in ("", "_low", "_high")),
    *("base_greedy", "tuned_greedy", "answer_count", "truncated"),
]
SCORE_COLUMNS = ["estimate", "lower", "upper"]


def compare_models(
    completions: pd.DataFrame,
    behaviors: Mapping[str, BehaviorInfo],
    *,
    is_truncation_final: bool = False,
) -> pd.DataFrame:
    """Return `SuiteResult.comparison`, in the order of the behaviors and of the table's contexts.

    Every question has the same weight. The intervals treat the questions as a sample, and cover
    every score that an unscored or truncated answer could have had.

    Args:
        completions: The scored table. If all of it is greedy, those answers fill every column.
        behaviors: The score columns to compare.
        is_truncation_final: Whether a truncated answer keeps its score, unless it is empty.
    """
    tables = []
    for name, info in behaviors.items():
        rows = completions[completions[name].notna() | completions[get_error_column(name)].notna()]
        ranges = compute_score_ranges(rows, name, info, is_truncation_final)
        scores = rows[["model", "context", "question", "greedy", "truncated"]].assign(
            estimate=ranges.estimate, lower=ranges.lower, upper=ranges.upper
        )
        if len(scores):
            tables.append(_compare_behavior(scores, info.is_rate).assign(behavior=name))
    table = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return table.reindex(columns=COMPARISON_COLUMNS)


def _compare_behavior(scores: pd.DataFrame, is_rate: bool) -> pd.DataFrame:
    """Return one row per context, from one behavior's rows with their `SCORE_COLUMNS`."""
    context_ids, context_names = pd.factorize(scores["context"])
    question_ids, _ = pd.factorize(scores["question"])
    is_tuned, is_greedy = scores["model"].eq(TUNED).to_numpy(), scores["greedy"].to_numpy(bool)
    indices = np.stack([is_tuned.astype(int), context_ids, question_ids])
    values, context_count = scores[SCORE_COLUMNS].to_numpy(float), len(context_names)
    is_compared = is_greedy if is_greedy.all() else ~is_greedy

    columns = {name: np.full(context_count, np.nan) for name in COMPARISON_COLUMNS[2:]}
    for ids, base, tuned in _build_arrays(indices[:, is_compared], values[is_compared]):
        for name, column in _estimate_columns(base, tuned, is_rate).items():
            columns[name][ids] = column
    for ids, base, tuned in _build_arrays(indices[:, is_greedy], values[is_greedy]):
        columns["base_greedy"][ids] = nanmean(nanmean(base[0]))
        columns["tuned_greedy"][ids] = nanmean(nanmean(tuned[0]))

    is_counted = is_compared & is_tuned
    is_truncated = is_counted & scores["truncated"].to_numpy(bool)
    columns["answer_count"] = np.bincount(context_ids[is_counted], minlength=context_count)
    truncated_counts = np.bincount(context_ids[is_truncated], minlength=context_count)
    columns["truncated"] = truncated_counts / np.maximum(columns["answer_count"], 1)
    return pd.DataFrame({"context": context_names, **columns})


def _build_arrays(
    indices: np.ndarray, values: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Scatter rows into dense arrays, one pair for all contexts with the same sample count.

    One array for all contexts would pad each to the largest sample count.

    Args:
        indices: (3, row_count) Each row's model (1 for the fine-tune), context and question.
        values: (row_count, 3) Each row's `SCORE_COLUMNS`.

    Returns:
        Context ids, with an array for the base model and one for the fine-tune. Those have the
        shape (3, context_count, question_count, sample_count), with NaN for missing answers.
    """
    if not len(values):
        return []
    model_ids, context_ids, question_ids = indices
    prompt_ids = np.ravel_multi_index(tuple(indices), indices.max(1) + 1)
    sample_ids = pd.Series(prompt_ids).groupby(prompt_ids).cumcount()
    sample_counts = sample_ids.groupby(context_ids).transform("max") + 1
    arrays = []
    for sample_count, rows in sample_counts.groupby(sample_counts).indices.items():
        positions, ids = pd.factorize(context_ids[rows])
        shape = (2, len(SCORE_COLUMNS), len(ids), question_ids.max() + 1, sample_count)
        array = np.full(shape, np.nan)
        samples = sample_ids.to_numpy()[rows]
        array[model_ids[rows], :, positions, question_ids[rows], samples] = values[rows]
        arrays.append((ids, array[0], array[1]))
    return arrays


def _estimate_columns(base: np.ndarray, tuned: np.ndarray, is_rate: bool) -> dict[str, np.ndarray]:
    """Return the `base`, `tuned` and `change` columns, from the arrays of `_build_arrays`."""
    # The lowest change subtracts the base model's highest scores.
    subtrahend = base[[0, 2, 1]]
    if is_rate:
        estimates = {
            BASE: list(map(compute_wilson_ci, base)),
            TUNED: list(map(compute_wilson_ci, tuned)),
            "change": list(map(compute_paired_difference_ci, subtrahend, tuned, strict=True)),
        }
    else:
        tuned_means = _compute_question_means(tuned)
        question_means = {
            BASE: _compute_question_means(base),
            TUNED: tuned_means,
            "change": tuned_means - _compute_question_means(subtrahend),
        }
        estimates = {
            name: list(map(_compute_numeric_ci, means)) for name, means in question_means.items()
        }
    columns: dict[str, np.ndarray] = {}
    for name, candidates in estimates.items():
        low = np.fmin.reduce([candidate.low for candidate in candidates])
        high = np.fmax.reduce([candidate.high for candidate in candidates])
        columns |= Estimate(candidates[0].value, low, high).to_columns(name)
    return columns


def _compute_question_means(scores: np.ndarray) -> np.ndarray:
    """Return the means over the last axis, which ignore NaN but not infinite values."""
    with np.errstate(invalid="ignore"):
        return np.nansum(scores, -1) / (~np.isnan(scores)).sum(-1)


def _compute_numeric_ci(question_means: np.ndarray) -> Estimate:
    """Return Student's interval, with an infinite end where a question's mean is unbounded."""
    value, low, high = compute_mean_ci(np.where(np.isinf(question_means), np.nan, question_means))
    return Estimate(
        value,
        np.where(np.isneginf(question_means).any(1), -np.inf, low),
        np.where(np.isposinf(question_means).any(1), np.inf, high),
    )
