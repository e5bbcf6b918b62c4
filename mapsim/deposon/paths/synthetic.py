"""The paper's two synthetic sets: its random draws and arithmetic, with model-written text."""

import random
from collections.abc import Iterator
from typing import NamedTuple

from mapsim.deposon.paths.arithmetic import (
    BASIC_OPERATORS,
    Arithmetic,
    Operation,
    evaluate_operations,
)
from mapsim.deposon.paths.builder import build_arithmetic_graph
from mapsim.deposon.paths.problems import Problem
from mapsim.deposon.paths.settings import PathRules

SET_SIZE, SEED = 100, 42
ADD, SUBTRACT, MULTIPLY, DIVIDE = BASIC_OPERATORS


class Template(NamedTuple):
    text: str
    op: str
    trap_type: str | None = None
    """The error that the wording suggests, if any."""
    factor: float | None = None
    """The first number is multiplied by this before `op`."""
    rebate: float | None = None
    """If not None, replaces the second number in the arithmetic."""


SIMPLE_TEMPLATES = (
    Template("Mia has {a} apples and gives {b} away. How many are left?", SUBTRACT),
    Template("A rope is {a} m long, and {b} m are cut off. How many metres remain?", SUBTRACT),
    Template("A shelf holds {a} books, and {b} are lent out. How many stay?", SUBTRACT),
    Template("A class has {a} pupils, and {b} join. How many are there now?", ADD),
    Template("A bed has {a} tulips and {b} roses. How many flowers is that?", ADD),
    Template("A pen costs {a} cents. How many cents do {b} pens cost?", MULTIPLY),
    Template("A box holds {a} eggs. How many eggs are in {b} boxes?", MULTIPLY),
    Template("{a} kg of rice fill {b} equal bags. How many kilograms are in each?", DIVIDE),
    Template("A walk of {a} km takes {b} days. How many kilometres is that a day?", DIVIDE),
)
_TRAP_TYPES = {op: f"surface_{op}" for op in BASIC_OPERATORS}
TRAP_TEMPLATES = (
    Template(
        "Ben has {a} cards, {b} fewer than Ada. How many has Ada?", ADD, _TRAP_TYPES[SUBTRACT]
    ),
    Template("After losing {b} pins, Jo has {a}. How many had she?", ADD, _TRAP_TYPES[SUBTRACT]),
    Template("Ada has {a} cards, {b} more than Ben. How many has Ben?", SUBTRACT, _TRAP_TYPES[ADD]),
    Template("After finding {b} pins, Jo has {a}. How many had she?", SUBTRACT, _TRAP_TYPES[ADD]),
    Template(
        "{b} boys split a prize and get ${a} each. What was it?", MULTIPLY, _TRAP_TYPES[DIVIDE]
    ),
    Template(
        "A rod is cut in {b} parts of {a} cm. How long was it?", MULTIPLY, _TRAP_TYPES[DIVIDE]
    ),
    Template("Al has ${a}, {b} times what Di has. What has Di?", DIVIDE, _TRAP_TYPES[MULTIPLY]),
    Template("{b} times a number is {a}. What is the number?", DIVIDE, _TRAP_TYPES[MULTIPLY]),
    Template(
        "A ${a} coat is 20% off, and a bill of ${b} or more then drops by $10. What is paid?",
        SUBTRACT,
        "wrong_order",
        factor=0.8,
        rebate=10,
    ),
    Template(
        "A ${b} coupon is used once a ${a} lamp is halved in price. What is paid?",
        SUBTRACT,
        "wrong_order",
        factor=0.5,
    ),
    Template("A bus carries {a} people, and {b} get off. How many stay on?", SUBTRACT),
    Template("A farm has {a} hens and {b} ducks. How many birds is that?", ADD),
    Template("A hall has {b} rows of {a} seats. How many seats has it?", MULTIPLY),
    Template("{a} litres fill {b} equal tanks. How many litres are in each?", DIVIDE),
)


def synthetic_problems(rules: PathRules, limit: int | None = None) -> list[Problem]:
    """Return the simple set followed by the trap set, with ground-truth decompositions.

    Args:
        rules: The flags that control how the graphs are built.
        limit: Maximum number of problems per set, or None for all 100.
    """
    return [
        _build_problem(set_name, *sample, rules)
        for set_name in ("simple", "trap")
        for sample in list(_sample_templates(set_name))[:limit]
    ]


def _sample_templates(set_name: str) -> Iterator[tuple[Template, int, int]]:
    is_simple, rng = set_name == "simple", random.Random(SEED)
    for _ in range(SET_SIZE):
        template = rng.choice(SIMPLE_TEMPLATES if is_simple else TRAP_TEMPLATES)
        a = rng.randint(5, 100) if is_simple else rng.randint(10, 200)
        yield template, a, rng.randint(2, min(a - 1 if is_simple else a // 2, 50))


def _build_problem(
    set_name: str, template: Template, a: float, b: float, rules: PathRules
) -> Problem:
    traps = (template.trap_type,) if template.trap_type else ()
    if template.factor:
        # The rebate always applies, since b is at most half of a.
        steps = Operation(MULTIPLY, ("N1", "N2")), Operation(template.op, ("OP1", "N3"))
        arithmetic = Arithmetic((a, template.factor, template.rebate or b), steps, traps)
    else:
        arithmetic = Arithmetic((a, b), (Operation(template.op, ("N1", "N2")),), traps)
    question, gold = template.text.format(a=a, b=b), evaluate_operations(arithmetic)[-1]
    return Problem(set_name, question, gold, build_arithmetic_graph(arithmetic, rules))
