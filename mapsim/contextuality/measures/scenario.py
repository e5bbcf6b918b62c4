"""A scenario: which observables are measured together, and how many outcomes each has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mapsim.errors import require

Observable = str | int
Context = tuple[Observable, ...]
Observables = Sequence[Observable]
Contexts = Sequence[Observables]
OutcomeSet = int | Sequence[object]
Outcomes = OutcomeSet | Mapping[Any, OutcomeSet] | None


@dataclass(frozen=True)
class Scenario:
    contexts: tuple[Context, ...]
    shapes: tuple[tuple[int, ...], ...]
    """For each context, how many outcomes each of its observables has."""

    @cached_property
    def outcome_counts(self) -> dict[Observable, int]:
        """The number of outcomes of each observable."""
        return {
            observable: size
            for context, shape in zip(self.contexts, self.shapes, strict=True)
            for observable, size in zip(context, shape, strict=True)
        }

    @cached_property
    def joint_outcome_counts(self) -> list[int]:
        """The number of joint outcomes of each context."""
        return [math.prod(shape) for shape in self.shapes]

    def describe_context(self, index: int) -> str:
        """Return the label of a context for messages, such as "context 2 (a, b)"."""
        return f"context {index + 1} ({', '.join(map(str, self.contexts[index]))})"

    def project_outcomes(self, observables: Observables, subset: Observables) -> np.ndarray:
        """Map each joint outcome index of `observables` to the joint outcome index of `subset`."""
        joint_indices = np.arange(
            math.prod(self.outcome_counts[observable] for observable in observables)
        )
        subset_indices = np.zeros_like(joint_indices)
        for position, observable in enumerate(observables):
            if observable in subset:
                stride = math.prod(
                    self.outcome_counts[later] for later in observables[position + 1 :]
                )
                subset_stride = math.prod(
                    self.outcome_counts[later] for later in subset[subset.index(observable) + 1 :]
                )
                subset_indices += (
                    joint_indices // stride % self.outcome_counts[observable] * subset_stride
                )
        return subset_indices


def make_scenario(contexts: Contexts, outcomes: Outcomes = None) -> Scenario:
    """Validate the arguments, which are those of `EmpiricalModel`, and build a scenario."""
    require(
        is_list(contexts) and len(contexts),
        'contexts must be a list of lists of observables, such as [["a", "b"], ["b", "c"]].',
    )
    for position, context in enumerate(contexts, start=1):
        require(
            is_list(context) and len(context) and all(map(_is_observable, context)),
            f"context {position} must be a list of observables' names, got {context!r:.60}.",
        )
        require(
            len(set(context)) == len(context),
            f"context {position} has a duplicate observable: {context!r:.60}.",
        )
    names = dict.fromkeys(observable for context in contexts for observable in context)
    if not isinstance(outcomes, Mapping):
        outcomes = dict.fromkeys(names, 2 if outcomes is None else outcomes)
    # JSON keys are strings, even if the observables are integers.
    outcomes_by_name = {str(name): value for name, value in outcomes.items()}
    require(
        len(set(map(str, names))) == len(names),
        f"an observable occurs both as a number and as a string in {list(names)!r:.200}.",
    )
    for name in names:
        require(
            str(name) in outcomes_by_name, f"outcomes has no entry for the observable '{name}'."
        )
    outcome_counts = {name: _count_outcomes(name, outcomes_by_name[str(name)]) for name in names}
    shapes = tuple(tuple(outcome_counts[name] for name in context) for context in contexts)
    return Scenario(tuple(map(tuple, contexts)), shapes)


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range) or bool(getattr(value, "ndim", 0))


def _is_observable(value: object) -> bool:
    return isinstance(value, str | int | np.integer) and not isinstance(value, bool)


def _count_outcomes(observable: Observable, outcomes: Any) -> int:
    count = outcomes
    if is_list(outcomes):
        count = len(outcomes)
        require(
            len(set(map(repr, outcomes))) == count,
            f"'{observable}' has a duplicate outcome: {outcomes!r:.60}.",
        )
    require(
        isinstance(count, int | np.integer) and not isinstance(count, bool) and count > 0,
        f"the outcomes of '{observable}' must be a list or a count, got {outcomes!r:.60}.",
    )
    return int(count)
