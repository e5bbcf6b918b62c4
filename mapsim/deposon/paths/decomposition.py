"""Parse a JSON decomposition: arithmetic, yes/no steps, or an explicit graph."""

import re
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from mapsim.deposon.paths.arithmetic import BASIC_OPERATORS, OPERATORS, Arithmetic, Operation
from mapsim.deposon.paths.builder import build_arithmetic_graph, build_yes_no_graph
from mapsim.deposon.paths.graph import NODE_TYPES, Edge, Graph, check_size
from mapsim.deposon.paths.settings import PathRules
from mapsim.deposon.values import NormalizedWord, Number, Text, YesNo, normalize_word, parse_answer
from mapsim.errors import MapsimError, require, require_choice
from mapsim.files.validation import LowercaseKeyDict, StrictModel, validate_schema

TRAP_TYPES = (*(f"surface_{op}" for op in BASIC_OPERATORS), "wrong_order", "unit_confusion")
# Flags are written to the ledger, so rewording one changes the digest.
DROPPED_TRAP_FLAG = "a trap of unknown type was dropped"
DROPPED_OPERATION_FLAG = "an operation or an operand was dropped"
UNKNOWN_KEYS_FLAG = "some keys are not read, and may be misspelt"
ERROR_LOCATION = "the decomposition"


def _make_unwrap_validator(key: str) -> BeforeValidator:
    """Return a validator that accepts either `value` or `{key: value}`."""

    def unwrap(item: object) -> object:
        return (
            validate_schema(item, LowercaseKeyDict, key).get(key, item)
            if isinstance(item, dict)
            else item
        )

    return BeforeValidator(unwrap)


class _OperationSchema(StrictModel, extra="ignore"):
    op: NormalizedWord
    operands: list[NormalizedWord]


class _ArithmeticSchema(StrictModel, extra="allow"):
    numbers: list[Annotated[Number, _make_unwrap_validator("value")]] = Field(min_length=1)
    operations: list[_OperationSchema]
    traps: list[Annotated[NormalizedWord, _make_unwrap_validator("type")]] = Field([])
    computed_answer: Number | None = None


class _YesNoSchema(StrictModel, extra="allow"):
    steps: list[Text] = Field(min_length=1)
    answer: YesNo
    trap_answer: YesNo | None = None


class _NodeSchema(StrictModel):
    id: Text
    type: NormalizedWord
    answer: Any = None
    label: Text | None = None


class _GraphSchema(StrictModel):
    nodes: list[_NodeSchema] = Field(min_length=1)
    edges: list[tuple[Text, Text] | tuple[Text, Text, Number]]
    start: Text | None = None
    goal: Text | None = None


def parse_decomposition(value: object, rules: PathRules, explicit_operands: bool = False) -> Graph:
    """Validate a decomposition and return its graph. Nothing in it is executed.

    Args:
        value: Decoded JSON, from a file or a model.
        rules: `rules.expressions` selects DAG evaluation or the paper's left fold.
        explicit_operands: The author was instructed to list every operand. If false, a
            decomposition that references no earlier result is assumed to be in the paper's format,
            where the previous result is an implicit first operand.
    """
    raw_fields = validate_schema(value, LowercaseKeyDict, ERROR_LOCATION)
    if "nodes" in raw_fields:
        return _parse_explicit_graph(raw_fields)
    parsed: _YesNoSchema | _ArithmeticSchema
    if "steps" in raw_fields and "numbers" not in raw_fields:
        parsed = validate_schema(raw_fields, _YesNoSchema, ERROR_LOCATION)
        trap_answer = not parsed.answer if parsed.trap_answer is None else parsed.trap_answer
        graph = build_yes_no_graph(parsed.steps, parsed.answer, trap_answer)
    else:
        parsed = validate_schema(raw_fields, _ArithmeticSchema, ERROR_LOCATION)
        graph = build_arithmetic_graph(
            _build_arithmetic(parsed, rules.expressions, explicit_operands), rules
        )
    # Unknown keys are flagged rather than rejected, because models often add keys.
    unknown_keys = ", ".join(parsed.model_extra or [])
    return (
        replace(graph, flags=(*graph.flags, f"{UNKNOWN_KEYS_FLAG}: {unknown_keys:.200}"))
        if unknown_keys
        else graph
    )


def _build_arithmetic(
    parsed: _ArithmeticSchema, expressions: bool, explicit_operands: bool
) -> Arithmetic:
    check_size(len(parsed.numbers) + len(parsed.operations))
    raw_operations = [
        Operation(step.op, tuple(map(_to_node_id, step.operands))) for step in parsed.operations
    ]
    number_ids = {f"N{index}" for index in range(1, len(parsed.numbers) + 1)}
    operations = (
        _resolve_operands(raw_operations, number_ids, explicit_operands)
        if expressions
        else _drop_invalid_operations(raw_operations, number_ids)
    )
    traps = tuple(trap for trap in parsed.traps if trap in TRAP_TYPES)
    flags = (DROPPED_TRAP_FLAG,) if len(traps) < len(parsed.traps) else ()
    dropped_flags = (
        (DROPPED_OPERATION_FLAG,) if not expressions and operations != raw_operations else ()
    )
    numbers = tuple(parsed.numbers)
    return Arithmetic(
        numbers, tuple(operations), traps, parsed.computed_answer, flags + dropped_flags
    )


def _to_node_id(operand: str) -> str:
    return re.sub(r"^(\d+)(\.0)?$", r"N\1", operand.upper())


def _resolve_operands(
    operations: list[Operation], number_ids: set[str], explicit_operands: bool
) -> list[Operation]:
    """Validate the operands, and prepend the previous result wherever it is implicit.

    It is always implicit in an operation with a single operand, unless that operation is the first.
    """
    explicit_operands |= any(
        operand not in number_ids for _, operands in operations for operand in operands
    )
    valid_operands, resolved = set(number_ids), []
    for index, (op, operands) in enumerate(operations, start=1):
        require_choice("op", op[:40], OPERATORS)
        require(operands, f"operation {index} has no operands.")
        if unknown := [operand for operand in operands if operand not in valid_operands]:
            raise MapsimError(
                f"operation {index} uses {unknown[0]:.40}. Expected the position of a number, "
                f'from 1 to {len(number_ids)}, or an earlier result such as "OP1".'
            )
        if index > 1 and (not explicit_operands or len(operands) == 1):
            operands = (f"OP{index - 1}", *operands)
        resolved.append(Operation(op, operands))
        valid_operands.add(f"OP{index}")
    return resolved


def _drop_invalid_operations(operations: list[Operation], number_ids: set[str]) -> list[Operation]:
    """Drop unknown operators, unknown operands and consecutive duplicates, as the paper does."""
    return [
        Operation(op, tuple(name for name, _ in groupby(filter(number_ids.__contains__, operands))))
        for op, operands in operations
        if op in OPERATORS
    ]


def _parse_explicit_graph(raw_fields: LowercaseKeyDict) -> Graph:
    parsed = validate_schema(raw_fields, _GraphSchema, ERROR_LOCATION)
    check_size(len(parsed.nodes), len(parsed.edges))
    types, answers = {}, {}
    for node, node_fields in zip(parsed.nodes, raw_fields["nodes"], strict=True):
        require_choice("node type", node.type[:40], NODE_TYPES)
        require(node.id not in types, f"duplicate node id {node.id!r:.40}.")
        types[node.id] = node.type
        if "answer" in map(
            normalize_word, node_fields
        ):  # With null, paths through it have no answer.
            location = f"node {node.id:.40}"
            answers[node.id] = None if node.answer is None else parse_answer(node.answer, location)
    edges = tuple(
        Edge(start, end, weight[0] if weight else 1.0) for start, end, *weight in parsed.edges
    )
    labels = {node.id: node.label for node in parsed.nodes if node.label is not None}
    start, goal = parsed.start or parsed.nodes[0].id, parsed.goal or _find_answer_node(types)
    return Graph(types, edges, start, goal, answers, labels)


def _find_answer_node(types: dict[str, str]) -> str:
    answer_nodes = [name for name, node_type in types.items() if node_type == "answer"]
    require(
        len(answer_nodes) == 1,
        f"without 'goal', expected 1 node of type answer, got {len(answer_nodes)}.",
    )
    return answer_nodes[0]
