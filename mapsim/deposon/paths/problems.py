"""Load problems from a file: GSM8K, StrategyQA, or questions with their decompositions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mapsim.deposon.paths.builder import build_arithmetic_graph, build_yes_no_graph
from mapsim.deposon.paths.decomposition import parse_decomposition
from mapsim.deposon.paths.graph import Graph
from mapsim.deposon.paths.gsm8k import parse_steps
from mapsim.deposon.paths.settings import PathRules
from mapsim.deposon.values import Number, parse_answer, parse_number
from mapsim.errors import MapsimError, prefix_errors, require
from mapsim.files.json import read_json
from mapsim.files.records import read_records
from mapsim.files.text import read_text
from mapsim.files.validation import LowercaseKeyDict, StrictModel, validate_schema

MAX_PROBLEMS = 20_000
PROBLEM_LIST_KEYS = ("problems", "examples", "cases")
GOLD_ANSWER_FLAG = "the steps hold no answer, so the true chain was given the correct one"


class _TargetScoresSchema(StrictModel, extra="ignore"):
    yes: Number
    no: Number


class _ProblemSchema(StrictModel, extra="ignore"):
    question: str = ""
    input: Any = ""
    answer: Any = None
    gold: Any = None
    target_scores: _TargetScoresSchema | None = None  # StrategyQA in BIG-bench
    decomposition: Any = None


@dataclass(frozen=True)
class Problem:
    set_name: str
    """The name of the problem set: the file's stem, `simple` or `trap`."""
    question: str
    gold: float | bool
    graph: Graph | None
    missing_graph_reason: str | None = None
    """Why `graph` is None. It is written to the ledger, and the problem counts as incorrect."""


def read_problems(path: Path, rules: PathRules, limit: int | None = None) -> list[Problem]:
    """Read the first `limit` problems of a JSON, JSON Lines, Parquet or CSV file (None: all)."""
    rows = list(_read_rows(path))[:limit]
    require(rows, f"{path} contains no problems.")
    require(
        len(rows) <= MAX_PROBLEMS,
        f"{path} has {len(rows):,} problems, and the limit is {MAX_PROBLEMS:,}. Set limit=.",
    )
    problems = []
    for location, row in rows:
        with prefix_errors(location):
            problems.append(
                _build_problem(
                    path.stem, validate_schema(row, _ProblemSchema, "the problem"), rules
                )
            )
    return problems


def _read_rows(path: Path) -> Iterable[tuple[str, object]]:
    """Return (location, row) pairs from a record file, or from a JSON object or its row list."""
    text = "" if path.suffix.lower() in (".parquet", ".pq") else read_text(path).strip()
    if not text.startswith("{") or re.match(r".*\}\s*\n", text):
        return ((row.location, row.fields) for row in read_records(path, "problems"))
    document = validate_schema(read_json(path), LowercaseKeyDict, str(path))
    rows = next(
        (document[key] for key in PROBLEM_LIST_KEYS if isinstance(document.get(key), list)),
        [document],
    )
    return ((f"{path}, row {row_number}", row) for row_number, row in enumerate(rows, start=1))


def _build_problem(set_name: str, row: _ProblemSchema, rules: PathRules) -> Problem:
    question, answer = row.question or row.input, row.gold if row.answer is None else row.answer
    if row.target_scores:
        answer = row.target_scores.yes > row.target_scores.no
    require(
        isinstance(question, str) and question.strip(),
        "the problem has no 'question', or it is empty.",
    )
    require(answer is not None, "the problem has no 'answer'.")
    solution, separator, final_answer = (
        answer.rpartition("####") if isinstance(answer, str) else ("", "", "")
    )
    gold = (
        parse_number(final_answer, "the answer after ####")
        if separator
        else parse_answer(answer, "the answer")
    )
    decomposition = row.decomposition
    if (
        isinstance(decomposition, list) and decomposition and isinstance(gold, bool)
    ):  # StrategyQA's sub-questions
        graph = build_yes_no_graph(
            list(map(str, decomposition)), gold, not gold, (GOLD_ANSWER_FLAG,)
        )
        return Problem(set_name, question, gold, graph)
    if decomposition:
        return Problem(set_name, question, gold, parse_decomposition(decomposition, rules))
    if not separator:
        return Problem(set_name, question, gold, None, "the file gives no decomposition.")
    try:
        return Problem(
            set_name, question, gold, build_arithmetic_graph(parse_steps(solution), rules)
        )
    except MapsimError as error:  # GSM8K has unparsable solutions, so this is not a file error.
        return Problem(set_name, question, gold, None, str(error))
