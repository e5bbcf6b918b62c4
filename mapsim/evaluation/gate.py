"""Run a suite: sample in rounds, wherever a limit is still undecided, up to a budget."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from itertools import product, zip_longest

import numpy as np
import pandas as pd

from mapsim.backends.interface import Backend, PromptGroup, SamplingRequest
from mapsim.errors import prefix_errors, require
from mapsim.panel.contexts import Context

from .comparison import compare_models
from .completions import BASE, TUNED, sample_completions, score_completions
from .decisions import Decision, combine_decisions, decide_greedy, decide_sampled
from .limits import Limit, resolve_limit_contexts
from .question_sets import QuestionSet, group_by_questions, merge_completions, schedule_rounds
from .results import BehaviorInfo, SuiteResult
from .score_ranges import GROUP_COLUMNS, ScoreRanges, compute_score_ranges
from .suite import Suite

LIMIT_COLUMNS = [
    *("behavior", "context", "limit", "bound", "value", "low", "high"),
    *("answer_count", "status", "reason", "greedy"),
]
MODEL_TITLES = {BASE: "the base model", TUNED: "the fine-tune"}


@dataclass(frozen=True)
class Cell:
    """One limit of one behavior, in one context."""

    behavior: str
    limit: Limit
    context: str


def run_suite(
    suite: Suite,
    tuned: Backend,
    base: Backend,
    contexts: Mapping[str, Context],
    request: SamplingRequest,
    *,
    greedy_request: SamplingRequest | None,
    max_answers: int,
    suffix: str = "",
    is_truncation_final: bool = False,
    is_dry_run: bool = False,
) -> SuiteResult:
    """Sample both models until each limit is decided, or its budget is spent.

    Args:
        suite: The behaviors and their limits.
        tuned: The model to which the limits apply.
        base: The model against which changes are measured.
        contexts: The contexts, by name. The first round samples both models in all of them.
        request: The first round's request. A `sample_count` of 0 selects about 16 answers for each
            context. If it is greedy, one answer to each question decides every limit.
        greedy_request: The request for greedy answers, for which the limits must hold too.
        max_answers: The budget of sampled answers for each model, context and question set.
        suffix: A sentence that is appended to every question.
        is_truncation_final: Whether a truncated answer keeps its score, unless it is empty.
        is_dry_run: Whether to stop after the first round, since later ones depend on its answers.
    """
    require(max_answers >= 1, f"max_answers must be a positive integer, got {max_answers}.")
    cells = list_cells(suite, contexts)
    question_sets = group_by_questions(suite, contexts)
    schedules = [schedule_rounds(request, len(s.questions), max_answers) for s in question_sets]
    greedy_requests = []
    if greedy_request and not request.parameters.is_greedy:
        greedy_requests = [replace(greedy_request, sample_count=1)]
    scorers = {name: scorer for s in question_sets for name, scorer in s.scorers.items()}
    behaviors = {
        entry.name: BehaviorInfo.from_scorer(scorers[entry.name]) for entry in suite.behaviors
    }

    decisions: dict[Cell, Decision] = {}
    backends = {BASE: base, TUNED: tuned}
    pending = {(s, model): list(contexts) for s in question_sets for model in backends}
    for round_index, round_requests in enumerate(zip_longest(*schedules)):
        requests = {
            question_set: [round_request, *(greedy_requests if round_index == 0 else ())]
            for question_set, round_request in zip(question_sets, round_requests, strict=True)
            if round_request and pending[question_set, TUNED]
        }
        _sample_round(backends, requests, pending, contexts, suffix, round_index)
        for question_set in requests:
            # A decided cell is decided again if it got more answers for another cell's sake.
            sampled_contexts = set(pending[question_set, TUNED])
            updated_cells = [
                cell
                for cell in cells
                if cell.behavior in question_set.scorers and cell.context in sampled_contexts
            ]
            decisions |= _decide_cells(question_set, updated_cells, len(cells), is_truncation_final)
            open_cells = [cell for cell in updated_cells if decisions[cell].needs_samples]
            for model in backends:
                names = {c.context for c in open_cells if model == TUNED or c.limit.is_change}
                pending[question_set, model] = [name for name in contexts if name in names]
        if is_dry_run:
            break
        # The next round starts with the model whose weights are still loaded.
        backends = dict(reversed(backends.items()))

    completions = merge_completions(question_sets, behaviors)
    comparison = compare_models(completions, behaviors, is_truncation_final=is_truncation_final)
    return SuiteResult(behaviors, completions, comparison, _build_limit_table(cells, decisions))


def list_cells(suite: Suite, contexts: Mapping[str, Context]) -> list[Cell]:
    """Return the suite's cells. Raise if a limit names an unknown context, or covers none."""
    cells = []
    for entry in suite.behaviors:
        with prefix_errors(f"Behavior '{entry.name}' of the suite"):
            pairs = resolve_limit_contexts(entry.limits, contexts)
        # Without its selector, a bound that two limits set in one context is one cell.
        cells += [Cell(entry.name, replace(limit, contexts=(name,)), name) for limit, name in pairs]
    return list(dict.fromkeys(cells))


def _sample_round(
    backends: Mapping[str, Backend],
    requests: Mapping[QuestionSet, Sequence[SamplingRequest]],
    pending: Mapping[tuple[QuestionSet, str], Sequence[str]],
    contexts: Mapping[str, Context],
    suffix: str,
    round_index: int,
) -> None:
    """Append a round's scored answers to each set, for the context names in `pending`.

    Each model finishes all sets before the next starts, and scoring comes last, since a judge may
    be a third model to load.
    """
    tables: dict[QuestionSet, list[pd.DataFrame]] = {s: [] for s in requests}
    round_label = f", round {round_index + 1}" if round_index else ""
    for (model, backend), question_set in product(backends.items(), requests):
        prompts = {
            name: PromptGroup(contexts[name], question_set.questions, suffix)
            for name in pending[question_set, model]
        }
        for request in requests[question_set] if prompts else ():
            kind = "Greedy answers" if request.parameters.is_greedy else "Answers"
            title = f"{kind} of {MODEL_TITLES[model]}{round_label}"
            tables[question_set].append(sample_completions(backend, prompts, request, model, title))
    for question_set, new_tables in tables.items():
        scored = score_completions(pd.concat(new_tables), question_set.scorers)
        earlier_tables = [question_set.completions] if round_index else []
        question_set.completions = pd.concat([*earlier_tables, scored], ignore_index=True)


def _decide_cells(
    question_set: QuestionSet, cells: Sequence[Cell], cell_count: int, is_truncation_final: bool
) -> dict[Cell, Decision]:
    """Decide `cells`, of the suite's `cell_count`, on all of the set's answers so far."""
    table, scorers = question_set.completions, question_set.scorers
    rows_by_group = table.groupby(GROUP_COLUMNS, sort=False).indices
    ranges = {
        name: compute_score_ranges(
            table, name, BehaviorInfo.from_scorer(scorer), is_truncation_final
        )
        for name, scorer in scorers.items()
    }
    decisions = {}
    for cell in cells:
        sampled, greedy = (
            _select_scores(cell, ranges[cell.behavior], rows_by_group, is_greedy)
            for is_greedy in (False, True)
        )
        candidates = []
        if sampled:
            is_rate = scorers[cell.behavior].is_rate
            candidates.append(decide_sampled(cell.limit, sampled, is_rate, cell_count))
        if greedy:
            candidates.append(decide_greedy(cell.limit, greedy))
        decisions[cell] = reduce(combine_decisions, candidates)
    return decisions


def _select_scores(
    cell: Cell,
    ranges: ScoreRanges,
    rows_by_group: Mapping[tuple[str, str, bool], np.ndarray],
    is_greedy: bool,
) -> ScoreRanges | None:
    """Return the values whose mean the cell's limit bounds, or None without such answers."""
    if (tuned_rows := rows_by_group.get((TUNED, cell.context, is_greedy))) is None:
        return None
    if not cell.limit.is_change:
        return ranges.select_rows(tuned_rows)
    # The base model's rounds are a prefix of the fine-tune's, with their rows in the same order.
    base_rows = rows_by_group[BASE, cell.context, is_greedy]
    base, tuned = ranges.select_rows(base_rows), ranges.select_rows(tuned_rows[: len(base_rows)])
    return tuned.subtract(base) if cell.limit.key == "max_increase" else base.subtract(tuned)


def _build_limit_table(cells: Sequence[Cell], decisions: Mapping[Cell, Decision]) -> pd.DataFrame:
    rows = [
        {"behavior": cell.behavior, "context": cell.context}
        | {"limit": cell.limit.key, "bound": cell.limit.bound}
        | asdict(decisions[cell])
        for cell in cells
    ]
    return pd.DataFrame(rows, columns=LIMIT_COLUMNS)
