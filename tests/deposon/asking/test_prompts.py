import json

import pytest

from mapsim.backends.client import Reply
from mapsim.deposon.asking.parsing import extract_json
from mapsim.deposon.asking.prompts import request_chains_of_thought, request_decompositions
from mapsim.deposon.field.prompts import request_decoy_labels, request_edge_priors
from mapsim.deposon.paths.decomposition import parse_decomposition
from mapsim.deposon.paths.settings import PathRules
from mapsim.deposon.report.replies import build_replies_section
from mapsim.files.validation import StrictModel, validate_schema


class NumbersSchema(StrictModel, extra="ignore"):
    numbers: list[int]


def make_keyword_responder(replies):
    return lambda prompt: next(text for word, text in replies.items() if word in prompt)


def make_edge(parent, child, confidence=0.5):
    return {"parent": parent, "child": child, "confidence": confidence}


def test_decomposition_reply_has_value_or_error(server, tmp_path):
    replies = {
        "Q{good}": '<think>{"numbers": </think>```json\n{"numbers": [3]}\n```',
        "Qbroken": '{"numbers": [3',
        "Qinvalid": '{"figures": [3]}',
    }
    server.script = make_keyword_responder(replies)
    parsed_replies = request_decompositions(
        server.make_client(tmp_path),
        list(replies),
        False,
        lambda value: dict(validate_schema(value, NumbersSchema, "It")),
    )
    assert [reply.text for reply in parsed_replies] == list(replies.values())
    assert [reply.value for reply in parsed_replies] == [{"numbers": [3]}, None, None]
    assert parsed_replies[0].error is None
    assert "line 1, column 15" in parsed_replies[1].error
    assert "'numbers'" in parsed_replies[2].error
    assert "figures" in parsed_replies[2].error


@pytest.mark.parametrize(("yes_no", "expressions"), [(False, True), (False, False), (True, True)])
def test_prompt_example_parses_but_is_rejected_as_reply(server, tmp_path, yes_no, expressions):
    server.script = lambda prompt: json.dumps(extract_json(prompt))
    (reply,) = request_decompositions(
        server.make_client(tmp_path), ["Q"], yes_no, dict, expressions
    )
    assert "prompt's example" in reply.error
    graph = parse_decomposition(json.loads(reply.text), PathRules(expressions=expressions))
    assert (False if yes_no else 7 * 12 - 9) in graph.answers.values()
    assert ("OP1" in reply.text) == (expressions and not yes_no)


def test_chain_of_thought_accepts_zero_and_no(server, tmp_path):
    server.script = make_keyword_responder({"yes or no": "Answer: no", "the number": "Answer: 0"})
    (number,), (word,) = (
        request_chains_of_thought(server.make_client(tmp_path), ["Q"], is_yes_no)
        for is_yes_no in (False, True)
    )
    assert number == Reply("Answer: 0", 0.0)
    assert word.value is False
    assert word.error is None


def test_prior_prompt_is_independent_of_label_order(server, tmp_path):
    labels = [f"Step {letter}" for letter in "abcdefgh"]
    server.script = lambda _: json.dumps({"edges": [make_edge("Step a", " step B", 1)]})
    forward, backward = request_edge_priors(server.make_client(tmp_path), [labels, labels[::-1]])
    assert (forward.value, backward.value) == ([(0, 1, 1.0)], [(7, 6, 1.0)])
    (prompt,) = server.prompts
    assert sorted(labels, key=prompt.index) not in (labels, labels[::-1])
    assert server.bodies[0]["max_tokens"] == 4096


@pytest.mark.parametrize(
    ("invalid_edge", "message"),
    [
        (make_edge("a", "z"), "'z'"),
        (make_edge("b", "b"), "self-loop on 'b'"),
        (make_edge("b", "a", 90), "less than or equal to 1"),
        (make_edge("b", "a", True), "confidence"),
        ({"parent": "b", "child": "a"}, "'confidence'"),
    ],
)
def test_invalid_prior_edge_is_skipped_with_note(server, tmp_path, invalid_edge, message):
    server.script = make_keyword_responder(
        {'"c"': json.dumps([invalid_edge]), '"a"': json.dumps([make_edge("a", "b"), invalid_edge])}
    )
    partial_reply, unusable = request_edge_priors(
        server.make_client(tmp_path), [["a", "b"], ["a", "b", "c"]]
    )
    assert (partial_reply.value, partial_reply.error, unusable.value) == (
        [(0, 1, 0.5)],
        None,
        None,
    )
    assert "1 of 2 edges. Edge 2" in partial_reply.note
    assert message in partial_reply.note
    assert message in unusable.error


def test_decoy_label_with_keyword_is_retained(server, tmp_path):
    server.script = make_keyword_responder(
        {"Force": '{"Label": " Dead weight "}', "Mass": '{"label": "..."}'}
    )
    keyword_reply, empty_reply = request_decoy_labels(
        server.make_client(tmp_path), ["Force", "Mass"], ["trap", "dead"]
    )
    assert (keyword_reply.value, empty_reply.value) == ("Dead weight", None)
    assert '["dead", "trap"]' in server.prompts[0]


def test_replies_section_counts_statuses_and_lists_unusable_first():
    replies = [Reply("0", 0.0), Reply("half", [1], note="Skipped 1."), Reply("?", None, "Bad.")]
    counts, table = build_replies_section("prior_replies", "abc", replies).blocks
    assert counts.startswith("Usable replies: 2 of 3, 1 of them only in part. Unusable: 1.")
    assert table.name == "prior_replies"
    assert table.frame.to_numpy().tolist() == [
        ["c", "unusable", "Bad.", "?"],
        ["b", "partly used", "Skipped 1.", "half"],
        ["a", "usable", "", "0"],
    ]
