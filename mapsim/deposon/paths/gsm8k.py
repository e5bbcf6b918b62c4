"""Parse GSM8K calculator annotations, such as <<16-3-4=9>>, into an expression DAG.

Nothing is executed. The flag and the error messages of this module are written to the ledger, so
rewording one changes the digest.
"""

import ast
import math
import re
from dataclasses import dataclass, field

from mapsim.deposon.paths.arithmetic import BASIC_OPERATORS, Arithmetic, Operation, apply_operator
from mapsim.deposon.paths.graph import check_size
from mapsim.deposon.values import parse_number
from mapsim.errors import MapsimError, require

MAX_STEP_LENGTH = 200  # characters
INCORRECT_STEP_FLAG = "a step's stated result is no rounding of its expression, and is carried on"
_STEP_PATTERN = re.compile(r"<<([^<>]*)>>")
_NUMBER_PATTERN = re.compile(r"\d[\d,]*\.?\d*|\.\d+")
_AST_OPERATORS: dict[type, str] = dict(
    zip([ast.Add, ast.Sub, ast.Mult, ast.Div], BASIC_OPERATORS, strict=True)
)


def parse_steps(solution: str) -> Arithmetic:
    """Return the arithmetic of a worked solution. The answer after #### is ignored."""
    steps = _STEP_PATTERN.findall(solution)
    require(steps, "the solution has no <<...>> steps.")
    dag = _DagBuilder()
    for step in steps:
        last_node, stated_result = dag.add_step(step)
    # A last step such as <<125=125>> only selects a value, so wrap it in a one-term sum.
    if last_node != f"OP{len(dag.operations)}":
        dag.operations.append(Operation("addition", (last_node,)))
    return Arithmetic(
        tuple(dag.numbers), tuple(dag.operations), stated_result=stated_result, flags=dag.flags
    )


@dataclass
class _DagBuilder:
    numbers: list[float] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    values: dict[str, float] = field(default_factory=dict)
    nodes_by_result: dict[float, str] = field(default_factory=dict)
    """The node id of each earlier step, by its stated result."""
    flags: tuple[str, ...] = ()

    def add_step(self, step: str) -> tuple[str, float]:
        """Add one `expression=result` step, and return its node id and its stated result."""
        location = f"the step <<{step:.60}>>"
        expression, _, result_text = step.partition("=")
        require(len(step) <= MAX_STEP_LENGTH, f"{location} has over {MAX_STEP_LENGTH} characters.")
        require(
            re.fullmatch(r"[\d.,+\-*/() ]+", expression), f"{location} is not plain arithmetic."
        )
        # Python's parser would reject 05 and split 1,200.
        normalized = _NUMBER_PATTERN.sub(
            lambda match: repr(parse_number(match[0], location)), expression
        )
        try:
            node = self._add_expression(ast.parse(normalized.strip(), mode="eval").body)
        except SyntaxError:
            raise MapsimError(f"{location} is not plain arithmetic.") from None
        check_size(len(self.values))
        stated_result = _parse_result(result_text, location)
        # Later steps treat a rounded result, as in 100/3=33.33, as a new input number.
        if math.isclose(self.values[node], stated_result):
            self.nodes_by_result[stated_result] = node
        elif not abs(self.values[node] - stated_result) < _compute_rounding_tolerance(result_text):
            self.flags = (INCORRECT_STEP_FLAG,)
        return node, stated_result

    def _add_expression(self, tree: ast.expr) -> str:
        match tree:
            case ast.Constant(float(number)):
                return self.nodes_by_result.get(number) or self._add_number(number)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self._add_expression(operand)
            case ast.UnaryOp(ast.USub(), ast.Constant(float(number))):
                return self._add_expression(ast.Constant(-number))
            case ast.UnaryOp(ast.USub(), operand):
                return self._add_operation(
                    "multiplication", [self._add_number(-1), self._add_expression(operand)]
                )
            case ast.BinOp(op=operator) if type(operator) in _AST_OPERATORS:
                operands = [
                    self._add_expression(term) for term in _flatten_terms(tree, type(operator))
                ]
                return self._add_operation(_AST_OPERATORS[type(operator)], operands)
        raise SyntaxError

    def _add_number(self, value: float) -> str:
        self.numbers.append(value)
        self.values[node := f"N{len(self.numbers)}"] = value
        return node

    def _add_operation(self, op: str, operands: list[str]) -> str:
        self.operations.append(Operation(op, tuple(operands)))
        node = f"OP{len(self.operations)}"
        self.values[node] = apply_operator(op, [self.values[operand] for operand in operands])
        return node


def _flatten_terms(tree: ast.expr, operator_type: type) -> list[ast.expr]:
    """Flatten a left-associative chain: 16-3-4 is one subtraction with three terms."""
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, operator_type):
        return [*_flatten_terms(tree.left, operator_type), tree.right]
    return [tree]


def _compute_rounding_tolerance(result_text: str) -> float:
    """Return just under one unit in the last decimal place. A fraction counts as two decimals."""
    decimals = 2 if "/" in result_text else len(result_text.strip().partition(".")[2])
    return (1 - 1e-9) / 10**decimals


def _parse_result(text: str, location: str) -> float:
    """Parse a number, or a fraction such as 3/4."""
    parts = [parse_number(part, location) for part in text.split("/")]
    return parse_number(apply_operator("division", parts), location)
