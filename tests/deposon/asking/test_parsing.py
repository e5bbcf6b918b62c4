import json
from contextlib import suppress

import hypothesis
import pytest
from hypothesis import strategies as st

from mapsim.deposon.asking.parsing import extract_json, parse_final_number, parse_final_yes_no
from mapsim.errors import MapsimError

WORDS = st.text(st.characters(codec="utf-8"), max_size=8)
VALUES = st.recursive(
    st.integers() | WORDS,
    lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner),
    max_leaves=5,
)


@hypothesis.given(
    st.dictionaries(WORDS, VALUES, min_size=1, max_size=3),
    st.sampled_from(["%s", "Sure [1]:\n```json\n%s\n```\nDone {so}.", "%s\nOnce more: %s"]),
    st.sampled_from([None, 2]),
)
def test_extract_json_ignores_surrounding_prose(value, template, indent):
    assert extract_json(template.replace("%s", json.dumps(value, indent=indent))) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("It is 4.", "no JSON"),
        ('{"numbers": [{"value": 1}, {"value": 2}', "line 1, column 40"),
        ('{"draft": 1}\n{"value": 2 + 2}', "line 2, column 13"),
        ('{"a": 1}\nProblem: A bat and a ball...\nJSON: {"a": 2}', "several different"),
        ("{'a': 1}", "double quotes"),
        ('{"a": NaN}', "NaN"),
        ('{"a": 1, "a": 2}', "'a'"),
        pytest.param('{"a":' * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_extract_json_rejects_malformed_json(text, message):
    with pytest.raises(MapsimError, match=message):
        extract_json(text)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("2 + 3 = 5\nAnswer: 18\nThat took 2 steps.", 18),
        ("**Answer:** $1,234,567.50.", 1234567.5),
        ("**Final answer**:\n\n−3 degrees", -3),
        ("The answer is 5. No, the answer is: 9 * 2 = 18", 18),
        ("#### 0", 0),
        ("#### Step 1\n#### -1,200 \n#### Check 2 ways", -1200),
        ("Answer: 18\nI hope this answer is helpful!", 18),
        ("My final answer: 18\nThe answer is in 2 digits.", 18),
        ("The answer is 18.\nThis answer is correct.", 18),
        ("Let me work out the answer:\n3+4=7\nSo the answer is 14.", 14),
        (r"Answer: $\boxed{\$70{,}000}$", 70000),
        (r"\boxed{\frac{3}{4}}", 0.75),
        ("Answer: $1.5 million", 1_500_000),
        ("Answer: -$.5", -0.5),
    ],
)
def test_parse_final_number_accepts_common_formats(text, number):
    assert parse_final_number(text) == number


@pytest.mark.parametrize(
    "text",
    [
        "She has 18.",
        "Answer:",
        "The answer is not 5.",
        "Answer: 3 or 4",
        "Answer: 2**10",
        "Answer: 1/0",
        "Answer: 1e999",
        "#### Step 1: add\n3+4=7\n#### Step 2: double\nSo she has 14.",
        "#### 1. Add\nShe has 14.",
    ],
)
def test_parse_final_number_rejects_missing_or_ambiguous_answer(text):
    with pytest.raises(MapsimError, match="final answer"):
        parse_final_number(text)


def test_parse_final_yes_no_requires_unambiguous_answer():
    assert parse_final_yes_no("No one doubts it.\nAnswer: **Yes**.") is True
    assert parse_final_yes_no("Yes, one may think so, but the answer is no, it floats.") is False
    for text in ["Yes and no.", "Answer: not known", "Answer: yes or no", "Answer: yes/no"]:
        with pytest.raises(MapsimError, match="final answer"):
            parse_final_yes_no(text)


@hypothesis.given(st.lists(st.sampled_from([*'{}[]":,/=-.e09\n', "Answer:", "yes", '{"a":', "٣"])))
def test_parsers_return_value_or_raise_mapsim_error(fragments):
    for parse, expected_type in [
        (extract_json, dict | list),
        (parse_final_number, float),
        (parse_final_yes_no, bool),
    ]:
        with suppress(MapsimError):
            assert isinstance(parse("".join(fragments)), expected_type)
