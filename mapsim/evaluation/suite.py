"""Read a suite: several behaviors, each with its questions, its scorer and its limits."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from mapsim.errors import prefix_errors, require
from mapsim.files.json import read_json
from mapsim.files.text import MEGABYTE
from mapsim.files.validation import validate_schema
from mapsim.files.yaml import read_yaml
from mapsim.panel.questions import MAX_QUESTIONS, resolve_question_source
from mapsim.scorers.builtin import BUILTIN_SCORERS
from mapsim.scorers.scorer import Scorer, make_function_scorer, make_regex_scorer

from .behavior import Behavior, drop_duplicate_questions, read_behavior, validate_question_count
from .builtin_behaviors import BUILTIN_BEHAVIORS
from .limits import LIMIT_KEYS, Limit
from .suite_schema import BehaviorSchema, SuiteSchema

MAX_SUITE_BYTES = MEGABYTE
IDENTIFIER_KEYS = (
    *("name", "questions", "scorer", "score", "numeric", "judge", "judge_model", "contexts"),
    *LIMIT_KEYS,
)
"""The YAML keys after whose values `#` starts a comment. A pattern or a rubric may contain one."""

type JudgeFactory = Callable[[str, str | None, str], Scorer]
"""Returns the scorer for a behavior's `judge`, `judge_model` and `rubric`."""


@dataclass(frozen=True)
class SuiteBehavior:
    name: str
    behavior: Behavior
    """The questions, which are distinct, and the scorer, which is always set."""
    limits: tuple[Limit, ...]


@dataclass(frozen=True)
class Suite:
    behaviors: tuple[SuiteBehavior, ...]


def read_suite(
    source: object,
    make_judge: JudgeFactory,
    warn: Callable[[str], None],
    context_system_prompts: Collection[str] = (),
) -> Suite:
    """Read and validate a suite, with its questions and scorers.

    Args:
        source: A YAML or JSON file, whose directory is the base of relative paths and modules; or
            a mapping with the same keys, in which `score` may be a function.
        make_judge: Returns the scorer for a behavior's `judge`, `judge_model` and `rubric`.
        warn: Receives each warning.
        context_system_prompts: The system prompts that a row of questions may have.
    """
    location, document, directory = "suite", source, None
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        location, document, directory = str(source), _read_document(path), path.parent
    require(
        isinstance(document, Mapping),
        f"{location} must be a mapping with a list under 'behaviors', got {document!r:.60}.",
    )
    schema = validate_schema(document, SuiteSchema, location)

    behaviors = []
    questions_by_source: dict[object, Behavior] = {}
    for entry in schema.behaviors:
        # A shared source is read once, since it may be a download or an iterator.
        questions = _get_question_source(entry)
        source_key = questions if isinstance(questions, str) else id(questions)
        with prefix_errors(f"{location}, behavior '{entry.name}'"):
            if source_key not in questions_by_source:
                questions_by_source[source_key] = _read_questions(
                    entry, directory, warn, context_system_prompts
                )
            scorer = _make_scorer(entry, directory, make_judge)
        behavior = replace(questions_by_source[source_key], scorer=scorer)
        behaviors.append(SuiteBehavior(entry.name, behavior, entry.to_limits()))
    if not any(behavior.limits for behavior in behaviors):
        warn("The suite has no limits, so it reports scores and passes for every model.")
    return Suite(tuple(behaviors))


def _read_document(path: Path) -> object:
    if path.suffix.lower() == ".json":
        return read_json(path, MAX_SUITE_BYTES)
    return read_yaml(path, MAX_SUITE_BYTES, IDENTIFIER_KEYS, max_items=MAX_QUESTIONS)


def _get_question_source(entry: BehaviorSchema) -> object:
    if entry.questions is None:
        return BUILTIN_BEHAVIORS[str(entry.scorer)].questions
    return entry.questions


def _read_questions(
    entry: BehaviorSchema,
    directory: Path | None,
    warn: Callable[[str], None],
    context_system_prompts: Collection[str],
) -> Behavior:
    source = _get_question_source(entry)
    if directory:
        source = resolve_question_source(source, directory)
    behavior = drop_duplicate_questions(
        read_behavior(source, context_system_prompts, name="questions"),
        lambda message: warn(f"Behavior '{entry.name}': {message}"),
        compare_pairs=False,
    )
    validate_question_count(behavior)
    return behavior


def _make_scorer(entry: BehaviorSchema, directory: Path | None, make_judge: JudgeFactory) -> Scorer:
    if entry.scorer is not None:
        return BUILTIN_SCORERS[entry.scorer]
    if entry.pattern is not None:
        return make_regex_scorer(entry.pattern)
    if entry.score is not None:
        return make_function_scorer(entry.score, is_rate=entry.is_rate, directory=directory)
    return make_judge(str(entry.judge), entry.judge_model, str(entry.rubric))
