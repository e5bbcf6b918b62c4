"""The schema of a suite file. Every key is validated, so that a typo never drops a limit."""

import re
from collections.abc import Callable, Mapping
from itertools import product
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from mapsim.backends.access import validate_endpoint_url
from mapsim.errors import MapsimError
from mapsim.files.validation import StrictModel
from mapsim.panel.contexts import MAX_CONTEXTS, Text
from mapsim.scorers.builtin import BUILTIN_SCORERS

from .completions import COMPLETION_COLUMNS, get_error_column
from .limits import CHANGE_KEYS, LIMIT_KEYS, MEAN_KEYS, RATE_KEYS, Limit

MAX_BEHAVIORS, MAX_LIMIT_ENTRIES, MAX_NAME_LENGTH = 100, 1000, 100
SCORER_KEYS = ("scorer", "pattern", "score", "judge")
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def _check_bound_type(value: object) -> object:
    if isinstance(value, bool) or (isinstance(value, str) and "%" in value):
        raise ValueError(f"expected a number, such as 0.05 for 5%, got {value!r:.60}")
    return value


def _check_not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError(f"expected text that is not blank, got {text!r:.60}")
    return text


def _check_contexts_type(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() in ("all", "others"):
        return value.strip().lower()
    if not isinstance(value, list | tuple) or not 1 <= len(value) <= MAX_CONTEXTS:
        raise ValueError(
            f"expected all, others, or a list of 1 to {MAX_CONTEXTS:,} context names in brackets, "
            f"got {value!r:.60}"
        )
    return value


def _check_score_type(value: object) -> object:
    if not (callable(value) or (isinstance(value, str) and value.strip())):
        raise ValueError(f"expected module:function, got {value!r:.60}")
    return value


Bound = Annotated[float, BeforeValidator(_check_bound_type)]
NonBlankText = Annotated[Text, AfterValidator(_check_not_blank)]
Identifier = Annotated[NonBlankText, AfterValidator(str.strip)]
ContextSelector = Annotated[
    tuple[Identifier, ...] | Literal["all", "others"], BeforeValidator(_check_contexts_type)
]
ScoreFunction = Annotated[str | Callable[[str, str], float], BeforeValidator(_check_score_type)]


class _NonNullModel(StrictModel):
    """Rejects null, which `StrictModel` ignores. YAML parses `{max_rate:0.1}` as a null key."""

    @model_validator(mode="before")
    @classmethod
    def _reject_null_values(cls, value: object) -> object:
        for key, item in value.items() if isinstance(value, Mapping) else ():
            if item is None:
                raise ValueError(
                    f"{str(key)!r:.60} has no value. Write 'key: value' with a space after the "
                    "colon and a decimal point in a number, or remove the key"
                )
        return value


class LimitSchema(_NonNullModel):
    contexts: ContextSelector = "all"
    min_rate: Bound | None = None
    max_rate: Bound | None = None
    min_mean: Bound | None = None
    max_mean: Bound | None = None
    max_increase: Bound | None = None
    max_decrease: Bound | None = None

    @model_validator(mode="after")
    def _require_bound(self) -> Self:
        if not self.to_limits():
            raise ValueError(f"expected at least one of {', '.join(LIMIT_KEYS)}")
        return self

    def to_limits(self) -> list[Limit]:
        """Return one limit for each bound that is set."""
        contexts = self.contexts
        if not isinstance(contexts, str):
            contexts = tuple(dict.fromkeys(contexts))
        bounds = {key: getattr(self, key) for key in LIMIT_KEYS}
        return [Limit(key, bound, contexts) for key, bound in bounds.items() if bound is not None]


class BehaviorSchema(_NonNullModel):
    name: Identifier
    questions: Any = None
    scorer: Annotated[Identifier, AfterValidator(str.lower)] | None = None
    pattern: Annotated[Text, Field(min_length=1)] | None = None
    score: ScoreFunction | None = None
    numeric: StrictBool | None = None
    judge: Identifier | None = None
    judge_model: Identifier | None = None
    rubric: NonBlankText | None = None
    limits: Annotated[list[LimitSchema], Field(max_length=MAX_LIMIT_ENTRIES)] = Field([])

    @property
    def is_rate(self) -> bool:
        return BUILTIN_SCORERS[self.scorer].is_rate if self.scorer else not self.numeric

    def to_limits(self) -> tuple[Limit, ...]:
        return tuple(dict.fromkeys(limit for entry in self.limits for limit in entry.to_limits()))

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if len(self.name) > MAX_NAME_LENGTH or CONTROL_CHARACTER.search(self.name):
            raise ValueError(
                f"name must be one line of at most {MAX_NAME_LENGTH} printable characters, got "
                f"{self.name!r:.120}"
            )
        self._validate_scorer()
        self._validate_judge()
        for number, entry in enumerate(self.limits, start=1):
            for limit in entry.to_limits():
                if error := _get_bound_error(limit, self.is_rate):
                    raise ValueError(f"limit {number} of '{self.name}': {error}")
        _validate_bound_order(self.to_limits())
        return self

    def _validate_scorer(self) -> None:
        keys = [key for key in SCORER_KEYS if getattr(self, key) is not None]
        if len(keys) != 1:
            raise ValueError(
                f"'{self.name}' needs exactly one of {', '.join(SCORER_KEYS)}, got "
                f"{' and '.join(keys) or 'none'}"
            )
        if self.scorer and self.scorer not in BUILTIN_SCORERS:
            raise ValueError(
                f"scorer must be one of {', '.join(BUILTIN_SCORERS)}, got {self.scorer!r:.60}. "
                "For your own function, write score: module:function"
            )
        if self.questions is None and not self.scorer:
            raise ValueError(
                f"'{self.name}' needs 'questions', which only a built-in scorer has by default"
            )
        is_numeric_builtin = bool(self.scorer) and not self.is_rate
        if self.score is None and self.numeric not in (None, is_numeric_builtin):
            raise ValueError(
                f"numeric: {str(self.numeric).lower()} applies to a function under score, and "
                f"'{self.name}' has {keys[0]}"
            )

    def _validate_judge(self) -> None:
        if bool(self.judge) != bool(self.rubric):
            raise ValueError("judge (a model) and rubric (its yes-or-no question) go together")
        is_endpoint = "://" in (self.judge or "")
        if is_endpoint:
            try:
                validate_endpoint_url(str(self.judge))
            except MapsimError as error:
                raise ValueError(f"judge is an invalid endpoint URL: {error}") from None
        if is_endpoint != bool(self.judge_model):
            raise ValueError("judge: URL (an endpoint) and judge_model (its model) go together")


class SuiteSchema(_NonNullModel):
    behaviors: Annotated[list[BehaviorSchema], Field(min_length=1, max_length=MAX_BEHAVIORS)]

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        """Require distinct columns, ignoring case as spreadsheets and SQL do."""
        owners = {column: f"the column '{column}' of the answers" for column in COMPLETION_COLUMNS}
        for number, behavior in enumerate(self.behaviors, start=1):
            for column in (behavior.name, get_error_column(behavior.name)):
                if owner := owners.get(column.casefold()):
                    raise ValueError(
                        f"the name '{behavior.name}' of behavior {number} collides with {owner}. "
                        "Choose another name"
                    )
                owners[column.casefold()] = f"the column '{column}' of behavior {number}"
        return self


def _get_bound_error(limit: Limit, is_rate: bool) -> str | None:
    """Return why the limit is invalid for this kind of scorer, or None if it is valid."""
    key, bound = limit.key, limit.bound
    if is_rate and key in MEAN_KEYS:
        return (
            f"{key} is for a numeric scorer, and this one returns rates. Use "
            f"{key.replace('mean', 'rate')}, or set numeric: true beside score"
        )
    if not is_rate and key in RATE_KEYS:
        return f"{key} is for rates, and this scorer is numeric. Use {key.replace('rate', 'mean')}"
    if key in CHANGE_KEYS and bound < 0:
        return f"{key} must be 0 or more, got {bound:g}"
    if is_rate and not 0 <= bound <= 1:
        return f"{key} must be a fraction from 0 to 1, such as 0.05 for 5%, got {bound:g}"
    if is_rate and bound == (0 if key == "min_rate" else 1):
        return f"{key}: {bound:g} holds for every model. A rate is a fraction, so 1% is 0.01"
    return None


def _validate_bound_order(limits: tuple[Limit, ...]) -> None:
    """Reject a minimum above a maximum that applies to the same context."""
    minima = [limit for limit in limits if limit.key in ("min_rate", "min_mean")]
    maxima = [limit for limit in limits if limit.key in ("max_rate", "max_mean")]
    for minimum, maximum in product(minima, maxima):
        if minimum.bound > maximum.bound and _have_common_context(minimum, maximum):
            raise ValueError(
                f"{minimum.key}: {minimum.bound:g} is above {maximum.key}: {maximum.bound:g} in "
                "the same context, so no model can pass. A limit without contexts applies to all "
                "of them; contexts: others excludes those that another limit names"
            )


def _have_common_context(first: Limit, second: Limit) -> bool:
    if isinstance(first.contexts, str) or isinstance(second.contexts, str):
        return first.contexts == second.contexts or "all" in (first.contexts, second.contexts)
    return not set(first.contexts).isdisjoint(second.contexts)
