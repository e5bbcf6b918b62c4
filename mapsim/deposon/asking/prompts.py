"""Request a problem's decomposition, or a chain-of-thought answer, from a model."""

import json
from collections.abc import Callable, Mapping, Sequence

from mapsim.backends.client import ChatClient, Reply
from mapsim.errors import require

from .parsing import extract_json, parse_final_number, parse_final_yes_no

ARITHMETIC_PROMPT = """\
Break a word problem into numbers and operations. Reply with one JSON object and nothing else.

- "numbers": every number that the solution uses, in the order of use.
- "operations": the steps, in order. "op" is addition, subtraction, multiplication, division or \
percentage (a * b / 100, for b above 10). "operands" are positions in "numbers", counted from 1. \
{chaining}
- "traps": mistakes that the wording invites, if any. "type" is surface_addition, \
surface_subtraction, surface_multiplication, surface_division, wrong_order or unit_confusion.
- "computed_answer": the answer, as a number.

Problem: A baker fills 7 trays with 12 rolls each, and then 9 more rolls burn. How many are good?
JSON: {example}

Problem: {question}
JSON:"""
FOLD_INSTRUCTION = """\
The first step combines its operands from left to right. Each later step applies its operands to \
the result so far."""
EXPRESSION_INSTRUCTION = """\
The result of an earlier step is the operand "OP1", "OP2" and so on. Each step names all its \
operands, and combines them from left to right. The last step gives the answer."""

YES_NO_PROMPT = """\
Break a yes-or-no question into steps. Reply with one JSON object and nothing else.

- "steps": the facts and inferences that settle it, in order, one short sentence each.
- "answer": "yes" or "no", as the steps show.
- "trap_answer": "yes" or "no", as a hasty reader would guess.

Question: Would a bar of iron sink in a bath of mercury?
JSON: {example}

Question: {question}
JSON:"""
YES_NO_EXAMPLE = {
    "steps": ["A solid sinks only in a less dense liquid.", "Mercury is denser than iron."],
    "answer": "no",
    "trap_answer": "yes",
}

CHAIN_OF_THOUGHT_PROMPT = (
    '{question}\n\nThink step by step. End with a line "Answer: " followed by {form}.'
)


def request_decompositions[T](
    asker: ChatClient,
    questions: Sequence[str],
    is_yes_no: bool,
    parse: Callable[[object], T],
    expressions: bool = True,
) -> list[Reply[T]]:
    """Return one reply per question, whose value is its parsed decomposition.

    Args:
        asker: The model client.
        questions: The problem texts.
        is_yes_no: Use the prompt for yes/no questions instead of the arithmetic one.
        parse: Validates and converts a reply's JSON. A `MapsimError` marks the reply unusable.
        expressions: Let an operation use any earlier result. The paper's format has a single
            accumulator, and cannot express 2 * 3 + 4 * 5.
    """
    template = YES_NO_PROMPT if is_yes_no else ARITHMETIC_PROMPT
    example = YES_NO_EXAMPLE if is_yes_no else _build_arithmetic_example(expressions)

    def parse_reply(_: int, text: str) -> T:
        value = extract_json(text)
        require(value != example, "The reply repeats the prompt's example.")
        return parse(value)

    template_fields = {
        "example": json.dumps(example),
        "chaining": EXPRESSION_INSTRUCTION if expressions else FOLD_INSTRUCTION,
    }
    prompts = [template.format(question=question, **template_fields) for question in questions]
    return asker.request_replies("Decompositions", prompts, parse_reply)


def request_chains_of_thought(
    asker: ChatClient, questions: Sequence[str], is_yes_no: bool
) -> list[Reply[float | bool]]:
    """Return one reply per question, whose value is the model's final answer. No graph is used."""

    def parse_reply(_: int, text: str) -> float | bool:
        return parse_final_yes_no(text) if is_yes_no else parse_final_number(text)

    answer_format = "yes or no" if is_yes_no else "the number alone"
    prompts = [
        CHAIN_OF_THOUGHT_PROMPT.format(question=question, form=answer_format)
        for question in questions
    ]
    return asker.request_replies("Chains of thought", prompts, parse_reply)


def _build_arithmetic_example(expressions: bool) -> Mapping[str, object]:
    return {
        "numbers": [{"value": 7}, {"value": 12}, {"value": 9}],
        "operations": [
            {"op": "multiplication", "operands": [1, 2]},
            {"op": "subtraction", "operands": ["OP1", 3] if expressions else [3]},
        ],
        "traps": [{"type": "surface_addition"}],
        "computed_answer": 75,
    }
