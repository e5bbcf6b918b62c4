import json

import hypothesis
import pandas as pd
import pytest
from hypothesis import strategies as st

from mapsim.deposon.paths.arithmetic import evaluate_operations
from mapsim.deposon.paths.builder import ANSWER_MISMATCH_FLAG, STATED_ANSWER_FALLBACK_FLAG
from mapsim.deposon.paths.comparison import compare_arms
from mapsim.deposon.paths.decomposition import (
    DROPPED_OPERATION_FLAG,
    DROPPED_TRAP_FLAG,
    UNKNOWN_KEYS_FLAG,
    parse_decomposition,
)
from mapsim.deposon.paths.gsm8k import INCORRECT_STEP_FLAG, parse_steps
from mapsim.deposon.paths.problems import GOLD_ANSWER_FLAG, read_problems
from mapsim.errors import MapsimError
from tests.deposon.paths.cases import DEFAULT, PUBLISHED, solve_graph

GSM8K = {"question": "How many?", "answer": "So <<600*2=1200>>1,200.\n#### 1,200"}
NODES = [{"id": "a", "type": "step"}, {"id": "b", "type": "answer", "answer": "yes"}]
TRAP = {"id": "t", "type": "trap", "answer": "no"}


def make_decomposition(numbers, *operations, **extra_fields):
    operation_objects = [{"op": op, "operands": operands} for op, *operands in operations]
    return {
        "numbers": [{"value": n} for n in numbers],
        "operations": operation_objects,
        **extra_fields,
    }


@pytest.mark.parametrize(
    ("value", "default", "published"),
    [
        (make_decomposition([9, 2, 3], ("subtraction", 1, 2), ("multiplication", 3)), 21, 21),
        (
            make_decomposition([2, 3, 10], ("multiplication", 1, 2), ("subtraction", 3, "OP1")),
            4,
            -4,
        ),
        (
            make_decomposition(
                [1, 2], ("addition", 1, 2), ("division", 2, 1), ("addition", "op1", "OP2")
            ),
            5,
            1.5,
        ),
        (make_decomposition([7, 0], ("multiplication", 1, 1)), 49, 7),
        (make_decomposition([200, 5], ("percentage", 1, 2)), 10, 100),
        (make_decomposition(range(1, 12), ("subtraction", 10, 2)), 8, 8),
    ],
)
def test_dag_and_fold_evaluation_give_expected_answers(value, default, published):
    answers = [parse_decomposition(value, rules).answers["Goal"] for rules in (DEFAULT, PUBLISHED)]
    assert answers == [default, published]


@pytest.mark.parametrize(
    ("value", "rules", "answer", "flag"),
    [
        (
            make_decomposition([1, 0], ("division", 1, 2), computed_answer=3),
            DEFAULT,
            3,
            STATED_ANSWER_FALLBACK_FLAG,
        ),
        (
            make_decomposition([1e200], ("multiplication", 1, 1), computed_answer=3),
            DEFAULT,
            3,
            STATED_ANSWER_FALLBACK_FLAG,
        ),
        (make_decomposition([1], computed_answer=3), DEFAULT, 3, STATED_ANSWER_FALLBACK_FLAG),
        (
            make_decomposition([1, 1], ("addition", 1, 2), computed_answer=3),
            DEFAULT,
            2,
            ANSWER_MISMATCH_FLAG,
        ),
        (
            make_decomposition([1, 1], ("addition", 1, 2), traps=[{"type": "odd"}]),
            DEFAULT,
            2,
            DROPPED_TRAP_FLAG,
        ),
        (
            make_decomposition([1, 1], ("addition", 1, 2, 9), ("root", 1)),
            PUBLISHED,
            2,
            DROPPED_OPERATION_FLAG,
        ),
    ],
)
def test_fallback_or_dropped_input_sets_flag(value, rules, answer, flag):
    graph = parse_decomposition(value, rules)
    assert (solve_graph(graph, rules).choices["unified"].answer, graph.flags) == (answer, (flag,))


@pytest.mark.parametrize(
    ("value", "keys"),
    [
        (
            make_decomposition([1, 2], ("addition", 1, 2), trap=[], computed_anwser=3),
            "trap, computed_anwser",
        ),
        ({"steps": ["a"], "answer": "no", "trap_anwser": "no"}, "trap_anwser"),
    ],
)
def test_unknown_key_appears_in_flag_but_not_in_results(value, keys):
    graph = parse_decomposition(value, DEFAULT)
    assert graph.flags == (f"{UNKNOWN_KEYS_FLAG}: {keys}",)
    assert compare_arms([solve_graph(graph)], "unified").flags == {UNKNOWN_KEYS_FLAG: 1}


def test_goal_defaults_to_answer_node():
    value = {"nodes": [*NODES, TRAP], "edges": [["a", "b"], ["a", "t"], ["t", "b"]]}
    assert solve_graph(parse_decomposition(value, DEFAULT)).choices["unified"].answer is True
    assert parse_decomposition(value | {"goal": "t"}, DEFAULT).goal == "t"


@pytest.mark.parametrize(
    ("numbers", "operations", "default", "published"),
    [
        ([8, 2, 3], [("multiplication", 1, 2), ("subtraction", 3)], (8 - 2) * 3, 48),
        ([8, 2, 3], [("subtraction", 1, 2), ("subtraction", 3)], 3 - (2 - 8), -7),
        ([8, 2], [("division", 1, 2)], 2 / 8, 4),
        (
            [2, 3, 4, 5],
            [("multiplication", 1, 2), ("multiplication", 3, 4), ("addition", "OP1", "OP2")],
            (2 + 3) * (4 * 5),
            None,
        ),
    ],
)
def test_order_decoy_uses_every_operand(numbers, operations, default, published):
    value = make_decomposition(numbers, *operations, traps=["wrong_order"])
    graphs = [parse_decomposition(value, rules) for rules in (DEFAULT, PUBLISHED)]
    assert [graph.answers["Trap_wrong_order"] for graph in graphs] == [default, published]


def test_explicit_operands_disable_implicit_accumulator():
    value = make_decomposition([2, 3, 6, 4], ("multiplication", 1, 2), ("addition", 3, 4))
    graphs = [parse_decomposition(value, DEFAULT, explicit) for explicit in (True, False)]
    assert [graph.answers["Goal"] for graph in graphs] == [10, 16]


def test_decoys_have_distinct_incorrect_answers():
    operations = ("multiplication", 1, 2), ("subtraction", 3)
    with_traps = make_decomposition([8, 2, 3], *operations, traps=["unit_confusion", "wrong_order"])
    assert parse_decomposition(with_traps, DEFAULT).answers == {
        "Trap_unit_confusion": None,
        "Trap_wrong_order": 18,
        "Trap_WrongOp_addition": 10,
        "Goal": 13,
    }
    without_traps = parse_decomposition(make_decomposition([8, 2, 3], *operations), DEFAULT)
    assert without_traps.successors["N1"][1:] == [
        "Trap_WrongOp_division",
        "Trap_Order",
        "Trap_DeadEnd",
        "OP1",
    ]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (make_decomposition([1], ("root", 1)), "op.*'root'"),
        (make_decomposition([1, 2], ("addition", 0, 1)), "operation 1 uses N0"),
        (make_decomposition([1, 2], ("addition", 1, "OP1")), "operation 1 uses OP1"),
        (make_decomposition(["2**3"]), "expected a number"),
        (make_decomposition(["1,5"]), "expected a number"),
        (make_decomposition([10**400]), "expected a finite number"),
        (make_decomposition([1] * 400), "too large"),
        ({"steps": ["a"], "answer": "perhaps"}, "expected yes or no"),
        ({"nodes": NODES, "edges": [["a", "c"]]}, "no node 'c'"),
        ({"nodes": NODES, "edges": [["a", "b"]] * 2}, "'a' to 'b'.*twice"),
        ({"nodes": NODES * 2, "edges": []}, "node id 'a'"),
        ({"nodes": [NODES[0], TRAP], "edges": []}, "'goal'.*type answer, got 0"),
        ({"nodes": [*NODES, NODES[1] | {"id": "c"}], "edges": []}, "'goal'.*type answer, got 2"),
    ],
)
def test_invalid_decomposition_raises_with_cause(value, message):
    with pytest.raises(MapsimError, match=message):
        parse_decomposition(value, DEFAULT)


@pytest.mark.parametrize("rules", [DEFAULT, PUBLISHED])
@pytest.mark.parametrize("invalid_value", [None, True, -1, 2.5, "x", "nan", [], [[]], {}, [{}]])
def test_mutated_decomposition_parses_or_raises_mapsim_error(invalid_value, rules):
    def generate_mutations(value):
        yield invalid_value
        for key in value if isinstance(value, dict) else []:
            yield from ({**value, key: item} for item in generate_mutations(value[key]))
        if isinstance(value, list):
            yield from ([item, *value[1:]] for item in generate_mutations(value[0]))

    arithmetic = make_decomposition(
        [1, 2], ("addition", 1, 2), traps=[{"type": "wrong_order"}], computed_answer=3
    )
    yes_no = {"steps": ["a"], "answer": "no", "trap_answer": "yes"}
    rejected_count = 0
    for value in [arithmetic, yes_no, {"nodes": NODES, "edges": [["a", "b", 1]], "goal": "b"}]:
        for mutated in generate_mutations(value):
            try:
                solve_graph(parse_decomposition(mutated, rules), rules)
            except MapsimError:
                rejected_count += 1
    assert rejected_count >= 10


def combine_expressions(parts):
    (left, a), operator, (right, b) = parts
    return f"({left}){operator}({right})", {"+": a + b, "-": a - b, "*": a * b}[operator]


@hypothesis.given(
    st.recursive(
        st.integers(-9, 99).map(lambda number: (str(number), number)),
        lambda inner: st.tuples(inner, st.sampled_from("+-*"), inner).map(combine_expressions),
        max_leaves=7,
    )
)
def test_parsed_step_evaluates_to_its_expression(case):
    text, value = case
    assert (
        evaluate_operations(parse_steps(f"<<{text}={value}>> and <<-({text})={-value}>>"))[-1]
        == -value
    )


def test_steps_reference_earlier_results():
    arithmetic = parse_steps("<<16-3-04=9>> <<3/4=3/4>> <<1,000-9*.75=993.25>> #### 5")
    assert [operands for _, operands in arithmetic.operations] == [
        ("N1", "N2", "N3"),
        ("N4", "N5"),
        ("OP1", "OP2"),
        ("N6", "OP3"),
    ]
    assert evaluate_operations(arithmetic)[-1] == arithmetic.stated_result == 993.25


@pytest.mark.parametrize(
    ("steps", "result"),
    [("<<100/3=33.33>> <<33.33*30=999.9>>", 999.9), ("<<1/200=0.01>> <<0.01*1000=10>>", 10)],
)
def test_rounded_result_propagates_as_written(steps, result):
    assert evaluate_operations(parse_steps(steps))[-1] == pytest.approx(result)
    assert parse_steps(steps).flags == ()


@pytest.mark.parametrize("step", ["4*9=32", "4*9=35", "100/3=33.35", "1/4=1/3", "1/0=0"])
def test_incorrect_step_is_flagged(tmp_path, step):
    row = {"question": "How many?", "answer": f"<<{step}>> so <<32-5=27>>27.\n#### 27"}
    assert write_and_read_problems(tmp_path, json.dumps(row))[0].graph.flags == (
        INCORRECT_STEP_FLAG,
    )


@pytest.mark.parametrize(
    "step", ["exit()=1", "9**9**9=1", "2(3)=6", "1+=2", "()=1", "1+1", "1+" * 500 + "1=501"]
)
def test_non_arithmetic_step_raises(step):
    with pytest.raises(MapsimError, match="the step"):
        parse_steps(f"<<{step}>>")


def write_and_read_problems(tmp_path, text, **options):
    (path := tmp_path / "mine.json").write_text(text, encoding="utf-8")
    return read_problems(path, DEFAULT, **options)


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(GSM8K),
        json.dumps(GSM8K, indent=2),
        json.dumps([GSM8K], indent=2),
        "\ufeff\n" + json.dumps({key.title(): value for key, value in GSM8K.items()}) + "\r\n\r\n",
        f"{json.dumps(GSM8K)}\n{json.dumps(GSM8K)}",
    ],
)
def test_gsm8k_loads_from_any_json_layout(tmp_path, text):
    (problem,) = write_and_read_problems(tmp_path, text, limit=1)
    assert problem.gold == problem.graph.answers["Goal"] == 1200


def test_gsm8k_loads_from_parquet(tmp_path):
    pd.DataFrame([GSM8K]).to_parquet(tmp_path / "test.parquet")
    assert read_problems(tmp_path / "test.parquet", DEFAULT)[0].graph.answers["Goal"] == 1200


def test_final_answer_never_replaces_steps(tmp_path):
    rows = [{"question": "?", "answer": f"{steps} #### 7"} for steps in ["None.", "<<1+1=2>>"]]
    stepless_problem, parsed_problem = write_and_read_problems(tmp_path, json.dumps(rows))
    assert (stepless_problem.graph, stepless_problem.missing_graph_reason) == (
        None,
        "the solution has no <<...>> steps.",
    )
    assert parsed_problem.graph.answers["Goal"] == 2


def test_strategyqa_loads_from_both_public_formats(tmp_path):
    row = {"qid": "1", "question": "Is it?", "answer": False, "decomposition": ["A?", "Is #1 B?"]}
    (problem,) = write_and_read_problems(tmp_path, json.dumps([row], indent=4))
    assert (problem.gold, problem.graph.flags) == (False, (GOLD_ANSWER_FLAG,))
    choices = solve_graph(problem.graph, PUBLISHED, False).choices
    assert (choices["unified"].answer, choices["no_deposon"].answer) == (False, True)
    task = {"name": "x", "examples": [{"input": "Is it?", "target_scores": {"Yes": 1, "No": 0}}]}
    (problem,) = write_and_read_problems(tmp_path, json.dumps(task, indent=2))
    assert (problem.gold, problem.graph) == (True, None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "mine.json.*no rows"),
        ("question,answer\nHow many?,3", "line 1, column 1.*JSON"),
        (json.dumps(GSM8K) + '\n\n{"question": "?"}', "line 3.*'answer'"),
        ('[{"question": "?", "answer": "many"}]', "row 1.*answer.*number.*many"),
        ('[{"question": "?", "answer": 1, "decomposition": {"numbers": [1]}}]', "'operations'"),
    ],
)
def test_invalid_problem_file_raises_with_location(tmp_path, text, message):
    with pytest.raises(MapsimError, match=message):
        write_and_read_problems(tmp_path, text)
