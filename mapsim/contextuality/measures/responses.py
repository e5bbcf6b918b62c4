"""Build an empirical model from a table with one row per respondent, pattern or context."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import product

import pandas as pd

from mapsim.errors import MapsimError, prefix_errors, require, require_choice
from mapsim.files.delimited import validate_columns
from mapsim.files.frames import TableSource, get_table_name, read_labeled_matrix
from mapsim.files.numbers import MISSING_VALUES, format_cell_location, is_text, parse_numbers

from .fractions import check_size
from .model import EmpiricalModel
from .scenario import make_scenario

COUNT_COLUMNS = ("count", "counts", "n", "frequency", "freq", "respondents")
CONTEXT_COLUMNS = ("context", "condition", "order")
METADATA_COLUMN_PATTERN = re.compile(
    r"(.*[ _])?(id|index|respondent|participant|subject|trial|notes?|comments?)|"
)
"""Identifier and comment columns, which are never inferred to be observables."""
QUESTION_PATTERN = re.compile("question|observable|setting")
ANSWER_WORDS = ("answer", "outcome", "response", "result")
JOINT_OUTCOMES = [
    ["".join(pair) for pair in product(symbols, repeat=2)] for symbols in ("01", "+-", "yn")
]
MAX_OUTCOMES = 10
"""A column with more distinct values is an observable only if `observables` names it."""
MAX_ANSWER_PATTERNS = 2_000

Answers = dict[str, str]
"""One respondent's answers, by observable."""
Context = tuple[object, tuple[str, ...]]
"""A label, and the observables that were answered under it."""


def read_responses(table: TableSource, observables: Sequence[str] = ()) -> EmpiricalModel:
    """Build the model of a table in any of the three layouts of docs/contextuality-measures.md.

    Args:
        table: A path or an in-memory table.
        observables: The answer columns. If empty, they are inferred.
    """
    location, frame = get_table_name(table), read_labeled_matrix(table)
    require(len(frame), f"{location} has a header but no rows.")
    frame.columns = frame.columns.str.lower()
    frame = frame.loc[:, frame.columns != ""]
    validate_columns(location, list(frame.columns), [])
    for outcome_columns in JOINT_OUTCOMES:
        if set(outcome_columns) <= set(frame.columns):
            return _parse_context_rows(location, frame, outcome_columns)
    count_columns = [
        name for name in COUNT_COLUMNS if name in frame and name not in map(str.lower, observables)
    ]
    weights = (
        _parse_counts(location, frame, count_columns[0]) if count_columns else [1] * len(frame)
    )
    frame = _normalize_cells(frame.drop(columns=count_columns[:1]))
    column_pairs = [] if observables else _find_paired_columns(frame)
    labels, answers, used_columns = (
        _parse_paired_columns(frame, column_pairs)
        if column_pairs
        else _parse_observable_columns(frame, observables)
    )
    with prefix_errors(location):
        model = _count_responses(labels, answers, weights)
    if ignored_columns := [
        name
        for name in frame
        if name not in used_columns and not METADATA_COLUMN_PATTERN.fullmatch(name)
    ]:
        hint = (
            "" if column_pairs else " Name the observables with observables=[...] if that is wrong."
        )
        model.notes.append(f"These columns are not read: {', '.join(ignored_columns)}.{hint}")
    return model


def _parse_numeric_columns(location: str, frame: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    numbers, errors = parse_numbers(location, frame[columns], frame.attrs.get("separator", ","))
    for name in columns:
        require(name in numbers, errors.get(name, ""))
        for row in numbers.index[numbers[name].isna()]:
            raise MapsimError(
                f"{format_cell_location(location, frame, row, name)} is empty, expected a number."
            )
    return numbers


def _parse_counts(location: str, frame: pd.DataFrame, column: str) -> list[int]:
    counts = _parse_numeric_columns(location, frame, [column])[column]
    for row in counts.index[(counts < 0) | (counts % 1 != 0)]:
        raise MapsimError(
            f"{format_cell_location(location, frame, row, column)}: expected a non-negative "
            "integer, got "
            f"{counts[row]:g}."
        )
    return list(map(int, counts))


def _parse_context_rows(
    location: str, frame: pd.DataFrame, outcome_columns: list[str]
) -> EmpiricalModel:
    """Parse the layout with one row per context: its two observables and four numbers."""
    text_columns = [name for name in frame if name not in outcome_columns and is_text(frame[name])]
    observable_columns = ["context"] if "context" in text_columns else text_columns[:2]
    observable_columns.sort(key=lambda name: bool(re.search("second|2$", name)))
    contexts = frame[observable_columns].to_numpy().tolist()
    if len(observable_columns) == 1:
        contexts = [re.findall(r"[^\s,;&/|()]+", cell) for (cell,) in contexts]
    for row, context in zip(frame.index, contexts, strict=True):
        require(
            len(context) == 2 and all(context),
            f"{location}, {frame.index.name} {row}: name the context's two observables, in two "
            "columns or as 'a b' in one.",
        )
    sample_sizes = next(
        (_parse_counts(location, frame, name) for name in COUNT_COLUMNS if name in frame), None
    )
    table = _parse_numeric_columns(location, frame, outcome_columns).to_numpy()
    with prefix_errors(location):
        model = EmpiricalModel(contexts, table, respondents=sample_sizes)
    if ignored_columns := [
        name
        for name in frame
        if name not in (*outcome_columns, *observable_columns, *COUNT_COLUMNS)
    ]:
        model.notes.append(f"These columns are not read: {', '.join(ignored_columns)}.")
    return model


def _normalize_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Canonicalize each cell: `Yes` to `yes`, `+1` and `1.0` to `1`, and a missing value to ""."""
    cells = set(map(str, frame.to_numpy().ravel()))
    missing = MISSING_VALUES - {"none", *(["-"] if "+" in cells else [])}
    normalized = {
        cell: re.sub(r"^\+?(-?\d+)([.,]0+)?$", r"\1", cell.lower().replace("−", "-"))
        for cell in cells
    }
    return frame.map(lambda cell: "" if (word := normalized[str(cell)]) in missing else word)


def _find_paired_columns(frame: pd.DataFrame) -> list[tuple[str, str]]:
    """Return the (question column, answer column) pairs of the table, if it has any."""
    if {"x", "y", "a", "b"} <= set(frame) and (frame[["x", "y", "a", "b"]] != "").all(axis=None):
        return [("x", "a"), ("y", "b")]  # The notation of Bell experiments.
    pairs = [(name, QUESTION_PATTERN.sub(word, name)) for name in frame for word in ANSWER_WORDS]
    return sorted(
        (question, answer) for question, answer in pairs if answer != question and answer in frame
    )


def _parse_paired_columns(
    frame: pd.DataFrame, column_pairs: list[tuple[str, str]]
) -> tuple[list[object], list[Answers], list[str]]:
    """Return each row's context label and answers, and the columns that were used."""
    # Prefix a Bell setting with its party's column. A question is one observable in any column.
    questions = pd.DataFrame(
        {
            name: f"{name}=" + frame[name] if "setting" in name or name in "xy" else frame[name]
            for name, _ in column_pairs
        }
    ).where(frame[[name for name, _ in column_pairs]] != "", "")
    labels = list(questions.itertuples(index=False, name=None))
    answer_rows = frame[[name for _, name in column_pairs]].itertuples(index=False, name=None)
    answers = [
        {name: answer for name, answer in zip(names, row, strict=True) if name and answer}
        for names, row in zip(labels, answer_rows, strict=True)
    ]
    return labels, answers, [name for pair in column_pairs for name in pair]


def _parse_observable_columns(
    frame: pd.DataFrame, observables: Sequence[str]
) -> tuple[list[object], list[Answers], list[str]]:
    """Like `_parse_paired_columns`, for the layout with one column per observable."""
    names = [name.strip().lower() for name in observables]
    for name in names:
        require_choice("column in observables:", name, list(frame.columns))
    label_columns = [name for name in CONTEXT_COLUMNS if name in frame and name not in names][:1]
    if not names:
        names = [
            name
            for name in frame
            if name not in CONTEXT_COLUMNS and not METADATA_COLUMN_PATTERN.fullmatch(name)
        ]
        names = [
            name for name in names if 0 < frame[name][frame[name] != ""].nunique() <= MAX_OUTCOMES
        ]
        # If several columns are often empty, the complete ones are respondent attributes.
        sparse_columns = [name for name in names if (frame[name] == "").mean() > 0.1]
        names = sparse_columns if len(sparse_columns) > 1 else names
    rows = frame[sorted(names)].to_dict("records") if names else [{}] * len(frame)
    answers = [{name: answer for name, answer in row.items() if answer} for row in rows]
    return (
        frame[label_columns[0]].tolist() if label_columns else [""] * len(frame),
        answers,
        [*names, *label_columns],
    )


def _select_complete_contexts(sample_sizes: dict[Context, int]) -> list[Context]:
    """Drop the contexts whose observables are a strict subset of another's with the same label."""
    hint = "Name the observables with observables=[...], or the contexts in a column 'context'."
    require(
        len(sample_sizes) <= MAX_ANSWER_PATTERNS,
        f"the rows form {len(sample_sizes):,} contexts, expected at most "
        f"{MAX_ANSWER_PATTERNS:,}. {hint}",
    )
    complete_contexts = []
    for (label, names), size in sample_sizes.items():
        supersets = {
            superset: n
            for (other_label, superset), n in sample_sizes.items()
            if other_label == label and {*names} < {*superset}
        }
        if names and not supersets:
            complete_contexts.append((label, names))
        elif names and size > sum(supersets.values()):
            superset = ", ".join(next(iter(supersets)))
            raise MapsimError(
                f"more respondents answered only {', '.join(names)} than {superset}. {hint}"
            )
    require(
        len(complete_contexts) > 1,
        f"expected at least 2 contexts, got {len(complete_contexts)}. Give each observable a "
        "column, empty where it was not asked; or add a column 'context'; or use question_1, "
        "answer_1, question_2, answer_2.",
    )
    return sorted(complete_contexts)


def _count_responses(
    labels: list[object], answers: list[Answers], weights: list[int]
) -> EmpiricalModel:
    """Count the joint outcomes of each context, weighting each row by its respondent count."""
    joint_counts: dict[Context, Counter] = defaultdict(Counter)
    for label, row, weight in zip(labels, answers, weights, strict=True):
        joint_counts[label, tuple(row)][tuple(row.values())] += weight
    complete_contexts = _select_complete_contexts(
        {key: counter.total() for key, counter in joint_counts.items()}
    )
    observed_outcomes = defaultdict(set)
    for key in complete_contexts:
        for joint_outcome in joint_counts[key]:
            for name, answer in zip(key[1], joint_outcome, strict=True):
                observed_outcomes[name].add(answer)
    # Give a constant observable a second, unobserved outcome.
    outcomes = {
        name: sorted(values) if len(values) > 1 else [*values, ""]
        for name, values in observed_outcomes.items()
    }
    contexts = [names for _, names in complete_contexts]
    check_size(make_scenario(contexts, outcomes))
    table = [
        [
            joint_counts[key][joint_outcome]
            for joint_outcome in product(*map(outcomes.__getitem__, key[1]))
        ]
        for key in complete_contexts
    ]
    model = EmpiricalModel(contexts, table, outcomes, respondents=list(map(sum, table)))
    if dropped_count := sum(weights) - sum(map(sum, table)):
        model.notes.append(
            f"Dropped for a missing answer: {dropped_count:,} of {sum(weights):,} respondents."
        )
    model.notes += [
        f"'{name}' has {len(values)} outcomes: {', '.join(values):.200}."
        for name, values in outcomes.items()
        if len(values) > 2
    ]
    return model
