"""Build the paper's graphs: the true chain of steps, plus decoy nodes labelled as traps."""

import math
from collections.abc import Sequence
from itertools import pairwise

from mapsim.deposon.paths.arithmetic import (
    BASIC_OPERATORS,
    Arithmetic,
    apply_operator,
    evaluate_in_wrong_order,
    evaluate_operations,
    fold_operations,
)
from mapsim.deposon.paths.graph import Edge, Graph
from mapsim.deposon.paths.settings import PathRules
from mapsim.deposon.values import Answer, format_answer, is_correct_answer

GOAL, DEAD_END, ORDER_DECOY = "Goal", "Trap_DeadEnd", "Trap_Order"
MAX_DECOYS = 3
OPERATOR_SYMBOLS = dict(zip([*BASIC_OPERATORS, "percentage"], "+−×÷%", strict=True))
# Flags are written to the ledger, so rewording one changes the digest.
STATED_ANSWER_FALLBACK_FLAG = "the operations gave no result, so the stated answer was used"
NO_RESULT_FLAG = "the operations gave no result"
ANSWER_MISMATCH_FLAG = "the operations do not give the stated answer"


def build_arithmetic_graph(arithmetic: Arithmetic, rules: PathRules) -> Graph:
    """Return the graph of an arithmetic problem, with the paper's edge weights."""
    number_nodes, operations = arithmetic.number_nodes, arithmetic.operations
    chain = [f"OP{index}" for index in range(1, len(operations) + 1)]
    results = (
        evaluate_operations(arithmetic)
        if rules.expressions
        else fold_operations(operations, number_nodes)
    )
    answer, flags = _resolve_chain_answer(results, arithmetic.stated_result)
    decoys = _build_decoys(arithmetic, rules.expressions)

    edges = _build_chain_edges(list(number_nodes), chain)
    for decoy in decoys:
        edges += [Edge("N1", decoy, 0.85 if decoy == ORDER_DECOY else 0.9), Edge(decoy, GOAL, 0.55)]
    edges.append(Edge("N1", DEAD_END, 0.8))
    types = dict.fromkeys(number_nodes, "number") | dict.fromkeys(chain, "operation")
    types |= {GOAL: "answer"} | dict.fromkeys([*decoys, DEAD_END], "trap")
    labels = {node: format_answer(number) for node, number in number_nodes.items()}
    for node, (op, operands), result in zip(chain, operations, results, strict=True):
        labels[node] = (
            f" {OPERATOR_SYMBOLS[op]} ".join(operands)
            + f" = {format_answer(_replace_nan_with_none(result))}"
        )
    answers = {**decoys, GOAL: answer}
    return Graph(types, tuple(edges), "N1", GOAL, answers, labels, (*arithmetic.flags, *flags))


def build_yes_no_graph(
    steps: Sequence[str], answer: bool, trap_answer: bool, flags: tuple[str, ...] = ()
) -> Graph:
    """Return a chain of `steps` that yields `answer`, and one decoy that yields `trap_answer`."""
    labels = {f"S{index}": step for index, step in enumerate(steps, start=1)}
    chain, decoy = list(labels), "Trap_guess"
    edges = [Edge(*pair, 0.7) for pair in pairwise(chain)]
    edges += [Edge(chain[-1], GOAL, 0.8), Edge("S1", decoy, 0.9), Edge(decoy, GOAL, 0.55)]
    types = dict.fromkeys(chain, "step") | {GOAL: "answer", decoy: "trap"}
    return Graph(types, tuple(edges), "S1", GOAL, {decoy: trap_answer, GOAL: answer}, labels, flags)


def _build_chain_edges(numbers: list[str], chain: list[str]) -> list[Edge]:
    """Link the chain. As in the paper, number i + 1 feeds operation i, whatever its operands."""
    if not chain or (len(numbers) == 1 and len(chain) > 1):
        return [Edge("N1", GOAL, 0.8)]
    edges = [Edge(*pair, 0.6) for pair in zip(numbers, [chain[0], *chain], strict=False)]
    return [*edges, *(Edge(*pair, 0.7) for pair in pairwise(chain)), Edge(chain[-1], GOAL, 0.8)]


def _resolve_chain_answer(
    results: list[float], stated_result: float | None
) -> tuple[Answer, list[str]]:
    """Return the last result (or `stated_result` if it is undefined) and any warning flags."""
    if not results or math.isnan(results[-1]):
        return stated_result, [
            NO_RESULT_FLAG if stated_result is None else STATED_ANSWER_FALLBACK_FLAG
        ]
    return results[-1], [] if stated_result is None or is_correct_answer(
        results[-1], stated_result
    ) else [ANSWER_MISMATCH_FLAG]


def _build_decoys(arithmetic: Arithmetic, expressions: bool) -> dict[str, Answer]:
    """Return the answer of each decoy, by node id."""
    used_operators = {operation.op for operation in arithmetic.operations}
    names = [f"Trap_{trap}" for trap in arithmetic.traps]
    names += [f"Trap_WrongOp_{op}" for op in BASIC_OPERATORS if op not in used_operators]
    names = list(dict.fromkeys(names))[:MAX_DECOYS]
    if (
        len(names) < MAX_DECOYS
        and len(arithmetic.operations) > 1
        and "Trap_wrong_order" not in names
    ):
        names.append(ORDER_DECOY)
    return {name: _compute_decoy_answer(name, arithmetic, expressions) for name in names}


def _compute_decoy_answer(name: str, arithmetic: Arithmetic, expressions: bool) -> Answer:
    error_type = name.rpartition("_")[2].lower()
    if error_type == "order" and arithmetic.operations:
        if expressions:
            return _replace_nan_with_none(evaluate_in_wrong_order(arithmetic))
        results = fold_operations(arithmetic.operations[::-1], arithmetic.number_nodes)
        return _replace_nan_with_none(results[-1])
    if error_type in BASIC_OPERATORS and len(arithmetic.numbers) > 1:
        return _replace_nan_with_none(apply_operator(error_type, arithmetic.numbers[:2]))
    return None


def _replace_nan_with_none(value: float) -> float | None:
    return None if math.isnan(value) else value
