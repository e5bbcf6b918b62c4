"""Evaluate a problem's arithmetic as an expression DAG, or as the paper's left fold."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from mapsim.deposon.values import is_correct_answer

BASIC_OPERATORS = ("addition", "subtraction", "multiplication", "division")
OperatorTable = Mapping[str, Callable[[float, float], float]]
OPERATORS: OperatorTable = {
    "addition": operator.add,
    "subtraction": operator.sub,
    "multiplication": operator.mul,
    "division": lambda a, b: a / b if b else math.nan,
    "percentage": lambda a, b: a * b / 100,
}
# The paper interprets a percentage up to 10 as tenths, so that 5% of 200 is 100.
_PUBLISHED_OPERATORS: OperatorTable = {
    **OPERATORS,
    "percentage": lambda a, b: a * b / (10 if b <= 10 else 100),
}


class Operation(NamedTuple):
    op: str
    operands: tuple[str, ...]
    """Node ids, from left to right: `N2` is the second number and `OP1` the first result."""


@dataclass(frozen=True)
class Arithmetic:
    numbers: tuple[float, ...]
    operations: tuple[Operation, ...]
    traps: tuple[str, ...] = ()
    stated_result: float | None = None
    """The final result according to the decomposition's author."""
    flags: tuple[str, ...] = ()

    @property
    def number_nodes(self) -> dict[str, float]:
        """The input numbers by node id: `N1`, `N2`, ..."""
        return {f"N{index}": number for index, number in enumerate(self.numbers, start=1)}


def apply_operator(op: str, values: Sequence[float], operators: OperatorTable = OPERATORS) -> float:
    """Reduce `values` from left to right with `op`. Return NaN if undefined or not finite."""
    result = reduce(operators[op], values) if values else math.nan
    return result if math.isfinite(result) else math.nan


def evaluate_operations(arithmetic: Arithmetic) -> list[float]:
    """Return the result of each operation, computed from its explicit operands."""
    values = arithmetic.number_nodes
    for index, (op, operands) in enumerate(arithmetic.operations, start=1):
        values[f"OP{index}"] = apply_operator(op, [values[operand] for operand in operands])
    return list(values.values())[len(arithmetic.numbers) :]


def evaluate_in_wrong_order(arithmetic: Arithmetic) -> float:
    """Return the result with the operators in reverse order: (8 − 2) × 3 for (8 × 2) − 3.

    If that result is correct or undefined, reverse each operation's operands instead.
    """
    ops, operands = zip(*arithmetic.operations, strict=True)
    correct_result, reversed_operators_result, reversed_operands_result = (
        evaluate_operations(
            replace(arithmetic, operations=tuple(map(Operation, *parts, strict=True)))
        )[-1]
        for parts in [(ops, operands), (ops[::-1], operands), (ops, [o[::-1] for o in operands])]
    )
    is_incorrect = not (
        math.isnan(reversed_operators_result)
        or is_correct_answer(reversed_operators_result, correct_result)
    )
    return reversed_operators_result if is_incorrect else reversed_operands_result


def fold_operations(
    operations: Sequence[Operation], number_nodes: Mapping[str, float]
) -> list[float]:
    """Return each operation's result under the paper's single-accumulator rule.

    Each operation applies to the previous result. Operands not in `number_nodes` are ignored.
    """
    results: list[float] = []
    for op, operands in operations:
        numbers = [number_nodes[operand] for operand in operands if operand in number_nodes]
        results.append(apply_operator(op, results[-1:] + numbers, _PUBLISHED_OPERATORS))
    return results
